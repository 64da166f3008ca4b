"""Convert a trace's events to Arrow columns, and back. docs/format.md describes the columns.

Both directions sit together so that they change together. Format 2 stores what stays the same from step to step in
a form that compresses to nothing: strings by dictionary, counters relative to the step, tokens without offsets.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from vllm_trace.traces import limits
from vllm_trace.traces.events import KIND_OF, KINDS, Stamped
from vllm_trace.traces.format import wellformed
from vllm_trace.traces.format.builders import builder_for

SplitPrompt = Callable[[list[int]], tuple[list[int], list[int]]]
"""Gives the runs that stand for a prompt's beginning, and the rest of its tokens. See `prompts.py`."""
JoinPrompt = Callable[[list[int]], list[int]]

_RELATIVE = {"num_computed_tokens": "computed_minus_step", "num_output_tokens": "outputs_minus_step"}
_ID_LISTS = ("new_req_ids", "resumed_req_ids", "finished_req_ids", "preempted_req_ids")


def _schema(word: Any, number: Any, **own: Any) -> Any:
    numbers, words = pa.list_(number), pa.list_(word)
    return pa.schema(
        [
            pa.field("step", pa.int64(), nullable=False),
            pa.field("time_us", pa.int64(), nullable=False),
            pa.field("kind", word, nullable=False),
            *{"name": word, "via": word, "in_step": pa.bool_(), "batch": pa.int64(), "request_id": word}.items(),
            *{"prompt_token_ids": numbers, "req_ids": words, "num_scheduled_tokens": numbers}.items(),
            *{"block_ids": pa.list_(pa.list_(numbers)), "draft_token_ids": pa.list_(numbers), **own}.items(),
            *dict.fromkeys(["finish_reasons", *_ID_LISTS, "finished_recving", "finished_sending"], words).items(),
            *{"message": word, "fields": word}.items(),
        ]
    )


def _format_2(number: Any) -> Any:
    flat = dict.fromkeys(["shared_prompt", *_RELATIVE.values(), "token_ids", "num_token_ids"], pa.list_(number))
    return _schema(pa.dictionary(pa.int32(), pa.string()), number, **flat)


SCHEMA, _WIDE = _format_2(pa.int32()), _format_2(pa.int64())
_LONGS = pa.list_(pa.int64())
_FORMAT_1 = _schema(pa.string(), pa.int64(), **dict.fromkeys(_RELATIVE, _LONGS), token_ids=pa.list_(_LONGS))
_OPTIONAL = {
    kind: {name for name, hint in cls.__annotations__.items() if hint.__forward_arg__.endswith("| None")}
    for kind, cls in KINDS.items()
}
_WITH_HOLES = ("block_ids", "finish_reasons")
"""Their lists hold null for some requests."""
_as_json = json.JSONEncoder(separators=(",", ":")).encode


class Columns:
    """Takes events a few at a time, so that they need not be kept, and gives them as one table."""

    def __init__(self, split: SplitPrompt = lambda prompt: ([], prompt)) -> None:
        self._split, self._length = split, 0
        self._builders = {it.name: builder_for(it.type) for it in SCHEMA}
        self._rows: dict[str, list[int]] = {name: [] for name in SCHEMA.names}
        """Those for which each column was given a value."""

    def add(self, events: Sequence[Stamped]) -> None:
        """Raises TypeError, ValueError or OverflowError for what no column holds, and is then of no more use."""
        first, self._length = self._length, self._length + len(events)
        steps, kinds = [it.step for it in events], [KIND_OF[type(it.event)] for it in events]
        for name, values in (("step", steps), ("time_us", [it.time_us for it in events]), ("kind", kinds)):
            self._put(name, range(first, self._length), values)
        by_kind, found = defaultdict(list), defaultdict[str, dict[int, Any]](dict)
        for row, kind in enumerate(kinds, first):
            by_kind[kind].append(row)
        for kind, rows in by_kind.items():
            transposed = zip(*[events[it - first].event for it in rows], strict=True)
            for name, column in zip(KINDS[kind]._fields, transposed, strict=True):
                found[name].update(zip(rows, column, strict=True))
        for name, by_row in found.items():
            rows = sorted(by_row)
            self._encode(name, rows, list(map(by_row.get, rows)))
            if name in _RELATIVE:
                self._builders[_RELATIVE[name]].subtract_from_the_last([steps[it - first] for it in rows])

    def _encode(self, name: str, rows: list[int], values: list[Any]) -> None:
        if name == "token_ids":
            self._put("num_token_ids", rows, [list(map(len, it)) for it in values])
            values = [list(itertools.chain.from_iterable(it)) for it in values]
        elif name == "fields":
            values = [_as_json(it) if it else None for it in values]
        elif name == "prompt_token_ids":
            parts = [self._split(it) if it else ([], it) for it in values]
            self._put("shared_prompt", rows, [runs or None for runs, _ in parts])
            values = [own for _, own in parts]
        self._put(_RELATIVE.get(name, name), rows, values)

    def _put(self, name: str, rows: Iterable[int], values: list[Any]) -> None:
        self._rows[name] += rows
        self._builders[name].extend(values)

    def table(self) -> Any:
        try:
            return self._table(SCHEMA)
        except OverflowError:  # what a broken sampler returns need not fit 32 bits
            return self._table(_WIDE)

    def _table(self, schema: Any) -> Any:
        columns = [self._builders[it.name].finish(it.type, self._rows[it.name], self._length) for it in schema]
        return pa.Table.from_arrays(columns, schema=schema)


def to_table(events: Sequence[Stamped]) -> Any:
    """With whole prompts."""
    columns = Columns()
    columns.add(events)
    return columns.table()


def from_batch(batch: Any, join: JoinPrompt) -> Iterator[Stamped]:
    """Raises ValueError, KeyError or one of pyarrow's errors if it holds something else than events."""
    batch.validate(full=True)
    is_flat = "num_token_ids" in batch.schema.names
    schema = (SCHEMA if batch.schema.equals(SCHEMA) else _WIDE) if is_flat else _FORMAT_1
    if batch.schema.names != schema.names:
        batch = batch.select(schema.names)
    if not batch.schema.equals(schema):
        batch = batch.cast(schema)
    columns = {name: as_python(batch.column(name), 1 + (name in _WITH_HOLES)) for name in schema.names}
    if sum(map(len, filter(None, columns["fields"]))) > limits.FILE_BYTES:
        raise ValueError("its fields are larger than the limit")
    columns["fields"] = [json.loads(text) if text else {} for text in columns["fields"]]
    if is_flat:
        _widen(columns)
    for row, (step, time_us, kind) in enumerate(zip(columns["step"], columns["time_us"], columns["kind"], strict=True)):
        if is_flat and (runs := columns["shared_prompt"][row]):
            columns["prompt_token_ids"][row] = join(runs) + (columns["prompt_token_ids"][row] or [])
        event = KINDS[kind](*[columns[name][row] for name in KINDS[kind]._fields])
        missing = {name for name, value in zip(event._fields, event, strict=True) if value is None}
        if not missing <= _OPTIONAL[kind] or step is None or time_us is None:
            raise ValueError(f"a {kind} event is incomplete")
        wellformed.check(event)
        yield Stamped(step, time_us, event)


def _widen(columns: dict[str, list[Any]]) -> None:
    for name, stored in _RELATIVE.items():
        rows = zip(columns["step"], columns[stored], strict=True)
        columns[name] = [values and [(step or 0) + it for it in values] for step, values in rows]
    columns["token_ids"] = list(map(_nested, columns["token_ids"], columns["num_token_ids"]))


def _nested(tokens: list[int] | None, counts: list[int] | None) -> list[list[int]] | None:
    if tokens is None or counts is None:
        return None
    if sum(counts) != len(tokens):
        raise ValueError("an event's tokens don't add up")
    return [tokens[start:end] for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def as_python(array: Any, nullable_levels: int) -> list[Any]:
    """Like `to_pylist`, which makes an object for every value on the way and takes several times as long."""
    kind, length = array.type, len(array)
    if array.null_count and nullable_levels <= 0:
        raise ValueError("a list holds null")
    if array.null_count == length:
        return [None] * length
    if pa.types.is_dictionary(kind):
        words, indices = array.dictionary.to_pylist(), as_python(array.indices, nullable_levels)
        if array.dictionary.null_count:
            raise ValueError("a dictionary holds null")
        return [it if it is None else words[it] for it in indices]
    values: list[Any]
    if pa.types.is_list(kind):
        ends = _integers(array, length + 1, 4)
        flat, first = as_python(array.values[ends[0] : ends[-1]], nullable_levels - 1), ends[0]
        values = [flat[start - first : end - first] for start, end in itertools.pairwise(ends)]
    elif pa.types.is_integer(kind):
        values = _integers(array, length, kind.byte_width)
    else:
        return list(array.to_pylist())
    if not array.null_count:
        return values
    bitmap = array.buffers()[0].to_pybytes()[array.offset // 8 : (array.offset + length) // 8 + 1]
    bits = f"{int.from_bytes(bitmap, 'little') >> array.offset % 8:0{length}b}"[::-1]
    return [value if bit == "1" else None for value, bit in zip(values, bits, strict=False)]


def _integers(array: Any, count: int, width: int) -> list[int]:
    data = memoryview(array.buffers()[1])[array.offset * width : (array.offset + count) * width]
    return (data.cast("i") if width == 4 else data.cast("q")).tolist()
