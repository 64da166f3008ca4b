"""Store a request's fields over time compactly: in chunks, each of one whole state and the changes that followed."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgpack

State = dict[str, Any]
"""A request's fields. Those of the worker begin with `WORKER`. It is empty if nobody holds the request."""

WORKER = "worker."
MOST_TOKENS = 16
"""Of a list of output tokens only the end is kept. Whole lists would grow with the square of their length."""
_MOST_CHANGES = 64


@dataclass(slots=True)
class Chunk:
    start: State
    changes: list[tuple[int, State, list[str]]] = field(default_factory=list)
    """A step, the fields that it changed, and those that it removed."""

    def has_room_for(self, step: int) -> bool:
        return len(self.changes) < _MOST_CHANGES or self.changes[-1][0] == step

    def pack(self) -> bytes:
        return zlib.compress(msgpack.packb([self.start, self.changes], default=str), 1)

    @classmethod
    def unpack(cls, data: bytes) -> "Chunk":
        return cls(*msgpack.unpackb(zlib.decompress(data)))

    def after(self, step: int) -> State:
        state = dict(self.start)
        for _, changed, removed in (it for it in self.changes if it[0] <= step):
            _apply(state, changed, removed)
        return state

    def states(self) -> Iterator[tuple[int, State, State]]:
        """Each step, with the state before and after it."""
        before = state = self.start
        for number, (step, changed, removed) in enumerate(self.changes, 1):
            state = _apply(dict(state), changed, removed)
            if number == len(self.changes) or self.changes[number][0] != step:
                yield step, before, state
                before = state


def _apply(state: State, changed: State, removed: list[str]) -> State:
    state.update(changed)
    for name in removed:
        del state[name]
    return state
