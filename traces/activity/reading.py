"""Read a trace's segments as columns, in the order and with the resumptions that `Trace.events` has."""

import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.segment import COLUMNS, TOKENS, Segment
from vllm_trace.traces.format import layout
from vllm_trace.traces.format.reader import Trace, opening
from vllm_trace.traces.format.segments import columns_of
from vllm_trace.traces.limits import Damaged

_THREADS = 2


def segments(trace: Trace, openings: list[ev.Stamped], *, with_tokens: bool) -> Iterator[Segment]:
    """What reading resumes with at a checkpoint comes as a segment of its own, and is also added to `openings`."""
    saved, expected = set(trace.segment_numbers(layout.CHECKPOINT)), 1
    is_broken = trace.origins()[0].is_checkpoint
    yield Segment(columns_of([]))  # so that a trace with nothing readable adds up too
    for number, segment in _read_ahead(trace, (*COLUMNS, TOKENS) if with_tokens else COLUMNS):
        if (is_broken or number != expected) and number in saved:
            with contextlib.suppress(Damaged, ValueError):
                inherited = list(opening(trace.checkpoint(number), with_header=False))
                yield Segment(columns_of(inherited))
                openings += inherited
                is_broken, expected = False, number
        if number != expected > 1:
            trace.note_missing(range(expected, number))
        if segment is not None and number == expected:
            yield segment
            is_broken, expected = is_broken or segment.has_a_gap, number + 1
    deque(trace.ending(None, expected), 0)


def _read_ahead(trace: Trace, columns: tuple[str, ...]) -> Iterator[tuple[int, Segment | None]]:
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[tuple[int, Future[Segment | None]]] = deque()
        for number in trace.segment_numbers():
            pending.append((number, pool.submit(_read, trace, number, columns)))
            if len(pending) > _THREADS:
                yield pending[0][0], pending.popleft()[1].result()
        yield from ((number, it.result()) for number, it in pending)


def _read(trace: Trace, number: int, columns: tuple[str, ...]) -> Segment | None:
    """One that is damaged, or is not in today's columns, is read event by event, as far as that goes."""
    for as_stored in (True, False):
        with contextlib.suppress(Damaged, ValueError, IndexError, pa.ArrowException):
            return Segment(trace.columns(number, columns, as_stored=as_stored))
    trace.damage = trace.damage or f"segment {number} holds events that don't fit together"
    return None
