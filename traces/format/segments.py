"""Write and read a packed segment of a trace's events: a compressed Arrow IPC file with a checksum."""

import contextlib
import functools
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from vllm_trace.traces import limits
from vllm_trace.traces.events import FORMAT, Event, Stamped, Start, is_entry
from vllm_trace.traces.format.columns import SCHEMA, Columns, JoinPrompt, from_batch, to_table
from vllm_trace.traces.format.prompts import PromptIndex
from vllm_trace.traces.limits import Damaged

_FILE_MAGIC = b"ARROW1\0\0"
_ARROW_ERRORS = (pa.ArrowException, OSError, KeyError, IndexError, ValueError, RecursionError)
_FEWEST_ROWS, _ROWS, _WEIGHT = 8, 2048, 32768
_WEIGHT_OF_A_ROW, _WEIGHT_AT_A_TIME = 40, 16384
"""Converting so much takes about two milliseconds."""
_CHECKSUM = re.compile(rb"crc32=[0-9a-f]{8}")
_BLANK = b"crc32=00000000"
"""The schema's metadata holds the checksum of the file as it is with this in that place."""
_SCHEMA_BYTES = 8192
_FRAME_ENDS = (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"\x2a\x4d\x18")
"""How the first four bytes of a frame end: of zstd, of LZ4, and of one that both skip."""


class Packing:
    """A segment that is converted while its events arrive. Its methods raise as `Columns.add` does."""

    def __init__(self, number: int, prompts: PromptIndex) -> None:
        prompts.begin(number)
        self._columns, self._is_the_first = Columns(prompts.split), number == 1
        self._waiting: list[Stamped] = []
        self.rows = self._weight = self._weight_waiting = 0
        self._batch_starts = [0]
        self._is_after_the_header = False

    def add(self, events: Iterable[Stamped]) -> None:
        for stamped in events:
            if self._begins_a_batch(event := stamped.event):
                self._batch_starts.append(self.rows)
                self._weight = 0
            self._waiting.append(stamped)
            self._is_after_the_header = not self.rows and isinstance(event, Start)
            weight = 1 + 4 * len(getattr(event, "req_ids", ()))
            self.rows, self._weight = self.rows + 1, self._weight + weight
            self._weight_waiting += weight + _WEIGHT_OF_A_ROW + len(getattr(event, "prompt_token_ids", None) or ())
            if self._weight_waiting >= _WEIGHT_AT_A_TIME:
                self._convert()

    def _begins_a_batch(self, event: Event) -> bool:
        """Record batches end between steps, and often at a trace's beginning, since a cut loses a whole batch.

        Each costs some kilobytes, so one of narrow steps holds many.
        """
        start = self._batch_starts[-1]
        is_full = self.rows - start >= _ROWS and self._weight >= _WEIGHT
        is_full |= self._is_the_first and self.rows - start >= max(start // 4, _FEWEST_ROWS)
        return (is_full and is_entry(event)) or self._is_after_the_header

    def _convert(self) -> None:
        self._columns.add(self._waiting)
        self._waiting, self._weight_waiting = [], 0

    def close(self) -> None:
        """After this it doesn't touch the index of prompts, and `file` may be called on another thread."""
        self._convert()

    def file(self) -> bytes:
        metadata = {"vllm_trace_format": str(FORMAT), "checksum": _BLANK}
        table = self._columns.table().replace_schema_metadata(metadata)
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            for start, end in itertools.pairwise([*self._batch_starts, self.rows]):
                writer.write_table(table.slice(start, end - start))
        data: bytes = sink.getvalue().to_pybytes()
        return _with_checksum(data, _BLANK, b"crc32=%08x" % zlib.crc32(data))


def pack(number: int, events: Iterable[Stamped], prompts: PromptIndex) -> bytes:
    packing = Packing(number, prompts)
    packing.add(events)
    packing.close()
    return packing.file()


def _with_checksum(data: bytes, old: bytes, new: bytes) -> bytes:
    """The schema stands at the head of the file, and again in its footer."""
    return new.join(data.replace(old, new, 1).rsplit(old, 1))


def _verify(data: bytes) -> bool:
    """Returns whether the file is whole. One that was cut has no checksum to go by, nor has one of format 1."""
    if not data.startswith(_FILE_MAGIC):
        raise Damaged("is cut short" if _FILE_MAGIC.startswith(data) else "is not an Arrow file")
    whole = len(data) > len(_FILE_MAGIC) and data.endswith(_FILE_MAGIC[:6])
    found = _CHECKSUM.search(data, 0, _SCHEMA_BYTES) or _CHECKSUM.search(data, max(len(data) - _SCHEMA_BYTES, 0))
    if whole and found and _checksum(data, found[0]) != int(found[0][-8:], 16):
        raise Damaged("fails its checksum")
    _check_compressed_buffers(data)
    return whole


def _checksum(data: bytes, stated: bytes) -> int:
    """That of `_with_checksum(data, stated, _BLANK)`, without a copy of the file."""
    checksum, start, view = 0, 0, memoryview(data)
    for place in sorted({data.find(stated), data.rfind(stated)}):
        checksum, start = zlib.crc32(_BLANK, zlib.crc32(view[start:place], checksum)), place + len(stated)
    return zlib.crc32(view[start:], checksum)


def _check_compressed_buffers(data: bytes) -> None:
    """Refuse a decompression bomb. Each Arrow buffer begins with its unpacked length; absurd ones are false matches."""
    octets, pairs = np.frombuffer(data, np.uint8), np.frombuffer(data, "<u2", len(data) // 2)
    # Of a frame's last three bytes, two are a pair at an even place. Pairs are compared the quickest.
    is_near = np.zeros(len(pairs), bool)
    for pair in {it[-3:][at : at + 2] for it in _FRAME_ENDS for at in (0, 1)}:
        is_near |= pairs == int.from_bytes(pair, "little")
    near, starts = (2 * is_near.nonzero()[0][:, None] + (1, 2)).ravel(), []
    for magic in _FRAME_ENDS:
        ends = near[(near >= 11) & (near < len(octets))]
        for back, byte in enumerate(reversed(magic)):
            ends = ends[octets[ends - back] == byte]
        starts.append(ends - 3)
    lengths = octets[np.concatenate(starts)[:, None] + np.arange(-8, 0)].view("<u8")
    lengths = lengths[lengths < 2**40]
    if lengths.max(initial=0) > limits.FILE_BYTES or lengths.sum() > limits.UNPACKED_BYTES:
        raise Damaged("unpacks to more than the limit")


def _batches(data: bytes, **options: Any) -> Any:
    """An IPC file is a stream between two magic strings, so it can be read without its footer."""
    stream = pa.py_buffer(data).slice(len(_FILE_MAGIC))
    return pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False, **options))


def read_packed(data: bytes, join: JoinPrompt) -> Iterator[Stamped]:
    """Raises `Damaged` after the events that come before the damage."""
    whole = _verify(data)
    try:
        for batch in _batches(data):
            yield from from_batch(batch, join)
    except _ARROW_ERRORS as error:
        raise Damaged(f"is damaged ({error})" if whole else "is cut short") from error
    if not whole:
        raise Damaged("is cut short")


def stored_columns(data: bytes, names: Sequence[str]) -> Any:
    """These columns of a whole file of today's format, as one record batch. Raises `Damaged` for any other file."""
    if not _verify(data):
        raise Damaged("is cut short")
    try:
        options = pa.ipc.IpcReadOptions(
            included_fields=sorted({*map(SCHEMA.get_field_index, names)}), use_threads=False
        )
        table = pa.ipc.open_file(data, options=options).read_all()
        if not table.schema.equals(pa.schema(it for it in SCHEMA if it.name in names)):
            raise Damaged("has other columns")
        table.validate()
        (batch,) = table.combine_chunks().to_batches()
        batch.validate(full=True)
    except _ARROW_ERRORS as error:
        raise Damaged(f"is damaged ({error})") from error
    return batch


def columns_of(events: Sequence[Stamped]) -> Any:
    """Events as one record batch, with whole prompts."""
    table = to_table(events)
    return pa.RecordBatch.from_arrays([it.combine_chunks() for it in table.columns], schema=table.schema)


def own_prompt_tokens(data: bytes) -> Any:
    """A segment's own prompt tokens, concatenated, up to any damage."""
    parts = [pa.array([], pa.int64())]
    with contextlib.suppress(Damaged, *_ARROW_ERRORS):
        _verify(data)
        for batch in _batches(data, included_fields=[_batches(data).schema.get_field_index("prompt_token_ids")]):
            batch.validate(full=True)
            if pa.types.is_list(batch[0].type) and batch[0].type.value_type in (pa.int32(), pa.int64()):
                parts.append(batch[0].values)
    return pa.concat_arrays(parts[1:] or parts)


def type_checked(events: Iterable[Stamped]) -> Iterator[Stamped]:
    """Check the types of events that came as msgpack, by passing them through the Arrow columns and back."""
    damage, taken = None, list[Stamped]()
    try:
        taken.extend(events)
    except Damaged as error:
        damage = error
    try:
        for batch in to_table(taken).to_batches():
            yield from from_batch(batch, list)
    except (*_ARROW_ERRORS, TypeError, OverflowError) as error:
        raise Damaged(f"is damaged ({error})") from error
    if damage is not None:
        raise damage


class PackedRows:
    """A packed segment's events by their number. Only the record batches that are asked for are unpacked."""

    def __init__(self, data: bytes, join: JoinPrompt) -> None:
        self._salvaged: list[Stamped] = []
        self._steps: Any = None
        self._join = join
        try:
            _verify(data)
            only_steps = pa.ipc.IpcReadOptions(included_fields=[0], use_threads=False)
            steps = pa.ipc.open_file(data, options=only_steps).read_all().column("step")
            steps.validate(full=True)
            self._starts = list(itertools.accumulate(map(len, steps.chunks), initial=0))
            whole = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
            self._steps, self._batch = steps, functools.lru_cache(2)(whole.get_batch)
        except (Damaged, *_ARROW_ERRORS):
            with contextlib.suppress(Damaged):
                self._salvaged.extend(read_packed(data, join))

    def __len__(self) -> int:
        return len(self._salvaged if self._steps is None else self._steps)

    def step_at(self, row: int) -> int:
        return self._salvaged[row].step if self._steps is None else int(self._steps[row].as_py() or 0)

    def between(self, first: int, stop: int) -> Iterator[Stamped]:
        """The events in these rows, up to any damage."""
        if self._steps is None:
            yield from self._salvaged[first:stop]
            return
        with contextlib.suppress(*_ARROW_ERRORS):
            for number, (start, end) in enumerate(itertools.pairwise(self._starts)):
                if max(first, start) < min(stop, end):
                    yield from from_batch(self._batch(number)[max(first - start, 0) : stop - start], self._join)
