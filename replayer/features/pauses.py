"""Pausing and resuming the scheduler, and sleep mode."""

import random
from collections.abc import Callable, Sequence

from vllm_trace.replayer.features.base import Exercise, Feature
from vllm_trace.traces import calls
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import no_actions

_CALLS = (calls.PAUSE, calls.RESUME, "pause_generation", "sleep", "wake_up")


class Pauses(Feature):
    name, share = "pauses", 0.15
    exercise = Exercise(
        "a pause",
        """{do="submit", id="a", prompt="100-119", max_tokens=12}, {do="step", times=3},
        {do="call", method="pause_scheduler", args=["keep", false]}, {do="step", times=3},
        {do="call", method="resume_scheduler"},""",
        ("pause", "sleep"),
    )
    ingredients = {"a pause": no_actions(lambda it: isinstance(it, s.Utility) and it.method in _CALLS)}

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        if rng.random() >= 0.2:
            return ()
        pause = s.Utility(calls.PAUSE, (rng.choice(["keep", "keep", "abort", "wait"]), rng.random() < 0.3))
        return pause, *actions()[: rng.randint(0, 1)], s.Step(rng.randint(1, 3)), s.Utility(calls.RESUME)
