"""Take the input's grammars and the text of its settings out of a scenario, without changing how it ends.

`traces/renaming.py` does the same for tokens and names, which can be replaced without trying.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.replayer.observers.transcript import ANY_TEXT, UNCOMPILABLE
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.scenario.edits import with_sends
from vllm_trace.traces.scenario.schema import Scenario, Send

_GRAMMAR = "structured_outputs"
_STOCK_GRAMMARS = (ANY_TEXT, UNCOMPILABLE, *({"regex": f"[a-z]{{{length}}}"} for length in range(1, 33)))
"""One that never ends, one that doesn't compile, and those that end after so many tokens."""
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
    if own := _own_grammars(best.scenario):
        best = first_alike(iter([_with_grammar(best.scenario, own, ANY_TEXT)])) or best
    while own := _own_grammars(best.scenario):
        found = first_alike(_with_grammar(best.scenario, own[:1], stock) for stock in _STOCK_GRAMMARS)
        if found is None:
            raise CannotJudge(
                "it ends so only with its own grammar, which is never given away. `trace export` keeps it."
            )
        best = found
    return best


def _grammar_of(send: Send) -> Any:
    return (send.sampling or {}).get(_GRAMMAR)


def _own_grammars(scenario: Scenario) -> list[Any]:
    return [it for it in map(_grammar_of, scenario.sends()) if it is not None and it not in _STOCK_GRAMMARS]


def _with_grammar(scenario: Scenario, old: list[Any], new: dict[str, str]) -> Scenario:
    def change(send: Send) -> Send:
        return replace(send, sampling={**(send.sampling or {}), _GRAMMAR: new}) if _grammar_of(send) in old else send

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
