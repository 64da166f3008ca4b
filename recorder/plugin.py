"""Turn recording on in this process.

`trace record` gets here through a sitecustomize module. Where the package is installed beside vLLM, it is
also a general plugin, which does nothing unless VLLMTRACE_DIR is set.
"""

from __future__ import annotations

import atexit
import os
from pathlib import Path
from typing import Any

from vllm_trace.engine.seams import hook
from vllm_trace.recorder.notice import say
from vllm_trace.recorder.settings import DIRECTORY, read_settings

_registered = False


def register() -> None:
    global _registered
    if os.environ.get(DIRECTORY) and not _registered:
        _registered = True
        trace = Path(os.environ[DIRECTORY]).absolute()
        hook.on_engine_built(lambda core: record_engine(core, trace))
        hook.on_worker_class(lambda cls: _listen_to_workers(cls, trace))
        hook.on_ray_engines(lambda: say("engines that start as Ray actors are not recorded."))


def _listen_to_workers(process_class: Any, trace: Path) -> None:
    try:
        from vllm_trace.engine.seams.worker import tap_worker_processes

        tap_worker_processes(process_class, trace)
    except Exception as error:
        say(f"worker processes are not recorded: {type(error).__name__}: {error}. vLLM carries on.")


def record_engine(core: Any, trace: Path) -> None:
    try:
        # These import torch, which a process without an engine should not pay for.
        from vllm_trace.engine.seams.header import describe
        from vllm_trace.engine.seams.tap import Tap
        from vllm_trace.engine.seams.worker import WorkerNotes
        from vllm_trace.recorder.handover import Handover

        settings = read_settings(lambda complaint: say(f"{complaint} The safe value is used."))
        sink, notes = Handover(trace, settings.buffer), WorkerNotes(trace)
        tap = Tap(core, sink, lambda core: describe(core, notes.facts(core)), notes.cause_of)
        atexit.register(tap.log.end)
        if unrecorded := ", ".join(tap.header.get("unrecorded", ())):
            say(f"these parts of this vLLM are not recorded, so a replay may diverge where they act: {unrecorded}.")
    except Exception as error:
        say(f"this engine is not recorded: {type(error).__name__}: {error}. vLLM carries on.")
