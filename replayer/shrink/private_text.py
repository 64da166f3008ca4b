"""Take the input's grammars and the text of its settings out of a scenario, without changing how it ends.

`traces/scenario/renaming.py` does the same for tokens and names, which can be replaced without trying.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.replayer.features import STOCK_SAMPLING
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.scenario.edits import with_sends
from vllm_trace.traces.scenario.schema import Scenario, Send

_DRAFTER = ("speculative_config", "method")


def without_private_text(first: CaseResult, play: Callable[[Scenario], CaseResult]) -> CaseResult:
    """Raises `CannotJudge` if it ends in that way only with a grammar of its own."""

    def first_alike(candidates: Iterator[Scenario]) -> CaseResult | None:
        results = map(play, candidates)
        return next((it for it in results if it.signature == first.signature and it.obstacle is None), None)

    best = first
    for path in _paths_to_text(first.scenario.engine, ()):
        # A setting that the failure needs is one that vLLM reads, so its words are vLLM's.
        best = first_alike(iter([replace(best.scenario, engine=_without(best.scenario.engine, path))])) or best
    for name, stock in STOCK_SAMPLING.items():
        if own := _own_values(best.scenario, name):
            best = first_alike(iter([_with_value(best.scenario, name, own, stock.values[0])])) or best
        while own := _own_values(best.scenario, name):
            found = first_alike(_with_value(best.scenario, name, own[:1], it) for it in stock.values)
            if found is None:
                raise CannotJudge(
                    f"it ends so only with its own {stock.noun}, which is never given away. `trace export` keeps it."
                )
            best = found
    return best


def _own_values(scenario: Scenario, name: str) -> list[Any]:
    """What the requests have for this sampling parameter, other than stock values."""
    values = ((send.sampling or {}).get(name) for send in scenario.sends())
    return [it for it in values if it is not None and it not in STOCK_SAMPLING[name].values]


def _with_value(scenario: Scenario, name: str, old: list[Any], new: Any) -> Scenario:
    def change(send: Send) -> Send:
        sampling = send.sampling or {}
        return replace(send, sampling={**sampling, name: new}) if sampling.get(name) in old else send

    return with_sends(scenario, change)


def _paths_to_text(table: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The keys of a free-form table are text too, so every key of a nested table is tried, a table before its keys."""
    for key, value in table.items():
        path = (*above, key)
        is_a_number = isinstance(value, bool | int | float)
        is_vllms_key = not above or above == _DRAFTER[:1]
        if path not in (_DRAFTER, _DRAFTER[:1]) and not (is_a_number and is_vllms_key):
            yield path
        if isinstance(value, dict):
            yield from _paths_to_text(value, path)


def _without(table: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    key, *rest = path
    if rest and key in table:
        return {**table, key: _without(table[key], tuple(rest))}
    return {name: value for name, value in table.items() if name != key}
