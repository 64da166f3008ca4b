"""Turn recording on in this process.

`trace record` gets here through a sitecustomize module. Where the package is installed beside vLLM, it is
also a general plugin, which does nothing unless VLLMTRACE_DIR is set.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_trace.engine.tap import hook
from vllm_trace.recorder.notice import say
from vllm_trace.recorder.ray_actors import carry_into_actors
from vllm_trace.recorder.settings import CREATOR, DIRECTORY, read_settings

_registered = False


def register() -> None:
    global _registered
    if os.environ.get(DIRECTORY) and not _registered:
        _registered = True
        trace = Path(os.environ[DIRECTORY]).absolute()
        hook.on_engine_built(lambda core: record_engine(core, trace))
        hook.on_output_processor_built(lambda processor: _record_clients(processor, trace))
        creator = _Creator(os.environ.pop(CREATOR, ""))
        hook.on_worker_class(lambda cls: _listen_to_workers(cls, trace, creator))
        hook.on_ray_actor_class(_without_harm("Ray actors are")(lambda cls: carry_into_actors(cls, trace)))


class _Creator:
    """The process that asked for this one, which for a worker is its engine."""

    def __init__(self, of_an_actor: str) -> None:
        self._host, _, self._pid = of_an_actor.rpartition(" ")
        self._actor_pid = os.getpid()

    def local_pid(self) -> int | None:
        """None if it runs on another host. A process that an actor has forked is no actor."""
        if not self._pid or os.getpid() != self._actor_pid:
            return os.getppid()
        return int(self._pid) if self._host == socket.gethostname() else None


@contextlib.contextmanager
def _without_harm(what_is_lost: str) -> Iterator[None]:
    """A failure of the recorder is logged, and never reaches the server."""
    try:
        yield
    except Exception as error:
        say(f"{what_is_lost} not recorded: {type(error).__name__}: {error}. vLLM carries on.")


@_without_harm("worker processes are")
def _listen_to_workers(process_class: Any, trace: Path, creator: _Creator) -> None:
    from vllm_trace.engine.tap.worker import tap_worker_processes

    tap_worker_processes(process_class, trace, creator.local_pid)


@_without_harm("the frontend is")
def _record_clients(output_processor: Any, trace: Path) -> None:
    from vllm_trace.engine.tap.clients import ClientsTap
    from vllm_trace.recorder.frontend_notes import Sender

    if not read_settings(lambda complaint: None).redact:
        ClientsTap(output_processor, Sender(trace).send)


@_without_harm("this engine is")
def record_engine(core: Any, trace: Path) -> None:
    # These import torch, which a process without an engine should not pay for.
    from vllm_trace.engine.features import FEATURES
    from vllm_trace.engine.header import describe
    from vllm_trace.engine.tap.core import Tap
    from vllm_trace.engine.tap.worker import WorkerNotes
    from vllm_trace.recorder.handover import Handover

    settings = read_settings(lambda complaint: say(f"{complaint} The safe value is used."))
    sink, notes = Handover(trace, settings.buffer), WorkerNotes(trace)
    tap = Tap(core, sink, FEATURES, lambda core: describe(core, notes.facts(core)), notes.cause_of)
    atexit.register(tap.log.end)
    atexit.register(notes.discard)
    if unrecorded := ", ".join(tap.header.get("unrecorded", ())):
        say(f"these parts of this vLLM are not recorded, so a replay may diverge where they act: {unrecorded}.")
