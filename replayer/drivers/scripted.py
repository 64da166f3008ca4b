"""Direct a guided run from a scenario, line by line."""

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_trace.engine.interface import Moment
from vllm_trace.replayer.drivers.model import StandInModel, TokenScript
from vllm_trace.replayer.drivers.simulated import Completion, SimulatedDriver
from vllm_trace.replayer.drivers.waiting import EmptyTurns
from vllm_trace.replayer.observers.race import InputKey
from vllm_trace.replayer.state.run_state import Rule, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import LifeKey
from vllm_trace.traces.scenario import schema as s

if TYPE_CHECKING:
    from vllm_trace.engine.running import RunningEngine

EXPECTED = Rule("expect", "The requests that the scenario expects to have finished have finished")
CLIPPED = Rule("warning", "A workload's prompts fit max_model_len")

# The simulated clock of `load`: what a step costs on one GPU with a model of a few billion parameters.
_MS_A_STEP, _MS_A_TOKEN = 10.0, 0.02


class ScriptedDriver(SimulatedDriver):
    def __init__(
        self, engine: "RunningEngine", state: RunState, scenario: s.Scenario, started: Collection[InputKey]
    ) -> None:
        """`started` holds the completions whose transfer the baseline had started."""
        self._token_scripts: dict[LifeKey, TokenScript] = {}
        model = StandInModel(
            state, self._token_scripts, recorded=False, wrong_draft_every=scenario.model.wrong_draft_every
        )
        super().__init__(engine, state, model, ev.LOOP)
        self._scenario, self._started = scenario, started
        self._sends: dict[LifeKey, s.Send] = {}
        self._unclaimed: dict[float, s.Send] = {}
        """Sends on their way to the engine, by their arrival time."""
        self._arrivals = 0
        self._during: list[s.Arriving] = []
        self._reports: list[Completion] = []
        self._reported: Counter[tuple[str, str]] = Counter()
        self._asked: Counter[tuple[str, LifeKey]] = Counter()
        self._failed: set[str] = set()
        self._empty_turns = EmptyTurns(scenario.name, self._shortest_delay)
        self._delays: dict[tuple[str, LifeKey], int] = {}
        """How many more times each question of this turn will be answered with "not yet"."""

    def direct(self) -> None:
        for line in self._scenario.script:
            match line:
                case s.Step():
                    self._step(line)
                case s.Drain():
                    self.drain()
                case s.Load():
                    self._load(line)
                case s.Expect():
                    self._expect(line)
                case _:
                    self.act(*self._actions(line, in_step=False))
        self.drain()

    def on_event(self, step: int, event: ev.Event) -> None:
        """Only once the books have it do we know which life of its id a submit begins."""
        if not isinstance(event, ev.Submit):
            return
        send = self._unclaimed.pop(event.fields["arrival_time"])
        life = self.state.lives.latest[send.id]
        if life.key not in self._sends:
            self._sends[life.key] = send
            self._token_scripts[life.key] = TokenScript(send.says, {it.at: it for it in send.drafts})

    def _actions(self, line: s.Arriving, *, in_step: bool) -> list[ev.Action]:
        match line:
            case s.Send():
                self._arrivals += 1
                # What the model and the connector need of it; a workload's prompts would add up.
                self._unclaimed[float(self._arrivals)] = replace(line, prompt=())
                return [self.engine.submit_for(line, float(self._arrivals))]
            case s.Cancel():
                # vLLM's input thread puts an abort in both queues. Between steps the second finds nothing to do.
                return [ev.Abort([line.id], via, in_step) for via in (ev.ABORTS, ev.QUEUE)[not in_step :]]
            case s.Utility():
                return [ev.Call(line.method, ev.QUEUE, {"args": list(line.args)})]
        self._reports += [Completion("load", it, it in line.failed) for it in dict.fromkeys(line.loaded + line.failed)]
        self._reports += [Completion("save", it) for it in line.saved]
        return []

    def _step(self, line: s.Step) -> None:
        self._during = list(line.during)
        for done in range(line.times):
            self._empty_turns.turns_left = line.times - done - 1
            if self.state.probe.has_work:
                self.turn(ready=line.ready)
            # If the engine didn't wait in that turn, they arrive as it ends.
            self.act(*self.arrivals("wait"))
            if not self.state.probe.has_work:
                break
        self._empty_turns.turns_left = math.inf

    def turn(self, *, ready: bool = False) -> None:
        before = self.state.tokens_scheduled
        self._delays.clear()
        super().turn(ready=ready)
        self._empty_turns.count(empty=self.state.tokens_scheduled == before)

    def _shortest_delay(self) -> float:
        return min((it for it in self._delays.values() if it >= 0), default=math.inf)

    def _load(self, line: s.Load) -> None:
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
                self.act(*self._actions(send, in_step=False))
            if queue and self.state.probe.has_work:
                before = self.state.tokens_scheduled
                self.turn()
                now += _MS_A_STEP + _MS_A_TOKEN * (self.state.tokens_scheduled - before)

    def _expect(self, line: s.Expect) -> None:
        for request_id in line.finished:
            life = self.state.lives.latest.get(request_id)
            if life is None or not life.ended:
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
            # A transfer that the baseline started and this code didn't is not owed.
            if key in self.state.transfers.pending or (*key, self._reported[key]) not in self._started:
                due.append(report)
            self._reported[key] += 1
        self._failed.update(report.request_id for report in due if report.failed)
        return due, {}

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> ev.Fields:
        life = self.state.lives.latest.get(request_id or "")
        if life is None:
            return {}
        send = self._sends[life.key]
        self._asked[name, life.key] += 1
        if name in (ev.GRAMMAR_READY, ev.LOOKUP):
            delay = send.grammar_delay if name == ev.GRAMMAR_READY else send.kv_lookup_delay
            self._delays[name, life.key] = delay - self._asked[name, life.key]
        if name == ev.GRAMMAR_READY:
            return {"value": self._asked[name, life.key] > send.grammar_delay}
        if name == ev.REQUEST_FINISHED:
            return {"value": [send.kv_save, None]}
        if name != ev.LOOKUP:
            return {}
        if self._asked[name, life.key] <= send.kv_lookup_delay:
            return {"value": [None, False]}
        # A prompt's last token is always computed, so of a prompt with no other vLLM would ask again for ever.
        is_futile = life.request_id in self._failed or len(life.prompt) == 1
        stored = 0 if is_futile else min(send.kv_load or 0, len(life.prompt))
        return {"value": [max(stored - args[0], 0), stored > args[0] and not send.kv_load_sync]}
