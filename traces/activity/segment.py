"""Read one segment's Arrow columns as arrays. Nothing here depends on another segment, so several are read at once.

An id can be used again, so within a segment a request is known by a *slot*. There is one for each id as it stood when
the segment began, and then one for each submit.

Columns that don't hold well-formed events raise ValueError, IndexError or one of pyarrow's errors.
"""

from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from vllm_trace.traces import events as ev
from vllm_trace.traces import limits

Array: TypeAlias = Any
"""One of NumPy's."""
ID_COLUMNS = ("req_ids", "request_id", "new_req_ids", "resumed_req_ids", "finished_req_ids", "preempted_req_ids")
"""Whatever needs slots needs these."""


class _Submitted(msgspec.Struct, gc=False):
    """The part of a submit's `fields` that bears on its times."""

    arrival_time: float = 0.0
    resumable: bool = False
    abort_immediately: bool = False
    inherited_tokens: int | None = None


class Submits(NamedTuple):
    """One entry for each submit."""

    step: Array
    time_us: Array
    arrival_time: Array
    is_resumable: Array
    aborts_at_once: Array
    is_inherited: Array


class Delivered(NamedTuple):
    slots: Array
    """Of each token that an output delivers."""
    whose: Array
    """Each slot that gets any."""
    first_rows: Array
    """Where each of those first does."""


class Lists:
    """A column of lists. Row n has `values[offsets[n] : offsets[n + 1]]`."""

    def __init__(self, column: Any) -> None:
        self.offsets: Array = column.offsets.to_numpy()
        self.values = column.values

    @cached_property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def rows_of(self, places: Array) -> Array:
        return self.offsets.searchsorted(places.astype(self.offsets.dtype), side="right") - 1

    def places_in(self, rows: Array) -> tuple[Array, Array]:
        """Of each value in these rows, its row and its place among the values."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        return rows.repeat(lengths), stretches(starts, lengths)

    def are_in(self, rows: Array) -> Array:
        """A mask over the values."""
        is_chosen = np.zeros(len(self.lengths), bool)
        is_chosen[rows] = True
        return is_chosen.repeat(self.lengths)

    def sums(self, rows: Array, values: Array) -> Array:
        totals = np.zeros(len(values) + 1, int)
        np.cumsum(values, out=totals[1:])
        return totals[self.offsets[rows + 1]] - totals[self.offsets[rows]]


def stretches(starts: Array, lengths: Array) -> Array:
    """So many numbers from each start on, laid end to end."""
    places = (starts - (lengths.cumsum() - lengths)).repeat(lengths)
    places += np.arange(len(places))
    return places


def firsts(values: Array, size: int) -> tuple[Array, Array]:
    """Of values from 0 to below `size`: those that occur, and where each first does."""
    places = np.full(size, -1)
    places[values[::-1]] = np.arange(len(values) - 1, -1, -1)  # of several for one place, the last is kept
    return (occurring := (places >= 0).nonzero()[0]), places[occurring]


def joined(parts: Any) -> Any:
    """Several records of arrays, all of one type, as one."""
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


class Segment:
    """Each part is worked out when it is first used, and needs only its own columns in `table`."""

    def __init__(self, table: Any, *, has_a_checkpoint: bool = False) -> None:
        self.table, self.has_a_checkpoint = table, has_a_checkpoint
        self._kinds, self._kind_names = table["kind"].indices.to_numpy(), table["kind"].dictionary.to_pylist()
        self._rows, self._lists = dict[str, Array](), dict[str, Lists]()

    def has(self, columns: tuple[str, ...]) -> bool:
        return set(columns) <= set(self.table.schema.names)

    def rows(self, kind: type[ev.Event]) -> Array:
        if (name := ev.KIND_OF[kind]) not in self._kind_names:
            return np.zeros(0, int)
        if name not in self._rows:
            self._rows[name] = (self._kinds == self._kind_names.index(name)).nonzero()[0]
        return self._rows[name]

    def lists(self, name: str) -> Lists:
        if name not in self._lists:
            self._lists[name] = Lists(self.table[name])
        return self._lists[name]

    def fields(self, rows: Array, record: type[Any]) -> list[Any]:
        """Of these rows, as much as `record` has attributes for."""
        texts = self.table["fields"].take(rows).dictionary_decode().view(pa.binary()).fill_null(b"{}")
        return list(map(msgspec.json.Decoder(record).decode, texts.to_numpy(zero_copy_only=False)))

    @cached_property
    def step(self) -> Array:
        return self.table["step"].to_numpy()

    @cached_property
    def time_us(self) -> Array:
        return self.table["time_us"].to_numpy()

    # Submits.

    @cached_property
    def submit_rows(self) -> Array:
        return self.rows(ev.Submit)

    def submits(self) -> Submits:
        rows = self.submit_rows
        fields = self.fields(rows, _Submitted)
        types = {"arrival_time": float, "resumable": bool, "abort_immediately": bool}
        values = (np.fromiter(map(attrgetter(name), fields), it, len(rows)) for name, it in types.items())
        is_inherited = np.array([it.inherited_tokens is not None for it in fields], bool)
        return Submits(self.step[rows], self.time_us[rows], *values, is_inherited)  # type: ignore[call-arg]

    @cached_property
    def prompt_lengths(self) -> Array:
        own, shared = self.lists("prompt_token_ids"), self.lists("shared_prompt")
        lengths = shared.values.to_numpy().reshape(-1, 3) * (0, 0, 1)
        return own.lengths[self.submit_rows] + shared.sums(self.submit_rows, lengths.ravel())

    # Ids and slots.

    @cached_property
    def _encoded(self) -> tuple[Any, dict[str, Array]]:
        """The ids, and for each column that has some, the code of each word in its dictionary."""
        own = [self._words(it).dictionary for it in ID_COLUMNS]
        words = pa.concat_arrays(own).dictionary_encode()
        codes = np.split(words.indices.to_numpy(), np.cumsum([len(it) for it in own[:-1]]))
        return words.dictionary, dict(zip(ID_COLUMNS, codes, strict=True))

    def _words(self, name: str) -> Any:
        return self.table[name] if name == "request_id" else self.lists(name).values

    @property
    def ids(self) -> Any:
        """An Arrow array. An id's *code* is its place in it."""
        return self._encoded[0]

    def codes(self, name: str) -> Array:
        """Of the values in a column of lists of ids."""
        return self._encoded[1][name][self._words(name).indices.to_numpy()]

    @cached_property
    def req_ids(self) -> Lists:
        return self.lists("req_ids")

    @cached_property
    def _req_codes(self) -> Array:
        """Its dictionary comes first, so unless that holds a word twice, its indices are the codes."""
        if not np.array_equal(codes := self._encoded[1]["req_ids"], np.arange(len(codes))):
            return self.codes("req_ids")
        return self.req_ids.values.indices.to_numpy()

    @cached_property
    def submit_codes(self) -> Array:
        return self._encoded[1]["request_id"][self.table["request_id"].indices.take(self.submit_rows).to_numpy()]

    @property
    def num_slots(self) -> int:
        return len(self.ids) + len(self.submit_rows)

    @cached_property
    def _chains(self) -> tuple[Array, Array, Array]:
        """The last slot of each code. And of each slot, the row at which it begins and the slot before it."""
        codes = np.concatenate([np.arange(len(self.ids)), self.submit_codes])
        order, last, earlier = codes.argsort(kind="stable"), np.zeros(len(self.ids), int), np.zeros(len(codes), int)
        last[codes], earlier[order[1:]] = np.arange(len(codes)), order[:-1]
        return last, np.concatenate([np.full(len(self.ids), -1), self.submit_rows]), earlier

    def slots(self, codes: Array, rows: Array) -> Array:
        last, begins, earlier = self._chains
        slots = last.take(codes)
        early = (begins.take(slots) > rows).nonzero()[0]
        while len(early):
            slots[early] = earlier[slots[early]]
            early = early[begins[slots[early]] > rows[early]]
        return slots

    def slots_in(self, rows: Array) -> tuple[Array, Array]:
        """Of each of these rows' `req_ids`, its row and its slot."""
        rows, places = self.req_ids.places_in(rows)
        return rows, self.slots(self._req_codes.take(places), rows)

    def beside_the_ids(self, name: str, rows: Array) -> Lists:
        """A column that has a value for each of these rows' `req_ids`, and none in any other row."""
        column = self.lists(name)
        lengths = column.lengths[rows]
        if (lengths != self.req_ids.lengths[rows]).any():
            raise ValueError(f"{name} does not fit req_ids")
        if lengths.sum() != len(column.values):
            raise ValueError(f"{name} is set where it has no meaning")
        return column

    def slots_beside(self, column: Lists, places: Array) -> tuple[Array, Array]:
        """For places in a column that is beside the ids: their rows, and their requests' slots."""
        rows = column.rows_of(places)
        return rows, self.slots(self._req_codes[self.req_ids.offsets[rows] + places - column.offsets[rows]], rows)

    def delivered(self) -> Delivered:
        outputs, counts = self.rows(ev.Output), self.lists("num_token_ids")
        lengths = counts.lengths[outputs]
        if (lengths != self.req_ids.lengths[outputs]).any():
            raise ValueError("num_token_ids does not fit req_ids")
        codes, each = self._req_codes[self.req_ids.are_in(outputs)], counts.values.to_numpy()
        ends = lengths.cumsum()
        if not each.min(initial=1) == each.max(initial=1) == 1:  # it is, without drafts
            each = each[counts.are_in(outputs)]
            if each.sum() > limits.FILE_BYTES // 4:
                raise ValueError("its tokens are more than the limit")
            codes, ends = codes.repeat(each), np.append(0, each.cumsum())[ends]
        last, begins, _ = self._chains
        slots = last.take(codes)
        whose, first = firsts(slots, self.num_slots)
        if (begins[whose] > outputs[ends.searchsorted(first, side="right")]).any():  # an id's earlier use has tokens
            slots = self.slots(codes, outputs.repeat(np.diff(ends, prepend=0)))
            whose, first = firsts(slots, self.num_slots)
        return Delivered(slots, whose, outputs[ends.searchsorted(first, side="right")])
