"""The scheduler's less usual settings. Each has code of its own, which no other case runs."""

import random
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.base import Feature
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import with_settings
from vllm_trace.traces.scenario.removers import no_settings

LOADS = Rule("bounds", "No more asynchronous KV loads start in a step, or are under way, than their limits allow")

SETTINGS: dict[str, tuple[list[Any], Callable[[s.Scenario], object]]] = {
    "max_num_active_seqs": ([1], bool),
    "max_num_scheduled_tokens": ([12], lambda it: "max_num_batched_tokens" not in it.engine),
    "max_num_inflight_kv_loads": ([1, 2], lambda it: it.needs_connector),
    "max_async_kv_loads_per_step": ([1], lambda it: it.needs_connector),
    "long_prefill_token_threshold_adaptive": ([True], lambda it: it.setting("long_prefill_token_threshold")),
    "pp_microbatch_min_tokens": ([0, 4], lambda it: it.setting("pipeline_parallel_size")),
    "scheduler_reserve_full_isl": ([False], bool),
    "watermark": ([0.3], bool),
    "prefill_schedule_interval": ([2], lambda it: it.ranks == 2),
    "dp_sync_interval": ([1, 2, 4], lambda it: it.ranks > 1),
    "enable_prefill_hold": ([True], lambda it: it.ranks > 2 and not it.setting("pipeline_parallel_size")),
    "cache_aware_admission_window": ([3], bool),
    "async_scheduling_depth": ([3], lambda it: it.setting("async_scheduling")),
    "prefix_match_unit": ([4, 8], lambda it: it.model.mamba and not it.model.sliding_window),
    "prefix_cache_retention_interval": ([32, 64], lambda it: it.model.sliding_window and not it.model.mamba),
    "enable_mamba_shared_prefix_checkpoint": ([True], lambda it: it.model.mamba),
    "prefix_caching_hash_algo": (["sha256_cbor"], bool),
}
"""The values to try, and the engines that the setting bears on."""


def tuned(engine: s.Scenario, rng: random.Random, lacking: Collection[str]) -> s.Scenario:
    """`lacking` are the settings that this vLLM doesn't have."""
    fitting = {name: values for name, (values, fits) in SETTINGS.items() if name not in lacking and fits(engine)}
    # A setting that bears on few engines has few chances to come up.
    chosen = [name for name in fitting if rng.random() < (0.2 if SETTINGS[name][1] is bool else 0.7)]
    return with_settings(engine, **{name: rng.choice(fitting[name]) for name in chosen})


class _LoadLimits(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._at_once, self._in_a_step = map(
            state.probe.setting, ("max_num_inflight_kv_loads", "max_async_kv_loads_per_step")
        )

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction == "load" and transfer.asynchronous and (self._at_once or self._in_a_step):
            steps = Counter(it.step for it in self.state.transfers.pending.values() if it.direction == "load")
            for count, limit in ((steps.total(), self._at_once), (steps[transfer.step], self._in_a_step)):
                if limit and count > limit:
                    self.state.report(LOADS, transfer.life.request_id, f"its load makes {count}, limit {limit}")


class Tuning(Feature):
    name, share = "tuning", 0.4
    observers = (_LoadLimits,)
    ingredients = {f"the setting {name}": no_settings(name) for name in SETTINGS}
