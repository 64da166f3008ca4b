"""The work that an engine did: its batches, their times, the KV blocks in use, and each request's tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.lives import NEVER, Stays
from vllm_trace.traces.activity.segment import Array, Lists, Segment, firsts, joined

COLUMNS = ("batch", "computed_minus_step", "block_ids", "num_token_ids", "prompt_token_ids", "shared_prompt")


class Batches(NamedTuple):
    """One entry for each SchedulerOutput."""

    step: Array
    time_us: Array
    requests: Array


class _Landings(NamedTuple):
    batch: Array
    time_us: Array


class _Prompts(NamedTuple):
    whose: Array
    tokens: Array


class _Starts(NamedTuple):
    """Who was in the steps that admit a request, with how many computed tokens."""

    whose: Array
    computed: Array


class _Grants(NamedTuple):
    """Who was given how many blocks, and when."""

    whose: Array
    step: Array
    size: Array


class _Deliveries(NamedTuple):
    whose: Array
    tokens: Array
    first_us: Array


class Work(NamedTuple):
    """A segment's part of the load. `whose` is a slot."""

    batches: Batches
    landings: _Landings
    prompts: _Prompts
    starts: _Starts
    grants: _Grants
    blocks: Array
    """Those of `grants`, laid end to end."""
    deliveries: _Deliveries


def work_in(segment: Segment) -> Work:
    rows, landing = segment.rows(ev.Schedule), segment.rows(ev.ModelOutput)
    computed = segment.beside_the_ids("computed_minus_step", rows)
    return Work(
        Batches(segment.step[rows], segment.time_us[rows], computed.lengths[rows]),
        _Landings(segment.table["batch"].take(landing).to_numpy(), segment.time_us[landing]),
        _Prompts(np.arange(len(segment.ids), segment.num_slots), segment.prompt_lengths),
        _starts(segment, computed),
        *_grants(segment, rows),
        _deliveries(segment),
    )


def _starts(segment: Segment, computed: Lists) -> _Starts:
    """Only the first of each slot is kept."""
    admitting = ((segment.lists("new_req_ids").lengths > 0) & (computed.lengths > 0)).nonzero()[0]
    (rows, places), (_, slots) = computed.places_in(admitting), segment.slots_in(admitting)
    whose, first = firsts(slots, segment.num_slots)
    return _Starts(whose, computed.values.to_numpy()[places[first]] + segment.step[rows[first]])


def _grants(segment: Segment, rows: Array) -> tuple[_Grants, Array]:
    tables = segment.beside_the_ids("block_ids", rows)
    groups = Lists(tables.values)
    blocks = Lists(groups.values)
    given = (groups.lengths > 0).nonzero()[0]
    rows, slots = segment.slots_beside(tables, given)
    starts, ends = (blocks.offsets[groups.offsets[given + it]] for it in (0, 1))
    ids = blocks.values.to_numpy()
    if (ends - starts).sum() != len(ids):
        raise ValueError("block_ids is set where it has no meaning")
    return _Grants(slots, segment.step[rows], ends - starts), ids


def _deliveries(segment: Segment) -> _Deliveries:
    slots, whose, first_rows = segment.delivered()
    return _Deliveries(whose, np.bincount(slots)[whose], segment.time_us[first_rows])


class Load:
    """The work of some or all of a run's segments. It is whole for the requests that lived within those."""

    def __init__(self, parts: Sequence[tuple[Work, Array]], running: Stays, num_requests: int) -> None:
        """Each part comes with the number of the request in each of its slots, or -1."""

        def numbered(name: str) -> Array:
            return joined([(own := getattr(it, name))._replace(whose=numbers[own.whose]) for it, numbers in parts])

        self.batches: Batches = joined([it.batches for it, _ in parts])
        self._landings: _Landings = joined([it.landings for it, _ in parts])
        self._grants: _Grants = numbered("grants")
        self._blocks, self._running = np.concatenate([it.blocks for it, _ in parts]), running
        self._has_every_step = len(self.batches.step) > 0 and bool((np.diff(self.batches.step) == 1).all())
        # The last entry of each takes what belongs to no request. Of several values for one, the last is kept.
        prompts, starts, deliveries = map(numbered, ("prompts", "starts", "deliveries"))
        self.prompt_tokens = np.zeros(num_requests, int)
        self.prompt_tokens[prompts.whose[::-1]] = prompts.tokens[::-1]
        cached, first_token = np.full(num_requests + 1, -1), np.full(num_requests + 1, NEVER)
        cached[starts.whose[::-1]] = starts.computed[::-1]
        np.minimum.at(first_token, deliveries.whose, deliveries.first_us)
        self.cached_tokens = cached[:-1]
        """Of each request. -1 until it is scheduled."""
        self.first_token_us = first_token[:-1]
        self.generated_tokens = np.bincount(deliveries.whose + 1, deliveries.tokens, num_requests + 1)[1:].astype(int)

    def index_of(self, steps: Array | int) -> Array:
        """Where these steps stand in `batches`, or else the next that does."""
        if self._has_every_step:
            places = np.asarray(steps - self.batches.step[0])
            return places.clip(0, len(self.batches.step), out=places)
        return np.searchsorted(self.batches.step, steps)

    def count_at_each_step(self, first: Array, last: Array) -> Array:
        """How many of these stretches of steps hold each of `batches`."""
        size = len(self.batches.step) + 1
        changes = np.bincount(self.index_of(first), minlength=size)
        changes -= np.bincount(self.index_of(last + 1), minlength=size)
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
        real = np.flatnonzero((self.batches.requests > 0) & (self.landed_us < NEVER))
        landed, spent = self.landed_us[real], np.zeros(len(self.batches.step), int)
        spent[real] = landed - np.maximum(self.batches.time_us[real], np.append(0, landed[:-1]))
        return np.maximum(spent, 0)

    @cached_property
    def blocks_used(self) -> Array:
        """In each step. A block counts from when a request gets it until that one ends or is preempted."""
        (requests, steps, sizes), running = self._grants, self._running
        bits = int(max(running.last.max(initial=0), steps.max(initial=0)) + 2).bit_length()
        order = np.argsort(keys := (running.request << bits) + running.first, kind="stable")
        stay = np.append(order, -1)[keys[order].searchsorted((requests << bits) + steps, side="right") - 1]
        until = np.append(running.last, -1)[stay]
        is_running = (requests >= 0) & (np.append(running.request, -1)[stay] == requests) & (until >= steps)
        sizes, blocks = sizes * is_running, self._blocks if is_running.all() else self._blocks[is_running.repeat(sizes)]
        # On one axis, block after block, and in place, since there are millions. Block 0 is the null block.
        base, (first, last) = blocks.astype(int), (it.astype(int).repeat(sizes) for it in (steps, until))
        base <<= bits
        for ends in (first, last):
            ends += base
            ends.sort()
        first, last = (it[first.searchsorted(1 << bits) :] for it in (first, last))
        begins = np.append(True, first[1:] > last[:-1])[: len(first)]  # where all earlier stretches have ended
        first, last = first[begins], last[np.roll(begins, -1)]
        for ends in (first, last):
            ends &= (1 << bits) - 1
        return self.count_at_each_step(first, last)
