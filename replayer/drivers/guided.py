"""Direct a guided run from a recording's plan."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_trace.engine.interface import Moment, Setup
from vllm_trace.replayer.differences import OUTPUTS, difference, in_common, without
from vllm_trace.replayer.drivers.model import StandInModel
from vllm_trace.replayer.drivers.simulated import Completion, Guided
from vllm_trace.replayer.drivers.timing import Lanes
from vllm_trace.replayer.grammars import Grammar
from vllm_trace.replayer.observers.plan import Cue, Plan, Question, question
from vllm_trace.replayer.results import Change, Divergence
from vllm_trace.replayer.state.run_state import Books
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev

if TYPE_CHECKING:
    from vllm_trace.engine.running import RunningEngine

_ACTED_ALONE = "the connector acted on blocks or reports of its own, which can't be carried over"
_COUNTED = (ev.LOOKUP, ev.REQUEST_FINISHED, ev.GRAMMAR_READY, ev.GRAMMAR_ACCEPT)


class Cues(Guided):
    def __init__(
        self,
        engine: "RunningEngine",
        books: Books,
        plan: Plan,
        recording: Iterable[ev.Stamped],
        carried: Setup | None,
        *,
        rebuilt: bool,
    ) -> None:
        """`rebuilt` if the plan begins at a checkpoint, whose requests this engine has to compute anew."""
        super().__init__(engine, books, StandInModel(books, plan.speeches, recorded=True), plan.turn_via)
        self._plan = plan
        needed = (it for it in plan.cues if not (isinstance(it.input, ev.Call) and engine.can_do_without(it.input)))
        self._lanes = Lanes(books, needed)
        self._outputs = (it for it in recording if isinstance(it.event, OUTPUTS))
        self._asked: Counter[Question] = Counter()
        self._turn = 0
        self._invented_answers = 0
        self.divergence: Divergence | None = None
        self._in_common = carried is not None or bool(engine.header.get("redacted"))
        if rebuilt:
            self._diverge(Divergence(books.step + 1, Change(None, "the engine", "restored", "rebuilt")))
        for cue in plan.cues:
            if carried and isinstance(cue.input, ev.Submit):
                engine.require_fields_of(cue.input, carried.names_read)

    @property
    def invented(self) -> int:
        return self.model.invented + self._invented_answers

    def on_event(self, step: int, event: ev.Event) -> None:
        if isinstance(event, OUTPUTS) and self.divergence is None:
            recorded = next(self._outputs, None)
            if recorded is None:
                return
            pair = (recorded.event, without(event, self.books.added_fields))
            if change := difference(*(map(in_common, pair) if self._in_common else pair)):
                self._diverge(Divergence(max(min(step, recorded.step), 1), change))

    def _diverge(self, divergence: Divergence) -> None:
        self.divergence, self._lanes.diverged = divergence, True

    def direct(self) -> None:
        ready = self._plan.ready
        while self._lanes or self._turn < len(ready):
            while actions := self._take(False, lambda cue: not isinstance(cue.input, Completion)):
                self.act(*actions)
            recorded = self._turn < len(ready)
            if self.books.probe.has_work or (recorded and not self._lanes.diverged):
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
        via, lives = ev.QUEUE if self.engine.has_loop else ev.DIRECT, self.books.lives
        self.drain()
        if self.books.probe.paused and len(lives.open) > lives.num_idle:
            self.act(ev.Call(calls.RESUME, via, {}))
            self.drain()
        while len(lives.open) > lives.num_idle > 0:
            self.act(ev.Abort([life.request_id for life in lives.open.values() if life.idle], via, False))
            self.drain()

    def _take(self, in_step: bool, fits: Callable[[Cue], bool]) -> list[ev.Action]:
        actions: list[ev.Action] = []
        event = None
        for cue in self._lanes.take(self._turn, in_step, fits):
            action = cue.input
            assert not isinstance(action, Completion)
            if isinstance(action, ev.Abort):
                if not in_step and action.via == ev.ABORTS:
                    action = action._replace(via=ev.QUEUE if self.engine.has_loop else ev.DIRECT)
                if cue.event == event:  # one abort of several ids
                    together = actions.pop()
                    assert isinstance(together, ev.Abort)
                    action = action._replace(req_ids=together.req_ids + action.req_ids)
            actions.append(action)
            event = cue.event
        return actions

    def arrivals(self, moment: Moment) -> list[ev.Action]:
        ways = {"launch": (ev.DIRECT,), "poll": (ev.QUEUE,), "wait": (ev.DIRECT, ev.QUEUE, ev.ABORTS)}[moment]
        return self._take(True, lambda cue: not isinstance(cue.input, Completion) and cue.input.via in ways)

    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        pending = self.books.transfers.pending

        def fits(cue: Cue) -> bool:
            if not isinstance(cue.input, Completion):
                return False
            transfer = pending.get((cue.input.direction, cue.input.request_id))
            return not self._lanes.diverged or transfer is None or transfer.step <= batch

        cues: list[Cue] = []
        while taken := self._lanes.take(self._turn, True, fits):
            cues += taken
        due, diverged = [], self._lanes.diverged
        for cue in sorted(cues, key=lambda cue: cue.order):
            assert isinstance(cue.input, Completion)
            if not diverged:
                due.append(replace(cue.input, failed=False))  # the recorded report names the very blocks
            elif cue.withheld:
                self.books.caveat(_ACTED_ALONE)
            elif not cue.started or (cue.input.direction, cue.input.request_id) in pending:
                due.append(cue.input)  # a transfer that this code never started is not owed
        failed = self._plan.failed_blocks.get(batch)
        if failed and diverged:
            self.books.caveat("the workers reported failed KV loads by block, and the blocks now differ")
        return due, {"kv_connector_output": dict(failed)} if failed and not diverged else {}

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> ev.Fields:
        key = question(self.books, name, request_id, args)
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
            if track := self.books.batches.tracks.get(request_id or ""):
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
            self.books.caveat(_ACTED_ALONE)
        if name == ev.CONNECTOR_OUTPUT:
            return {}
        adapted = {key: value for key, value in fields.items() if key != "effects" and (key != "edits" or not repeated)}
        if name == ev.LOOKUP and fields["value"][0]:
            # The connector holds a prefix of some length. How much of that is news depends on the local hit.
            more = max(fields["args"][0] + fields["value"][0] - args[0], 0)
            adapted["value"] = [more, bool(more and fields["value"][1])]
        return adapted
