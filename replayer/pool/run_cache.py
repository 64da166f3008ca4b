"""Keep a baseline's runs on disk. `git bisect run`, and each round of editing a patch, need the same ones again.

A run is a function of the engine, the job, the input's bytes and this package's code. It is stored as msgpack.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from vllm_trace.engine.process.package_copy import package_digest
from vllm_trace.engine.provision import cache
from vllm_trace.engine.provision.dependencies import TORCH
from vllm_trace.replayer.protocol import Job, Recording, Run
from vllm_trace.traces.limits import STEP_SECONDS

_FILE = "run.msgpack"
_NOT_STORABLE = (TypeError, ValueError, OverflowError, msgspec.MsgspecError)


def cached_run(engine: str, job: Job, compute: Callable[[], Run]) -> Run:
    try:
        key = _key(engine, job)
    except _NOT_STORABLE:
        return compute()
    if entry := cache.derived(cache.BASELINES, key):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode((entry / _FILE).read_bytes(), type=Run)
        with contextlib.suppress(OSError):
            cache.remove(entry)
    run = compute()
    with contextlib.suppress(*_NOT_STORABLE):
        data = msgspec.msgpack.encode(run)
        if msgspec.msgpack.decode(data, type=Run) == run:  # an untyped field may hold what msgpack would change
            cache.derived(cache.BASELINES, key, lambda entry: _write(entry, data))
            cache.prune(cache.BASELINES)
    return run


def _write(entry: Path, data: bytes) -> None:
    entry.mkdir()
    (entry / _FILE).write_bytes(data)


def _key(engine: str, job: Job) -> bytes:
    key: bytes = msgspec.msgpack.encode([package_digest(), engine, TORCH, os.environ.get(STEP_SECONDS), job])
    if isinstance(job.input, Recording):
        trace = Path(job.input.path)
        digest = hashlib.sha256()
        for file in [trace] if trace.is_file() else sorted(trace.rglob("*")):
            with contextlib.suppress(OSError), file.open("rb") as data:
                digest.update(os.fsencode(file) + hashlib.file_digest(data, "sha256").digest())
        key += digest.digest()
    return key
