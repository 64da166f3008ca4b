"""A shadow of the KV cache. Where the real one holds keys and values, it holds a hash of the prefix behind them.

A slot is right for a request when its hash is that of the request's own tokens up to that position.
A request's slots are compared once. They are compared again only if someone else writes to one of its blocks,
so a step costs in proportion to what it changes. While it decodes into blocks that it alone has, nothing can go
wrong there, and its writes are put off until it ends or someone else comes near them.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import NamedTuple

from vllm_trace.engine.interface import KvGroup

_UNKNOWN = _NULL_BLOCK = 0


class BadRead(NamedTuple):
    position: int
    block: int | None
    """None if the request has no block for the position."""
    writer: str | None
    """Who last wrote to the slot. None if it holds nothing that was ever computed from real tokens."""


@dataclass(eq=False, slots=True)
class Reader:
    """One request's view of the cache."""

    request_id: str
    inputs: dict[int, object]
    """What else than tokens its keys and values depend on, by position."""
    tokens: Sequence[int]
    hashes: "array[int]" = field(default_factory=lambda: array("q"))
    tables: list[list[int]] = field(default_factory=list)
    verified: int = 0
    end: int = 0
    private_until: int = 0
    """It may decode up to here by only moving `end`."""

    def hash_up_to(self, end: int) -> None:
        done = len(self.hashes)
        if end > done:
            new: Sequence[object] = self.tokens[done:end]
            if self.inputs:
                inputs = self.inputs  # before the first of them, the hashes are those of a request that has none
                new = [(it, inputs[position]) if position in inputs else it for position, it in enumerate(new, done)]
            chain = accumulate(new, _extend, initial=self.hashes[-1] if done else 1)
            next(chain)
            self.hashes.extend(chain)


def _extend(prefix: int, token: object) -> int:
    return hash((prefix, token))


def _mix(slots: "array[int]", before: "array[int]") -> None:
    """A copy may read a slot at any time while it is in flight, so one that has changed is right for nobody."""
    for place, (old, new) in enumerate(zip_longest(before[: len(slots)], slots, fillvalue=_UNKNOWN)):
        if old != new:
            slots[place] = old and hash((old, new))


class ShadowCache:
    def __init__(self, groups: Sequence[KvGroup], trusted: Iterable[int]) -> None:
        self._trusted = set(trusted)
        """Blocks from before a checkpoint. Their unknown slots hold whatever is first read from them."""
        self._groups = [(number, group) for number, group in enumerate(groups) if group.positional]
        self._slots: dict[int, array[int]] = {}
        self._writers: dict[int, list[str]] = {}
        """For each block, who last wrote to each of its slots."""
        self._readers: defaultdict[int, dict[Reader, int]] = defaultdict(dict)
        """For each block, who has it in their table, and from which position."""
        self._being_saved: dict[tuple[int, int], array[int]] = {}
        """For each save in flight, by its block and its page, what the block held when it began."""

    def take_over(self, earlier: "ShadowCache", unsure: set[int]) -> None:
        self._slots = {block: slots for block, slots in earlier._slots.items() if block not in unsure}
        self._writers, self._trusted = earlier._writers, earlier._trusted | unsure

    def _blank(self, block: int, size: int) -> "array[int]":
        self._slots[block], self._writers[block] = array("q", [_UNKNOWN]) * size, [""] * size
        return self._slots[block]

    def _trust(self, block: int, size: int, offset: int, content: "array[int]", reader: Reader) -> "array[int]":
        slots = self._slots.get(block) or self._blank(block, size)
        for place, it in enumerate(content[: len(slots) - offset], offset):
            if not slots[place]:
                slots[place], self._writers[block][place] = it, reader.request_id
        return slots[offset : offset + len(content)]

    def extend_tables(self, reader: Reader, new_blocks: list[list[int]]) -> None:
        reader.tables += [[] for _ in new_blocks[len(reader.tables) :]]
        for number, group in self._groups:
            if number < len(new_blocks):
                for index, block in enumerate(new_blocks[number], len(reader.tables[number])):
                    self._disturb(block, group.block_size)
                    self._readers[block].setdefault(reader, index * group.block_size)
        for table, blocks in zip(reader.tables, new_blocks, strict=False):
            table += blocks
        if reader.private_until:
            reader.private_until = self._private_until(reader) or reader.end

    def catch_up(self, reader: Reader) -> None:
        """Do the writes that were put off."""
        lazy, reader.private_until, start = reader.private_until, 0, len(reader.hashes)
        if lazy and reader.end > start:
            reader.hash_up_to(reader.end)
            self.write(reader, start, reader.end)
            reader.verified = reader.end

    def _disturb(self, block: int, size: float = math.inf) -> None:
        """Do the writes to this block that were put off. Without its size, all those of whoever has it."""
        readers = self._readers[block]
        if len(readers) > 1 and size < math.inf:
            return  # they were done when its second reader came, and a common prefix can have thousands
        for reader, position in readers.items():
            if reader.private_until and position + size > len(reader.hashes):
                self.catch_up(reader)

    def release(self, reader: Reader) -> None:
        self.catch_up(reader)
        for table in reader.tables:
            for block in table:
                self._readers[block].pop(reader, None)

    def write(self, reader: Reader, start: int, end: int, *, whole_blocks: bool = False) -> None:
        """Positions past the reader's hashes hold rejected drafts, which nobody may read."""
        for number, group in self._groups:
            size = group.block_size
            table = reader.tables[number] if number < len(reader.tables) else []
            stop = -(-end // size) * size if whole_blocks else end
            for index in range(start // size, min(-(-stop // size), len(table))):
                if whole_blocks and table[index] == _NULL_BLOCK:
                    continue  # it stands where the window has passed, and nothing is loaded into it
                low, high = max(start, index * size), min(stop, (index + 1) * size)
                content = reader.hashes[low:high]
                content.extend([_UNKNOWN] * (high - low - len(content)))
                self._store(table[index], size, low - index * size, content, reader)

    def _store(self, block: int, size: int, offset: int, content: "array[int]", writer: Reader) -> None:
        self._disturb(block, size)
        if not offset:
            self._trusted.discard(block)
        slots = self._slots.get(block)
        if slots is None or len(slots) != size:
            slots = self._blank(block, size)
        if slots[offset : offset + len(content)] != content:
            self._disturb(block)
            slots[offset : offset + len(content)] = content
            self._writers[block][offset : offset + len(content)] = [writer.request_id] * len(content)
            for reader, position in self._readers[block].items():
                if reader is not writer:
                    reader.verified = min(reader.verified, position)

    def note_saves(self, pairs: Sequence[Sequence[int]]) -> None:
        """All those that are in flight."""
        known, self._being_saved = self._being_saved, {}
        for block, page in pairs:
            self._disturb(block)
            self._being_saved[block, page] = known.get((block, page), self._slots.get(block, array("q"))[:])

    def copy(self, source: int, target: int, origin: "ShadowCache | None" = None) -> None:
        """`origin` holds the source, if that is another engine's."""
        origin = origin or self
        origin._disturb(source)
        self.spoil(target)
        if source in origin._trusted:
            self._trusted.add(target)
        if source in origin._slots:
            self._slots[target], self._writers[target] = origin._slots[source][:], origin._writers[source][:]
            if (before := self._being_saved.pop((source, target), None)) is not None:
                _mix(self._slots[target], before)

    def spoil(self, block: int) -> None:
        self._disturb(block)
        self._slots.pop(block, None)
        self._trusted.discard(block)
        for reader, position in self._readers[block].items():
            reader.verified = min(reader.verified, position)

    def spoil_all(self) -> None:
        for block in [*self._readers, *self._slots]:
            if block >= 0:  # the others are pages of host memory
                self.spoil(block)
        self._trusted.clear()

    def read(self, reader: Reader, start: int, end: int) -> Iterator[BadRead]:
        """What is wrong for the tokens from `start` to `end`, which attend to all before them."""
        for number, group in self._groups:
            size = group.block_size
            table = reader.tables[number] if number < len(reader.tables) else []
            first = max(min(reader.verified, start), start - group.window + 1 if group.window else 0, 0)
            for index in range(first // size, -(-end // size)):
                low, high = max(first, index * size), min(end, (index + 1) * size)
                if index >= len(table):
                    yield BadRead(low, None, None)
                    break
                slots = self._slots.get(table[index]) or array("q")
                held = slots[low - index * size : high - index * size]
                if held != reader.hashes[low:high] and table[index] in self._trusted:
                    held = self._trust(table[index], size, low - index * size, reader.hashes[low:high], reader)
                if held != reader.hashes[low:high]:
                    right = next((n for n, it in enumerate(held) if it != reader.hashes[low + n]), len(held))
                    written = right < len(held) and held[right] != _UNKNOWN
                    writer = self._writers[table[index]][(low + right) % size] if written else None
                    yield BadRead(low + right, table[index], writer)
                    break
        reader.verified = reader.end = end
        reader.private_until = self._private_until(reader)

    def _private_until(self, reader: Reader) -> int:
        """Where the first of the blocks ends into which it decodes next; 0 unless it alone has them all."""
        ends = []
        for number, group in self._groups:
            table, index = reader.tables[number] if number < len(reader.tables) else [], reader.end // group.block_size
            if index >= len(table) or self._readers[table[index]] != {reader: index * group.block_size}:
                return 0
            ends.append((index + 1) * group.block_size)
        return min(ends, default=0)
