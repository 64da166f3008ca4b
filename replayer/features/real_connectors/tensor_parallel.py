"""Tensor parallelism. It matters only to a real KV connector, which then has a side in each worker."""

import random
from dataclasses import replace

from vllm_trace.replayer.features.base import Feature
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.connectors import WORKERS, has_two_engines
from vllm_trace.traces.scenario.removers import all_of, no_settings


def _evenly(scenario: s.Scenario) -> s.Scenario:
    return replace(scenario, prefiller={key: it for key, it in scenario.prefiller.items() if key != WORKERS})


class TensorParallel(Feature):
    name, is_on_request = "tensor-parallel", True
    brings = ("offloading", "simple-offloading", "mooncake-store", "nixl", "nixl-push")
    excludes = ("lmcache",)
    ingredients = {
        "tensor parallelism": all_of(no_settings(WORKERS), _evenly),
        "engines with unequal numbers of workers": _evenly,
    }

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {WORKERS: 2}

    def generate_prefiller(self, rng: random.Random, engine: s.Scenario) -> ev.Fields:
        may_differ = has_two_engines(engine) and not engine.model.mamba
        return {WORKERS: rng.choice([1, 4])} if may_differ and rng.random() < 0.6 else {}
