"""Add a trace's segments up to arrays: one entry for each request, for each step, and for each stay in a queue."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity import segment as s
from vllm_trace.traces.activity.clock import Clock
from vllm_trace.traces.activity.reading import segments
from vllm_trace.traces.activity.segment import Array, Batches, Segment
from vllm_trace.traces.format.reader import Trace

NEVER = 2**62
"""The step and the time of what has not happened."""

OnSegment = Callable[[Segment, Array, list[int]], None]
"""Gets the number of the request in each slot, or -1, and the numbers of those that have ended in the segment."""


class Requests(NamedTuple):
    """By their number, which is in the order of their submits. Times are `time_us`, and steps are steps made."""

    ids: list[str]
    uses: list[int]
    """How often the id had been used before."""
    finish_reasons: list[str | None]
    submit_step: Array
    submit_us: Array
    arrival_us: Array
    first_token_us: Array
    end_step: Array
    end_us: Array
    prompt_tokens: Array
    cached_tokens: Array
    """-1 until it is scheduled."""
    generated_tokens: Array
    is_inherited: Array


class Stays(NamedTuple):
    """Stretches for which requests were running, or waiting, as the scheduler made the steps `first` to `last`."""

    request: Array
    first: Array
    last: Array

    def within(self, first: int, last: int) -> "Stays":
        inside = (self.first <= last) & (self.last >= first)
        return Stays(*(it[inside] for it in self))


@dataclass(slots=True)
class _Request:
    number: int
    id: str
    use: int
    submit: s.Submitted
    submit_step: int
    submit_us: int
    prompt_tokens: int
    since: int
    """The first step of its present stay."""
    is_running: bool = False
    is_idle: bool = False
    """A streaming session between two turns."""
    updates: int = 0
    finish_reason: str | None = None
    end_step: int = NEVER
    end_us: int = NEVER


@dataclass
class _Follower:
    """Follows the few events that begin or end a request or a stay."""

    requests: list[_Request] = field(default_factory=list)
    latest: dict[str, _Request] = field(default_factory=dict)
    stays: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    """Of waiting and of running requests: each one's request, first step and last step."""
    preemptions: list[int] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)

    def follow(self, segment: Segment) -> Array:
        """Returns the number of the request in each slot."""
        slots = list(map(self.latest.get, segment.ids))
        submits = zip(segment.submit_codes.tolist(), segment.submits, segment.prompt_lengths.tolist(), strict=True)
        reasons = segment.reasons
        for what, slot, step, time_us, detail in segment.happenings:
            if what == s.SUBMIT:
                code, submit, length = next(submits)
                slots.append(self._submit(segment.ids[code], submit, length, step, time_us))
            elif what == s.RESUME:
                for it in [it for it in self.latest.values() if it.end_step == NEVER]:
                    self._end(it, None, step, time_us)
            elif (request := slots[slot]) is None or request.end_step != NEVER:
                continue
            elif what in (s.ADMIT, s.PREEMPT):
                self._move(request, step, is_running=what == s.ADMIT)
                if what == s.PREEMPT:
                    self.preemptions.append(step)
            elif what == s.FINISH:
                self._finish(request, reasons[detail], step, time_us)
            elif what == s.ABORT:
                self._end(request, "abort", step, time_us)
            elif request.submit.resumable and request.finish_reason and step > request.submit_step + 1:
                self._end(request, request.finish_reason, step, time_us)
        return np.array([-1 if it is None else it.number for it in slots], int)

    def _submit(self, request_id: str, submit: s.Submitted, length: int, step: int, time_us: int) -> _Request:
        known = self.latest.get(request_id)
        if known is None or known.end_step != NEVER:
            use = known.use + 1 if known else 0
            known = _Request(len(self.requests), request_id, use, submit, step, time_us, length, step + 1)
            self.requests.append(known)
            self.latest[request_id] = known
            if submit.abort_immediately:
                self._end(known, "abort", step, time_us)
        elif known.is_idle and not submit.resumable:
            self._end(known, known.finish_reason, step, time_us)
        elif known.is_idle:
            known.is_idle, known.since = False, step + 1
        elif submit.resumable:
            known.updates += 1
        return known

    def _finish(self, request: _Request, reason: str, step: int, time_us: int) -> None:
        if not request.submit.resumable or reason in ("abort", "error"):
            self._end(request, reason, step, time_us)
        else:
            self._move(request, step + 1, is_running=False)
            request.finish_reason, request.is_idle = reason, not request.updates
            request.updates = max(request.updates - 1, 0)

    def _move(self, request: _Request, step: int, *, is_running: bool) -> None:
        if not request.is_idle and request.since < step:
            self.stays[request.is_running].extend((request.number, request.since, step - 1))
        request.since, request.is_running, request.is_idle = step, is_running, False

    def _end(self, request: _Request, reason: str | None, step: int, time_us: int) -> None:
        self._move(request, step + 1, is_running=False)
        request.finish_reason, request.end_step, request.end_us = reason, step, time_us
        self.ended.append(request.number)

    def close(self, step: int) -> None:
        for request in (it for it in self.requests if it.end_step == NEVER):
            self._move(request, step + 1, is_running=False)
            request.finish_reason = None


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A pass makes a great many objects, and no garbage with cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Run:
    """One pass over a trace."""

    @_without_collecting()
    def __init__(self, trace: Trace, on_segment: OnSegment | None = None) -> None:
        self.trace, follower = trace, _Follower()
        self.openings: list[ev.Stamped] = []
        """The made-up events with which it begins, or resumes, at checkpoints."""
        self.crashes: list[int] = []
        """The step of each."""
        self.began_us, self.last_us, self.last_step = NEVER, 0, 0
        parts: dict[str, list[tuple[Array, ...]]] = {
            it: [] for it in ("batches", "landings", "starts", "blocks", "tokens")
        }
        for it in segments(trace, self.openings, with_tokens=on_segment is not None):
            numbers = follower.follow(it)
            if on_segment is not None:
                on_segment(it, numbers, follower.ended)
            follower.ended = []
            self.crashes += it.crashes
            parts["batches"].append(it.batches)
            parts["landings"].append(it.landings)
            parts["starts"].append((numbers[it.starts[0]], it.starts[1]))
            parts["blocks"].append((numbers[it.blocks[0]], *it.blocks[1:]))
            parts["tokens"].append((numbers, np.bincount(it.token_slots, minlength=len(numbers)), it.first_token_us))
            if len(it.step):
                self.began_us = min(self.began_us, int(it.time_us[0]))
                self.last_us, self.last_step = int(it.time_us[-1]), int(it.step[-1])
        follower.close(self.last_step)
        whole = {name: [np.concatenate(it) for it in zip(*own, strict=True)] for name, own in parts.items()}
        self.batches, self._landings, self._blocks = Batches(*whole["batches"]), whole["landings"], whole["blocks"]
        self.waiting, self.running = (Stays(*np.array(it, int).reshape(-1, 3).T) for it in follower.stays)
        self.preemptions = np.array(follower.preemptions, int)
        """The step of each."""
        self._take_requests(follower.requests, whole["starts"], whole["tokens"])

    def _take_requests(self, requests: list[_Request], starts: list[Array], tokens: list[Array]) -> None:
        def column(name: str) -> Array:
            return np.array([getattr(it, name) for it in requests], int)

        submit_us, walls = column("submit_us"), np.array([it.submit.arrival_time for it in requests], float)
        is_inherited = np.array([it.submit.inherited_tokens is not None for it in requests], bool)
        self.clock = Clock.of(self.trace.header, walls, submit_us, is_inherited)
        # The last entry of each takes what belongs to no request. Of several values for one, the last is kept.
        cached, first_token = np.full(len(requests) + 1, -1), np.full(len(requests) + 1, NEVER)
        cached[starts[0][::-1]] = starts[1][::-1]
        numbers, counts, times = (it[tokens[1] > 0] for it in tokens)
        np.minimum.at(first_token, numbers, times)
        self.requests = Requests(
            [it.id for it in requests],
            [it.use for it in requests],
            [it.finish_reason for it in requests],
            column("submit_step"),
            submit_us,
            self.clock.arrivals(walls, submit_us),
            first_token[:-1],
            column("end_step"),
            column("end_us"),
            column("prompt_tokens"),
            cached[:-1],
            np.bincount(numbers + 1, counts, len(requests) + 1)[1:].astype(int),
            is_inherited,
        )

    def setting(self, name: str) -> float:
        """One of the header's `settings`. Infinite if the trace lacks it."""
        settings = self.trace.header.get("settings")
        value = settings.get(name) if isinstance(settings, dict) else None
        return value if isinstance(value, int) and 0 < value < NEVER else math.inf

    @property
    def num_blocks(self) -> float:
        """Without the null block."""
        return max(self.setting("block_pool.num_gpu_blocks") - 1, 1)

    def index_of(self, steps: Array | int) -> Array:
        """Where these steps stand in `batches`, or else the next that does."""
        return np.asarray(np.searchsorted(self.batches.step, steps))

    def time_of(self, step: int) -> str | None:
        """When it was scheduled, on the wall clock."""
        return self.clock.iso(np.append(self.batches.time_us, self.last_us)[self.index_of(step)])

    def step_at(self, time_us: float) -> int:
        """The last that was scheduled by then."""
        return int(np.append(1, self.batches.step)[np.searchsorted(self.batches.time_us, time_us, side="right")])

    def count_at_each_step(self, first: Array, last: Array) -> Array:
        """How many of these stretches of steps hold each of `batches`."""
        size = len(self.batches.step) + 1
        changes = np.bincount(self.index_of(first), minlength=size) - np.bincount(
            self.index_of(last + 1), minlength=size
        )
        return np.cumsum(changes[:-1])

    @cached_property
    def landed_us(self) -> Array:
        """When each batch's output was applied."""
        batches, times = self._landings
        landed, places = np.full(len(self.batches.step) + 1, NEVER), self.index_of(batches)
        is_known = np.append(self.batches.step, -1)[places] == batches
        landed[places[is_known]] = times[is_known]
        return landed[:-1]

    @cached_property
    def step_us(self) -> Array:
        """How long each batch kept the engine from its next output. 0 if it is empty or never landed."""
        real = np.flatnonzero((self.batches.tokens > 0) & (self.landed_us < NEVER))
        landed, spent = self.landed_us[real], np.zeros(len(self.batches.step), int)
        spent[real] = landed - np.maximum(self.batches.time_us[real], np.append(0, landed[:-1]))
        return np.maximum(spent, 0)

    @cached_property
    def blocks_used(self) -> Array:
        """In each step. A block counts from when a request gets it until that one ends or is preempted."""
        requests, steps, blocks = self._blocks
        scale = self.last_step + 2
        order = np.argsort(keys := self.running.request * scale + self.running.first, kind="stable")
        stay = np.append(order, -1)[np.searchsorted(keys[order], requests * scale + steps, side="right") - 1]
        is_held = (blocks > 0) & (requests >= 0) & (np.append(self.running.request, -1)[stay] == requests)
        # On one axis, block after block, so that a running maximum joins the stretches of a shared block.
        base = blocks[is_held].astype(np.int64) * scale
        order = np.argsort(first := base + steps[is_held])
        first, last = first[order], np.maximum.accumulate((base + self.running.last[stay[is_held]])[order])
        begins = np.append(True, first[1:] > last[:-1])[: len(first)]
        return self.count_at_each_step(np.sort(first[begins] % scale), np.sort(last[np.roll(begins, -1)] % scale))
