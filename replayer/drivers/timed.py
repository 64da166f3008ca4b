"""The driver of a what-if: a recording's traffic comes at its recorded times, and batches take simulated time."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from vllm_trace.engine.interface import Allowed, Deliver, Moment, Move
from vllm_trace.replayer.checks.stall import PATIENCE
from vllm_trace.replayer.drivers.guided import GuidedDriver
from vllm_trace.replayer.drivers.pace import Pace
from vllm_trace.replayer.drivers.plan import Plan
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.replayer.state.transfers import Completion, Direction
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import LifeKey, Lives

_NAP_US = 1000
"""vLLM's loop sleeps for this long after an empty step."""


@dataclass(frozen=True)
class _Input:
    time_us: float
    action: ev.Action
    life: LifeKey | None = None


class _Traffic:
    """What the frontend and the connector did in the recording, by time."""

    def __init__(self, recording: Iterable[ev.Stamped], pace: Pace, inherited: Iterable[ev.Stamped]) -> None:
        self.inputs: list[_Input] = []
        self.stop_after: dict[LifeKey, int] = {}
        """The tokens that a request had got when the frontend found its stop string."""
        self.transfer_us: dict[tuple[str, LifeKey], int] = {}
        self._pace, self._lives, self._turn_us = pace, Lives(), 0
        self._woke_us: int | None = None
        self._submitted: dict[LifeKey, int] = {}
        self._transfers: dict[tuple[str, LifeKey], int] = {}
        for _, time_us, event in (*(it for it in inherited if isinstance(it.event, ev.Action)), *recording):
            if isinstance(event, ev.Gap | ev.Crash):
                break
            self._take(time_us, event)

    def _take(self, time_us: int, event: ev.Event) -> None:
        lives = self._lives
        match event:
            case ev.Turn():
                self._turn_us, self._woke_us = time_us, None
            case ev.Submit() if not event.fields.get(ev.INHERITED_IDLE):
                came = self._came(event, time_us)
                life = lives.submit(event)[1]
                self._submitted.setdefault(life.key, time_us)
                self.inputs.append(_Input(came, event, life.key))
            case ev.Abort():
                for life in filter(None, (lives.end(it, "abort") for it in event.req_ids)):
                    if (life.request_id, self._submitted[life.key]) in self._pace.disconnects:
                        self.inputs.append(_Input(time_us, event._replace(req_ids=[life.request_id]), life.key))
                    else:
                        self.stop_after[life.key] = life.delivered
            case ev.Call() if event.name in calls.SCHEDULING_CALLS:
                self.inputs.append(_Input(time_us, event))
            case ev.Output():
                for it in lives.output(event):
                    it.life.output.clear()
            case ev.Answer(ev.LOOKUP | ev.REQUEST_FINISHED) if event.request_id in lives.latest:
                direction = "load" if event.name == ev.LOOKUP else "save"
                self._transfers[direction, lives.latest[event.request_id].key] = time_us
            case ev.ModelOutput():
                for direction, ids in (("load", event.finished_recving), ("save", event.finished_sending)):
                    for key in ((direction, lives.latest[it].key) for it in ids if it in lives.latest):
                        self.transfer_us[key] = time_us - self._transfers.get(key, time_us)

    def _came(self, submit: ev.Submit, time_us: int) -> float:
        """A busy engine takes a request only after the turn during which it came. An idle one wakes for all at once."""
        if self._woke_us is None and len(self._lives.open) == self._lives.num_idle:
            self._woke_us = time_us
        if self._woke_us is not None:
            return self._woke_us
        arrival = submit.fields.get("arrival_time")
        if self._pace.started is None or not isinstance(arrival, float):
            return time_us
        return min(max((arrival - self._pace.started) * 1e6, self._turn_us + 1), time_us)


class TimedDriver(GuidedDriver):
    """The plan gives each request its tokens and its answers, as in a guided run that has left the recording."""

    def __init__(
        self, state: RunState, plan: Plan, recording: Iterable[ev.Stamped], pace: Pace, inherited: Iterable[ev.Stamped]
    ) -> None:
        super().__init__(state, replace(plan, inputs=[], ready=[]), (), rebuilt=True, compares_all=False)
        self._pace, self._traffic = pace, _Traffic(recording, pace, inherited)
        self._inputs = deque(sorted(self._traffic.inputs, key=lambda it: it.time_us))
        self._held: list[_Input] = []
        """Inputs for a request whose id an earlier one still bears."""
        self._now = self._device_is_free = self._inputs[0].time_us if self._inputs else 0.0
        self._done: dict[int, float] = {}
        self._transfers_end: dict[tuple[Direction, str], float] = {}
        """A transfer takes as long as it did. One that the recording lacks takes no time."""
        self.model.endless = {it.life for it in self._inputs if it.life and isinstance(it.action, ev.Abort)}

    def time_us(self) -> int:
        return int(self._now)

    def moves(self) -> Iterator[Move]:
        while True:
            while actions := self._due():
                yield Deliver(actions)
            if self.can_go_on() or (self.state.probe.has_work and self._awaits_a_transfer()):
                before = self._now
                yield from self.turn()
                self._now += _NAP_US * (self._now == before and not self._done)
                yield from self.abort_overdue_requests()
            elif self._inputs:
                self._now, self.state.quiet_turns = max(self._now, self._inputs[0].time_us), 0
            else:
                break
        yield from self._drain_all()

    def _awaits_a_transfer(self) -> bool:
        """Not for ever, since a broken engine may never collect it."""
        return any(self._now < it + PATIENCE * _NAP_US for it in self._transfers_end.values())

    def _due(self) -> list[ev.Action]:
        stops, lives = self._traffic.stop_after, self.state.lives
        stopped = [it.request_id for it in lives.open.values() if it.delivered >= stops.get(it.key, math.inf)]
        if stopped:
            return [ev.Abort(stopped, self.via, False)]
        while self._inputs and self._inputs[0].time_us <= self._now:
            self._held.append(self._inputs.popleft())
        for place, it in enumerate(self._held):
            present = lives.open.get(it.life[0]) if it.life else None
            if present is None or it.life is None or present.key[1] >= it.life[1]:
                del self._held[place]
                latest = lives.latest.get(it.life[0]) if it.life else None
                if it.life and latest and latest.key[1] >= it.life[1] and (latest.ended or latest.key != it.life):
                    return self._due()  # its request has ended sooner than in the recording
                if isinstance(it.action, ev.Call):
                    return [it.action._replace(via=self.via)]
                return [it.action._replace(via=self.via, in_step=False)]
        return []

    def arrivals(self, moment: Moment) -> list[ev.Action]:
        return []

    def before_event(self, step: int, event: ev.Event) -> None:
        if isinstance(event, ev.Schedule) and event.req_ids:
            self._now += self._pace.between_batches

    def after_event(self, step: int, event: ev.Event) -> None:
        if isinstance(event, ev.Schedule) and event.req_ids:
            self._done[step] = self._device_is_free = max(self._now, self._device_is_free) + self._pace.of(event)
            self._now = self._device_is_free if self._pace.launch_blocks else self._now
        pending = self.state.transfers.pending
        if pending or self._transfers_end:
            takes = {key: self._traffic.transfer_us.get((key[0], it.life.key), 0) for key, it in pending.items()}
            self._transfers_end = {key: self._transfers_end.get(key, self._now + it) for key, it in takes.items()}

    def batch_is_ready(self) -> bool:
        return min(self._done.values(), default=0) <= self._now

    def model_output(self, batch: int, allowed: Allowed, produced: ev.ModelOutput | None) -> ev.ModelOutput:
        self._now = max(self._now, self._done.pop(batch, 0))
        return super().model_output(batch, allowed, produced)

    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        over = (key for key, it in self._transfers_end.items() if it <= self._now)
        return [Completion(*key) for key in over if self.state.transfers.pending[key].step <= batch], {}
