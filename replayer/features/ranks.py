"""Generate and reduce what only data-parallel ranks have: pinned requests, late queues and collectives in a pause."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_trace.engine.replayed_code import OF_RANKS
from vllm_trace.replayer.features.base import Exercise, Feature
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import edits
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import all_of, no_actions, no_options, no_settings

_TWO_WAVES = """
{do="submit", id="a", prompt="100-119", max_tokens=3}, {do="submit", id="b", prompt="200-203", max_tokens=8},
{do="submit", id="c", prompt="300-303"}, {do="step", times=3}, {do="abort", id="c"},
{do="call", method="pause_scheduler", args=["keep", false]}, {do="drain"}, {do="call", method="resume_scheduler"},
{do="drain"}, {do="submit", id="d", prompt="400-403", max_tokens=2, rank=1},
"""
_SETTINGS = ("dp_sync_interval", "enable_prefill_hold")
_IN_STEP = all_of(
    no_options("rank"),
    lambda it: edits.with_actions(it, lambda line: replace(line, rank=None) if isinstance(line, s.Step) else line),
)


def _one_engine(scenario: s.Scenario) -> s.Scenario:
    if scenario.ranks == 1:
        return scenario
    only_theirs = no_actions(lambda it: isinstance(it, s.Hold | s.Collective | s.Wait))
    return replace(all_of(only_theirs, _IN_STEP, no_settings(s.RANKS, *_SETTINGS))(scenario), offline=False)


class DataParallel(Feature):
    name, is_on_request, files = "data-parallel", True, OF_RANKS
    classes = ("DPEngineCoreProc",)
    excludes = (
        *("frontend", "reused-ids", "connector", "offloading", "simple-offloading", "offloading-tiers"),
        *("mooncake-store", "lmcache", "multi-connector", "nixl", "nixl-push"),
    )
    brings = ("aborts", "tuning")
    exercise = Exercise("data-parallel ranks", _TWO_WAVES, (name,), ranks=2)
    ingredients = {
        "data parallelism": _one_engine,
        "more than two ranks": lambda it: edits.with_settings(it, **{s.RANKS: 2}) if it.ranks > 2 else it,
        "ranks with no coordinator": lambda it: replace(it, offline=False),
        "a collective in a pause": no_actions(lambda it: isinstance(it, s.Collective)),
    }

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {s.RANKS: rng.choice([2, 2, 2, 3])}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        return {"rank": rng.randrange(engine.ranks)} if rng.random() < 0.25 and not engine.offline else {}

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        return 2.5

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        if rng.random() < 0.1:
            return s.Wait(rng.choice([1, 6]))
        rank = rng.choice([None, *range(engine.ranks)])
        return s.Hold(tuple(it for it in s.QUEUES_OF_RANKS if rng.random() < 0.3), rank)

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        way = rng.random()
        if way < 0.1:
            return (s.Step(rng.randint(1, 3), rank=rng.randrange(2)),)
        if way < 0.2:  # to the end of a wave, or nearly, with no queue released
            return (s.Step(rng.choice([4, 8, 15, 16, 17, 31, 32, 33])),)
        if way < 0.35:
            mode = rng.choice(["keep", "keep", "abort", "wait"])
            pause = s.Utility(rng.choice([calls.PAUSE, calls.PAUSE, "pause_generation"]), (mode, rng.random() < 0.3))
            meanwhile = [*actions(), *[s.Collective()] * (rng.random() < 0.5), *actions()]
            waits: list[s.Line] = rng.choices([s.Drain(), s.Step(1), s.Step(2), s.Step(40)], k=2)
            return pause, waits[0], *meanwhile, waits[1], s.Utility(calls.RESUME)
        return ()

    def generate_ending(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> Sequence[s.Line]:
        """The next wave must start, whatever the last one has left in the coordinator, and a burst must be spread."""
        like = replace(submits[0], max_tokens=2, rank=None, resumable=False, sampling=None, says=(), drafts=())
        count = rng.choice([0, 1, 1, engine.ranks + 1])
        return [s.Drain(), *(replace(like, id=f"last{it}") for it in range(count))] if count else ()
