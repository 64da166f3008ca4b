"""Take from one segment's Arrow columns what `run.py` adds up. Nothing here depends on another segment.

An id can be used again, so within a segment a request is known by a *slot*. There is one for each id as it stood when
the segment began, and then one for each submit.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vllm_trace.traces import events as ev
from vllm_trace.traces import limits

RESUME, SUBMIT, PREEMPT, ADMIT, FORGET, ABORT, FINISH = range(7)
"""What can happen to a request. Within one event it happens in this order."""
COLUMNS = (
    *("step", "time_us", "kind", "batch", "request_id", "req_ids", "fields", "prompt_token_ids", "shared_prompt"),
    *("num_scheduled_tokens", "computed_minus_step", "block_ids", "num_token_ids", "finish_reasons"),
    *("new_req_ids", "resumed_req_ids", "finished_req_ids", "preempted_req_ids"),
)
TOKENS = "token_ids"
"""Only a search for text reads this column too."""
Array: TypeAlias = Any
"""One of NumPy's."""


class Submitted(msgspec.Struct):
    """The part of a submit's `fields` that bears on its times."""

    arrival_time: float = 0.0
    resumable: bool = False
    abort_immediately: bool = False
    inherited_tokens: int | None = None


class Batches(NamedTuple):
    """One entry for each SchedulerOutput."""

    step: Array
    time_us: Array
    requests: Array
    tokens: Array
    context: Array
    """The tokens that its requests had computed before."""
    attention: Array
    """The pairs of a query and a key in its chunks of more than one token."""


class _Lists(NamedTuple):
    """A column of lists. Row n has `values[offsets[n] : offsets[n + 1]]`."""

    offsets: Array
    values: Any

    @classmethod
    def of(cls, column: Any) -> "_Lists":
        return cls(column.offsets.to_numpy(), column.values)

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def rows_of(self, places: Array) -> Array:
        return np.searchsorted(self.offsets, places, side="right") - 1

    def places_in(self, rows: Array) -> tuple[Array, Array]:
        """Of each value in these rows, its row and its place among the values."""
        starts, lengths = self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return np.repeat(rows, lengths), np.arange(len(shifts)) + shifts

    def sums(self, rows: Array, values: Array) -> Array:
        totals = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
        return np.asarray(totals[self.offsets[rows + 1]] - totals[self.offsets[rows]])


class Segment:
    """Raises ValueError, IndexError or one of pyarrow's errors if the columns don't hold well-formed events."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self.step, self.time_us = table["step"].to_numpy(), table["time_us"].to_numpy()
        self._kinds, self._kind_names = table["kind"].indices.to_numpy(), table["kind"].dictionary.to_pylist()
        self._ids = _Lists.of(table["req_ids"])
        self._id_codes = self._ids.values.indices.to_numpy()
        self._words = pc.unique(pa.concat_arrays([self._ids.values.dictionary, table["request_id"].dictionary]))
        self.ids: list[str] = self._words.to_numpy(zero_copy_only=False).tolist()
        self._read_submits()
        self._read_batches()
        self._read_outputs()
        self.crashes = self.step[self._rows(ev.Crash)].tolist()
        self.happenings = self._happenings()
        """In order: what happened, to which slot, the step, the time, and for `FINISH` the place in `reasons`."""
        self.has_a_gap = bool(len(self._rows(ev.Gap)))

    def _rows(self, kind: type[ev.Event]) -> Array:
        name = ev.KIND_OF[kind]
        return np.flatnonzero(self._kinds == (self._kind_names.index(name) if name in self._kind_names else -1))

    def _codes(self, words: Any) -> Array:
        """Each one's place in `ids`, or -1."""
        places = pc.index_in(words.dictionary, value_set=self._words).fill_null(-1).to_numpy()
        return np.asarray(places[words.indices.to_numpy()])

    def _beside_the_ids(self, name: str, rows: Array) -> _Lists:
        """A column that has a value for each of these rows' `req_ids`, and none in any other row."""
        column = _Lists.of(self._table[name])
        if not np.array_equal(column.lengths[rows], self._ids.lengths[rows]):
            raise ValueError(f"{name} does not fit req_ids")
        if column.lengths[rows].sum() != len(column.values):
            raise ValueError(f"{name} is set where it has no meaning")
        return column

    def _read_submits(self) -> None:
        rows = self.submit_rows = self._rows(ev.Submit)
        self.submit_codes = self._codes(self._table["request_id"].take(rows))
        texts = self._table["fields"].take(rows).dictionary_decode().fill_null("{}").to_numpy(zero_copy_only=False)
        self.submits = list(map(msgspec.json.Decoder(Submitted).decode, texts))
        own, shared = (_Lists.of(self._table[name]) for name in ("prompt_token_ids", "shared_prompt"))
        self.own_tokens, self.runs = own.values.to_numpy(), shared.values.to_numpy().reshape(-1, 3)
        self.own_spans = np.stack([own.offsets[rows], own.offsets[rows + 1]], axis=1)
        self.run_spans = np.stack([shared.offsets[rows], shared.offsets[rows + 1]], axis=1) // 3
        is_a_length = np.arange(self.runs.size) % 3 == 2
        self.prompt_lengths = own.lengths[rows] + shared.sums(rows, self.runs.ravel() * is_a_length)
        latest, earlier = list(range(len(self.ids))), []
        for slot, code in enumerate(self.submit_codes.tolist(), len(self.ids)):
            earlier.append(latest[code])
            latest[code] = slot
        self._latest, self._earlier = np.array(latest, int), np.array([*range(len(self.ids)), *earlier], int)
        self._begins = np.concatenate([np.full(len(self.ids), -1), rows])

    def _slots(self, codes: Array, rows: Array) -> Array:
        slots: Array = self._latest[codes]
        early = np.flatnonzero(self._begins[slots] > rows)
        while len(early):
            slots[early] = self._earlier[slots[early]]
            early = early[self._begins[slots[early]] > rows[early]]
        return slots

    def _slots_beside(self, column: _Lists, places: Array) -> tuple[Array, Array]:
        """For places in a column that is beside the ids: their rows, and their requests' slots."""
        rows = column.rows_of(places)
        return rows, self._slots(self._id_codes[self._ids.offsets[rows] + places - column.offsets[rows]], rows)

    def _read_batches(self) -> None:
        rows = self._rows(ev.Schedule)
        counts, computed = (self._beside_the_ids(it, rows) for it in ("num_scheduled_tokens", "computed_minus_step"))
        tokens, relative, requests = counts.values.to_numpy(), computed.values.to_numpy(), counts.lengths[rows]
        context = computed.sums(rows, relative) + self.step[rows] * requests
        chunks = np.flatnonzero(tokens > 1)
        chunk_rows = counts.rows_of(chunks)
        pairs = tokens[chunks] * (relative[chunks] + self.step[chunk_rows] + tokens[chunks] / 2)
        attention = np.bincount(chunk_rows, pairs, len(self.step))[rows]
        self.batches = Batches(
            self.step[rows], self.time_us[rows], requests, counts.sums(rows, tokens), context, attention
        )

        admitting, places = computed.places_in(np.flatnonzero(_Lists.of(self._table["new_req_ids"]).lengths))
        self.starts = self._slots_beside(computed, places)[1], relative[places] + self.step[admitting]
        """In the steps that admit a request: each slot, with the tokens that it had computed."""
        tables = self._beside_the_ids("block_ids", rows)
        groups = _Lists.of(tables.values)
        blocks = _Lists.of(groups.values)
        given, slots = self._slots_beside(tables, groups.rows_of(np.arange(len(blocks.lengths))))
        self.blocks = (*(np.repeat(it, blocks.lengths) for it in (slots, self.step[given])), blocks.values.to_numpy())
        """Each slot that is given a block, the step, and the block."""
        landing = self._rows(ev.ModelOutput)
        self.landings = self._table["batch"].take(landing).to_numpy(), self.time_us[landing]

    def _read_outputs(self) -> None:
        self._outputs = self._rows(ev.Output)
        rows, places = self._ids.places_in(self._outputs)
        counts = _Lists.of(self._table["num_token_ids"])
        if not np.array_equal(counts.lengths[self._outputs], self._ids.lengths[self._outputs]):
            raise ValueError("num_token_ids does not fit req_ids")
        each = counts.values.to_numpy()[places + (counts.offsets - self._ids.offsets)[rows]]
        if TOKENS in self._table.schema.names:
            tokens = _Lists.of(self._table[TOKENS])
            self.tokens = tokens.values.to_numpy()[tokens.places_in(self._outputs)[1]]
            if each.sum() != len(self.tokens):
                raise ValueError("an event's tokens don't add up")
        if each.sum() > limits.FILE_BYTES // 4:
            raise ValueError("its tokens are more than the limit")
        slots = self._slots(self._id_codes[places], rows)
        self.token_slots = np.repeat(slots, each)
        """The slot of each token that was delivered."""
        self.first_token_us = np.full(len(self._begins), -1)
        self.first_token_us[self.token_slots[::-1]] = self.time_us[np.repeat(rows, each)[::-1]]

    def _happenings(self) -> Iterator[tuple[int, int, int, int, int]]:
        resumes, submitted = self._rows(ev.Resume), len(self.ids) + np.arange(len(self.submit_rows))
        parts = [(RESUME, resumes, resumes * 0), (SUBMIT, self.submit_rows, submitted)]
        named = {
            "preempted_req_ids": PREEMPT,
            "new_req_ids": ADMIT,
            "resumed_req_ids": ADMIT,
            "finished_req_ids": FORGET,
        }
        for name, what in named.items():
            column = _Lists.of(self._table[name])
            codes = self._codes(column.values)
            rows = column.rows_of(known := np.flatnonzero(codes >= 0))
            parts.append((what, rows, self._slots(codes[known], rows)))
        rows, places = self._ids.places_in(self._rows(ev.Abort))
        parts.append((ABORT, rows, self._slots(self._id_codes[places], rows)))
        reasons = self._beside_the_ids("finish_reasons", self._outputs)
        places = pc.indices_nonzero(reasons.values.is_valid()).to_numpy().astype(int)
        parts.append((FINISH, *self._slots_beside(reasons, places)))
        whats = np.concatenate([np.full(len(it[1]), it[0]) for it in parts])
        rows, slots = (np.concatenate([it[n] for it in parts]) for n in (1, 2))
        details = np.concatenate([np.zeros(len(rows) - len(places), int), reasons.values.indices.take(places)])
        order = np.lexsort((whats, rows))
        columns = whats, slots, self.step[rows], self.time_us[rows], details
        return zip(*(it[order].tolist() for it in columns), strict=True)

    @property
    def reasons(self) -> list[str]:
        return list(self._table["finish_reasons"].values.dictionary.to_pylist())
