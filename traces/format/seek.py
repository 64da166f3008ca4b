"""Read one step of a trace without reading those before it, and follow a trace that is still being recorded."""

import bisect
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from vllm_trace.traces import events as ev
from vllm_trace.traces.format.reader import Rows, Trace, opening
from vllm_trace.traces.format.segments import PackedRows, type_checked
from vllm_trace.traces.limits import Damaged

_MOST_OPEN, _MOST_GUESSES = 4, 3
_POLL_SECONDS = 0.2


def by_step(events: Iterable[ev.Stamped]) -> Iterator[tuple[int, int, ev.Event]]:
    """Each event with the steps made so far, and the step that it is shown with: what leads to a step is its own."""
    leading = True
    for made, _, event in events:
        leading = ev.is_entry(event) or (leading and not isinstance(event, ev.Schedule | ev.ModelOutput))
        # A worker's exception has the number of its batch, and may reach the engine only after the next.
        yield made, max(event.fields.get("step", 0), made) if isinstance(event, ev.Crash) else made + leading, event


class Steps:
    """Random access to a trace's steps. A damaged segment counts as far as it can be read."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._open: dict[int, Rows] = {}
        self._first_steps: dict[int, int] = {}
        self._numbers: list[int] = []
        self.first = self.last = 0
        """As of `refresh`."""
        self.refresh()

    def refresh(self) -> None:
        # In this order: a segment is whole once there is a later one.
        was_last, self._numbers = self._numbers[-1:], self._trace.segment_numbers() or self._numbers
        self.first = self._trace.origins()[0].steps_before + 1
        for number in was_last:
            self._open[number] = self._trace.rows(number, self._open.get(number))
        while len(self._numbers) > 1 and not self._segment(self._numbers[-1]):
            del self._open[self._numbers.pop()]  # it has only just been created
        rows = self._segment(self._numbers[-1])
        made = rows.step_at(len(rows) - 1) if rows else 0
        self.last = made + any(isinstance(event, ev.Crash) for event in self.at(made + 1))

    def at(self, step: int) -> list[ev.Event]:
        return [event for _, belongs, event in by_step(self.between(step - 1, step)) if belongs == step]

    def between(self, low: int, high: int) -> Iterator[ev.Stamped]:
        """The events from when `low` steps had been made, until there were more than `high`."""
        for number in self._numbers[self._last_to_begin_before(low) :]:
            if self._first_step(number) > high:
                return
            rows = self._segment(number)
            ends = (bisect.bisect_left(range(len(rows)), step, key=rows.step_at) for step in (low, high + 1))
            with contextlib.suppress(Damaged):
                yield from rows.between(*ends) if isinstance(rows, PackedRows) else type_checked(rows.between(*ends))

    def _last_to_begin_before(self, step: int) -> int:
        """The index of that segment. Each probe opens one, and they are of like length, so interpolate, then halve."""
        low, high, first_step, stop_step = 0, len(self._numbers), self.first, self.last + 1
        for looks in itertools.count():
            if high - low <= 1:
                break
            share = (step - first_step) / max(stop_step - first_step, 1) if looks < _MOST_GUESSES else 0.5
            guess = min(max(low + int(share * (high - low)), low + 1), high - 1)
            if (begins := self._first_step(self._numbers[guess])) < step:
                low, first_step = guess, begins
            else:
                high, stop_step = guess, begins
        return low

    def _first_step(self, number: int) -> int:
        if number not in self._first_steps:
            if not (rows := self._segment(number)):
                return self._first_step(number - 1) if number - 1 in self._numbers else 0
            self._first_steps[number] = rows.step_at(0)
        return self._first_steps[number]

    def _segment(self, number: int) -> Rows:
        self._open[number] = self._open.pop(number) if number in self._open else self._trace.rows(number)
        if len(self._open) > _MOST_OPEN:
            del self._open[next(iter(self._open))]
        return self._open[number]


def following(trace: Trace, before_waiting: Callable[[], None], first: int | None = None) -> Iterator[ev.Stamped]:
    """Every event in order, or from the origin at this segment, until the recording has ended."""
    if not trace.is_recording:
        yield from trace.events(first or 1)
        return
    origin = next((it for it in trace.origins() if it.segment == first), trace.origins()[0])
    number, done, rows, latest = origin.segment, 0, None, None
    if origin.is_checkpoint:
        yield from opening(trace.checkpoint(number), with_header=True)
    while True:
        goes_on, later = trace.is_recording, [it for it in trace.segment_numbers() if it > number]
        rows = trace.rows(number, rows)
        for latest in rows.between(done, len(rows)):
            yield latest
        if later and latest and (later[0] > number + 1 or len(rows) < max(done, 1)):
            yield latest._replace(event=ev.Gap("the next steps were dropped before they could be read"))
        done = max(done, len(rows))
        if later:
            number, done, rows = later[0], 0, None
        elif goes_on:
            before_waiting()
            time.sleep(_POLL_SECONDS)
        else:
            return
