"""Asynchronous broadcasts for pipeline parallelism on the CPU: a side stream only enqueues them, as on a GPU.

Pipeline stages post a receive for sampled tokens long before those are sent, and wait for it by an event. gloo would
block at the receive, and the stages would wait for each other for ever.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from vllm_trace.engine.cpu import streams

_entered: list["Stream"] = []
"""The side streams that are current, innermost last."""


class Event(streams.Event):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._before: list[Any] = []

    def record(self, stream: Any = None) -> None:
        stream = stream or next(reversed(_entered), None)
        self._before = list(stream.broadcasts) if stream else []

    def query(self) -> bool:
        return all(it.is_completed() for it in self._before)

    def wait(self, stream: Any = None) -> None:
        for broadcast in self._before:
            broadcast.wait()

    synchronize = wait


class Stream(streams.Stream):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.broadcasts: list[Any] = []

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait()

    def wait_stream(self, stream: Any) -> None:
        stream.synchronize()

    def synchronize(self) -> None:
        self.record_event().wait()


@contextlib.contextmanager
def _on(stream: Stream) -> Iterator[None]:
    _entered.append(stream)
    try:
        yield
    finally:
        _entered.pop()


def install() -> None:
    """Make broadcasts on side streams asynchronous. Call it after `streams.install`, in a pipeline stage's worker."""
    broadcast = torch.distributed.broadcast

    def enqueue(tensor: Any, src: int, group: Any = None, async_op: bool = False) -> Any:
        if async_op or not _entered:
            return broadcast(tensor, src, group, async_op)
        # The sender may write to its tensor again before gloo has read it.
        own = tensor.clone() if torch.distributed.get_rank() == src else tensor
        stream = _entered[-1]
        stream.broadcasts = [it for it in stream.broadcasts if not it.is_completed()]
        stream.broadcasts.append(broadcast(own, src, group, True))
        return None

    torch.distributed.broadcast = enqueue
    torch.Event = torch.cuda.Event = Event
    torch.Stream = torch.cuda.Stream = torch.cuda.current_stream = torch.accelerator.current_stream = Stream
    torch.cuda.stream = _on
