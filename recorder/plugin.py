"""Turn recording on in this process.

`trace record` gets here through a sitecustomize module. Where the package is installed beside vLLM, it is
also a general plugin, which does nothing unless VLLMTRACE_DIR is set.
"""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from vllm_trace.engine.seams import hook
from vllm_trace.recorder.notice import say

DIRECTORY = "VLLMTRACE_DIR"
PACKED_BY_PARENT = "VLLMTRACE_PACKED_BY_PARENT"

_registered = False


def register() -> None:
    global _registered
    if os.environ.get(DIRECTORY) and not _registered:
        _registered = True
        trace = Path(os.environ[DIRECTORY]).absolute()
        hook.on_engine_built(lambda core: _record(core, trace))
        hook.on_worker_class(lambda cls: _listen_to_workers(cls, trace))
        hook.on_ray_engines(lambda: say("engines that start as Ray actors are not recorded."))


def _listen_to_workers(process_class: Any, trace: Path) -> None:
    try:
        from vllm_trace.engine.seams.worker import tap_worker_processes

        tap_worker_processes(process_class, trace)
    except Exception as error:
        say(f"worker processes are not recorded: {type(error).__name__}: {error}. vLLM carries on.")


def _record(core: Any, trace: Path) -> None:
    try:
        # These import torch, which a process without an engine should not pay for.
        from vllm_trace.engine.seams.header import describe
        from vllm_trace.engine.seams.tap import Tap
        from vllm_trace.engine.seams.worker import WorkerNotes
        from vllm_trace.recorder.spool import Spool

        spool = Spool(trace)
        say(f"recording the engine of process {os.getpid()} to {spool.folder}")
        notes = WorkerNotes(trace)
        atexit.register(Tap(core, spool, lambda core: describe(core, notes.facts(core)), notes.cause_of).log.end)
    except Exception as error:
        say(f"this engine is not recorded: {type(error).__name__}: {error}. vLLM carries on.")
        return
    if not os.environ.get(PACKED_BY_PARENT):
        _start_packer(spool.folder)


def _start_packer(stream: Path) -> None:
    try:
        subprocess.Popen(
            [sys.executable, "-m", "vllm_trace.recorder.packer", str(stream)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            start_new_session=True,
        )
    except OSError as error:
        say(f"no packer could be started ({error}). The trace stays readable, but is not compressed.")
