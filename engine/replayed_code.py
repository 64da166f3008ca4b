"""Which parts of vLLM's source a replay runs. The tap imports this, so it needs only the standard library."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

CORE = "vllm/v1/engine/core.py"

_REPLAYED = (
    "vllm/v1/core/",
    CORE,
    "vllm/v1/engine/__init__.py",
    "vllm/v1/kv_cache_interface.py",
    "vllm/v1/outputs.py",
    "vllm/v1/request.py",
    "vllm/v1/structured_output/__init__.py",
    "vllm/v1/structured_output/request.py",
)

_OUTSIDE_IN_CORE = (
    *("DPEngineCoreProc", "Actor", "run_engine_core", "run_busy_loop"),  # the process around the engine
    *("socket", "handshake", "_send_engine_dead", "_send_msg", "_make_ready_response"),  # its connections
    *("_handle_request_", "_handle_mm_cache_miss"),  # its input thread
    "_initialize_kv_caches",  # profiling the device
)


RUNNERS = {
    "V1": "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
    "V2": "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
}

_V2 = "vllm/v1/worker/gpu/"
_IN_RUNNER = {
    RUNNERS["V1"]: (
        *(f"vllm/v1/worker/{name}.py" for name in ("gpu_model_runner", "gpu_input_batch", "block_table")),
        *(f"vllm/v1/spec_decode/{name}.py" for name in ("eagle", "llm_base_proposer", "metadata", "utils")),
    ),
    RUNNERS["V2"]: (
        *(f"{_V2}{name}.py" for name in ("model_runner", "input_batch", "block_table", "states", "buffer_utils")),
        *(f"{_V2}{name}.py" for name in ("async_utils", "model_states/default", "spec_decode/utils")),
        f"{_V2}pool/pooling_runner.py",
    ),
}

# Whatever concerns weights, graphs, encoders, adapters, other ranks, the KV cache's memory or the models' choices.
_OUTSIDE_IN_RUNNER = re.compile(
    r"dummy|capture|profil|load_|weights|mm_|encoder|lora|eplb|rope|prompt_logprobs|nans|connector|_pp_|dcp|mamba"
    r"|cascade|allocate|reshape|zero|expert|shutdown|copy_and_expand|\.propose(_tree)?$|set_inputs|Runner\.sample$"
)

_KV = "vllm/distributed/kv_transfer/kv_connector/v1/"
_REACHING_OUT = (
    *(_KV + it for it in ("nixl", "mooncake/store", "mooncake_store", "lmcache_mp_")),
    "vllm/v1/kv_offload/",
)
_CONNECTORS = (
    *_REACHING_OUT,
    *(_KV + name for name in ("offloading", "simple_cpu_offload", "multi_connector", "ssm_conv")),
    "vllm/distributed/kv_transfer/kv_connector/utils.py",
    "vllm/v1/simple_kv_offload/",
)


def is_worker(file: str, qualname: str = "", runner: str | None = None) -> bool:
    """Whether a replay of this model runner, or of either, runs that code."""
    in_runner = any(file in files for name, files in _IN_RUNNER.items() if runner in (None, name))
    return in_runner and not _OUTSIDE_IN_RUNNER.search(qualname)


def is_connector(file: str) -> bool:
    """Whether that code belongs to one of the real KV connectors that a scenario can run."""
    return file.startswith(_CONNECTORS)


def reaches_out(file: str) -> bool:
    """Whether it belongs to one of them that has threads, sockets or a clock."""
    return file.startswith(_REACHING_OUT)


def is_replayed(file: str, qualname: str = "") -> bool:
    """Whether every replay runs that code. `file` is relative to the repository, as in vllm/v1/request.py."""
    if file == CORE:
        return not any(word in qualname for word in _OUTSIDE_IN_CORE)
    return file.startswith(_REPLAYED)


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def fingerprint(source: Path) -> dict[str, str]:
    """A short hash of each file that a replay runs. `source` holds the `vllm` package."""
    names = sorted(str(path.relative_to(source)) for path in (source / "vllm/v1").rglob("*.py"))
    return {name: short_hash((source / name).read_bytes()) for name in names if is_replayed(name) or is_worker(name)}


def config_fingerprint(source: Path) -> list[str]:
    """A recorded config can be restored as it is wherever this is the same."""
    paths = [*sorted(source.glob("vllm/config/*.py")), *source.glob("vllm/v1/kv_cache_interface.py")]
    return [short_hash(path.read_bytes()) for path in paths]
