"""Add a trace's segments up to arrays: one entry for each request, for each step, and for each stay in a queue.

Only the columns that a question needs are read. Those of the load are read when they are first needed, unless the
caller says that they will be.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity import lives, load
from vllm_trace.traces.activity.clock import Clock
from vllm_trace.traces.activity.lives import NEVER, Happenings
from vllm_trace.traces.activity.load import Load, Work
from vllm_trace.traces.activity.reading import read_again, read_all
from vllm_trace.traces.activity.segment import ID_COLUMNS, Array, Segment, Submits, joined
from vllm_trace.traces.format.reader import Trace

_OF_SUBMITS = ("step", "time_us", "kind", "request_id", "fields")
_COLUMNS = (*_OF_SUBMITS, *ID_COLUMNS, *lives.COLUMNS)
_OF_THE_LOAD = ("step", "time_us", "kind", *ID_COLUMNS, *load.COLUMNS)


class Question(Protocol):
    """Takes something more from each segment in the same pass, on several threads."""

    columns: tuple[str, ...]

    def take(self, segment: Segment) -> Any: ...


class Requests(NamedTuple):
    """By their number, which is in the order of their submits. Times are `time_us`, and steps are steps made."""

    ids: list[str]
    uses: list[int]
    """How often the id had been used before."""
    finish_reasons: list[str | None]
    submit_step: Array
    submit_us: Array
    arrival_us: Array
    end_step: Array
    end_us: Array
    is_inherited: Array


class _Part(NamedTuple):
    """What is kept of a segment."""

    ids: Any
    submit_codes: Array
    submits: Submits
    happenings: Happenings
    as_resumed: Happenings
    """The same, for when reading resumes at its checkpoint."""
    batch_steps: Array
    batch_times: Array
    crashes: Array
    ends: list[tuple[int, int]]
    """The step and the time of its first and its last event, if it has any."""
    work: Work | None
    answer: Any


def _part_of(segment: Segment, question: Question | None) -> _Part:
    """A segment that is not read as stored has every column. It may yet change, so its work is taken now."""
    batches, events = segment.rows(ev.Schedule), lives.happenings_in(segment)
    return _Part(
        segment.ids,
        segment.submit_codes,
        segment.submits(),
        events,
        joined([lives.running_from_the_start(segment, events), events]) if segment.has_a_checkpoint else events,
        segment.step[batches],
        segment.time_us[batches],
        segment.step[segment.rows(ev.Crash)],
        [(int(segment.step[it]), int(segment.time_us[it])) for it in (0, -1) if len(segment.step)],
        load.work_in(segment) if segment.has(load.COLUMNS) else None,
        question and question.take(segment),
    )


class Run:
    """One pass over a trace."""

    def __init__(self, trace: Trace, question: Question | None = None, *, with_load: bool = False) -> None:
        self.trace = trace
        self.openings: list[ev.Stamped] = []
        """The made-up events with which it begins, or resumes, at checkpoints."""
        columns = [*_COLUMNS, *(load.COLUMNS if with_load else ()), *(question.columns if question else ())]
        read = list(read_all(trace, columns, lambda it: _part_of(it, question), self.openings))
        self._numbers, parts = [it for it, _ in read], [it for _, it in read]
        self._work, self._ends = [it.work for it in parts], [it.ends for it in parts]
        self._load: Load | None = None
        ends = [it for part in parts for it in part.ends] or [(0, 0)]
        self.began_us = min((it.ends[0][1] for it in parts if it.ends), default=NEVER)
        self.last_step, self.last_us = ends[-1]
        self.crashes: list[int] = np.concatenate([it.crashes for it in parts]).tolist()
        """The step of each."""
        self._batch_steps = np.concatenate([it.batch_steps for it in parts])
        self._batch_times = np.concatenate([it.batch_times for it in parts])
        self._follow(parts)
        self.answers: list[tuple[Any, Array]] = list(zip([it.answer for it in parts], self._in_slots, strict=True))
        """What the question took from each segment, with the number of the request in each of its slots, or -1."""

    def _follow(self, parts: Sequence[_Part]) -> None:
        ids = pa.concat_arrays([it.ids.cast(pa.large_string()) for it in parts]).dictionary_encode()
        codes, in_slots = _submits_in_slots(parts, ids.indices.to_numpy(), len(ids.dictionary))
        taken = zip(parts, [0, *self._numbers], strict=False)
        events = [it.happenings if number_before else it.as_resumed for it, number_before in taken]
        events = [it._replace(whom=own[it.whom]) for it, own in zip(events, in_slots, strict=True)]
        submits: Submits = joined([it.submits for it in parts])
        found = lives.follow(joined(events), submits, codes, self.last_step)
        self.waiting, self.running, self.preemptions = found.waiting, found.running, found.preemptions
        numbers = np.append(found.request_of_submit, -1)
        self._in_slots = [numbers[it[:-1]] for it in in_slots]
        first = Submits(*(it[found.submit] for it in submits))
        self.clock = Clock.of(self.trace.header, first)
        self.requests = Requests(
            ids.dictionary.take(codes[found.submit]).to_numpy(zero_copy_only=False).tolist(),
            found.use.tolist(),
            found.finish_reason.tolist(),
            first.step,
            first.time_us,
            self.clock.arrivals(first.arrival_time, first.time_us),
            found.end_step,
            found.end_us,
            first.is_inherited,
        )

    @property
    def load(self) -> Load:
        self._load = self._load or self._load_of(range(len(self._work)))
        return self._load

    def load_beside(self, numbers: Sequence[int]) -> Load:
        """A load that is whole for these requests, and for all that lived at the same time as one of them."""
        if self._load is not None:
            return self._load
        first, last, spans = self.requests.submit_step, self.requests.end_step, set()
        for number in numbers:
            is_beside = (first <= last[number]) & (last >= first[number] - 1)
            spans.add((first[is_beside].min(initial=NEVER), last[is_beside].max(initial=0) + 1))
        chosen = (
            n
            for n, ends in enumerate(self._ends)
            if not ends or any(low <= ends[1][0] and ends[0][0] <= high for low, high in spans)
        )
        return self._load_of(list(chosen))

    def _load_of(self, chosen: Sequence[int]) -> Load:
        def take(segment: Segment) -> tuple[Work, int]:
            return load.work_in(segment), segment.num_slots

        unread = [it for it in chosen if self._work[it] is None]
        again = read_again(self.trace, [self._numbers[it] for it in unread], _OF_THE_LOAD, take)
        for index, read in zip(unread, again, strict=True):
            self._work[index] = read[0] if read and read[1] == len(self._in_slots[index]) else None
        parts = [(work, self._in_slots[it]) for it in chosen if (work := self._work[it]) is not None]
        return Load(parts, self.running, len(self.requests.ids))

    def setting(self, name: str) -> float:
        """One of the header's `settings`. Infinite if the trace lacks it."""
        settings = self.trace.header.get("settings")
        value = settings.get(name) if isinstance(settings, dict) else None
        return value if isinstance(value, int) and 0 < value < NEVER else math.inf

    @property
    def num_blocks(self) -> float:
        """Without the null block."""
        return max(self.setting("block_pool.num_gpu_blocks") - 1, 1)

    def time_of(self, step: int) -> str | None:
        """When it was scheduled, on the wall clock."""
        index = self._batch_steps.searchsorted(step)
        return self.clock.iso(self._batch_times[index] if index < len(self._batch_times) else self.last_us)

    def step_at(self, time_us: float) -> int:
        """The last that was scheduled by then."""
        index = self._batch_times.searchsorted(time_us, side="right")
        return int(self._batch_steps[index - 1]) if index else 1


def _submits_in_slots(parts: Sequence[_Part], codes: Array, num_codes: int) -> tuple[Array, list[Array]]:
    """`codes` numbers the parts' ids. Gives each submit's, and for each part the latest submit in each slot.

    An id that was never submitted has -1, and so has one slot past the last, for what concerns no request.
    """
    latest, of_submits, in_slots, made = np.full(num_codes, -1), [], [], 0
    for part, own in zip(parts, np.split(codes, np.cumsum([len(it.ids) for it in parts[:-1]], dtype=int)), strict=True):
        new = np.arange(made, made := made + len(part.submit_codes))
        in_slots.append(np.concatenate([latest[own], new, [-1]]))
        of_submits.append(own[part.submit_codes])
        latest[of_submits[-1]] = new
    return np.concatenate(of_submits), in_slots


def clock_of(trace: Trace) -> Clock:
    """The clock of its `Run`, from the submits alone if each of them begins a request."""
    if trace.header.get(ev.HAS_REPLAY_TIMES):
        return Clock(None)

    def take(segment: Segment) -> tuple[Submits, Any]:
        return segment.submits(), segment.table["request_id"].take(segment.submit_rows).cast(pa.large_string())

    submits, ids = zip(*(it for _, it in read_all(trace, _OF_SUBMITS, take, [])), strict=True)
    every = pa.concat_arrays(ids)
    return Clock.of(trace.header, joined(submits)) if len(every.unique()) == len(every) else Run(trace).clock
