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

# The sockets, threads and process around the engine, and the profiling of the device.
_OUTSIDE_IN_CORE = (
    "DPEngineCoreProc",
    "Actor",
    "socket",
    "handshake",
    "run_engine_core",
    "run_busy_loop",
    "_send_engine_dead",
    "_send_msg",
    "_make_ready_response",
    "_handle_request_",
    "_handle_mm_cache_miss",
    "_initialize_kv_caches",
)


def is_replayed(file: str, qualname: str = "") -> bool:
    """`file` is relative to the repository, as in vllm/v1/request.py."""
    if file == CORE:
        return not any(word in qualname for word in _OUTSIDE_IN_CORE)
    return file.startswith(_REPLAYED)


def fingerprint(source: Path) -> dict[str, str]:
    """A short hash of each file that a replay runs. `source` holds the `vllm` package."""
    files = {str(path.relative_to(source)): path for path in (source / "vllm/v1").rglob("*.py")}
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        for name, path in sorted(files.items())
        if is_replayed(name)
    }
