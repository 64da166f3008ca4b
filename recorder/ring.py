"""The ring buffer in shared memory between an engine and the packer, which stores its events. The engine never waits.

It is a ring of whole msgpack frames. The engine alone moves the head, after writing; the packer alone moves the
tail, after storing. Both count bytes from the beginning. The memory lives for as long as either process does.
"""

import mmap
import os
import tempfile
import threading
import time

from vllm_trace.engine.tap.unpack import Full
from vllm_trace.recorder.settings import BUFFER, format_size

_HEAD, _TAIL, _STARTED = range(3)
_FLAGS, _DATA = 24, 64
_RESERVE = 2**16
"""Bytes held back for the frames that tell of a gap, a crash or the end."""


class Ring:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._map = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.size = len(self._map) - _DATA
        self._words = memoryview(self._map)[:_FLAGS].cast("Q")
        self.flags = memoryview(self._map)[_FLAGS:_DATA]
        self._head = self._clear_until = self._shift = 0
        self._is_disowned = False
        # The input thread reports the requests that it rejects.
        self._mutex = threading.RLock()

    @classmethod
    def create(cls, size: int) -> "Ring":
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("vllm-trace")
            os.posix_fallocate(descriptor, 0, _DATA + size)  # else a lack of memory would come as SIGBUS
        else:
            with tempfile.TemporaryFile() as file:
                file.truncate(_DATA + size)
                descriptor = os.dup(file.fileno())
        ring = cls(descriptor)
        ring._words[_STARTED] = time.monotonic_ns()
        return ring

    @property
    def started_ns(self) -> int:
        return self._words[_STARTED]

    @property
    def head(self) -> int:
        return self._words[_HEAD]

    @property
    def tail(self) -> int:
        return self._words[_TAIL]

    def write(self, frame: bytes, reserve: int = _RESERVE) -> None:
        """Append a frame, or raise `Full`."""
        with self._mutex:
            head = self._head + len(frame)
            if head < self._clear_until:
                self._map[self._head + self._shift : head + self._shift] = frame
            elif self._is_disowned:
                return
            else:
                self._write_near_an_end(frame, reserve)
            self._words[_HEAD] = self._head = head

    def _write_near_an_end(self, frame: bytes, reserve: int) -> None:
        head, free_until = self._head + len(frame), self.tail + self.size
        if head > free_until - reserve:
            raise Full(f"the disk or the packer fell behind by more than {BUFFER}, which is {format_size(self.size)}")
        offset = self._head % self.size
        first, rest = frame[: self.size - offset], frame[self.size - offset :]
        self._map[_DATA + offset : _DATA + offset + len(first)] = first
        self._map[_DATA : _DATA + len(rest)] = rest
        lap = self._head - offset
        self._shift, self._clear_until = _DATA - lap, min(free_until - _RESERVE, lap + self.size)

    def disown(self) -> None:
        """Ignore all further writes of this process."""
        self._is_disowned, self._clear_until, self._mutex = True, 0, threading.RLock()

    def read(self, start: int, stop: int) -> bytes:
        offset = _DATA + start % self.size
        first = self._map[offset : offset + stop - start]
        return first + self._map[_DATA : _DATA + stop - start - len(first)]

    def release(self, position: int) -> None:
        self._words[_TAIL] = position
