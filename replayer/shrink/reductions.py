"""The ways to make a scenario smaller. Each yields its boldest candidates first, and none knows whether they fail."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from vllm_trace.replayer.cases.ingredients import removals
from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.replayer.features import STOCK_SAMPLING
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario import edits as edit
from vllm_trace.traces.scenario import schema as s

_SIZES = ("num_gpu_blocks_override", "max_model_len", "max_num_batched_tokens", "max_num_seqs")
POOL, LONGEST, BUDGET, SEQS = _SIZES
_PREFIXES, _NUMBERS = s.options_of(s.PrefixLength), s.options_of(s.Turns, s.Count, int)
_BLOCK: int = s.ENGINE_DEFAULTS["block_size"]
_T = TypeVar("_T")
Candidates = Iterator[s.Scenario]


def size(scenario: s.Scenario) -> tuple[int, ...]:
    """Smaller is better. Actions count most, then keys, then tokens and steps, then the engine's sizes."""
    actions, sends = scenario.actions(), scenario.sends()
    steps = [it for it in actions if isinstance(it, s.Step)]
    keys = sum(getattr(it, key) != default for it in sends for key, default in s.OPTIONS.items())
    keys += sum(len(it.sampling or ()) for it in sends) + sum(it.ready + len(it.during) + 1 for it in steps)
    keys += len({(it.id, it.max_tokens) for it in sends if it.do == "update" or it.resumable})  # turns stay alike
    keys += sum(len(it.args) + 1 for it in actions if isinstance(it, s.Utility))
    keys += sum(len(it.failed) for it in actions if isinstance(it, s.KvDone))
    keys += sum(len(it.queues) for it in actions if isinstance(it, s.Hold)) + sum(it.rank is not None for it in steps)
    settings = [it for key, it in scenario.engine.items() if key not in _SIZES]
    keys += _entries(settings) + len(scenario.prefiller) + sum(bool(getattr(it, "on", None)) for it in actions)
    keys += sum(it != usual for it, usual in zip(vars(scenario.model).values(), vars(s.Model()).values(), strict=True))
    amount = sum(len(it.prompt) + it.max_tokens + len(it.says) + len(it.drafts) for it in sends)
    amount += sum(abs(getattr(it, key) or 0) for it in sends for key in (*_PREFIXES, *_NUMBERS))
    amount += (
        sum(it.times for it in steps)
        + scenario.ranks
        + scenario.offline
        + edit.num_drafts(scenario)
        + (scenario.model.sliding_window or 0)
    )
    sizes = [scenario.engine[key] for key in _SIZES if key in scenario.engine]
    return len(actions), keys, amount, len(sizes), sum(sizes), sum(len(str(it.sampling)) for it in sends)


def _entries(value: Any) -> int:
    """How many a list or a table has, with those of the ones inside it."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + _entries(it) for it in inner)


def _chunks(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    width = len(items)
    while width > 1:
        width = -(-width // 2)
        yield from (items[start : start + width] for start in range(0, len(items), width))


def _less(number: int, block: int = 0, lowest: int = 1) -> list[int]:
    """Smaller numbers, also with the same place in a block."""
    halving = [number - (number >> shift) for shift in range(1, number.bit_length())]
    aligned = [number % block, number % block + block, _half(number, block), number - block] if block else []
    return sorted({it for it in (lowest, *halving, *aligned, number - 1) if lowest <= it < number})


def _half(number: int, block: int) -> int:
    return number // block // 2 * block + number % block or min(number, block)


def with_pool(scenario: s.Scenario, blocks: int) -> s.Scenario:
    """vLLM refuses a max_model_len that its pool can't hold."""
    holds = (blocks - 1) // edit.blocks_for(scenario, 1) * scenario.setting("block_size")
    return edit.with_settings(scenario, **{POOL: blocks, LONGEST: min(scenario.setting(LONGEST), holds)})


def _squeezed(best: CaseResult, less: s.Scenario) -> Candidates:
    """The smaller scenario, and if the failure may need a tight pool, also with a pool that has shrunk as much."""
    yield less
    if best.is_short_of_blocks and less.sends():
        before, after = (sum(edit.blocks_for(it, n) for n in edit.lengths(it)) for it in (best.scenario, less))
        pool = less.setting(POOL)
        for blocks in dict.fromkeys([1 + (pool - 1) * after // before, pool - (before - after), pool // 2, pool - 1]):
            yield with_pool(less, blocks)


def fewer_requests(best: CaseResult) -> Candidates:
    scenario = best.scenario
    ids, seqs = scenario.ids(), scenario.setting(SEQS)
    for chunk in _chunks(ids):
        less = edit.without_requests(scenario, set(chunk))
        yield from _squeezed(best, less)
        if len(ids) > seqs > 1:
            yield edit.with_settings(less, **{SEQS: max(seqs - len(chunk), 1)})


def fewer_ingredients(best: CaseResult) -> Candidates:
    yield from removals(best.scenario).values()


def plainer_settings(best: CaseResult) -> Candidates:
    scenario = best.scenario
    yield edit.with_settings(scenario, **dict.fromkeys(_SIZES))
    yield edit.with_settings(scenario, **dict.fromkeys([POOL, LONGEST]))
    for key, value in scenario.engine.items():
        yield edit.with_settings(scenario, **{key: None})
        for inner in value if isinstance(value, dict) else ():
            if inner not in ("method", "num_speculative_tokens"):
                yield edit.with_settings(scenario, **{key: {k: it for k, it in value.items() if k != inner}})
    for config in connectors.plainer(scenario.engine["kv_transfer_config"]) if scenario.connector else ():
        yield edit.with_settings(scenario, kv_transfer_config=config)
    for key in scenario.prefiller:
        yield replace(scenario, prefiller={k: it for k, it in scenario.prefiller.items() if k != key})
    for key, usual in vars(s.Model()).items():
        yield edit.with_model(scenario, **{key: usual})
    if (block := scenario.setting("block_size")) != _BLOCK:
        resized = _scaled(scenario, lambda it: it // block * _BLOCK + min(it % block, _BLOCK - 1))
        yield edit.with_settings(resized, block_size=None)


def fewer_lines(best: CaseResult) -> Candidates:
    script = best.scenario.script
    for chunk in _chunks(range(len(script))):
        yield replace(best.scenario, script=script[: chunk[0]] + script[chunk[-1] + 1 :])
    for place, line in enumerate(script):
        for action in line.during if isinstance(line, s.Step) else ():
            yield edit.with_action(best.scenario, action, None)
        # Without the action between them two waits are one, and it may do as well at either end.
        for other in (place - 1, place + 1):
            if isinstance(line, s.Arriving) and 0 <= other < len(script) and not isinstance(script[other], s.Arriving):
                swapped = list(script)
                swapped[place], swapped[other] = script[other], line
                yield replace(best.scenario, script=tuple(swapped))


def fewer_steps(best: CaseResult) -> Candidates:
    scenario = best.scenario
    for place, line in enumerate(scenario.script):
        if isinstance(line, s.Utility) and line.args:
            yield edit.with_action(scenario, line, replace(line, args=line.args[:-1]))
        if isinstance(line, s.Hold):
            fewer = (tuple(it for it in line.queues if it != queue) for queue in line.queues)
            yield from (edit.with_action(scenario, line, replace(line, queues=it)) for it in fewer)
        if not isinstance(line, s.Step):
            continue
        before, after = scenario.script[:place], scenario.script[place + 1 :]
        lines: tuple[s.Line, ...]
        rest = (s.Step(line.times - 1, (), line.ready),) * (line.times > 1)
        for lines in (
            (s.Drain(),),
            (*line.during, replace(line, during=())),
            (s.Step(1, (), line.ready), *line.during, *rest),
        ):
            yield replace(scenario, script=(*before, *lines, *after))
        for plainer in (replace(line, ready=False), replace(line, on=None, rank=None)):
            yield replace(scenario, script=(*before, plainer, *after))
        for times in _less(line.times, scenario.setting("block_size")):
            lines = (replace(line, times=times), *after)
            yield replace(scenario, script=(*before, *lines))
            # The requests that run through these steps end as much sooner.
            ending_sooner = functools.partial(_sooner, by=line.times - times)
            sooner = edit.with_sends(replace(scenario, script=before), ending_sooner)
            yield from _squeezed(best, replace(scenario, script=(*sooner.script, *lines)))


def _sooner(send: s.Send, by: int) -> s.Send:
    if send.max_tokens <= by or send.do == "close":
        return send
    drafts = tuple(replace(it, at=it.at - by) for it in send.drafts if it.at >= by)
    return replace(send, max_tokens=send.max_tokens - by, says=send.says[by:], drafts=drafts)


def plainer_requests(best: CaseResult) -> Candidates:
    scenario, sends = best.scenario, best.scenario.sends()
    for key, usual in s.OPTIONS.items():
        yield edit.with_sends(scenario, functools.partial(replace, **{key: usual}))
    for send in sends:
        changes = [{key: usual} for key, usual in s.OPTIONS.items() if getattr(send, key) != usual]
        if s.EOS_TOKEN_ID in send.says:
            changes.append({"says": (), "max_tokens": send.says.index(s.EOS_TOKEN_ID) + 1})
        for key in (sampling := send.sampling or {}):
            changes.append({"sampling": {k: it for k, it in sampling.items() if k != key} or None})
        for key in sampling.keys() & STOCK_SAMPLING:
            changes.append({"sampling": {**sampling, key: STOCK_SAMPLING[key].values[0]}})
        yield from (edit.with_action(scenario, send, replace(send, **it)) for it in changes)


def _with_prefixes(send: s.Send, change: Callable[[int], int]) -> s.Send:
    changed: dict[str, Any] = {key: change(getattr(send, key)) for key in _PREFIXES if getattr(send, key)}
    return replace(send, **changed)


def _scaled(scenario: s.Scenario, scale: Callable[[int], int]) -> s.Scenario:
    """Scale every length in tokens. A prompt that has to grow goes on with the next ids."""

    def change(send: s.Send) -> s.Send:
        if send.do == "close":
            return send
        length, most = max(scale(len(send.prompt)), 1), max(scale(send.max_tokens), 1)
        prompt = (*send.prompt, *range(send.prompt[-1] + 1, send.prompt[-1] + 1 + length - len(send.prompt)))[:length]
        return _with_prefixes(replace(send, prompt=prompt, max_tokens=most), at_least_a_block)

    def at_least_a_block(tokens: int) -> int:
        """Real connectors and budgets are never smaller, and a reader would wonder whether that is the cause."""
        return max(scale(tokens), min(tokens, _BLOCK))

    sizes = {key: at_least_a_block(scenario.setting(key)) for key in (LONGEST, BUDGET) if key in scenario.engine}
    scaled = edit.with_settings(edit.with_sends(scenario, change), **sizes)
    return edit.with_settings(scaled, **{SEQS: min(scaled.setting(SEQS), scaled.setting(BUDGET))})


def _without_a_start(scenario: s.Scenario, cut: int) -> s.Scenario:
    """Every prompt that can loses as many of its first tokens, so those that shared a prefix still do."""

    def change(send: s.Send) -> s.Send:
        if send.do != "submit" or len(send.prompt) <= cut or send.images:
            return send
        return _with_prefixes(replace(send, prompt=send.prompt[cut:]), lambda it: max(it - cut, min(it, _BLOCK)))

    return edit.with_sends(scenario, change)


def smaller_scale(best: CaseResult) -> Candidates:
    scenario, block = best.scenario, best.scenario.setting("block_size")
    tight = edit.with_settings(scenario, **{BUDGET: scenario.setting(BUDGET) - (BUDGET not in scenario.engine)})
    for scale in (lambda it: _half(it, block), lambda it: -(-it // 2)):
        yield from _squeezed(best, _scaled(scenario, scale))
        yield _scaled(tight, scale)
    blocks = max(len(it.prompt) for it in scenario.sends()) // block
    for cut in (block * (blocks >> shift) for shift in range(blocks.bit_length())):
        less = _without_a_start(scenario, cut)
        yield from _squeezed(best, less)
        yield from _squeezed(best, edit.with_settings(less, **{LONGEST: scenario.setting(LONGEST) - cut}))


def _capped(send: s.Send, most: int, less: int) -> s.Send:
    return replace(send, max_tokens=less, says=send.says[:less]) if send.max_tokens == most else send


def shorter_requests(best: CaseResult) -> Candidates:
    scenario, block = best.scenario, best.scenario.setting("block_size")
    for most in sorted({it.max_tokens for it in scenario.sends()}, reverse=True):
        for less in _less(most, block):
            yield edit.with_sends(scenario, functools.partial(_capped, most=most, less=less))
    changes: list[dict[str, Any]]
    for send in (it for it in scenario.sends() if it.do != "close"):
        changes = [{"max_tokens": it, "says": send.says[:it]} for it in _less(send.max_tokens, block)]
        changes += [{"prompt": send.prompt[:it]} for it in _less(len(send.prompt), block)]
        for change in changes:
            yield from _squeezed(best, edit.with_action(scenario, send, replace(send, **change)))
        changes = [{"says": send.says[:it]} for it in _less(len(send.says))]
        changes += [{"drafts": send.drafts[:it]} for it in _less(len(send.drafts))]
        for key in _PREFIXES:
            changes += [{key: it * block} for it in _less(-(-(getattr(send, key) or 0) // block), lowest=0)]
        for key in _NUMBERS:
            changes += [{key: it} for it in _less(getattr(send, key), lowest=0)]
        yield from (edit.with_action(scenario, send, replace(send, **it)) for it in changes)


def smaller_settings(best: CaseResult) -> Candidates:
    scenario, block = best.scenario, best.scenario.setting("block_size")
    for drafts in _less(edit.num_drafts(scenario)):
        drafter = {**scenario.engine["speculative_config"], "num_speculative_tokens": drafts}
        yield edit.with_settings(scenario, speculative_config=drafter)
    for key in (it for it in _SIZES if it in scenario.engine):
        in_tokens = key in (LONGEST, BUDGET)
        for value in _less(scenario.engine[key], block * in_tokens, _BLOCK if in_tokens else 1):
            yield with_pool(scenario, value) if key == POOL else edit.with_settings(scenario, **{key: value})
    for window in _less(scenario.model.sliding_window or 0, block):
        yield edit.with_model(scenario, sliding_window=window)


REDUCTIONS: tuple[Callable[[CaseResult], Candidates], ...] = (
    fewer_requests,
    fewer_ingredients,
    fewer_lines,
    plainer_settings,
    fewer_steps,
    plainer_requests,
    smaller_scale,
    shorter_requests,
    smaller_settings,
)
