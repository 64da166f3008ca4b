"""Write and read a spool file, which holds a trace's newest events as checksummed blocks of msgpack frames.

A file of format 1 is the frames alone. A kill can tear only the end of a stream's last file.
"""

import contextlib
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgpack
import msgspec

from vllm_trace.traces.events import KIND_OF, KINDS, Stamped
from vllm_trace.traces.limits import Damaged

MAGIC = b"VTSPOOL2"
FRAME_HEADER = struct.Struct("<I")
"""A frame is this length, then that many bytes of msgpack: [kind, step, time_us, [values]]."""
_BLOCK_HEADER = struct.Struct("<IIQ")
"""The length of the frames, the CRC-32 of all that follows it, and how much of the ring's data is stored with this."""


def frame(stamped: Stamped) -> bytes:
    return frame_of(KIND_OF[type(stamped.event)], stamped.step, stamped.time_us, stamped.event)


def frame_of(kind: str, step: int, time_us: int, values: object) -> bytes:
    data = msgspec.msgpack.encode((kind, step, time_us, values))
    return FRAME_HEADER.pack(len(data)) + data


def block(frames: Iterable[bytes], position: int) -> bytes:
    data = b"".join(frames)
    return _BLOCK_HEADER.pack(len(data), zlib.crc32(data, zlib.crc32(position.to_bytes(8, "little"))), position) + data


class Blocks(NamedTuple):
    frames: bytes
    position: int
    end: int
    """The offset after the last good block."""
    is_corrupt: bool


def unblock(data: bytes, offset: int = 0) -> Blocks:
    if not data.startswith(MAGIC):
        return Blocks(data[offset:], 0, len(data), False)
    view, parts = memoryview(data), list[memoryview]()
    position, offset = 0, max(offset, len(MAGIC))
    while offset + _BLOCK_HEADER.size <= len(data):
        length, checksum, reached = _BLOCK_HEADER.unpack_from(data, offset)
        if (end := offset + _BLOCK_HEADER.size + length) > len(data):
            # A length that was damaged looks like a torn write, unless the block is whole under another.
            return Blocks(b"".join(parts), position, offset, _ends_elsewhere(view, offset, checksum))
        if zlib.crc32(view[offset + 8 : end]) != checksum:
            return Blocks(b"".join(parts), position, offset, True)
        parts.append(view[offset + _BLOCK_HEADER.size : end])
        position, offset = reached, end
    return Blocks(b"".join(parts), position, offset, False)


def _ends_elsewhere(view: memoryview, offset: int, checksum: int) -> bool:
    start, running = offset + 8, 0
    for end in _frame_ends(view, offset + _BLOCK_HEADER.size):
        start, running = end, zlib.crc32(view[start:end], running)
        if running == checksum:
            return True
    return False


def read_spool(data: bytes, *, last: bool) -> Iterator[Stamped]:
    """The file's events. A torn end is normal in a stream's last file: the engine was killed, or still writes."""
    blocks, start = unblock(data), 0
    for end in _frame_ends(blocks.frames, 0):
        yield _from_frame(blocks.frames, start, end)
        start = end
    if blocks.is_corrupt:
        raise Damaged(f"fails its checksum at byte {blocks.end}")
    if not last and (start < len(blocks.frames) or blocks.end < len(data)):
        raise Damaged("is cut short")


def _frame_ends(data: bytes | memoryview, offset: int) -> Iterator[int]:
    while offset + FRAME_HEADER.size <= len(data):
        offset += FRAME_HEADER.size + FRAME_HEADER.unpack_from(data, offset)[0]
        if offset <= len(data):
            yield offset


def _from_frame(data: bytes, start: int, end: int) -> Stamped:
    try:
        kind, step, time_us, values = msgpack.unpackb(data[start + FRAME_HEADER.size : end])
        return Stamped(int(step), time_us, KINDS[kind](*values))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise Damaged(f"is damaged at byte {start}") from error


class SpooledRows:
    """A spool file's events by their number. `earlier` is that file when it was shorter."""

    def __init__(self, data: bytes, earlier: "SpooledRows | None" = None) -> None:
        self._data = unblock(data).frames
        self._starts: list[int] = earlier._starts if earlier and earlier._starts[-1] <= len(self._data) else [0]
        self._starts = [*self._starts, *_frame_ends(self._data, self._starts[-1])]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def step_at(self, row: int) -> int:
        return next((it.step for it in self.between(row, row + 1)), 0)

    def between(self, first: int, stop: int) -> Iterator[Stamped]:
        with contextlib.suppress(Damaged):
            for start, end in itertools.pairwise(self._starts[first : stop + 1]):
                yield _from_frame(self._data, start, end)
