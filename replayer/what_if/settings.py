"""Read `--set KEY=VALUE`, and put the settings in place of a recorded engine's."""

import contextlib
import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from vllm_trace.engine.interface import Setup
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.limits import excessive_setting

_SIZES_THE_POOL = (
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "kv_cache_dtype", "tensor_parallel_size", "quantization"),
    *("dtype", "cpu_offload_gb"),
)
_ALWAYS_SET = ("block_size", "num_gpu_blocks_override", "max_model_len", "enable_prefix_caching")
_NEEDS_ANSWERS = ("kv_transfer_config", "kv_offloading_size", "kv_offloading_backend", "runner")


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """A key may be written as vLLM's flag. A value is JSON or TOML, or else a word."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, sign, value = (it.strip() for it in pair.partition("="))
        if not (key := key.lstrip("-").replace("-", "_")) or not sign or not value:
            raise InputError(f"--set {pair}: write it as KEY=VALUE, as in max_num_seqs=64.")
        if settings.setdefault(key, parsed := _value(value)) != parsed:
            raise InputError(f"--set gives {key} two values. Drop one.")
    if excess := excessive_setting(settings):
        raise InputError(f"--set: {excess}.")
    return settings


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
    with contextlib.suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    return text


def require_a_prediction(settings: Mapping[str, Any]) -> None:
    """Refuse a setting whose main effect a replay would leave out."""
    for key in settings:
        if key in _SIZES_THE_POOL:
            raise InputError(
                f"--set {key}: only a device knows how many KV blocks that gives. Set num_gpu_blocks_override."
            )
        if key in _NEEDS_ANSWERS:
            raise InputError(f"--set {key}: the recording doesn't say what that would answer. Try it in a scenario.")


def with_settings(setup: Setup, settings: Mapping[str, Any]) -> Setup:
    """Under another block size, the pool keeps its number of tokens. None gives a setting its default."""
    old, size = setup.settings, settings.get("block_size")
    if isinstance(size, int) and size > 0 and size != old["block_size"]:
        layers = tuple(
            it._replace(block_size=size) if it.block_size == old["block_size"] else it for it in setup.layers
        )
        blocks = (old["num_gpu_blocks_override"] - 1) * old["block_size"] // size + 1
        setup = replace(setup, layers=layers, settings={**old, "num_gpu_blocks_override": blocks})
    tuning = {key: it for key, it in setup.tuning.items() if key not in settings}
    own = {key: it for key, it in {**setup.settings, **settings}.items() if it is not None}
    return replace(setup, settings={key: old[key] for key in _ALWAYS_SET} | own, tuning=tuning)
