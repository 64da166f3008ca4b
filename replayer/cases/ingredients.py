"""The things that a failure may depend on, such as async scheduling or an abort, and how to take each out.

`trace shrink` reports that a failure needs such an ingredient if the scenario no longer fails so without it.
"""

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.replayer.features import FEATURES, STOCK_SAMPLING
from vllm_trace.traces.scenario import edits as edit
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import Remover, all_of, no_actions, no_options, no_sampling, no_settings

WORKER = "the worker"
TIMING = ("an action during a step", "a batch that is ready early")
_BUDGET, _CHUNKS = "a tight token budget", "a chunked prompt"


def _at_least(name: str, ample: Callable[[s.Scenario], int]) -> Remover:
    return lambda it: edit.with_settings(it, **{name: size}) if (size := ample(it)) > it.setting(name) else it


def _lengths(scenario: s.Scenario) -> list[int]:
    """The most tokens that each request can hold, with the drafts of two batches."""
    return [it + 2 * edit.num_drafts(scenario) + 1 for it in edit.lengths(scenario)]


def _ample_pool(scenario: s.Scenario) -> int:
    return 1 + sum(edit.blocks_for(scenario, min(it, scenario.setting("max_model_len"))) for it in _lengths(scenario))


def _ample_budget(scenario: s.Scenario) -> int:
    return sum(min(it, scenario.setting("max_model_len")) for it in _lengths(scenario))


def _longer_model(scenario: s.Scenario) -> s.Scenario:
    longer = _at_least("max_model_len", lambda it: max(_lengths(it), default=0))(scenario)
    if longer is scenario:
        return scenario
    return _at_least("num_gpu_blocks_override", lambda it: 1 + edit.blocks_for(it, it.setting("max_model_len")))(longer)


def _own_ids(scenario: s.Scenario) -> s.Scenario:
    names: dict[str, str] = {}
    numbers = itertools.count()

    def change(line: s.Line) -> s.Line:
        if isinstance(line, s.Send) and line.do == "submit":
            names[line.id] = f"{line.id}~{next(numbers)}" if line.id in names else line.id
        return replace(line, id=names.get(line.id, line.id)) if isinstance(line, s.Send | s.Cancel) else line

    submits = sum(it.do == "submit" for it in scenario.sends())
    return edit.with_actions(scenario, change) if submits > len(scenario.ids()) else scenario


def _between_steps(scenario: s.Scenario) -> s.Scenario:
    lines: list[s.Line] = []
    for line in scenario.script:
        if isinstance(line, s.Step) and line.during:
            lines += [s.Step(1, (), line.ready), *line.during]
            lines += [s.Step(line.times - 1, (), line.ready)] if line.times > 1 else []
        else:
            lines.append(line)
    return replace(scenario, script=tuple(lines))


def _no_cache(scenario: s.Scenario) -> s.Scenario:
    is_on = scenario.setting("enable_prefix_caching")
    return edit.with_settings(scenario, enable_prefix_caching=False) if is_on else scenario


def _model(**keys: Any) -> Remover:
    return lambda it: edit.with_model(it, **keys)


_NO_UPDATES = no_actions(lambda it: isinstance(it, s.Send) and it.do != "submit")
_RIGHT_DRAFTS = all_of(no_options("drafts"), _model(wrong_draft_every=None))
INGREDIENTS: dict[str, Remover] = {
    "async scheduling": lambda it: no_settings("async_scheduling")(it) if it.setting("async_scheduling") else it,
    "outputs that are taken late": _model(late_outputs=False),
    "the reuse of freed memory": _model(reuses_memory=False),
    "drafts": all_of(no_settings("speculative_config"), _RIGHT_DRAFTS),
    "rejected or missing drafts": _RIGHT_DRAFTS,
    "streaming input": all_of(_NO_UPDATES, no_options("resumable")),
    "an abort": no_actions(lambda it: isinstance(it, s.Cancel)),
    "a reused id": _own_ids,
    **{name: remover for feature in FEATURES for name, remover in feature.ingredients.items()},
    "priorities": all_of(no_settings("scheduling_policy"), no_options("priority")),
    "sampling parameters": no_sampling(lambda key: key not in STOCK_SAMPLING),
    "pooling": no_options("pooling"),
    "a sliding window": _model(sliding_window=None, window_block_size=None),
    "two block sizes": _model(window_block_size=None),
    "Mamba state": _model(mamba=False, mamba_type=None, mamba_checkpoint_alignment=None),
    "a gated delta net": _model(mamba_type=None),
    "states from inside a chunk": _model(mamba_checkpoint_alignment=None),
    "the V2 runner": lambda it: edit.with_model(it, runner=None) if it.model.runner == "V2" else it,
    "prefix caching": _no_cache,
    _BUDGET: all_of(no_settings("long_prefill_token_threshold"), _at_least("max_num_batched_tokens", _ample_budget)),
    "a tight block pool": _at_least("num_gpu_blocks_override", _ample_pool),
    "the limit of max_num_seqs": _at_least("max_num_seqs", lambda it: len(edit.lengths(it))),
    "the limit of max_model_len": _longer_model,
    TIMING[0]: _between_steps,
    TIMING[1]: lambda it: edit.with_actions(
        it, lambda line: replace(line, ready=False) if isinstance(line, s.Step) else line
    ),
}


def removals(scenario: s.Scenario, *, is_chunked: bool = False) -> dict[str, s.Scenario]:
    """For each ingredient that it has, the scenario without that. A budget that split a prompt is named for that."""
    found = ((name, remove(scenario)) for name, remove in INGREDIENTS.items())
    return {_CHUNKS if name == _BUDGET and is_chunked else name: less for name, less in found if less != scenario}


def ingredients(played: CaseResult) -> tuple[str, ...]:
    return tuple(removals(played.scenario, is_chunked=played.is_chunked))


_INCIDENTAL = {WORKER, *TIMING, _BUDGET, _CHUNKS, "rejected or missing drafts", "outputs that are taken late"}
_ALIKE = {
    **dict.fromkeys(["async scheduling", "pipeline parallelism"], "a batch in flight"),
    **dict.fromkeys(["an abort", "a pause", "a cache reset", "a failed KV load", "a tight block pool"], "an upset"),
}


def essence(needs: Iterable[str]) -> frozenset[str]:
    """Without the ingredients that only decide the timing, and with one name for those that have the same effect."""
    return frozenset(_ALIKE.get(it, it) for it in needs if it not in _INCIDENTAL)


def spare(had: Iterable[str], needs: Collection[str]) -> tuple[str, ...]:
    """The ingredients that a scenario had and its failure does not need."""
    same = {_BUDGET, _CHUNKS} if {_BUDGET, _CHUNKS}.intersection(needs) else set()
    return tuple(it for it in dict.fromkeys(had) if it not in needs and it not in same)
