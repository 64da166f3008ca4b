"""CUDA streams and events on which a copy stays in flight until it is waited for, or the scenario lets it land.

The compute stream never has work pending, because the worker's side of a connector runs only between forward passes.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Pair = tuple[int, int]
"""The source and the target of a copy. A block of the KV cache goes by its id, and a page of host memory is below 0."""


@dataclass(eq=False)
class _Copy:
    pairs: Sequence[Pair]
    after: list["_Copy"]

    @property
    def direction(self) -> str:
        return "loads" if any(target >= 0 for _, target in self.pairs) else "saves"


class CopyEngine:
    def __init__(self) -> None:
        self.in_flight: list[_Copy] = []
        self.compute = self.current = Stream(self)
        self._landed: list[Pair] = []

    def start(self, pairs: Sequence[Pair], stream: "Stream") -> None:
        self.in_flight.append(copy := _Copy(pairs, stream.last))
        stream.follow([copy], replacing=True)

    def finish(self, copies: Sequence[_Copy]) -> None:
        """A copy reads and writes at this moment, which is the latest that its stream allows."""
        due = set(copies)
        for copy in reversed(self.in_flight):
            due.update(copy.after if copy in due else ())
        self._landed += [pair for copy in self.in_flight if copy in due for pair in copy.pairs]
        self.in_flight = [it for it in self.in_flight if it not in due]

    def let_land(self, directions: Collection[str]) -> None:
        self.finish([it for it in self.in_flight if it.direction in directions])

    def take_landed(self) -> list[Pair]:
        landed, self._landed = self._landed, []
        return landed

    @contextlib.contextmanager
    def using(self, stream: "Stream") -> Iterator[None]:
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


class Stream:
    def __init__(self, engine: CopyEngine, *args: Any, **kwargs: Any) -> None:
        self._engine = engine
        self.last: list[_Copy] = []
        """What the next operation on it comes after."""

    def follow(self, copies: list[_Copy], *, replacing: bool = False) -> None:
        if self is self._engine.compute:  # the next forward pass comes after them
            self._engine.finish(copies)
        else:
            self.last = copies if replacing else [*self.last, *copies]

    def wait_stream(self, other: "Stream") -> None:
        self.follow(other.last)

    def wait_event(self, event: "Event") -> None:
        self.follow(event.after)

    def synchronize(self) -> None:
        self._engine.finish(self.last)


class Event:
    def __init__(self, engine: CopyEngine, *args: Any, **kwargs: Any) -> None:
        self._engine = engine
        self.after: list[_Copy] = []

    def record(self, stream: Stream | None = None) -> None:
        self.after = (stream or self._engine.current).last

    def query(self) -> bool:
        return not any(it in self._engine.in_flight for it in self.after)

    def synchronize(self) -> None:
        self._engine.finish(self.after)

    def elapsed_time(self, end: "Event") -> float:
        return 1.0
