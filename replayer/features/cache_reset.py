"""Resetting the prefix cache, which can preempt every running request."""

import random
from collections.abc import Sequence

from vllm_trace.replayer.features.base import Exercise, Feature
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import no_actions


class CacheReset(Feature):
    name, share = "resets", 0.1
    exercise = Exercise(
        "a cache reset",
        """{do="submit", id="a", prompt="100-119", max_tokens=12}, {do="step", times=3},
        {do="drain"}, {do="call", method="reset_prefix_cache"},""",
        ("reset_prefix_cache",),
    )
    ingredients = {"a cache reset": no_actions(lambda it: isinstance(it, s.Utility) and it.method.startswith("reset_"))}

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        return 1

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        return s.Utility("reset_prefix_cache", (rng.random() < 0.7,))
