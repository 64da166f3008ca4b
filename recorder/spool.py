"""The tap's sink in a live server: encode msgpack frames and append them to the stream's spool."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from pathlib import Path

import msgspec

from vllm_trace.engine.seams.capture import plain
from vllm_trace.recorder.notice import say
from vllm_trace.traces import layout
from vllm_trace.traces.events import KIND_OF, Event, Note, is_entry

SEGMENT_BYTES = 8 * 2**20


class Spool:
    def __init__(self, trace: Path) -> None:
        self.folder = layout.new_stream(trace)
        self._lock = os.open(self.folder / layout.LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        except OSError:  # some network file systems have no locks
            (self.folder / layout.LOCK).unlink()
        self._encoder = msgspec.msgpack.Encoder(enc_hook=plain)
        self._frames: list[bytes] = []
        # The input thread reports the requests that it rejects.
        self._mutex = threading.RLock()
        self._started = time.monotonic_ns()
        self._segment = self._size = 0
        self._file = self._next_file()
        self._open = True
        os.register_at_fork(after_in_child=self._release)

    def emit(self, step: int, event: Event) -> None:
        with self._mutex:
            if not self._open:
                return
            if self._size >= SEGMENT_BYTES and is_entry(event):
                self.flush()
                full, self._file = self._file, self._next_file()
                os.close(full)
            time_us = (time.monotonic_ns() - self._started) // 1000
            frame = self._encoder.encode((KIND_OF[type(event)], step, time_us, event))
            self._frames.append(layout.FRAME_HEADER.pack(len(frame)) + frame)
            if type(event) is Note:
                self.flush()

    def flush(self) -> None:
        with self._mutex:
            if not self._open or not self._frames:
                return
            data, self._frames = b"".join(self._frames), []
            self._size += len(data)
            try:
                while data:
                    data = data[os.write(self._file, data) :]
            except OSError:
                # Nothing may follow a torn frame. An empty file, which needs no space, marks the gap.
                with contextlib.suppress(OSError):
                    (self.folder / layout.INCOMPLETE).touch()
                self._release()
                raise

    def close(self, problem: str | None) -> None:
        with contextlib.suppress(OSError):
            self.flush()
        with self._mutex:
            self._release()
        if problem is not None:
            say(f"stopped recording {self.folder}: {problem}. vLLM carries on.")

    def _next_file(self) -> int:
        self._segment, self._size = self._segment + 1, 0
        path = self.folder / layout.segment_name(self._segment, layout.SPOOL)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)

    def _release(self) -> None:
        """Also runs in a forked child, which must neither write to this stream nor keep it looking alive."""
        if self._open:
            self._open = False
            for descriptor in (self._file, self._lock):
                with contextlib.suppress(OSError):
                    os.close(descriptor)
