"""Read a trace's segments as columns, in the order and with the resumptions that `Trace.events` has."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.segment import Segment
from vllm_trace.traces.format import layout
from vllm_trace.traces.format.reader import Trace, opening
from vllm_trace.traces.format.segments import columns_of
from vllm_trace.traces.limits import Damaged

_MOST_THREADS = 4
_MALFORMED = (Damaged, ValueError, IndexError, pa.ArrowException)
_Taken = TypeVar("_Taken")
_Given = TypeVar("_Given")


class _Read(NamedTuple, Generic[_Taken]):
    taken: list[_Taken]
    """Empty if nothing could be taken."""
    damage: str | None
    has_a_gap: bool = False
    last: ev.Stamped | None = None
    """Has the step of its last event."""


def read_all(
    trace: Trace, columns: Sequence[str], take: Callable[[Segment], _Taken], openings: list[ev.Stamped]
) -> Iterator[tuple[int, _Taken]]:
    """What `take` makes of each segment, with its number. It runs on several threads.

    What reading resumes with at a checkpoint comes as a segment numbered 0, and is also added to `openings`.
    """
    saved, expected = set(trace.segment_numbers(layout.CHECKPOINT)), 1
    is_broken, numbers = trace.origins()[0].is_checkpoint, trace.segment_numbers()
    latest: ev.Stamped | None = None
    yield 0, take(Segment(columns_of([])))  # so that a trace with nothing readable adds up too
    reads = _on_threads(lambda it: _read(trace, it, columns, take, has_a_checkpoint=it in saved), numbers)
    for number, read in zip(numbers, reads, strict=True):
        if (is_broken or number != expected) and number in saved:
            with contextlib.suppress(Damaged, ValueError):
                inherited = list(opening(trace.checkpoint(number), with_header=False))
                yield 0, take(Segment(columns_of(inherited)))
                openings += inherited
                is_broken, expected = False, number
        if number != expected > 1:
            trace.note_missing(range(expected, number), latest)
        if number == expected:
            yield from ((number, it) for it in read.taken)
            is_broken, latest = is_broken or read.has_a_gap, read.last or latest
            if read.damage is None:
                expected = number + 1
            else:
                trace.note_damage(read.damage, latest)
    deque(trace.ending(latest, expected), 0)


def read_again(
    trace: Trace, numbers: Sequence[int], columns: Sequence[str], take: Callable[[Segment], _Taken]
) -> list[_Taken | None]:
    """For segments that were whole and packed. None for one that has been dropped since, or is malformed."""

    def read(number: int) -> _Taken | None:
        with contextlib.suppress(*_MALFORMED):
            return take(Segment(trace.columns(number, columns)))
        return None

    return list(_on_threads(read, numbers))


def _on_threads(function: Callable[[_Given], _Taken], given: Sequence[_Given]) -> Iterator[_Taken]:
    pool = ThreadPoolExecutor(min((os.cpu_count() or 1) + 1, _MOST_THREADS))  # one may be waiting for the GIL
    try:
        yield from pool.map(function, given)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(
    trace: Trace, number: int, columns: Sequence[str], take: Callable[[Segment], _Taken], *, has_a_checkpoint: bool
) -> _Read[_Taken]:
    """One that is damaged, or is not in today's columns, is read event by event, as far as that goes."""

    def read(table: Any, damage: str | None) -> _Read[_Taken]:
        segment = Segment(table, has_a_checkpoint=has_a_checkpoint)
        last = ev.Stamped(int(segment.step[-1]), 0, ev.End()) if len(table) else None
        return _Read([take(segment)], damage, bool(len(segment.rows(ev.Gap))), last)

    with contextlib.suppress(*_MALFORMED):
        return read(trace.columns(number, columns), None)
    with contextlib.suppress(*_MALFORMED):
        return read(*trace.salvaged_columns(number))
    return _Read([], f"segment {number} holds events that don't fit together")
