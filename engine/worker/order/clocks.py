"""CUDA streams and events that carry vector clocks, in place of torch's."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.utils import torch_utils

from vllm_trace.engine.worker.order.log import RaceLog

Clock = dict["Stream", int]
"""For each stream, the last tick whose work has ended."""


class Point(NamedTuple):
    """Where some work stands in a stream."""

    stream: "Stream"
    tick: int


class Timeline:
    """A stream or a host thread: it does one thing after another."""

    def __init__(self) -> None:
        self.known: Clock = {}
        """What has ended before anything that it does from now on."""

    def follow(self, clock: Clock) -> None:
        known = self.known
        for stream, tick in clock.items():
            if tick > known.get(stream, 0):
                known[stream] = tick

    def is_after(self, point: Point) -> bool:
        return self.known.get(point.stream, 0) >= point.tick


class Stream(Timeline):
    device = torch.device("cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.point = Point(self, 1)
        """That of the work which is enqueued now."""
        self.awaited = 0
        """The last tick that any host thread has waited for."""
        if now.host is not None:
            now.host.streams.append(self)

    def mark(self) -> Clock:
        """What has ended once the stream gets here."""
        if now.host is not None:
            self.follow(now.host.known)
        self.known[self] = self.point.tick
        self.point = Point(self, self.point.tick + 1)
        return dict(self.known)

    def wait_stream(self, other: "Stream") -> None:
        self.follow(other.mark())

    def wait_event(self, event: "Event") -> None:
        self.follow(event.clock)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        _wait_for(self.mark())


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.clock: Clock = {}
        self._was_polled = False

    def record(self, stream: Stream | None = None) -> None:
        self.clock, self._was_polled = (stream or current_stream()).mark(), False

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        _wait_for(self.clock)

    def query(self) -> bool:
        """The device is as late as it may be, but a caller that polls sees it end at the second try."""
        if self._was_polled:
            self.synchronize()
        self._was_polled = True
        return now.host is None or all(now.host.is_after(Point(*it)) for it in self.clock.items())


class Host(Timeline):
    """A thread of a worker's process."""

    def __init__(self, log: RaceLog, parent: "Host | None" = None) -> None:
        super().__init__()
        self.log = log
        self.streams: list[Stream] = parent.streams if parent else [Stream()]
        """All of its device's. The first is the main one."""
        self.stream = self.streams[0]
        if parent:
            self.known.update(parent.known)


class _Now:
    host: Host | None = None
    """The thread that runs vLLM's code, if any does."""


now = _Now()
_NO_STREAM = Stream()


def current_stream(*device: Any, **named: Any) -> Stream:
    return _NO_STREAM if now.host is None else now.host.stream


def set_stream(stream: Stream) -> None:
    if now.host is not None:
        now.host.stream = torch_utils._current_stream_tls.value = stream


@contextlib.contextmanager
def _using(stream: Stream | None) -> Iterator[None]:
    before = current_stream()
    set_stream(stream or before)
    try:
        yield
    finally:
        set_stream(before)


def synchronize(*device: Any) -> None:
    for stream in now.host.streams if now.host else ():
        stream.synchronize()


def _wait_for(clock: Clock) -> None:
    if now.host is not None:
        now.host.follow(clock)
        for stream, tick in clock.items():
            stream.awaited = max(stream.awaited, tick)
        now.host.log.land()


def install() -> None:
    torch.Event = torch.cuda.Event = Event
    torch.Stream = torch.cuda.Stream = Stream
    torch.cuda.stream = _using
    for api in (torch.cuda, torch.accelerator):
        api.current_stream, api.set_stream, api.synchronize = current_stream, set_stream, synchronize
