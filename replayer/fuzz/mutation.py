"""Vary a scenario: the same actions at other times, slightly different actions, or an engine with tighter limits."""

import random
from collections.abc import Collection
from dataclasses import replace

from vllm_trace.replayer.fuzz.generation import CaseGenerator
from vllm_trace.traces.scenario import edits as edit
from vllm_trace.traces.scenario import schema as s

_MOST_ACTIONS = 24
_UNROLLED = 12
"""Of a long wait, so many turns at each end can have actions put between them."""


def moved_in_time(scenario: s.Scenario, rng: random.Random) -> s.Scenario:
    """One action comes a few turns sooner or later, or during one; or all from there on do; or a batch is early."""
    lines = _unrolled(scenario.script)
    actions = [place for place, it in enumerate(lines) if not isinstance(it, s.Step) or it.during]
    place, way = rng.choice(actions), rng.random()
    line = lines[place]
    if way < 0.2:
        lines[place:place] = [s.Step()] * rng.choice([1, 1, 2, 3])
    elif way < 0.4 and (steps := [n for n, it in enumerate(lines) if isinstance(it, s.Step)]):
        step = lines[place := min(steps, key=lambda it: abs(it - place + rng.uniform(-2, 2)))]
        assert isinstance(step, s.Step)
        lines[place : place + 1] = step.during if way < 0.32 else [replace(step, ready=not step.ready)]
    elif isinstance(line, s.Drain):
        lines[place] = s.Step(rng.randint(1, _UNROLLED))
    else:
        if isinstance(line, s.Step):
            lines[place], line = replace(line, during=line.during[:-1]), line.during[-1]
        else:
            del lines[place]
        place = max(place + rng.choice([-3, -2, -1, -1, 0, 1, 1, 2, 3]), 0)
        lines += [s.Step()] * (place + 1 - len(lines))
        if isinstance(step := lines[place], s.Step) and isinstance(line, s.Arriving) and rng.random() < 0.4:
            lines[place] = replace(step, during=(*step.during, line))
        else:
            lines.insert(place, line)
    return replace(scenario, script=tuple(lines))


def _unrolled(script: tuple[s.Line, ...]) -> list[s.Line]:
    lines: list[s.Line] = []
    for line in script:
        if not isinstance(line, s.Step):
            lines.append(line)
            continue
        turn, rest = s.Step(ready=line.ready, on=line.on), line.times - 1
        middle = [replace(turn, times=rest - 2 * _UNROLLED)] * (rest > 2 * _UNROLLED)
        lines += [replace(line, times=1), *[turn] * min(rest, _UNROLLED), *middle]
        lines += [turn] * min(max(rest - _UNROLLED, 0), _UNROLLED)
    return lines


def tightened(
    scenario: s.Scenario, generator: CaseGenerator, rng: random.Random, allowed: Collection[str]
) -> CaseGenerator:
    """For an engine with a limit that the scenario just meets. Few engines that are made up blindly have one."""
    longest, slack = max(len(it.prompt) for it in scenario.sends()), edit.num_drafts(scenario) + 2
    limits = {
        "tight-length": {"max_model_len": longest + rng.randint(1, slack)},
        "tight-budget": {"max_num_batched_tokens": max(longest + rng.randint(-slack, 1), 8), "max_num_seqs": 8},
    }
    feature = rng.choice(["tight-length", "tight-length", "tight-budget"])
    tight = CaseGenerator(rng, {*generator.features, feature}, edit.with_settings(generator.engine, **limits[feature]))
    is_possible = feature in allowed and generator.engine.setting("enable_chunked_prefill")
    return tight if is_possible and tight.allows(replace(tight.engine, script=scenario.script)) else generator


def varied(parent: s.Scenario, generator: CaseGenerator, rng: random.Random) -> s.Scenario:
    """With a few changes that the generator allows."""
    child = parent
    for _ in range(rng.choice([1, 2, 2, 3, 4])):
        if generator.allows(changed := mutated(child, generator, rng)):
            child = changed
    return child


def mutated(scenario: s.Scenario, generator: CaseGenerator, rng: random.Random) -> s.Scenario:
    way, script, actions = rng.random(), scenario.script, scenario.actions()
    if way < 0.25:
        return moved_in_time(scenario, rng)
    if way < 0.6 and len(actions) < _MOST_ACTIONS:
        place = rng.choice([len(script), rng.randint(1, len(script))])
        lines = generator.lines(replace(scenario, script=script[:place]))
        return replace(scenario, script=(*script[:place], *lines, *script[place:]))
    if way < 0.7 and len(scenario.sends()) > 1:
        return edit.with_action(scenario, rng.choice(actions[1:]), None)
    send = rng.choice([it for it in scenario.sends() if it.do != "close"])
    length, most = len(send.prompt), send.max_tokens
    if way < 0.85:
        length = rng.choice([generator.length(), length - 1, length + 1])
    else:
        most = rng.choice([generator.max_tokens(length), most - 1, most + 1])
    prompt = tuple(range(send.prompt[0], send.prompt[0] + max(length, 1)))
    follows_its_text = send.says[:1] == (send.prompt[-1] + 1,)
    says = tuple(range(prompt[-1] + 1, prompt[-1] + 1 + max(most, 1))) if follows_its_text else send.says
    changed = edit.with_action(scenario, send, replace(send, prompt=prompt, says=says))
    if rng.random() < 0.5:  # those that repeated its prompt still do
        changed = edit.with_sends(changed, lambda it: replace(it, prompt=prompt) if it.prompt == send.prompt else it)
    # The turns of a session that had one max_tokens keep one.
    same = (send.id, send.max_tokens)
    return edit.with_sends(
        changed, lambda it: replace(it, max_tokens=max(most, 1)) if (it.id, it.max_tokens) == same else it
    )
