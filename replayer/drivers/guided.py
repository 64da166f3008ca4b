"""The driver of a guided run: it leads any version of vLLM through a recording's `Plan`.

That code may schedule differently, so inputs come when their request is ready for them, and answers go by request.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from vllm_trace.engine.interface import LANDING, Deliver, Moment, Move
from vllm_trace.replayer.differences import OUTPUTS, difference, in_common, without
from vllm_trace.replayer.drivers.model import StandInModel
from vllm_trace.replayer.drivers.plan import Plan, PlannedInput, PlannedReport, question
from vllm_trace.replayer.drivers.simulated import SimulatedDriver
from vllm_trace.replayer.drivers.timing import InputTiming
from vllm_trace.replayer.features import feature_of
from vllm_trace.replayer.features.base import Feature, RecordedAnswers
from vllm_trace.replayer.features.kv_connector import ACTED_ALONE
from vllm_trace.replayer.results import Change, Divergence
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.replayer.state.transfers import Completion
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.schema import DIRECTIONS, LOADS, SAVES

_WAYS_IN = {"launch": (ev.DIRECT,), "poll": (ev.QUEUE,), "wait": (ev.DIRECT, ev.QUEUE, ev.ABORTS)}


class GuidedDriver(SimulatedDriver):
    def __init__(
        self,
        state: RunState,
        plan: Plan,
        recording: Iterable[ev.Stamped],
        *,
        rebuilt: bool,
        compares_all: bool,
        lands_copies: bool = False,
    ) -> None:
        """`rebuilt` says that the plan begins at a checkpoint, whose requests this engine has to compute anew.

        Without `compares_all`, only those fields of the outputs are compared that mean the same in every release.
        With `lands_copies`, both sides of the connector run. Its copies land where the recorded ones were reported.
        """
        super().__init__(state, StandInModel(state, plan.token_scripts), plan.turn_via)
        self._plan, self._compares_all = plan, compares_all
        self._timing = InputTiming(state, plan.inputs)
        self._outputs = (it for it in recording if isinstance(it.event, OUTPUTS))
        self._answers: dict[Feature, RecordedAnswers] = {}
        self._turn, self._lands_copies = 0, lands_copies
        if rebuilt:
            self._diverge(state.step + 1, Change(None, "the engine", "restored", "rebuilt"))

    def after_event(self, step: int, event: ev.Event) -> None:
        self.fidelity.invented = self.model.invented + sum(it.invented for it in self._answers.values())
        if isinstance(event, OUTPUTS) and self.fidelity.divergence is None and (recorded := next(self._outputs, None)):
            pair = (recorded.event, without(event, self.state.added_fields))
            if change := difference(*(pair if self._compares_all else map(in_common, pair))):
                self._diverge(min(step, recorded.step), change)

    def _diverge(self, step: int, change: Change) -> None:
        self.fidelity.divergence = Divergence(max(step, 1), change)
        self._timing.diverged = True

    def moves(self) -> Iterator[Move]:
        ready, timing = self._plan.ready, self._timing
        while timing or self._turn < len(ready):
            while actions := self._take_actions(False, lambda action: True):
                yield Deliver(actions)
            is_recorded = self._turn < len(ready)
            if self.state.probe.has_work or (is_recorded and not timing.diverged):
                yield from self.turn(ready=is_recorded and ready[self._turn])
                yield from self.abort_overdue_requests()
            if not is_recorded:
                timing.diverged = True  # whatever is left has missed its turn
                if timing.only_completions_wait and not self.can_go_on():
                    timing.abandon()
            self._turn += 1
        yield from self._drain_all()
        missing = None if self.fidelity.divergence else next(self._outputs, None)
        if missing and (change := difference(missing.event, None)):
            self._diverge(missing.step, change)

    def _drain_all(self) -> Iterator[Move]:
        """The recording may end in a pause, or with sessions open that hold what the others wait for."""
        lives = self.state.lives
        yield from self.drain()
        if self.state.probe.paused and len(lives.open) > lives.num_idle:
            yield Deliver([ev.Call(calls.RESUME, self.via, {})])
            yield from self.drain()
        while len(lives.open) > lives.num_idle > 0:
            yield Deliver([ev.Abort([life.request_id for life in lives.open.values() if life.idle], self.via, False)])
            yield from self.drain()

    def _take_actions(self, in_step: bool, fits: Callable[[ev.Action], bool]) -> list[ev.Action]:
        actions: list[ev.Action] = []
        event = None
        due = self._timing.take(self._turn, in_step, lambda it: not isinstance(it, PlannedReport) and fits(it.action))
        for it in due:
            assert not isinstance(it, PlannedReport)
            action = it.action
            if isinstance(action, ev.Abort):
                if not in_step and action.via == ev.ABORTS:
                    action = action._replace(via=self.via)
                if it.event == event and isinstance(together := actions.pop(), ev.Abort):  # one abort of several ids
                    action = action._replace(req_ids=together.req_ids + action.req_ids)
            actions.append(action)
            event = it.event
        return actions

    def arrivals(self, moment: Moment) -> list[ev.Action]:
        return self._take_actions(True, lambda action: action.via in _WAYS_IN[moment])

    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        pending = self.state.transfers.pending

        def fits(planned: PlannedInput) -> bool:
            if not isinstance(planned, PlannedReport):
                return False
            transfer = pending.get((planned.report.direction, planned.report.request_id))
            return not self._timing.diverged or transfer is None or transfer.step <= batch

        reports: list[PlannedReport] = []
        while taken := self._timing.take(self._turn, True, fits):
            reports += (it for it in taken if isinstance(it, PlannedReport))
        due, diverged = [], self._timing.diverged
        for it in sorted(reports, key=lambda it: it.order):
            if not diverged:
                due.append(replace(it.report, failed=False))  # the recorded report names the very blocks
            elif it.withheld:
                self.state.caveat(ACTED_ALONE)
            elif not it.started or (it.report.direction, it.report.request_id) in pending:
                due.append(it.report)  # else only the recorded code started it, and there is nothing to report
        failed = self._plan.failed_blocks.get(batch)
        if failed and diverged:
            self.state.caveat("the workers reported failed KV loads by block, and the blocks now differ")
        return due, {"kv_connector_output": dict(failed)} if failed and not diverged else {}

    def _landing(self) -> set[str]:
        """The reports themselves are then the connector's own."""
        due, _ = self.completions(min(self.state.batches.in_flight))
        loads = {LOADS for it in due if it.direction == "load"}
        is_past = self._turn >= len(self._plan.ready)
        is_saved = is_past or self._turn in self._plan.turns_with_copies or len(due) > len(loads)
        return loads | ({SAVES} if is_saved else set())

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> ev.Fields:
        if name == ev.COPIED and self._lands_copies:
            return {LANDING: DIRECTIONS if self.is_draining else self._landing()}
        asked, feature = question(self.state, name, request_id, args), feature_of(name)
        if feature not in self._answers:
            self._answers[feature] = feature.recorded_answers(self.state, self._plan.answers)
        answers = self._answers[feature]
        fields = answers.answer(asked, args, diverged=self._timing.diverged)
        answers.asked[asked] += 1
        if name == ev.WALK_ORDER:  # any recorded order of the same ids will do
            orders = itertools.chain([fields], self._plan.answers.get(asked, ()))
            return next((it for it in orders if it and set(it["value"]) == set(args[0])), {})
        return fields
