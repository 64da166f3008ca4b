"""The packer's side of the follower: start it, feed it the stream as that grows, and pass on what it says.

It runs on the server's own Python and vLLM, so it gets plain spool frames through a pipe and needs no pyarrow.
It writes nothing itself. Besides events it is sent ["segment", number, 0, [begins a window]] and
["checkpoint", step, time_us, [header, inherited, state]]; what it answers is listed in `replayer/run/follower.py`.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgpack

from vllm_trace.engine.process.spawn import ReplayProcess
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import KIND_OF
from vllm_trace.traces.format import layout, spools
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.limits import Damaged

_ENTRY_POINT = "vllm_trace.replayer.run.follower"
_POLL_SECONDS = 0.1


class Follower:
    def __init__(self, stream: Path, python: str, path: list[str]) -> None:
        """It begins at the newest checkpoint."""
        self._stream = stream
        self.messages: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self.snapshot = 0
        """The segment of the newest checkpoint that the server took. A follower that is behind skips to it."""
        self.segment = 0
        self._process = ReplayProcess(python, _ENTRY_POINT, [], {**os.environ, "PYTHONPATH": os.pathsep.join(path)})
        for work in (self._feed, self._listen):
            threading.Thread(target=work, daemon=True).start()

    def stop(self) -> None:
        self._process.kill()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with contextlib.suppress(ValueError):
            while len(header := self._process.stdout.read(spools.FRAME_HEADER.size)) == spools.FRAME_HEADER.size:
                self.messages.put(msgpack.unpackb(self._process.stdout.read(*spools.FRAME_HEADER.unpack(header))))
        self.stop()
        status = self._process.wait()
        self.messages.put(["died", self._process.last_words() if status == 1 else f"status {status}"])

    def _feed(self) -> None:
        pipe: IO[bytes] | None = self._process.stdin
        assert pipe is not None
        try:
            for data in self._frames(Trace(self._stream.parent, self._stream.name)):
                pipe.write(data)
                pipe.flush()
        except (OSError, Damaged, InputError):
            self.stop()

    def _frames(self, trace: Trace) -> Iterator[bytes]:
        number = self.snapshot = max(trace.segment_numbers(layout.CHECKPOINT), default=0)
        while True:
            self.segment = number = max(number, self.snapshot, 1)
            yield spools.frame_of("segment", number, 0, [self._path(number, layout.WINDOW).exists()])
            if number == self.snapshot:
                step, time_us, header, inherited, state = trace.checkpoint(number)
                events = [(KIND_OF[type(it.event)], it.step, it.event) for it in inherited]
                yield spools.frame_of("checkpoint", step, time_us, [header, events, state])
            yield from self._segment(trace, number)
            number += 1

    def _segment(self, trace: Trace, number: int) -> Iterator[bytes]:
        """An open spool file can be read to its end even when it has been packed and deleted."""
        try:
            file = self._path(number, layout.SPOOL).open("rb")
        except FileNotFoundError:
            rows = trace.rows(number)
            if not rows and self.snapshot <= number:
                raise Damaged("is missing") from None
            yield from map(spools.frame, rows.between(0, len(rows)))
            return
        with file:
            offset, is_whole = len(spools.MAGIC), False
            while not is_whole and self._process.poll() is None:
                is_whole = any(self._path(number + 1, it).exists() for it in (layout.SPOOL, layout.PACKED))
                is_whole |= self.snapshot > number
                file.seek(offset)
                blocks = spools.unblock(spools.MAGIC + file.read())
                offset += blocks.end - len(spools.MAGIC)
                yield blocks.frames
                time.sleep(0 if is_whole else _POLL_SECONDS)

    def _path(self, number: int, suffix: str) -> Path:
        return self._stream / layout.segment_name(number, suffix)
