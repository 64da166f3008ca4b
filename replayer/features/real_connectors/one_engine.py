"""vLLM's own connectors that save KV and load it again. `engine/connectors/` runs them, and the checks judge them."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from vllm_trace.replayer.features.base import Exercise, Feature
from vllm_trace.replayer.features.real_connectors import prompts
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import no_actions

_TWICE = """{do="submit", id="a", prompt="100-170", max_tokens=8}, {do="drain"},
{do="call", method="reset_prefix_cache"}, {do="submit", id="b", prompt="100-170", max_tokens=8},"""


_FORGET = s.Drain(), s.Utility("reset_prefix_cache", (False,))


def exercise_of(connector: str, doing: str = "offloading") -> Exercise:
    return Exercise(f"{doing} with {connector}", _TWICE, (connector,), connector)


class RealConnector(Feature):
    connector: str
    is_a_connector, brings = True, ("shared-prefixes",)  # or nothing would ever be loaded
    excludes: tuple[str, ...] = ("connector", "pipeline")
    favours: ClassVar[Mapping[str, float]] = {
        "sliding-window": 0.15,
        "mamba": 0.2,
        "tight-pool": 0.2,
        "tuning": 0.3,
        "tensor-parallel": 0.2,
    }
    can_fail = False

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        policy = {"kv_load_failure_policy": rng.choice(["recompute", "fail"])} if self.can_fail else {}
        return {"kv_transfer_config": self.generate_config(rng) | policy}

    def generate_config(self, rng: random.Random) -> dict[str, Any]:
        extra = self._extra_config(rng)
        return {"kv_connector": self.connector, **({connectors.EXTRA_CONFIG: extra} if extra else {})}

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        return {}

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        return 2

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        if self.can_fail and rng.random() < 0.25:
            return s.Fail(rng.choice([None, *s.DIRECTIONS, s.LOOKUPS]))
        if rng.random() < 0.08:  # the connector's cache too
            return s.Utility("reset_prefix_cache", (rng.random() < 0.7, True))
        return s.Land(rng.choice([None, *s.DIRECTIONS]))

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        """Only what has left the GPU's cache is loaded."""
        return (*_FORGET, *actions()) if rng.random() < 0.15 else ()

    def generate_ending(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> Sequence[s.Line]:
        """A save goes wrong while it is in flight, and that shows only when it is loaded and read."""
        slow_saves, way = (s.Land(s.LOADS), s.Step(4)) * rng.choice([0, 1, 3]), rng.random()
        if way < 0.2:
            questions = prompts.about_one_document(rng, rng.choice(submits))
            return (*slow_saves, *(line for it in questions for line in (*_FORGET, it)))
        return (*slow_saves, *_FORGET, *prompts.asked_again(rng, submits)) if way < 0.75 else ()


def _capacity(rng: random.Random) -> dict[str, Any]:
    return {connectors.CAPACITY: rng.choice([64, 128, 256, 4096, 4096]) * connectors.TOKEN_BYTES}


class Offloading(RealConnector):
    name, share, connector = "offloading", 0.06, connectors.OFFLOADING
    files: tuple[str, ...] = ("/v1/offloading", "/kv_offload/cpu", "/kv_offload/base")
    exercise: Exercise | None = exercise_of(connector)
    ingredients = {
        "a copy that lands": no_actions(lambda it: isinstance(it, s.Land)),
        "a copy that fails": no_actions(lambda it: isinstance(it, s.Fail)),
    }

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        choices: list[dict[str, Any]] = [{}, {}, {"eviction_policy": "arc"}, {"block_size": 32}]
        saving: list[dict[str, Any]] = [{}, {"offload_prompt_only": False}] * 4
        saving += [{"store_threshold": 2}, {"store_trigger": "on_preemption"}]
        loading = {"sync_load_budget_bytes": rng.choice([32, 4096]) * connectors.TOKEN_BYTES}
        return _capacity(rng) | rng.choice(choices) | rng.choice(saving) | (loading if rng.random() < 0.15 else {})

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        if send.pooling or rng.random() >= 0.08:
            return {}
        limit = {rng.choice([connectors.MOST_TO_LOAD, connectors.MOST_TO_SAVE]): rng.choice([0, 16, 20, 32])}
        return {"sampling": {**(send.sampling or {}), "extra_args": {"kv_transfer_params": limit}}}


class Tiers(Offloading):
    name, share, can_fail, ingredients, exercise = "offloading-tiers", 0.02, True, {}, None
    files = ("/kv_offload/",)

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        capacity = {connectors.CAPACITY: rng.choice([64, 128, 256]) * connectors.TOKEN_BYTES}
        usual = {key: it for key, it in super()._extra_config(rng).items() if key not in connectors.SELECTIVE}
        return usual | capacity | {"spec_name": connectors.TIERING, connectors.TIERS: [{"type": "fs"}]}


class SimpleOffloading(RealConnector):
    name, share, connector = "simple-offloading", 0.03, connectors.SIMPLE_OFFLOADING
    files = ("/simple_cpu_offload", "/simple_kv_offload/")
    exercise = exercise_of(connector)

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        return _capacity(rng) | ({connectors.LAZY: True} if rng.random() < 0.3 else {})


class MooncakeStore(RealConnector):
    name, share, connector, can_fail = "mooncake-store", 0.03, connectors.MOONCAKE_STORE, True
    files = ("/mooncake/store/", "/mooncake_store/")
    exercise = exercise_of(connector, "a store")

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        return {key: True for key in ("save_decode_cache", "lookup_async") if rng.random() < 0.3}


class LmCache(RealConnector):
    name, share, connector, can_fail = "lmcache", 0.02, connectors.LMCACHE, True
    files = ("/lmcache_mp_",)
    excludes = (*RealConnector.excludes, "sliding-window", "mamba", "tensor-parallel")
    exercise = exercise_of(connector, "a store")


class MultiConnector(RealConnector):
    name, share, connector, can_fail = "multi-connector", 0.02, connectors.MULTI, True
    files = ("/multi_connector",)

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        children = [rng.choice([Offloading(), SimpleOffloading()]), MooncakeStore()]
        return {connectors.CHILDREN: [it.generate_config(rng) for it in rng.sample(children, 2)]}
