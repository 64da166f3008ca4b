"""A segment of a stream, in both its forms: spool frames and compressed Arrow IPC.

The writer and the readers sit together so that they change together. docs/format.md describes the result.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgpack
import pyarrow as pa

from vllm_trace.traces.events import FORMAT, KIND_OF, KINDS, Stamped, Start, is_entry
from vllm_trace.traces.layout import FRAME_HEADER

_IDS = pa.list_(pa.string())
_INTS = pa.list_(pa.int64())

SCHEMA = pa.schema(
    [
        pa.field("step", pa.int64(), nullable=False),
        pa.field("time_us", pa.int64(), nullable=False),
        pa.field("kind", pa.string(), nullable=False),
        ("name", pa.string()),
        ("via", pa.string()),
        ("in_step", pa.bool_()),
        ("batch", pa.int64()),
        ("request_id", pa.string()),
        ("prompt_token_ids", _INTS),
        ("req_ids", _IDS),
        ("num_scheduled_tokens", _INTS),
        ("num_computed_tokens", _INTS),
        ("num_output_tokens", _INTS),
        ("block_ids", pa.list_(pa.list_(_INTS))),
        ("draft_token_ids", pa.list_(_INTS)),
        ("token_ids", pa.list_(_INTS)),
        ("finish_reasons", _IDS),
        ("new_req_ids", _IDS),
        ("resumed_req_ids", _IDS),
        ("finished_req_ids", _IDS),
        ("preempted_req_ids", _IDS),
        ("finished_recving", _IDS),
        ("finished_sending", _IDS),
        ("message", pa.string()),
        ("fields", pa.string()),
    ],
    metadata={"vllm_trace_format": str(FORMAT)},
)

_OPTIONAL = {
    kind: {name for name, hint in cls.__annotations__.items() if hint.__forward_arg__.endswith("| None")}
    for kind, cls in KINDS.items()
}
_FILE_MAGIC = b"ARROW1\0\0"
_ARROW_ERRORS = (pa.ArrowException, OSError, KeyError, ValueError, RecursionError)
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 2048


class Damaged(Exception):
    """A segment ends early or holds something else than events. Those before the damage were yielded."""


class SegmentWriter:
    """Writes one packed segment.

    A cut file loses only the record batch that the cut falls in. So batches end between steps, and grow with
    the file: a short trace loses little, and a long one still compresses well.
    """

    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        self._writer = pa.ipc.new_file(str(path), SCHEMA, options=options)
        self._pending: list[Stamped] = []
        self._written = 0

    def add(self, stamped: Stamped) -> None:
        wanted = min(max(self._written // 4, _SMALLEST_BATCH), _LARGEST_BATCH)
        if len(self._pending) >= wanted and is_entry(stamped.event):
            self._flush()
        self._pending.append(stamped)
        if isinstance(stamped.event, Start):
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_batch(_to_batch(self._pending))
            self._written += len(self._pending)
            self._pending = []


def write_segment(path: Path, events: Iterable[Stamped]) -> None:
    writer = SegmentWriter(path)
    try:
        for stamped in events:
            writer.add(stamped)
    finally:
        writer.close()


def _to_batch(events: list[Stamped]) -> Any:
    columns: dict[str, list[Any]] = {name: [None] * len(events) for name in SCHEMA.names}
    for row, (step, time_us, event) in enumerate(events):
        columns["step"][row] = step
        columns["time_us"][row] = time_us
        columns["kind"][row] = KIND_OF[type(event)]
        for name, value in zip(event._fields, event, strict=True):
            columns[name][row] = value
    columns["fields"] = [json.dumps(it, separators=(",", ":")) if it else None for it in columns["fields"]]
    return pa.RecordBatch.from_pydict(columns, schema=SCHEMA)


def read_packed(data: bytes) -> Iterator[Stamped]:
    """An IPC file is a stream between two magic strings, so it can be read without its footer."""
    if not data.startswith(_FILE_MAGIC):
        raise Damaged("is cut short" if _FILE_MAGIC.startswith(data) else "is not an Arrow file")
    whole = len(data) > len(_FILE_MAGIC) and data.endswith(_FILE_MAGIC[:6])
    try:
        for batch in pa.ipc.open_stream(pa.py_buffer(data).slice(len(_FILE_MAGIC))):
            yield from _from_batch(batch)
    except _ARROW_ERRORS as error:
        raise Damaged(f"is damaged ({error})" if whole else "is cut short") from error
    if not whole:
        raise Damaged("is cut short")


def _from_batch(batch: Any) -> Iterator[Stamped]:
    batch.validate(full=True)
    if not batch.schema.equals(SCHEMA):
        batch = batch.select(SCHEMA.names).cast(SCHEMA)
    columns = {name: batch.column(name).to_pylist() for name in SCHEMA.names}
    columns["fields"] = [json.loads(text) if text else {} for text in columns["fields"]]
    for row, kind in enumerate(columns["kind"]):
        cls = KINDS[kind]
        values = [columns[name][row] for name in cls._fields]
        missing = {name for name, value in zip(cls._fields, values, strict=True) if value is None}
        if not missing <= _OPTIONAL[kind] or not isinstance(columns["fields"][row], dict):
            raise ValueError(f"a {kind} event is incomplete")
        yield Stamped(columns["step"][row], columns["time_us"][row], cls(*values))


def read_spool(data: bytes, *, last: bool) -> Iterator[Stamped]:
    """A torn frame is normal at the end of a stream's last file: the engine was killed, or still writes."""
    start = 0
    for end in _frame_ends(data, 0):
        yield _from_frame(data, start, end)
        start = end
    if start < len(data) and not last:
        raise Damaged("is cut short")


def _frame_ends(data: bytes, offset: int) -> Iterator[int]:
    while offset + FRAME_HEADER.size <= len(data):
        offset += FRAME_HEADER.size + FRAME_HEADER.unpack_from(data, offset)[0]
        if offset <= len(data):
            yield offset


def _from_frame(data: bytes, start: int, end: int) -> Stamped:
    try:
        kind, step, time_us, values = msgpack.unpackb(data[start + FRAME_HEADER.size : end])
        return Stamped(int(step), time_us, KINDS[kind](*values))
    except (ValueError, TypeError, KeyError) as error:
        raise Damaged(f"is damaged at byte {start}") from error


class PackedRows:
    """A packed segment's events by their number. Only the record batches that are asked for are unpacked."""

    def __init__(self, data: bytes) -> None:
        self._salvaged: list[Stamped] = []
        self._steps: Any = None
        try:
            only_steps = pa.ipc.IpcReadOptions(included_fields=[0], use_threads=False)
            steps = pa.ipc.open_file(data, options=only_steps).read_all().column("step")
            steps.validate(full=True)
            self._starts = list(itertools.accumulate(map(len, steps.chunks), initial=0))
            whole = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
            self._steps, self._batch = steps, functools.lru_cache(2)(whole.get_batch)
        except _ARROW_ERRORS:
            with contextlib.suppress(Damaged):
                self._salvaged.extend(read_packed(data))

    def __len__(self) -> int:
        return len(self._salvaged if self._steps is None else self._steps)

    def step_at(self, row: int) -> int:
        return self._salvaged[row].step if self._steps is None else int(self._steps[row].as_py() or 0)

    def between(self, first: int, stop: int) -> Iterator[Stamped]:
        """Up to any damage."""
        if self._steps is None:
            yield from self._salvaged[first:stop]
            return
        with contextlib.suppress(*_ARROW_ERRORS):
            for number, (start, end) in enumerate(itertools.pairwise(self._starts)):
                if max(first, start) < min(stop, end):
                    yield from _from_batch(self._batch(number)[max(first - start, 0) : stop - start])


class SpooledRows:
    """The same for a spool file. `earlier` is that file when it was shorter."""

    def __init__(self, data: bytes, earlier: "SpooledRows | None") -> None:
        self._data = data
        self._starts: list[int] = earlier._starts if earlier and earlier._starts[-1] <= len(data) else [0]
        self._starts = [*self._starts, *_frame_ends(data, self._starts[-1])]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def step_at(self, row: int) -> int:
        return next((it.step for it in self.between(row, row + 1)), 0)

    def between(self, first: int, stop: int) -> Iterator[Stamped]:
        with contextlib.suppress(Damaged):
            for start, end in itertools.pairwise(self._starts[first : stop + 1]):
                yield _from_frame(self._data, start, end)


Rows = PackedRows | SpooledRows
