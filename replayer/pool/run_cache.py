"""Keep a baseline's runs on disk. `git bisect run`, and each turn of edit-and-replay, need the same ones again.

A run is a function of the engine, the job, the input's bytes and this package's code, and is stored under their hash.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from vllm_trace.engine import interface as records
from vllm_trace.engine.process.package_copy import own_code
from vllm_trace.engine.provision import cache
from vllm_trace.engine.provision.dependencies import TORCH
from vllm_trace.replayer import grammars, results
from vllm_trace.replayer import protocol as jobs
from vllm_trace.replayer.drivers import model
from vllm_trace.replayer.drivers import simulated as guided
from vllm_trace.replayer.observers import behaviour as behaviour
from vllm_trace.replayer.observers import checksums as parting
from vllm_trace.replayer.observers import plan, race, transcript
from vllm_trace.replayer.pool.codec import Codec
from vllm_trace.replayer.protocol import Job, Recording, Run
from vllm_trace.replayer.state import run_state as state
from vllm_trace.traces import events, raised
from vllm_trace.traces.format import layout
from vllm_trace.traces.limits import STEP_SECONDS
from vllm_trace.traces.scenario import schema as scenario
from vllm_trace.traces.scenario import workload

_MOST_BYTES = 200 * 2**20
_CODEC = Codec(
    state,
    behaviour,
    events,
    grammars,
    guided,
    jobs,
    layout,
    model,
    parting,
    plan,
    race,
    raised,
    records,
    results,
    scenario,
    transcript,
    workload,
)


def remembered(engine: str, job: Job, compute: Callable[[], Run]) -> Run:
    path = cache.root() / cache.BASELINES / _key(engine, job)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        stored: Run = _CODEC.unpack(path.read_bytes())
        path.touch()
        return stored
    run = compute()
    with contextlib.suppress(OSError):  # a cache that is only read works too
        path.parent.mkdir(mode=0o700, exist_ok=True)  # a run holds its trace's tokens
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(_CODEC.pack(run))
        draft.replace(path)
        _prune(path.parent)
    return run


def _key(engine: str, job: Job) -> str:
    digest = hashlib.sha256(_CODEC.pack([own_code(), engine, TORCH, os.environ.get(STEP_SECONDS), job]))
    if isinstance(job.input, Recording):
        trace = Path(job.input.path)
        for file in [trace] if trace.is_file() else sorted(trace.rglob("*")):
            with contextlib.suppress(OSError), file.open("rb") as data:
                digest.update(os.fsencode(file) + hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()


def _prune(folder: Path) -> None:
    total = 0
    for stat, path in sorted(((it.stat(), it) for it in folder.iterdir()), key=lambda it: -it[0].st_mtime):
        total += stat.st_size
        if total > _MOST_BYTES:
            path.unlink()
