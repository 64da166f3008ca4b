"""CUDA streams and events on which a copy stays in flight until it is waited for, or the scenario lets it land.

The worker's side of a connector runs between forward passes, so none is really pending. But streams and events keep the
number of the latest batch that they come after, and a copy that could overtake a batch is noted.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_trace.traces.scenario.schema import LOADS, SAVES

Pair = tuple[int, int]
"""The source and the target of a copy. A block of the KV cache goes by its id, and a page of host memory is below 0."""


@dataclass(eq=False)
class Copy:
    pairs: Sequence[Pair]
    direction: str
    after: list["Copy"]
    on_landing: Callable[[], None] | None = None
    can_fail: bool = False
    is_awaited: bool = False
    """A thread is blocked until it is over."""
    is_over: bool = False
    has_failed: bool = False


class CopyEngine:
    def __init__(self) -> None:
        self.in_flight: list[Copy] = []
        self.compute = self.current = Stream(self)
        self._landed: list[Pair] = []
        self.computed = 0
        """The latest batch that the host knows to have ended."""
        self._unordered: list[list[int]] = []

    def start(self, pairs: Sequence[Pair], stream: "Stream") -> None:
        direction = LOADS if any(target >= 0 for _, target in pairs) else SAVES
        self.in_flight.append(copy := Copy(pairs, direction, stream.last))
        stream.follow([copy], replacing=True)
        if (after := max(stream.batch, self.computed)) < self.compute.batch:
            self._unordered += [[*pair, after, self.compute.batch] for pair in pairs]

    def take_unordered(self) -> list[list[int]]:
        """Each is a source, a target, the latest batch that the copy waits for, and the latest that was launched."""
        unordered, self._unordered = self._unordered, []
        return unordered

    def wait_for(self, copies: Sequence[Copy], batch: int) -> None:
        self.computed = max(self.computed, batch)
        self.finish(copies)

    def start_apart(self, pairs: Sequence[Pair], direction: str, on_landing: Callable[[], None] | None = None) -> Copy:
        """One that a store or the network makes. It is on no stream, and it can fail."""
        self.in_flight.append(copy := Copy(pairs, direction, [], on_landing, can_fail=True))
        return copy

    def finish(self, copies: Sequence[Copy]) -> None:
        """A copy reads and writes at this moment, which is the latest that its stream allows."""
        due = set(copies)
        for copy in reversed(self.in_flight):
            due.update(copy.after if copy in due else ())
        for copy in [it for it in self.in_flight if it in due]:
            self._end(copy)
            self._landed += copy.pairs
            if copy.on_landing is not None:
                copy.on_landing()

    def _end(self, copy: Copy) -> None:
        self.in_flight.remove(copy)
        copy.is_over = True

    def let_land(self, directions: Collection[str]) -> bool:
        """Returns whether there was any to land. So does the next."""
        self.finish(due := [it for it in self.in_flight if it.direction in directions])
        return bool(due)

    def finish_those_awaited(self) -> bool:
        self.finish(due := [it for it in self.in_flight if it.is_awaited])
        return bool(due)

    def let_fail(self, directions: Collection[str]) -> None:
        for copy in [it for it in self.in_flight if it.can_fail and it.direction in directions]:
            self._end(copy)
            copy.has_failed = True

    @property
    def num_to_collect(self) -> int:
        """A write from the CPU tier to the one below holds none of the device's blocks, and may outlast the work."""
        return sum(it.direction == LOADS or any(source >= 0 for source, _ in it.pairs) for it in self.in_flight)

    def being_saved(self) -> list[Pair]:
        return [pair for it in self.in_flight for pair in it.pairs if pair[0] >= 0 > pair[1]]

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
        self.last: list[Copy] = []
        """What the next operation on it comes after."""
        self.batch = 0

    def follow(self, copies: list[Copy], batch: int = 0, *, replacing: bool = False) -> None:
        self.batch = max(self.batch, batch)
        if self is self._engine.compute:  # the next forward pass comes after them
            self._engine.finish(copies)
        else:
            self.last = copies if replacing else [*self.last, *copies]

    def wait_stream(self, other: "Stream") -> None:
        self.follow(other.last, other.batch)

    def wait_event(self, event: "Event") -> None:
        self.follow(event.after, event.batch)

    def synchronize(self) -> None:
        self._engine.wait_for(self.last, self.batch)


class Event:
    def __init__(self, engine: CopyEngine, *args: Any, **kwargs: Any) -> None:
        self._engine = engine
        self.after: list[Copy] = []
        self.batch = 0

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or self._engine.current
        self.after, self.batch = stream.last, stream.batch

    def query(self) -> bool:
        if is_over := all(it.is_over for it in self.after):
            self._engine.wait_for((), self.batch)
        return is_over

    def synchronize(self) -> None:
        self._engine.wait_for(self.after, self.batch)

    def elapsed_time(self, end: "Event") -> float:
        return 1.0
