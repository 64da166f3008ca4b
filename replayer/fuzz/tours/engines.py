"""The engines of the tours, each named by a few words: features of `trace fuzz`, or variants of one."""

from collections.abc import Collection
from typing import Any

from vllm_trace.replayer.fuzz.generation import VOCABULARY
from vllm_trace.traces.scenario import edits
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.connectors import WORKERS

_TIGHT = 80
_SETTINGS: dict[str, dict[str, Any]] = {
    "async": {"async_scheduling": True},
    "drafts": {"speculative_config": {"method": "eagle", "num_speculative_tokens": 2}},
    "chunked": {"max_num_batched_tokens": 40},
    "unchunked": {"enable_chunked_prefill": False, "max_num_batched_tokens": _TIGHT, "max_model_len": _TIGHT},
    "tails": {"prefix_match_unit": 4},
    "retention": {"prefix_cache_retention_interval": 32},
    "tight-pool": {"max_model_len": _TIGHT},
    "workers": {WORKERS: 2},
    "lora": {"enable_lora": True, "max_loras": 2},
    "embeddings": {"enable_prompt_embeds": True},
    "connector": {"kv_transfer_config": {"kv_load_failure_policy": "recompute"}},
}
_PREFILLERS = {"fewer-to-prefill": {WORKERS: 1}, "more-to-prefill": {WORKERS: 4}}
_MODELS: dict[str, dict[str, Any]] = {
    "sliding-window": {"sliding_window": 18},  # a block, the token itself, and one more
    "small-blocks": {"window_block_size": 8},
    "mamba": {"mamba": True},
    "clock": {"worker_clock_ahead": 60},
}


def chosen(table: dict[str, dict[str, Any]], has: Collection[str]) -> dict[str, Any]:
    return {key: it for name in has for key, it in table.get(name, {}).items()}


def engine_with(title: str, has: Collection[str], **settings: Any) -> s.Scenario:
    engine = s.Scenario(
        f"{title} with {' '.join(has) or 'its defaults'}",
        (),
        engine=chosen(_SETTINGS, has) | settings,
        model=s.Model(VOCABULARY, **chosen(_MODELS, has)),
        prefiller=chosen(_PREFILLERS, has),
    )
    if "tight-pool" not in has:
        return engine
    return edits.with_settings(engine, num_gpu_blocks_override=edits.blocks_for(engine, _TIGHT) + 2)
