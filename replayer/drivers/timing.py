"""Decide when each recorded input is due in a guided run.

While the engine does just what it did in the recording, each input comes at its recorded turn. Once it has gone
another way, turn numbers mean little, and an input comes when its request has got as far as it had then. The inputs
of one request form a lane and keep their order. A utility call keeps its place among all inputs.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vllm_trace.replayer.drivers.plan import PlannedCall, PlannedInput, PlannedReport
from vllm_trace.replayer.state.run_state import FINISHED, RunState

_PATIENCE = 4
"""Empty turns after which an input stops waiting for its request."""


@dataclass(eq=False)
class _Lane:
    inputs: deque[PlannedInput] = field(default_factory=deque)
    previous: PlannedInput | None = None
    fired_at: int = 0


class InputTiming:
    def __init__(self, state: RunState, inputs: Iterable[PlannedInput]) -> None:
        self._state = state
        lanes: dict[str | None, _Lane] = {}
        self._calls: deque[PlannedCall] = deque()
        for planned in inputs:
            if isinstance(planned, PlannedCall):
                self._calls.append(planned)
            else:
                lanes.setdefault(planned.request_id, _Lane()).inputs.append(planned)
        self._upcoming = deque(lanes.values())
        self._active: list[_Lane] = []
        self.diverged = False

    def __bool__(self) -> bool:
        return bool(self._calls or self._upcoming or self._active)

    def take(self, turn: int, in_step: bool, fits: Callable[[PlannedInput], bool]) -> list[PlannedInput]:
        """The inputs that are due now and can be delivered here, in recorded order."""
        while self._upcoming and self._upcoming[0].inputs[0].turn <= turn:
            self._active.append(self._upcoming.popleft())
        barrier = self._calls[0].order if self._calls else math.inf
        due = []
        for lane in self._active:
            # One input a lane: the next must see what this one has done.
            planned = lane.inputs[0]
            if planned.order < barrier and fits(planned) and self._is_due(lane, planned, turn, in_step):
                due.append((lane, planned))
        if due and not self.diverged:
            first = min(planned.event for _, planned in due)
            due = [(lane, planned) for lane, planned in due if planned.event == first]
        for lane, _ in due:
            lane.previous, lane.fired_at = lane.inputs.popleft(), turn
        self._active = [lane for lane in self._active if lane.inputs]
        if not due and not in_step and self._calls and self._calls[0].turn <= turn:
            waiting = [*self._active, *list(self._upcoming)[:1]]
            if all(lane.inputs[0].order > barrier for lane in waiting) and self._caught_up(self._calls[0]):
                return [self._calls.popleft()]
        return sorted((planned for _, planned in due), key=lambda planned: planned.order)

    @property
    def _at_rest(self) -> bool:
        return self._state.quiet_turns >= _PATIENCE or not self._state.probe.has_work

    def _caught_up(self, call: PlannedCall) -> bool:
        """A pause or a shutdown must not cut off a request that had ended, or got further, by then."""
        if not self.diverged or self._at_rest:
            return True
        busy = (life for life in self._state.lives.open.values() if not life.idle)
        return all(life.delivered >= call.delivered.get(life.key, math.inf) for life in busy)

    def _is_due(self, lane: _Lane, planned: PlannedInput, turn: int, in_step: bool) -> bool:
        if not self.diverged:
            is_time = planned.turn < turn or (planned.turn, planned.in_step) == (turn, in_step)
            if not (is_time and self._completes_nothing(planned)):
                return is_time
            self.diverged = True  # though no output shows it
        previous = lane.previous
        on_time = turn >= planned.turn + (lane.fired_at - previous.turn if previous else 0)
        if on_time and self._at_rest and (isinstance(planned, PlannedReport) or not in_step):
            return True
        if planned.in_step != in_step:
            return False
        if previous is not None and (previous.turn, previous.in_step) == (planned.turn, planned.in_step):
            return True  # they came together
        now, then = self._state.progress_of(planned.request_id or ""), planned.found
        if now is None or then is None or (now.status == FINISHED and not now.in_flight and not then.in_flight):
            return on_time
        overtaken = now.delivered > then.delivered or (
            now.status == FINISHED and (then.status != FINISHED or now.in_flight <= then.in_flight)
        )
        # Between two steps, one batch has landed. An engine that overlaps none can never stand as the recorded did.
        never = self._state.limits.most_in_flight == 1 and then.in_flight > in_step
        return now == then or overtaken or (never and now[:2] == then[:2])

    def _completes_nothing(self, planned: PlannedInput) -> bool:
        """It reports a transfer that the recorded engine had started by now, and this one hasn't."""
        if not isinstance(planned, PlannedReport) or not planned.started:
            return False
        return (planned.report.direction, planned.report.request_id) not in self._state.transfers.pending

    def abandon(self) -> None:
        """Drop the completions that no model output will ever carry, because the engine is idle."""
        for lane in self._active:
            while lane.inputs and isinstance(lane.inputs[0], PlannedReport):
                lane.inputs.popleft()
        self._active = [lane for lane in self._active if lane.inputs]

    @property
    def only_completions_wait(self) -> bool:
        barrier = self._calls[0].order if self._calls else math.inf
        heads = [lane.inputs[0] for lane in self._active if lane.inputs[0].order < barrier]
        next_lane_blocked = not self._upcoming or self._upcoming[0].inputs[0].order > barrier
        return bool(heads) and next_lane_blocked and all(isinstance(planned, PlannedReport) for planned in heads)
