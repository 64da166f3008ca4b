"""Pipeline parallelism. The worker then has a model runner for each stage, and every rule on it holds for each."""

import random

from vllm_trace.replayer.features.base import Feature
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.removers import no_settings


class Pipeline(Feature):
    name, share = "pipeline", 0.08
    files = ("pp_utils", "pp_transport")
    ingredients = {"pipeline parallelism": no_settings("pipeline_parallel_size")}

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {"pipeline_parallel_size": rng.choice([2, 2, 3])}
