"""vLLM's own connectors that offload KV to the CPU. `engine/connectors/` runs them, and the usual checks judge them."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from vllm_trace.replayer.features.base import Exercise, Feature
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import no_actions


def _exercise(connector: str) -> Exercise:
    script = """{do="submit", id="a", prompt="100-170", max_tokens=8}, {do="drain"},
    {do="call", method="reset_prefix_cache"}, {do="submit", id="b", prompt="100-170", max_tokens=8},"""
    return Exercise(f"offloading with {connector}", script, (connector,), connector)


class _Offloading(Feature):
    connector: str

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        tokens = rng.choice([64, 128, 256, 4096, 4096])
        extra = {connectors.CAPACITY: tokens * connectors.TOKEN_BYTES, **self._extra_config(rng)}
        return {"kv_transfer_config": {"kv_connector": self.connector, connectors.EXTRA_CONFIG: extra}}

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        raise NotImplementedError

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        return 2

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        return s.Land(rng.choice([None, *s.DIRECTIONS]))

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        """Only what has left the GPU's cache is loaded."""
        return (s.Drain(), s.Utility("reset_prefix_cache", (False,)), *actions()) if rng.random() < 0.25 else ()


class Offloading(_Offloading):
    name, share, connector = "offloading", 0.07, connectors.OFFLOADING
    exercise = _exercise(connector)
    ingredients = {"a copy that lands": no_actions(lambda it: isinstance(it, s.Land))}

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        choices: list[dict[str, Any]] = [{}, {}, {"eviction_policy": "arc"}, {"block_size": 32}]
        return rng.choice(choices) | rng.choice([{}, {"offload_prompt_only": False}])


class SimpleOffloading(_Offloading):
    name, share, connector = "simple-offloading", 0.04, connectors.SIMPLE_OFFLOADING
    exercise = _exercise(connector)

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        return {"lazy_offload": True} if rng.random() < 0.3 else {}
