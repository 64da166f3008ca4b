"""Direct a guided run from a recording's plan."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_trace.engine.interface import Moment, Setup
from vllm_trace.replayer.differences import OUTPUTS, difference, in_common, without
from vllm_trace.replayer.drivers.model import StandInModel
from vllm_trace.replayer.drivers.simulated import Completion, SimulatedDriver
from vllm_trace.replayer.drivers.timing import InputTiming
from vllm_trace.replayer.grammars import Grammar
from vllm_trace.replayer.observers.plan import Plan, PlannedInput, Question, question
from vllm_trace.replayer.results import Change, Divergence
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev

if TYPE_CHECKING:
    from vllm_trace.engine.running import RunningEngine

_ACTED_ALONE = "the connector acted on blocks or reports of its own, which can't be carried over"
_COUNTED = (ev.LOOKUP, ev.REQUEST_FINISHED, ev.GRAMMAR_READY, ev.GRAMMAR_ACCEPT)


class GuidedDriver(SimulatedDriver):
    def __init__(
        self,
        engine: "RunningEngine",
        state: RunState,
        plan: Plan,
        recording: Iterable[ev.Stamped],
        carried: Setup | None,
        *,
        rebuilt: bool,
    ) -> None:
        """`rebuilt` if the plan begins at a checkpoint, whose requests this engine has to compute anew."""
        super().__init__(engine, state, StandInModel(state, plan.token_scripts, recorded=True), plan.turn_via)
        self._plan = plan
        needed = (it for it in plan.inputs if not (isinstance(it.input, ev.Call) and engine.can_do_without(it.input)))
        self._lanes = InputTiming(state, needed)
        self._outputs = (it for it in recording if isinstance(it.event, OUTPUTS))
        self._asked: Counter[Question] = Counter()
        self._turn = 0
        self._invented_answers = 0
        self.divergence: Divergence | None = None
        self._in_common = carried is not None or bool(engine.header.get("redacted"))
        if rebuilt:
            self._diverge(Divergence(state.step + 1, Change(None, "the engine", "restored", "rebuilt")))
        for planned in plan.inputs:
            if carried and isinstance(planned.input, ev.Submit):
                engine.require_fields_of(planned.input, carried.names_read)

    @property
    def invented(self) -> int:
        return self.model.invented + self._invented_answers

    def on_event(self, step: int, event: ev.Event) -> None:
        if isinstance(event, OUTPUTS) and self.divergence is None:
            recorded = next(self._outputs, None)
            if recorded is None:
                return
            pair = (recorded.event, without(event, self.state.added_fields))
            if change := difference(*(map(in_common, pair) if self._in_common else pair)):
                self._diverge(Divergence(max(min(step, recorded.step), 1), change))

    def _diverge(self, divergence: Divergence) -> None:
        self.divergence, self._lanes.diverged = divergence, True

    def direct(self) -> None:
        ready = self._plan.ready
        while self._lanes or self._turn < len(ready):
            while actions := self._take(False, lambda planned: not isinstance(planned.input, Completion)):
                self.act(*actions)
            recorded = self._turn < len(ready)
            if self.state.probe.has_work or (recorded and not self._lanes.diverged):
                self.turn(ready=recorded and ready[self._turn])
                self.end_overdue_requests()
            if not recorded:
                self._lanes.diverged = True  # whatever is left has missed its turn
                if self._lanes.only_completions_wait and not self.can_go_on():
                    self._lanes.abandon()
            self._turn += 1
        self._drain_all()
        if self.divergence is None and (missing := next(self._outputs, None)):
            change = difference(missing.event, None)
            assert change is not None
            self._diverge(Divergence(max(missing.step, 1), change))

    def _drain_all(self) -> None:
        """The recording may end in a pause, or with sessions open that hold what the others wait for."""
        via, lives = ev.QUEUE if self.engine.has_loop else ev.DIRECT, self.state.lives
        self.drain()
        if self.state.probe.paused and len(lives.open) > lives.num_idle:
            self.act(ev.Call(calls.RESUME, via, {}))
            self.drain()
        while len(lives.open) > lives.num_idle > 0:
            self.act(ev.Abort([life.request_id for life in lives.open.values() if life.idle], via, False))
            self.drain()

    def _take(self, in_step: bool, fits: Callable[[PlannedInput], bool]) -> list[ev.Action]:
        actions: list[ev.Action] = []
        event = None
        for planned in self._lanes.take(self._turn, in_step, fits):
            action = planned.input
            assert not isinstance(action, Completion)
            if isinstance(action, ev.Abort):
                if not in_step and action.via == ev.ABORTS:
                    action = action._replace(via=ev.QUEUE if self.engine.has_loop else ev.DIRECT)
                if planned.event == event:  # one abort of several ids
                    together = actions.pop()
                    assert isinstance(together, ev.Abort)
                    action = action._replace(req_ids=together.req_ids + action.req_ids)
            actions.append(action)
            event = planned.event
        return actions

    def arrivals(self, moment: Moment) -> list[ev.Action]:
        ways = {"launch": (ev.DIRECT,), "poll": (ev.QUEUE,), "wait": (ev.DIRECT, ev.QUEUE, ev.ABORTS)}[moment]
        return self._take(True, lambda planned: not isinstance(planned.input, Completion) and planned.input.via in ways)

    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        pending = self.state.transfers.pending

        def fits(planned: PlannedInput) -> bool:
            if not isinstance(planned.input, Completion):
                return False
            transfer = pending.get((planned.input.direction, planned.input.request_id))
            return not self._lanes.diverged or transfer is None or transfer.step <= batch

        inputs: list[PlannedInput] = []
        while taken := self._lanes.take(self._turn, True, fits):
            inputs += taken
        due, diverged = [], self._lanes.diverged
        for planned in sorted(inputs, key=lambda planned: planned.order):
            assert isinstance(planned.input, Completion)
            if not diverged:
                due.append(replace(planned.input, failed=False))  # the recorded report names the very blocks
            elif planned.withheld:
                self.state.caveat(_ACTED_ALONE)
            elif not planned.started or (planned.input.direction, planned.input.request_id) in pending:
                due.append(planned.input)  # a transfer that this code never started is not owed
        failed = self._plan.failed_blocks.get(batch)
        if failed and diverged:
            self.state.caveat("the workers reported failed KV loads by block, and the blocks now differ")
        return due, {"kv_connector_output": dict(failed)} if failed and not diverged else {}

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> ev.Fields:
        key = question(self.state, name, request_id, args)
        recorded = self._plan.answers.get(key, [])
        number = self._asked[key]
        self._asked[key] += 1
        if name == ev.WALK_ORDER:
            return next(
                (it for it in recorded[number : number + 1] + recorded if set(it["value"]) == set(args[0])),
                {},
            )
        if number >= len(recorded) and not self._still_holds(key, recorded):
            self._invented_answers += name in _COUNTED
            if track := self.state.batches.tracks.get(request_id or ""):
                return self._plan.grammars.get(track.life.key, Grammar()).answer(name, args, track.in_grammar)
            return {}
        fields = recorded[min(number, len(recorded) - 1)]
        return (
            self._adapted(name, fields, args, number >= len(recorded))
            if self._lanes.diverged or number >= len(recorded)
            else fields
        )

    def _still_holds(self, key: Question, recorded: list[ev.Fields]) -> bool:
        """Code that asks more often than the recorded code did gets the last answer again, while it is true."""
        name, life, _ = key
        if name == ev.LOOKUP and recorded:
            return recorded[-1]["value"][0] is not None and not self._asked[ev.ALLOCATED, life, ""]
        return bool(recorded) and name.startswith("grammar.") and name != ev.GRAMMAR_READY

    def _adapted(self, name: str, fields: ev.Fields, args: list[Any], repeated: bool) -> ev.Fields:
        if fields.get("effects") or (name == ev.CONNECTOR_OUTPUT and fields.get("edits")):
            self.state.caveat(_ACTED_ALONE)
        if name == ev.CONNECTOR_OUTPUT:
            return {}
        adapted = {key: value for key, value in fields.items() if key != "effects" and (key != "edits" or not repeated)}
        if name == ev.LOOKUP and fields["value"][0]:
            # The connector holds a prefix of some length. How much of that is news depends on the local hit.
            more = max(fields["args"][0] + fields["value"][0] - args[0], 0)
            adapted["value"] = [more, bool(more and fields["value"][1])]
        return adapted
