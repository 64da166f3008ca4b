"""Encode the tap's events and hand them to a sink, so that no failure of the recorder ever reaches vLLM."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Protocol

import msgspec

from vllm_trace.engine.tap.capture import plain
from vllm_trace.engine.tap.crash import message_of
from vllm_trace.engine.tap.unpack import Full
from vllm_trace.traces.events import KIND_OF, Crash, End, Event, Gap


class Sink(Protocol):
    flags: Any
    """Shared with the other side, by the indices in `unpack.py`."""

    write: Callable[[bytes], None]
    """Takes msgpack: [kind, step, monotonic nanoseconds, values]. Raises `Full` if there is no room."""

    def write_last(self, frame: bytes) -> None:
        """For what tells how a recording broke off or ended. Room is kept for that, and this never raises."""

    def report(self, problem: str, *, is_a_gap: bool = True) -> None:
        """The engine lives on."""

    def took_checkpoint(self, step: int, seconds: float) -> None: ...

    def close(self) -> None: ...


class Log:
    """No fault of ours reaches vLLM. It marks a gap, and nothing more is recorded until a checkpoint."""

    def __init__(self, sink: Sink) -> None:
        self.sink, self.encode = sink, msgspec.msgpack.Encoder(enc_hook=plain).encode
        self.write, self.is_on = sink.write, True
        self.is_closed = False
        self.steps = 0
        self.stack: list[str] = []
        """The tapped calls that the engine's thread is inside."""
        self.thread = 0
        self.is_answering = False
        """The engine has called the outside world. Calls that it makes in turn are a part of that one answer."""

    @property
    def inside(self) -> bool:
        """Whether the caller is the engine at work, and not one of its helper threads or its owner."""
        return bool(self.stack) and self.thread == threading.get_ident()

    def put(self, kind: str, build: Callable[..., Any], *args: Any) -> None:
        if self.is_on:
            try:
                if (values := build(*args)) is not None:
                    self.write(self.encode((kind, self.steps, monotonic_ns(), values)))
            except Exception as error:
                self.fail(error)

    def emit(self, build: Callable[..., Event | None], *args: Any) -> None:
        if self.is_on and (event := self.attempt(build, *args)) is not None:
            self.put(KIND_OF[type(event)], lambda: event)

    def emit_last(self, build: Callable[[], Crash | Gap | End]) -> None:
        """Also after a gap."""
        event = None if self.is_closed else self.attempt(build)
        if event is not None and (frame := self.attempt(self._frame, event)):
            self.sink.write_last(frame)

    def _frame(self, event: Event) -> bytes:
        return bytes(self.encode((KIND_OF[type(event)], self.steps, monotonic_ns(), event)))

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run bookkeeping of ours. Returns None if it fails."""
        try:
            return function(*args)
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        self.break_off(describe_failure(error))

    def break_off(self, problem: str) -> None:
        if self.is_on:
            self.is_on = False
            self.sink.report(problem)
            self.emit_last(lambda: Gap(problem))

    def end(self) -> None:
        self.emit_last(End)
        self.is_on, self.is_closed = False, True
        self.sink.close()


def describe_failure(error: Exception) -> str:
    if isinstance(error, Full):
        return str(error)
    return f"the recorder failed with {type(error).__name__}: {message_of(error)}"
