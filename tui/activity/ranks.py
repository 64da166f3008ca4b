"""Put the turns of data-parallel ranks into a table's rows, for `trace show --ranks` and the viewer."""

from collections.abc import Sequence

from vllm_trace.traces.lockstep import RankTurn, Turn
from vllm_trace.tui.text import count, shortened

_MOST_INPUTS = 3


def rows_of(turns: Sequence[Turn]) -> list[list[str]]:
    """The first is the header."""
    rows = [["wave", "turn", *(f"rank {it}" for it in range(len(turns[0].ranks) if turns else 0))]]
    for turn in turns:
        place = ["", "then"] if turn.wave is None else [str(turn.wave), str(turn.turn)]
        rows.append([*place, *map(_cell, turn.ranks)])
    return rows


def _cell(turn: RankTurn | None) -> str:
    if turn is None:
        return "-"
    inputs = [shortened(it, 28) for it in turn.before[:_MOST_INPUTS]]
    inputs += [f"{len(turn.before) - _MOST_INPUTS} more"] * (len(turn.before) > _MOST_INPUTS)
    batch = f"step {turn.step}: {count(turn.tokens, 'token')} of {count(len(turn.requests), 'request')}"
    return ", ".join([*inputs, batch if turn.step else "dummy batch" if turn.has_stepped else "no step"])
