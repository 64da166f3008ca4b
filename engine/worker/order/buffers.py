"""Compare each access to a buffer with those that the device may not have made yet.

What the host has done comes before all that it enqueues later, so only the streams' accesses are kept. Device memory
is judged by whole buffers. Pinned memory is judged by bytes, and only where the order would change what is read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vllm_trace.engine.interface import CopyNumber, Race
from vllm_trace.engine.worker.order.clocks import Host, Point, Stream, now
from vllm_trace.engine.worker.order.lifetimes import Lifetime
from vllm_trace.engine.worker.order.lines import Line, access, calling_line
from vllm_trace.engine.worker.order.log import Span

_R = TypeVar("_R")
_INVERTED = bytes(reversed(range(256)))

Stamp = tuple[Point, Line]
"""When and where an access was enqueued."""


class DeviceBuffer:
    __slots__ = ("__weakref__", "_by_stream", "_lifetime", "_owner", "alone", "stamps")

    def __init__(self, owner: Stream) -> None:
        self._owner = owner
        self.alone: Stream | None = owner
        """The stream that has allocated it, for as long as no other has used it. Most buffers stay so."""
        self.stamps: list[Stamp | None] = [None, None]
        """That stream's latest read and write."""
        self._lifetime: Lifetime | None = None

    def shared(self, host: Host) -> Lifetime:
        """From now on, each access has to be compared with those of the other streams."""
        if self._lifetime is None:
            self.alone, self._lifetime = None, Lifetime(host, self._owner)
            self._by_stream = {self._owner: self.stamps}
        return self._lifetime

    def enqueue(self, host: Host, stamp: Stamp, is_write: bool) -> None:
        """An access by the current stream."""
        stream = host.stream
        self.shared(host).uses[stream] = (*stamp, is_write)
        for other, stamps in self._by_stream.items():
            for wrote in (False, True)[not is_write :] if other is not stream else ():
                if (theirs := stamps[wrote]) and not (stream.is_after(theirs[0]) or host.is_after(theirs[0])):
                    _report_of_streams(host, theirs, wrote, stamp[1], is_write)
        self._by_stream.setdefault(stream, [None, None])[is_write] = stamp


class _Enqueued(NamedTuple):
    point: Point
    line: Line
    copy: CopyNumber | None
    overwritten: bytes | None
    """What pinned memory holds until this write lands. None for a kernel's write."""


class PinnedBuffer:
    __slots__ = ("__weakref__", "_lifetime", "enqueued")
    alone = None

    def __init__(self) -> None:
        self.enqueued: dict[tuple[Stream, bool, Span], _Enqueued] = {}
        """The latest access of each stream, for reading and for writing, to each span."""
        self._lifetime: Lifetime | None = None

    def enqueue(self, host: Host, stamp: Stamp, is_write: bool, span: Span, old: bytes | None, tensor: Any) -> None:
        """Call it before the bytes move. `old` is what a copy's target holds till then."""
        stream, log, (point, line) = host.stream, host.log, stamp
        if self.enqueued:
            self.forget_what_has_ended(host)
        for (other, wrote, theirs), it in self.enqueued.items():
            if other is not stream and (wrote or is_write) and not stream.is_after(it.point) and theirs.within(span):
                _report_of_streams(host, (it.point, it.line), wrote, line, is_write)
        copy = log.next_copy()
        if log.late:
            log.land(tensor.untyped_storage())
            if not is_write:
                log.read_late(copy, span)
            elif old is not None and copy in log.late:
                log.write_late(copy, span, old, tensor, lambda: now.host is not None and now.host.is_after(point))
        fields = point, line, None if is_write and old is None else copy, old
        self.enqueued[stream, is_write, span] = tuple.__new__(_Enqueued, fields)

    def used_by_a_kernel(self, host: Host, stamp: Stamp, is_write: bool) -> None:
        if self._lifetime is None:
            self._lifetime = Lifetime(host, None)
        self._lifetime.uses[host.stream] = (*stamp, is_write)

    def forget_what_has_ended(self, host: Host) -> None:
        for key, it in list(self.enqueued.items()):
            if host.is_after(it.point):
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
    return content.translate(_INVERTED)


def _span_of(array: Any) -> Span:
    return Span.of(array.ctypes.data, array.shape, array.strides, array.itemsize)


def _report_of_streams(host: Host, earlier: Stamp, wrote: bool, line: Line, is_write: bool) -> None:
    first = access(host, earlier[0].stream, wrote, earlier[1])
    host.log.note(Race(first, access(host, host.stream, is_write, line)), None)


def _report_of_the_host(stream: Stream, wrote: bool, other: _Enqueued, changes: dict[int, int] | None) -> None:
    """`changes` is None for a read."""
    host = now.host
    assert host is not None
    race = Race(access(host, stream, wrote, other.line), access(host, None, changes is not None, calling_line()))
    host.log.note(race, other.copy, changes)
