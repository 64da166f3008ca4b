"""Note the races of a run, and in a second run let the copies that raced happen as late as their order allows.

A late copy to the device takes the bytes that the host, in the first run, wrote after it had enqueued the copy. A late
copy from the device leaves the old bytes in place until something waits for it.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vllm_trace.engine.interface import CopyNumber, LateCopies, Race, Sighting


class Span(NamedTuple):
    """The addresses from the first element of a tensor or an array to past its last."""

    start: int
    end: int

    @classmethod
    def of(cls, address: int, shape: Any, strides: Any, item: int) -> "Span":
        """`strides` are in bytes."""
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        start = address + sum(it for it in reaches if it < 0)
        return cls(start, start if 0 in shape else address + sum(it for it in reaches if it > 0) + item)

    def within(self, other: "Span") -> "Span | None":
        start, end = max(self.start, other.start), min(self.end, other.end)
        return Span(start, end) if start < end else None

    def content(self) -> bytes:
        return ctypes.string_at(self.start, self.end - self.start)

    def put(self, content: bytes) -> None:
        ctypes.memmove(self.start, content, self.end - self.start)


class _Landing(NamedTuple):
    is_due: Callable[[], bool]
    span: Span
    content: bytes
    tensor: Any
    """It keeps the memory alive."""


class RaceLog:
    def __init__(self, late: LateCopies, *, judges_frees: bool = False) -> None:
        self.judges_frees = judges_frees
        self.races: dict[Race, Sighting] = {}
        self.late, self._batch, self._copies = late, -1, 0
        self.to_undo: list[Callable[[], None]] = []
        """For when the operation in hand is over."""
        self._landings: list[_Landing] = []

    def begin(self, batch: int) -> None:
        self._batch, self._copies = batch, 0

    def next_copy(self) -> CopyNumber:
        self._copies += 1
        return self._batch, self._copies

    def note(self, race: Race, copy: CopyNumber | None, changes: dict[int, int] | None = None) -> None:
        """Without a `copy` the race can't be played the other way. `changes` are bytes by their offset in it."""
        if self._batch < 0:  # a real worker's start-up has more waits than ours
            return
        copies = self.races.setdefault(race, Sighting(self._batch, {})).copies
        if copy is not None:
            copies.setdefault(copy, {}).update(changes or {})

    def read_late(self, copy: CopyNumber, span: Span) -> None:
        if changes := self.late.get(copy):
            content = np.frombuffer(bytearray(before := span.content()), np.uint8)
            if max(changes) < len(content):
                content[list(changes)] = list(changes.values())
                span.put(content.tobytes())
                self.to_undo.append(lambda: span.put(before))

    def write_late(self, copy: CopyNumber, span: Span, old: bytes, tensor: Any, is_due: Callable[[], bool]) -> None:
        def take_back() -> None:
            self._landings.append(_Landing(is_due, span, span.content(), tensor))
            span.put(old)

        self.to_undo.append(take_back)

    def end_the_operation(self) -> None:
        while self.to_undo:
            self.to_undo.pop()()

    def land(self, storage: Any = None) -> None:
        """The late copies that the host has now waited for, and those to a storage that a stream goes on to use."""
        if not self._landings:
            return
        for landing in [it for it in self._landings if it.is_due() or it.tensor.untyped_storage() is storage]:
            landing.span.put(landing.content)
            self._landings = [it for it in self._landings if it is not landing]
