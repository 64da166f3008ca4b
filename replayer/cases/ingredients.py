"""The ingredients that a failure may need. Each comes with the way to take it out of a scenario."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.traces.scenario import edits as edit
from vllm_trace.traces.scenario import schema as s

WORKER = "the worker"
TIMING = ("an action during a step", "a batch that is ready early")
_BUDGET, _CHUNKS = "a tight token budget", "a chunked prompt"
_PAUSES = ("pause_scheduler", "resume_scheduler", "pause_generation", "sleep", "wake_up")
_Remover = Callable[[s.Scenario], s.Scenario]


def _unset(*names: str) -> _Remover:
    return lambda it: edit.with_settings(it, **dict.fromkeys(names)) if set(names) & set(it.engine) else it


def _plain(**keys: Any) -> _Remover:
    def change(send: s.Send) -> s.Send:
        return replace(send, **keys) if any(getattr(send, key) != it for key, it in keys.items()) else send

    return lambda it: edit.with_sends(it, change)


def _no(is_one: Callable[[Any], bool]) -> _Remover:
    return lambda it: edit.with_actions(it, lambda line: None if is_one(line) else line)


def _model(**keys: Any) -> _Remover:
    return lambda it: edit.with_model(it, **keys)


def _all(*removers: _Remover) -> _Remover:
    return lambda it: functools.reduce(lambda scenario, remove: remove(scenario), removers, it)


def _at_least(name: str, ample: Callable[[s.Scenario], int]) -> _Remover:
    return lambda it: edit.with_settings(it, **{name: size}) if (size := ample(it)) > it.setting(name) else it


def _sampling(keeps: Callable[[str], bool]) -> _Remover:
    def change(send: s.Send) -> s.Send:
        kept = {key: it for key, it in (send.sampling or {}).items() if keeps(key)}
        return replace(send, sampling=kept or None) if send.sampling else send

    return lambda it: edit.with_sends(it, change)


def _lengths(scenario: s.Scenario) -> list[int]:
    """With the drafts of two batches."""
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
            lines += [
                s.Step(1, (), line.ready),
                *line.during,
                *[s.Step(line.times - 1, (), line.ready)] * (line.times > 1),
            ]
        else:
            lines.append(line)
    return replace(scenario, script=tuple(lines))


def _loads_succeed(line: s.Line) -> s.Line:
    return s.KvDone(line.loaded + line.failed, line.saved) if isinstance(line, s.KvDone) else line


def _no_cache(scenario: s.Scenario) -> s.Scenario:
    return (
        edit.with_settings(scenario, enable_prefix_caching=False)
        if scenario.setting("enable_prefix_caching")
        else scenario
    )


_NO_LOADS = _plain(kv_load=None, kv_load_sync=False)
_RIGHT_DRAFTS = _all(_plain(drafts=()), _model(wrong_draft_every=None))
INGREDIENTS: dict[str, _Remover] = {
    "async scheduling": lambda it: _unset("async_scheduling")(it) if it.setting("async_scheduling") else it,
    "pipeline parallelism": _unset("pipeline_parallel_size"),
    "drafts": _all(_unset("speculative_config"), _RIGHT_DRAFTS),
    "rejected or missing drafts": _RIGHT_DRAFTS,
    "streaming input": _all(_no(lambda it: isinstance(it, s.Send) and it.do != "submit"), _plain(resumable=False)),
    "an abort": _no(lambda it: isinstance(it, s.Cancel)),
    "a reused id": _own_ids,
    "a KV connector": _all(
        _unset("kv_transfer_config"),
        _NO_LOADS,
        _plain(kv_save=False, kv_lookup_delay=0),
        _no(lambda it: isinstance(it, s.KvDone)),
    ),
    "a KV load": lambda it: edit.with_sends(it, lambda send: replace(send, kv_load=0) if send.kv_load else send),
    "a failed KV load": lambda it: edit.with_actions(it, _loads_succeed),
    "a KV save": lambda it: edit.with_sends(
        it, lambda send: replace(send, kv_save=False, kv_load=send.kv_load or 0) if send.kv_save else send
    ),
    "priorities": _all(_unset("scheduling_policy"), _plain(priority=0)),
    "a pause": _no(lambda it: isinstance(it, s.Utility) and it.method in _PAUSES),
    "a cache reset": _no(lambda it: isinstance(it, s.Utility) and it.method.startswith("reset_")),
    "structured output": _all(_sampling(lambda key: key != "structured_outputs"), _plain(grammar_delay=0)),
    "sampling parameters": _sampling(lambda key: key == "structured_outputs"),
    "pooling": _plain(pooling=False),
    "LoRA": _all(_unset("enable_lora", "max_loras"), _plain(lora=None)),
    "images": _plain(images=()),
    "a sliding window": _model(sliding_window=None),
    "Mamba state": _model(mamba=False),
    "the V2 runner": lambda it: edit.with_model(it, runner=None) if it.model.runner == "V2" else it,
    "prefix caching": _no_cache,
    _BUDGET: _all(_unset("long_prefill_token_threshold"), _at_least("max_num_batched_tokens", _ample_budget)),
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


def spare(had: Iterable[str], needs: Collection[str]) -> tuple[str, ...]:
    same = {_BUDGET, _CHUNKS} if {_BUDGET, _CHUNKS}.intersection(needs) else set()
    return tuple(it for it in dict.fromkeys(had) if it not in needs and it not in same)
