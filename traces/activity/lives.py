"""Work out when each request began, ran, waited and ended, from the few events that say so.

The rules for a plain request are applied to whole arrays. Only streaming sessions are followed event by event.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.segment import Array, Segment, Submits, firsts

NEVER = 2**62
"""The step and the time of what has not happened."""

RESUME, SUBMIT, PREEMPT, ADMIT, FORGET, ABORT, FINISH = range(7)
"""What can happen to a request. Within one event it happens in this order."""
_NAMED = {"preempted_req_ids": PREEMPT, "new_req_ids": ADMIT, "resumed_req_ids": ADMIT, "finished_req_ids": FORGET}
COLUMNS = ("finish_reasons",)

_AS_BEFORE, _WAITING, _RUNNING, _IDLE, _ENDED = range(5)
"""A request's state after a happening. A streaming session is idle between two turns."""
_STATES = (_AS_BEFORE, _WAITING, _WAITING, _RUNNING, _AS_BEFORE, _ENDED, _ENDED)
"""That of a plain request, by what has happened."""


class Happenings(NamedTuple):
    """In the order of the trace."""

    what: Array
    whom: Array
    """In a segment, a slot. In a run, the number of the id's latest submit, or -1."""
    step: Array
    time_us: Array
    reason: Array
    """Why it ended, for `ABORT` and `FINISH`."""


class Stays(NamedTuple):
    """Stretches for which requests were running, or waiting, as the scheduler made the steps `first` to `last`."""

    request: Array
    first: Array
    last: Array

    def within(self, first: int, last: int) -> "Stays":
        inside = (self.first <= last) & (self.last >= first)
        return Stays(*(it[inside] for it in self))


class Lives(NamedTuple):
    """Requests are numbered in the order of their submits. The first five have an entry for each."""

    submit: Array
    """The number of the submit that began it."""
    use: Array
    finish_reason: Array
    end_step: Array
    end_us: Array
    request_of_submit: Array
    waiting: Stays
    running: Stays
    preemptions: Array
    """The step of each."""


def happenings_in(segment: Segment) -> Happenings:
    resumes, submits = segment.rows(ev.Resume), segment.submit_rows
    parts = [(RESUME, resumes, resumes * 0 - 1), (SUBMIT, submits, len(segment.ids) + np.arange(len(submits)))]
    for name, what in _NAMED.items():
        if len((column := segment.lists(name)).values):
            rows = column.rows_of(np.arange(len(column.values)))
            parts.append((what, rows, segment.slots(segment.codes(name), rows)))
    if len(aborts := segment.rows(ev.Abort)):
        parts.append((ABORT, *segment.slots_in(aborts)))
    column = segment.beside_the_ids("finish_reasons", segment.rows(ev.Output))
    places = column.values.is_valid().to_numpy(zero_copy_only=False).nonzero()[0]
    parts.append((FINISH, *segment.slots_beside(column, places)))
    whats = np.array([it[0] for it in parts], np.int8).repeat([len(it[1]) for it in parts])
    rows, slots = (np.concatenate([it[n] for it in parts]) for n in (1, 2))
    names = np.array([*column.values.dictionary.to_pylist(), "abort"], object)
    reasons = np.concatenate([np.full(len(rows) - len(places), -1), column.values.indices.take(places).to_numpy()])
    order = np.lexsort((whats, rows))
    rows = rows[order]
    return Happenings(whats[order], slots[order], segment.step[rows], segment.time_us[rows], names[reasons[order]])


def running_from_the_start(segment: Segment, events: Happenings) -> Happenings:
    """An `ADMIT` for each request that is scheduled without one. A checkpoint doesn't say who was running."""
    rows, slots = segment.slots_in(batches := segment.rows(ev.Schedule))
    whose, first = firsts(slots, segment.num_slots)
    admitted = set(zip(*(it[events.what == ADMIT].tolist() for it in (events.whom, events.step)), strict=True))
    seen = zip(whose.tolist(), segment.step[rows[first]].tolist(), strict=True)
    own = np.array([slot for slot, step in seen if slot < len(segment.ids) and (slot, step) not in admitted], int)
    at = batches[:1].repeat(len(own))
    return Happenings(
        np.full(len(own), ADMIT, np.int8), own, segment.step[at], segment.time_us[at], np.full(len(own), None)
    )


def follow(events: Happenings, submits: Submits, codes: Array, last_step: int) -> Lives:
    """`codes` numbers the id of each submit. A `RESUME` ends every request, for no reason."""
    resumes, places = np.flatnonzero(events.what == RESUME), np.flatnonzero(events.whom >= 0)
    places = places[codes[events.whom[places]].argsort(kind="stable")]
    by_id, epoch = Happenings(*(it[places] for it in events)), resumes.searchsorted(places)
    is_first = (np.diff(codes[by_id.whom], prepend=-1) != 0) | (np.diff(epoch, prepend=-1) != 0)
    states, is_new = _states(by_id, is_first, submits, codes)

    # A *change* is a happening that gives a request a state. Those of one life lie together.
    changes, beginnings = np.flatnonzero(states), by_id.whom[is_new]
    lives_in_order = beginnings.argsort()
    numbers = np.empty(len(beginnings), int)
    numbers[lives_in_order] = np.arange(len(beginnings))
    life, is_submit = is_new.cumsum() - 1, by_id.what == SUBMIT
    request_of_submit = np.empty(len(codes), int)
    request_of_submit[by_id.whom[is_submit]] = numbers[life[is_submit]]
    what, state, request = by_id.what[changes], states[changes], numbers[life[changes]]
    since = by_id.step[changes] + ((what != ADMIT) & (what != PREEMPT))
    is_last = np.roll(is_new[changes], -1)

    last = changes[is_last]
    has_ended, cut = states[last] == _ENDED, epoch[last]
    end_step = np.where(has_ended, by_id.step[last], np.append(events.step[resumes], NEVER)[cut])
    end_us = np.where(has_ended, by_id.time_us[last], np.append(events.time_us[resumes], NEVER)[cut])
    until, ended_at = np.roll(since, -1), np.roll(places[changes], -1)
    until[is_last], ended_at[is_last] = (
        np.where(end_step < NEVER, end_step, last_step) + 1,
        np.append(resumes, NEVER)[cut],
    )

    def stays(wanted: int) -> Stays:
        """In the order in which they ended."""
        own = np.flatnonzero((state == wanted) & (since < until))
        own = own[np.lexsort((request[own], ended_at[own]))]
        return Stays(request[own], since[own], until[own] - 1)

    uses = np.arange(len(beginnings)) - codes[beginnings].searchsorted(codes[beginnings])
    columns = beginnings, uses, np.where(has_ended, by_id.reason[last], None), end_step, end_us
    preemptions = np.sort(since[what == PREEMPT])
    return Lives(
        *(it[lives_in_order] for it in columns), request_of_submit, stays(_WAITING), stays(_RUNNING), preemptions
    )  # type: ignore[call-arg]


def _states(by_id: Happenings, is_first: Array, submits: Submits, codes: Array) -> tuple[Array, Array]:
    """The state after each happening, and whether it begins a life. `is_first` marks where an id starts afresh."""
    states, is_submit = np.array(_STATES, np.int8)[by_id.what], by_id.what == SUBMIT
    decides = is_submit | is_first | (states == _ENDED)
    is_open = is_submit[np.maximum.accumulate(np.arange(len(states)) * decides)]
    was_open = np.roll(is_open, 1) & ~is_first
    states[is_submit == was_open] = _AS_BEFORE
    is_new, is_rare = is_submit & ~was_open, submits.is_resumable | submits.aborts_at_once
    if is_rare.any():
        rare = np.flatnonzero(np.isin(codes, codes[is_rare])[by_id.whom])
        whom = by_id.whom[rare]
        columns = is_first[rare], by_id.what[rare], by_id.step[rare], by_id.reason[rare]
        columns += submits.is_resumable[whom], submits.aborts_at_once[whom]  # type: ignore[assignment]
        followed = _one_by_one(zip(*(it.tolist() for it in columns), strict=True))
        states[rare], is_new[rare], by_id.reason[rare] = zip(*followed, strict=True)
    return states, is_new


def _one_by_one(happenings: Iterator[tuple[bool, int, int, str, bool, bool]]) -> Iterator[tuple[int, bool, str | None]]:
    """For the ids of streaming sessions, and of requests that are aborted as they come. Also gives each reason."""
    state, is_session, began, updates = _ENDED, False, 0, 0
    last_reason: str | None = None
    for is_first, what, step, reason, is_resumable, aborts_at_once in happenings:
        state, new = _ENDED if is_first else state, _STATES[what]
        if is_new := state == _ENDED and what == SUBMIT:
            is_session, began, updates, last_reason = is_resumable, step, 0, None
            new = _ENDED if aborts_at_once else _WAITING
        elif state == _ENDED:
            new = _AS_BEFORE
        elif what == SUBMIT and state != _IDLE:
            new, updates = _AS_BEFORE, updates + is_resumable
        elif what == SUBMIT:
            new, reason = _WAITING if is_resumable else _ENDED, last_reason or reason
        elif what == FINISH and is_session and reason not in ("abort", "error"):
            new, updates, last_reason = _WAITING if updates else _IDLE, max(updates - 1, 0), reason
        elif what == FORGET and last_reason and step > began + 1:
            new, reason = _ENDED, last_reason
        state = new or state
        yield new, is_new, reason
