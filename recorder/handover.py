"""Hand a live engine's events to the packer, the process that stores them, through shared memory, and keep it alive.

All that may block, from creating the stream's folder to starting a process, happens on a thread that sleeps for as
long as the packer lives.
"""

import contextlib
import fcntl
import importlib.util
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vllm_trace
from vllm_trace.engine.process.spawn import command_of, start_detached
from vllm_trace.engine.tap.unpack import Full
from vllm_trace.recorder import settings
from vllm_trace.recorder.notice import Notices, say
from vllm_trace.recorder.ring import Ring
from vllm_trace.traces.format import layout

_START_SECONDS, _DRAIN_SECONDS, _LONGEST_PAUSE = 5.0, 3.0, 60.0


class Handover:
    def __init__(self, trace: Path, buffer: int) -> None:
        self._ring, self._notices = Ring.create(buffer), Notices(trace)
        self.flags = self._ring.flags
        self.write: Callable[[bytes], None] = self._ring.write
        self._packer_socket: socket.socket | None = None
        self._lock: int | None = None
        self._is_open = True
        self._checkpoints = 0
        os.register_at_fork(after_in_child=self._disown)
        started = threading.Event()
        threading.Thread(target=self._supervise, args=(trace, started), name="vllm-trace", daemon=True).start()
        if not started.wait(_START_SECONDS):
            self._notices.once("start", "the disk does not answer. vLLM carries on, and is recorded once it does.")

    @property
    def backlog(self) -> int:
        """The bytes that are not yet stored."""
        return self._ring.head - self._ring.tail

    def write_last(self, frame: bytes) -> None:
        with contextlib.suppress(Full):
            self._ring.write(frame, 0)

    def report(self, problem: str, *, is_a_gap: bool = True) -> None:
        self._notices.once(problem[:40], f"{problem}.{' The trace has a gap.' if is_a_gap else ''} vLLM carries on.")

    def took_checkpoint(self, step: int, seconds: float) -> None:
        self._checkpoints += 1
        if self._checkpoints.bit_count() == 1 or self._checkpoints < 10:
            how_often = f" That has happened {self._checkpoints} times." if self._checkpoints > 1 else ""
            say(
                f"{self._notices.subject}: the engine was stopped for {seconds * 1000:.0f} ms, to take a checkpoint "
                f"after step {step} that the follower did not.{how_often}"
            )

    def close(self) -> None:
        """Give the packer a moment to store the rest, since in a container it dies with the engine."""
        was_open, self._is_open = self._is_open, False
        deadline = time.monotonic() + _DRAIN_SECONDS
        while was_open and self.backlog and time.monotonic() < deadline:
            time.sleep(0.005)
        if was_open and self._packer_socket is not None:
            with contextlib.suppress(OSError):
                self._packer_socket.shutdown(socket.SHUT_RDWR)
        self._disown()

    def _disown(self) -> None:
        """Let go of the stream. A forked child does so too: it must neither write to it nor keep it looking alive."""
        self._is_open = False
        self._ring.disown()
        lifeline, lock, self._packer_socket, self._lock = self._packer_socket, self._lock, None, None
        with contextlib.suppress(OSError):
            if lifeline is not None:
                lifeline.close()
            if lock is not None:
                os.close(lock)

    def _supervise(self, trace: Path, started: threading.Event) -> None:
        stream, pause, is_first = None, 0.05, True
        while self._is_open:
            began = time.monotonic()
            try:
                stream = stream or self._claim(trace)
                lifeline = self._start_packer(stream, is_first)
                is_first = False
                started.set()
                lifeline.recv(1)  # until either side lets go
                if self._is_open:
                    self._notices.once("packer", "the packer has died, and is started again.")
            except Exception as error:
                if self._is_open:
                    self._notices.once("start", f"nothing can be recorded for now: {error}. vLLM carries on.")
            started.set()
            pause = 0.05 if time.monotonic() - began > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            time.sleep(pause)

    def _claim(self, trace: Path) -> Path:
        stream = self._notices.subject = layout.new_stream(trace)
        self._lock = os.open(stream / layout.LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        except OSError:  # some network file systems have no locks
            (stream / layout.LOCK).unlink()
        say(f"recording the engine of process {os.getpid()} to {stream}")
        return stream

    def _start_packer(self, stream: Path, is_first: bool) -> socket.socket:
        given = json.loads(os.environ.get(settings.PACKER) or "null")
        if given is not None and not os.path.exists(given[0]):  # a Ray actor on another node
            given = None
        if given is None and not all(map(importlib.util.find_spec, ("msgpack", "pyarrow"))):
            raise ImportError("the packer needs msgpack and pyarrow, so install them beside this package")
        ours, theirs = socket.socketpair()
        self._packer_socket = ours
        own: list[Any] = [sys.executable, [it for it in sys.path if os.path.isabs(it)]]
        if (root := Path(vllm_trace.__file__).parent).name == vllm_trace.__name__:
            own[1] = [*own[1], str(root.parent)]
        python, path = given or own
        handles = [self._ring.descriptor, theirs.fileno()]
        arguments = [str(stream), json.dumps([*handles, is_first, *own])]
        variables = {"PYTHONPATH": os.pathsep.join(path), "CUDA_VISIBLE_DEVICES": "", settings.DIRECTORY: ""}
        with theirs:
            start_detached(
                command_of(python, "vllm_trace.recorder.packer", arguments),
                env={**os.environ, **variables},
                pass_fds=handles if self._lock is None else [*handles, self._lock],
                stdout=subprocess.DEVNULL,
            )
        return ours
