"""The driver of a scenario: it plays the script line by line, and answers as each request's keys say."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from vllm_trace.engine.frontend.records import Aborted, Called
from vllm_trace.engine.interface import FAILING, LANDING, Deliver, Moment, Move
from vllm_trace.replayer.checks.stall import LOST
from vllm_trace.replayer.drivers.answers import answer_under_a_grammar
from vllm_trace.replayer.drivers.clients import Clients
from vllm_trace.replayer.drivers.model import StandInModel, TokenScript
from vllm_trace.replayer.drivers.simulated import SimulatedDriver
from vllm_trace.replayer.drivers.waiting import EmptyTurns
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features import feature_of
from vllm_trace.replayer.observers.race import InputKey
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.replayer.state.transfers import Completion
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import LifeKey
from vllm_trace.traces.scenario import schema as s

EXPECTED = Rule("expect", "The requests that the scenario expects to have finished have finished")
CLIPPED = Rule("warning", "A workload's prompts fit max_model_len")

# The simulated clock of `load`: what a step costs on one GPU with a model of a few billion parameters.
_MS_A_STEP, _MS_A_TOKEN = 10.0, 0.02


SubmitFor = Callable[[s.Send, float], ev.Submit]
"""Makes the request that vLLM's frontend would make of a line, given its arrival time."""


class ScriptedDriver(SimulatedDriver):
    def __init__(
        self, state: RunState, scenario: s.Scenario, submit_for: SubmitFor, started: Collection[InputKey] = ()
    ) -> None:
        """`started` holds the script's transfer reports for which the baseline had started a transfer."""
        self._token_scripts: dict[LifeKey, TokenScript] = {}
        super().__init__(state, StandInModel(state, self._token_scripts, scenario.model), ev.LOOP)
        self._scenario, self._submit_for, self._started = scenario, submit_for, frozenset(started)
        self._sends: dict[LifeKey, s.Send] = {}
        self._on_their_way: dict[float, s.Send] = {}
        """Sends that the engine has yet to take from its queue, by their arrival time."""
        self._arrivals = 0
        self._during: list[s.Arriving] = []
        self._reports: list[Completion] = []
        self._copies: dict[str, set[str]] = {}
        """Which of a real connector's copies land, and which fail, with the next batch."""
        self._reported: Counter[tuple[str, str]] = Counter()
        self._asked: Counter[tuple[str, LifeKey]] = Counter()
        self._empty_turns = EmptyTurns(scenario.name)
        self._clients = Clients(state, state.probe.frontend) if scenario.frontend else None
        # Inside a step, a line that vLLM refuses would look like a failure of our stand-ins.
        for line in (it for step in scenario.script if isinstance(step, s.Step) for it in step.during):
            if isinstance(line, s.Send):
                submit_for(line, 0.0)

    def moves(self) -> Iterator[Move]:
        for move in self._moves_of_the_script():
            yield move
            while actions := self._from_the_frontend(in_step=False):
                yield Deliver(actions)
        if self._clients:
            self._clients.finish()

    def _moves_of_the_script(self) -> Iterator[Move]:
        for line in self._scenario.script:
            yield from self.play(line)
        yield from self.drain()
        for send in self._on_their_way.values() if not self.state.probe.has_work else ():
            if not (self._clients and send.id in self._clients.turned_away):
                self.state.report(LOST.broken_as("it is dropped"), send.id, f"the engine never took its {send.do}")

    def play(self, line: s.Line) -> Iterator[Move]:
        match line:
            case s.Step():
                yield from self._step(line)
            case s.Drain():
                yield from self.drain()
            case s.Load():
                yield from self._load(line)
            case s.Expect():
                self._expect(line)
            case _:
                yield Deliver(self._actions(line, in_step=False))

    def drain(self) -> Iterator[Move]:
        if self._clients and self._clients.held:
            yield Deliver(self._actions(s.Hold(), in_step=False))
        yield from super().drain()

    def after_event(self, step: int, event: ev.Event) -> None:
        """Only now is it known whether a submit has begun a new request, or continues one with the same id."""
        if not isinstance(event, ev.Submit):
            return
        send = self._on_their_way.pop(event.fields["arrival_time"])
        life = self.state.lives.latest[event.request_id]
        if life.key not in self._sends:
            self._sends[life.key] = send
            says = answer_under_a_grammar(send, life, self.state.probe) or send.says
            self._token_scripts[life.key] = TokenScript(says, {it.at: it for it in send.drafts})

    def _actions(self, line: s.Arriving, *, in_step: bool) -> list[ev.Action]:
        match line:
            case s.Send() | s.Cancel() | s.Hold() | s.Utility() if self._clients:
                self._clients.play(line)
                return self._from_the_frontend(in_step=in_step)
            case s.Send():
                return [self._submit_for(line, self._arrival_time(line))]
            case s.Cancel():
                return _aborts([line.id], in_step=in_step)
            case s.Utility():
                return [ev.Call(line.method, ev.QUEUE, {"args": list(line.args)})]
            case s.Land() | s.Fail():
                due = self._copies.setdefault(LANDING if isinstance(line, s.Land) else FAILING, set())
                due.update([line.copies] if line.copies else s.DIRECTIONS)
            case s.KvDone():
                loads, named = dict.fromkeys(line.loaded + line.failed), self._id_in_the_core
                self._reports += [Completion("load", named(it), it in line.failed) for it in loads]
                self._reports += [Completion("save", named(it)) for it in line.saved]
        return []

    def _id_in_the_core(self, request_id: str) -> str:
        return self._clients.id_in_the_core(request_id) if self._clients else request_id

    def _arrival_time(self, send: s.Send) -> float:
        self._arrivals += 1
        # What the model and the connector need of it; a workload's prompts would add up.
        self._on_their_way[float(self._arrivals)] = replace(send, prompt=())
        return float(self._arrivals)

    def _from_the_frontend(self, *, in_step: bool) -> list[ev.Action]:
        actions: list[ev.Action] = []
        for it in self._clients.exchange() if self._clients else ():
            if isinstance(it, Aborted):
                actions += _aborts(it.request_ids, in_step=in_step)
            elif isinstance(it, Called):
                actions.append(ev.Call(it.method, ev.QUEUE, {"args": it.args}))
            else:
                time = self._arrival_time(it.send)
                actions.append(it.submit._replace(fields={**it.submit.fields, "arrival_time": time}))
        return actions

    def _step(self, line: s.Step) -> Iterator[Move]:
        self._during = list(line.during)
        for done in range(line.times):
            self._empty_turns.turns_left = line.times - done - 1
            if self.state.probe.has_work:
                yield from self.turn(ready=line.ready)
            if late := self.arrivals("wait"):  # the engine didn't wait in that turn, so they arrive as it ends
                yield Deliver(late)
            if not self.state.probe.has_work:
                break
        self._empty_turns.turns_left = math.inf

    def turn(self, *, ready: bool = False) -> Iterator[Move]:
        before = self.state.tokens_scheduled
        yield from super().turn(ready=ready)
        self._empty_turns.count(empty=self.state.tokens_scheduled == before)

    def _load(self, line: s.Load) -> Iterator[Move]:
        limits, now = self.state.limits, 0.0
        queue = deque(sorted(enumerate(line.arrivals), key=lambda it: it[1].time_ms))
        if clipped := sum(it.input_length >= limits.max_model_len for it in line.arrivals):
            self.state.report(CLIPPED, None, f"{clipped} prompts were cut to {limits.max_model_len - 1} tokens")
        while queue:
            if not self.can_go_on():
                now = max(now, queue[0][1].time_ms)
            while queue and queue[0][1].time_ms <= now:
                number, arrival = queue.popleft()
                prompt = arrival.prompt(range(s.EOS_TOKEN_ID + 1, limits.vocab_size), limits.max_model_len - 1)
                send = s.Send("load", "submit", f"{line.prefix}{number}", tuple(prompt), max(arrival.output_length, 1))
                yield Deliver(self._actions(send, in_step=False))
            if queue and self.state.probe.has_work:
                before = self.state.tokens_scheduled
                yield from self.turn()
                now += _MS_A_STEP + _MS_A_TOKEN * (self.state.tokens_scheduled - before)

    def _expect(self, line: s.Expect) -> None:
        for request_id in line.finished:
            life = self.state.lives.latest.get(request_id)
            if self._clients:
                if self._clients.is_open(request_id):
                    self.state.report(EXPECTED, self._id_in_the_core(request_id), "its stream is still open")
            elif life is None or not life.ended:
                self.state.report(EXPECTED, request_id, f"it is still {self.state.progress_of(request_id)}")

    def arrivals(self, moment: Moment) -> list[ev.Action]:
        if moment == "launch":
            return []
        lines, self._during = self._during, []
        return [action for line in lines for action in self._actions(line, in_step=True)]

    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        reports, self._reports, due = self._reports, [], []
        for report in reports:
            key = (report.direction, report.request_id)
            # If only the baseline started this transfer, a real connector would have nothing to report.
            if key in self.state.transfers.pending or (*key, self._reported[key]) not in self._started:
                due.append(report)
            self._reported[key] += 1
        return due, {}

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> ev.Fields:
        if name == ev.COPIED:
            due, self._copies = self._copies, {}
            return {**due, LANDING: s.DIRECTIONS} if self.is_draining else due
        life = self.state.lives.latest.get(request_id or "")
        if life is None:
            return {}
        send, feature = self._sends[life.key], feature_of(name)
        asked = self._asked[name, life.key] = self._asked[name, life.key] + 1
        if (delay := feature.delay(name, send)) is not None:
            self._empty_turns.delays[name, life.key] = delay - asked
        return feature.scripted_answer(name, args, send, asked, self.state)


def _aborts(request_ids: list[str], *, in_step: bool) -> list[ev.Action]:
    """vLLM's input thread puts an abort in both queues. Between steps the second finds nothing to do."""
    return [ev.Abort(request_ids, via, in_step) for via in ([ev.ABORTS, ev.QUEUE] if in_step else [ev.QUEUE])]
