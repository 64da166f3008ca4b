"""Compare each access to a buffer with those that the device may not have made yet.

What the host has done comes before all that it enqueues later, so only the streams' accesses are kept. Device memory
is judged by whole buffers. Pinned memory is judged by bytes, and only where the order would change what is read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vllm_trace.engine.interface import Access, CopyNumber, Race
from vllm_trace.engine.source import relative_to_vllm
from vllm_trace.engine.worker.order.clocks import Host, Point, Stream, now
from vllm_trace.engine.worker.order.lines import Line, calling_line
from vllm_trace.engine.worker.order.log import Span

_R = TypeVar("_R")
WHOLE = Span(0, 2**64)


class _Enqueued(NamedTuple):
    point: Point
    line: Line
    copy: CopyNumber | None = None
    overwritten: bytes | None = None
    """What pinned memory holds until this write lands. None for a kernel's write."""


class Buffer:
    __slots__ = ("enqueued", "is_pinned")

    def __init__(self, *, is_pinned: bool) -> None:
        self.is_pinned = is_pinned
        self.enqueued: dict[tuple[Stream, bool, Span], _Enqueued] = {}
        """The latest access of each stream, for reading and for writing, to each span."""

    def enqueue(self, host: Host, line: Line, is_write: bool, span: Span = WHOLE) -> None:
        """An access by the current stream."""
        stream = host.stream
        for (other, wrote, theirs), it in self.enqueued.items():
            is_unordered = other is not stream and not (stream.is_after(it.point) or host.is_after(it.point))
            if is_unordered and (wrote or is_write) and theirs.within(span):
                race = Race(_access(host, other, wrote, it.line), _access(host, stream, is_write, line))
                host.log.note(race, None)
        self.enqueued[stream, is_write, span] = _Enqueued(stream.point, line)

    def enqueue_on_pinned(
        self, host: Host, line: Line, is_write: bool, span: Span, old: bytes | None, tensor: Any
    ) -> None:
        """Call it before the bytes move. `old` is what a copy's target holds till then."""
        stream, log = host.stream, host.log
        self.forget_what_has_ended(host)
        log.land(tensor.untyped_storage())
        self.enqueue(host, line, is_write, span)
        point, copy = stream.point, log.next_copy()
        if not is_write:
            log.read_late(copy, span)
        elif old is not None:
            log.write_late(copy, span, old, tensor, lambda: now.host is not None and now.host.is_after(point))
        self.enqueued[stream, is_write, span] = _Enqueued(point, line, None if is_write and old is None else copy, old)

    def forget_what_has_ended(self, host: Host) -> None:
        for key in [key for key, it in self.enqueued.items() if host.is_after(it.point)]:
            del self.enqueued[key]

    def is_busy(self) -> bool:
        """Whether the host, in vLLM's own code, meets a buffer that the device may still use."""
        if not self.enqueued or now.host is None:
            return False
        self.forget_what_has_ended(now.host)
        return bool(self.enqueued) and not calling_line().through_a_stand_in

    def read_by_the_host(self, array: Any, key: Any = ...) -> None:
        """Of a busy buffer. The host takes `array[key]`."""
        span = _span_of(array)
        for (stream, wrote, theirs), it in self.enqueued.items():
            if wrote and (both := span.within(theirs)):
                stale = bytearray(span.content())
                own, start = slice(both.start - span.start, both.end - span.start), both.start - theirs.start
                stale[own] = (it.overwritten or inverted(theirs.content()))[start : start + both.end - both.start]
                before = np.ndarray(array.shape, array.dtype, stale, array.ctypes.data - span.start, array.strides)
                if before[key].tobytes() != array[key].tobytes():
                    _report_of_the_host(stream, wrote, it, None)

    def written_by_the_host(self, array: Any, write: Callable[[], _R]) -> _R:
        """Of a busy buffer. `write` changes some of `array`."""
        span = _span_of(array)
        shared = [(key, it, both, both.content()) for key, it in self.enqueued.items() if (both := span.within(key[2]))]
        result = write()
        for (stream, wrote, theirs), it, both, before in shared:
            if (after := both.content()) != before:
                changed = np.flatnonzero(np.frombuffer(before, np.uint8) != np.frombuffer(after, np.uint8)).tolist()
                _report_of_the_host(stream, wrote, it, {both.start - theirs.start + n: after[n] for n in changed})
        return result


def inverted(content: bytes) -> bytes:
    """For memory of which it is only known that it holds something else."""
    return bytes((~np.frombuffer(content, np.uint8)).tobytes())


def _span_of(array: Any) -> Span:
    return Span.of(array.ctypes.data, array.shape, array.strides, array.itemsize)


def _access(host: Host, stream: Stream | None, is_write: bool, line: Line) -> Access:
    by = "the host" if stream is None else "the main stream" if stream is host.streams[0] else "a side stream"
    file = line.code.co_filename
    return Access(by, is_write, relative_to_vllm(file) or file, line.number, line.code.co_name)


def _report_of_the_host(stream: Stream, wrote: bool, other: _Enqueued, changes: dict[int, int] | None) -> None:
    """`changes` is None for a read."""
    host = now.host
    assert host is not None
    race = Race(_access(host, stream, wrote, other.line), _access(host, None, changes is not None, calling_line()))
    host.log.note(race, other.copy, changes)
