"""The tap's side of a recording: where in the engine's work we are, and a safe way to emit."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

from vllm_trace.engine.seams.crash import message_of
from vllm_trace.traces.events import End, Event, Gap


class Sink(Protocol):
    def emit(self, step: int, event: Event) -> None:
        """Encode the event before returning: vLLM goes on to change the lists in it."""

    def flush(self) -> None:
        """Hand over what was emitted, so that it survives the process."""

    def close(self, problem: str | None) -> None:
        """Nothing more will come. `problem` says why, if the engine lives on."""


class Log:
    """No fault of ours reaches vLLM: the first one marks a gap and ends the recording."""

    def __init__(self, sink: Sink) -> None:
        self._sink: Sink | None = sink
        self.steps = 0
        self.stack: list[str] = []
        """The tapped calls that the engine's thread is inside."""
        self.thread = 0

    @property
    def inside(self) -> bool:
        """Whether the caller is the engine at work, and not one of its helper threads or its owner."""
        return bool(self.stack) and self.thread == threading.get_ident()

    def emit(self, build: Callable[..., Event | None], *args: Any) -> None:
        if self._sink is not None:
            try:
                event = build(*args)
                if event is not None:
                    self._sink.emit(self.steps, event)
            except Exception as error:
                self.fail(error)

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run bookkeeping of ours. Returns None if it fails."""
        try:
            return function(*args)
        except Exception as error:
            self.fail(error)
            return None

    def flush(self) -> None:
        if self._sink is not None:
            self.attempt(self._sink.flush)

    def end(self) -> None:
        self.emit(End)
        self.close()

    def fail(self, error: Exception) -> None:
        self.close(f"the recorder failed with {type(error).__name__}: {message_of(error)}")

    def close(self, problem: str | None = None) -> None:
        sink, self._sink = self._sink, None
        if sink is None:
            return
        try:
            if problem is not None:
                sink.emit(self.steps, Gap(problem))
        except Exception:  # the sink itself may be what failed
            pass
        sink.close(problem)
