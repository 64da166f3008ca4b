"""Make changed copies of a scenario, and work out whether its engine is large enough for its requests."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.reader import check_requests


def with_actions(scenario: s.Scenario, change: Callable[[Any], s.Line | None]) -> s.Scenario:
    """`change` gets every action, those during a step before that step. None removes one."""

    def changed(line: s.Line) -> Any:
        if isinstance(line, s.Step) and line.during:
            line = replace(line, during=tuple(filter(None, map(changed, line.during))))
        return change(line)

    return replace(scenario, script=tuple(filter(None, map(changed, scenario.script))))


def with_sends(scenario: s.Scenario, change: Callable[[s.Send], s.Send | None]) -> s.Scenario:
    return with_actions(scenario, lambda it: change(it) if isinstance(it, s.Send) else it)


def with_action(scenario: s.Scenario, old: s.Line, new: s.Line | None) -> s.Scenario:
    """That very object, and not its equals."""
    if isinstance(old, s.Step):
        return replace(scenario, script=tuple(filter(None, (new if it is old else it for it in scenario.script))))
    return with_actions(scenario, lambda it: new if it is old else it)


def with_settings(scenario: s.Scenario, **settings: Any) -> s.Scenario:
    """None, or the default, removes one."""
    engine = {**scenario.engine, **settings}
    return replace(scenario, engine={k: it for k, it in engine.items() if it not in (None, s.ENGINE_DEFAULTS.get(k))})


def with_model(scenario: s.Scenario, **keys: Any) -> s.Scenario:
    return replace(scenario, model=replace(scenario.model, **keys))


def with_ids(scenario: s.Scenario, rename: Callable[[str], str | None]) -> s.Scenario:
    """None removes a request."""

    def change(line: s.Line) -> s.Line | None:
        if isinstance(line, s.Send | s.Cancel):
            name = rename(line.id)
            return None if name is None else line if name == line.id else replace(line, id=name)
        if isinstance(line, s.KvDone | s.Expect):
            lists = [tuple(it for it in map(rename, ids) if it is not None) for ids in vars(line).values()]
            return type(line)(*lists) if any(lists) else None
        return line

    return with_actions(scenario, change)


def without_requests(scenario: s.Scenario, ids: Collection[str]) -> s.Scenario:
    return with_ids(scenario, lambda it: None if it in ids else it)


def lengths(scenario: s.Scenario) -> list[int]:
    """The most tokens that each request can come to hold, were there no max_model_len."""
    totals: list[int] = []
    latest: dict[str, int] = {}
    for send in scenario.sends():
        if send.do == "submit" or send.id not in latest:
            latest[send.id] = len(totals)
            totals.append(0)
        totals[latest[send.id]] += (len(send.prompt) + send.max_tokens) * (send.do != "close")
        if scenario.frontend and send.do == "submit":
            totals += [totals[-1]] * ((send.sampling or {}).get("n", 1) - 1)
    return totals


def num_drafts(scenario: s.Scenario) -> int:
    return int((scenario.setting("speculative_config") or {}).get("num_speculative_tokens", 0))


def blocks_for(scenario: s.Scenario, tokens: int) -> int:
    """For one request of that length, in all KV cache groups."""
    size, model = int(scenario.setting("block_size")), scenario.model
    sizes = [size, *[model.window_block_size or size] * bool(model.sliding_window)]
    return (
        sum(-(-tokens // it) for it in sizes)
        + (2 + num_drafts(scenario) + bool(model.mamba_checkpoint_alignment)) * model.mamba
    )


def is_sound(scenario: s.Scenario) -> bool:
    """Whether a frontend would take its prompts, and the pool holds its longest request beside the null block.

    Any engine stalls on a request that is larger than its pool. vLLM checks that at start-up, but not in every release
    for a pool whose size is given.
    """
    longest, sends = scenario.setting("max_model_len"), scenario.sends()
    if not sends or not all(it.prompt for it in sends):
        return False
    try:
        check_requests(scenario)
    except InputError:
        return False
    needed = blocks_for(scenario, min(max(lengths(scenario)) + num_drafts(scenario), longest))
    images_fit = all(image.at + image.length <= len(it.prompt) for it in sends for image in it.images)
    pool = scenario.setting("num_gpu_blocks_override")
    return images_fit and needed < int(min(pool, scenario.prefiller.get("num_gpu_blocks_override", pool)))
