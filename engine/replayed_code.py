"""Which parts of vLLM's source a replay runs. The tap imports this, so it needs only the standard library."""

from __future__ import annotations

import hashlib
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
# A recorded exception's place is its innermost frame in these, so adding one would move the places of older traces.
_IN_RUNNER = (
    *(f"vllm/v1/worker/{name}.py" for name in ("gpu_model_runner", "gpu_input_batch", "block_table")),
    *(f"vllm/v1/spec_decode/{name}.py" for name in ("eagle", "llm_base_proposer", "metadata", "utils")),
    *(f"{_V2}{name}.py" for name in ("model_runner", "input_batch", "block_table", "states", "buffer_utils")),
    *(f"{_V2}{name}.py" for name in ("async_utils", "model_states/default", "spec_decode/utils")),
    f"{_V2}pool/pooling_runner.py",
)
_CALLED_BY_THE_RUNNER = (
    *(_V2 + it for it in ("mm/", "model_states/", "pp_utils", "lora_utils", "cudagraph_utils")),
    *(f"vllm/v1/attention/backends/{it}" for it in ("mamba_attn", "mamba2_attn", "gdn_attn")),
    *("vllm/v1/worker/mamba_utils", "vllm/v1/spec_decode/ngram_proposer_gpu"),
)

_KV = "vllm/distributed/kv_transfer/kv_connector/v1/"
_REACHING_OUT = (
    *(_KV + it for it in ("nixl", "offloading", "mooncake/store", "mooncake_store", "lmcache_mp_")),
    "vllm/v1/kv_offload/",
)
_CONNECTORS = (
    *_REACHING_OUT,
    *(_KV + name for name in ("simple_cpu_offload", "multi_connector", "ssm_conv")),
    "vllm/distributed/kv_transfer/kv_connector/utils.py",
    "vllm/v1/simple_kv_offload/",
)
FRONTEND = (
    *(f"vllm/v1/engine/{it}.py" for it in ("async_llm", "input_processor", "output_processor", "detokenizer")),
    *(f"vllm/v1/engine/{it}.py" for it in ("logprobs", "parallel_sampling")),
    *("vllm/outputs.py", "vllm/v1/metrics/stats.py", "vllm/v1/metrics/loggers.py"),
)
"""What a scenario with `frontend = true` runs besides the core."""
OF_RANKS = ("vllm/v1/engine/coordinator.py", "vllm/v1/engine/core_client.py", "vllm/v1/core/sched/dp_prefill_hold.py")
"""What a scenario with data-parallel ranks runs besides the core, and besides its `DPEngineCoreProc`."""


def is_worker(file: str) -> bool:
    """Whether that is one of the model runners' own files."""
    return file in _IN_RUNNER


def needs_a_runner(file: str) -> bool:
    """Whether that code runs only in a replay with the worker, if at all."""
    is_of_a_runner = is_worker(file) or file.startswith((*_CALLED_BY_THE_RUNNER, "vllm/v1/worker/", "vllm/v1/sample/"))
    return is_of_a_runner and "connector" not in file


def is_of_the_v2_runner(file: str) -> bool:
    return file.startswith(_V2)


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
    return {name: short_hash((source / name).read_bytes()) for name in names if is_fingerprinted(name)}


def is_fingerprinted(file: str) -> bool:
    return is_replayed(file) or is_worker(file) or file.startswith(_CALLED_BY_THE_RUNNER)


def modified_files(recorded: dict[str, str], own: dict[str, str]) -> tuple[str, ...]:
    """Where two fingerprints differ. An older trace has none of the files that the runner calls."""
    names = {**recorded, **{name: it for name, it in own.items() if is_replayed(name) or is_worker(name)}}
    return tuple(it for it in names if recorded.get(it) != own.get(it))


def config_fingerprint(source: Path) -> list[str]:
    """A recorded config can be restored as it is wherever this is the same."""
    paths = [*sorted(source.glob("vllm/config/*.py")), *source.glob("vllm/v1/kv_cache_interface.py")]
    return [short_hash(path.read_bytes()) for path in paths]
