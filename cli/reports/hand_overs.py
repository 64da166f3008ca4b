"""Print what joins a prefiller's recording and a decoder's."""

from collections.abc import Sequence

from vllm_trace.cli.reports.output import heading, table
from vllm_trace.traces.hand_overs import Half, HandOver

_MOST_ROWS = 20


def print_hand_overs(found: Sequence[HandOver]) -> None:
    """Those that are not complete come first."""
    heading(f"Hand-overs: {len(found):,}" + f", of which {_MOST_ROWS} are shown" * (len(found) > _MOST_ROWS))
    ordered = sorted(found, key=lambda it: bool(it.source.freed and it.target.load_ended))
    rows = [(it.source.id, _offer(it.source), it.target.id, _load(it.target)) for it in ordered[:_MOST_ROWS]]
    table(rows, header=("from", "its blocks", "to", "its load"))


def _offer(source: Half) -> str:
    if source.offered is None:
        return "never offered"
    end = f"to {source.freed} ({source.seconds_held:.2f} s)" if source.freed else "on, and never freed"
    return f"held from step {source.offered} {end}"


def _load(target: Half) -> str:
    if target.load_started is None:
        return "never started"
    end = f"to {target.load_ended}" if target.load_ended else "on, and never reported"
    return f"from step {target.load_started} {end}"
