"""A segment of a stream, in both its forms: spool frames and compressed Arrow IPC.

The writer and the readers sit together so that they change together. docs/format.md describes the result.
"""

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
            batch.validate(full=True)
            yield from _from_batch(batch.select(SCHEMA.names).cast(SCHEMA))
    except (pa.ArrowException, OSError, KeyError, ValueError, RecursionError) as error:
        raise Damaged(f"is damaged ({error})" if whole else "is cut short") from error
    if not whole:
        raise Damaged("is cut short")


def _from_batch(batch: Any) -> Iterator[Stamped]:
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
    offset = 0
    while offset + FRAME_HEADER.size <= len(data):
        (size,) = FRAME_HEADER.unpack_from(data, offset)
        end = offset + FRAME_HEADER.size + size
        if end > len(data):
            break
        try:
            kind, step, time_us, values = msgpack.unpackb(data[end - size : end])
            stamped = Stamped(step, time_us, KINDS[kind](*values))
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged(f"is damaged at byte {offset}") from error
        yield stamped
        offset = end
    if offset < len(data) and not last:
        raise Damaged("is cut short")
