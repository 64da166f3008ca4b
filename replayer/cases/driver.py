"""The driver of a machine-made scenario. It skips each line that no real frontend or connector could send just then.

For example, it skips an update for a request that has ended. The lines that are left are written down as they are
played, so the script that comes out does the same under an ordinary replay.
"""

import math
from collections.abc import Callable, Iterator

from vllm_trace.engine.interface import Move
from vllm_trace.replayer.drivers.scripted import ScriptedDriver, SubmitFor
from vllm_trace.replayer.observers.transcript import ScriptBuilder
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.replayer.state.transfers import Completion
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import lengths


class CaseDriver(ScriptedDriver):
    def __init__(self, state: RunState, scenario: s.Scenario, submit_for: SubmitFor, *, lenient: bool) -> None:
        super().__init__(state, scenario, submit_for)
        self.played = ScriptBuilder()
        self._lenient, self._in_a_turn, self._has_drained = lenient, False, False
        waits = sum(it.times for it in scenario.script if isinstance(it, s.Step))
        waits += sum(getattr(it, key) for key in s.options_of(s.Turns) for it in scenario.sends())
        self._most_turns = 2000 + waits + 20 * sum(lengths(scenario)) if scenario.sends() else math.inf
        self._takes_updates: dict[str, bool] = {}
        self._aborted: set[str] = set()

    def _is_open(self, request_id: str) -> bool:
        """As the frontend sees it: what it has sent counts at once, also while that is still on its way."""
        if self._clients:
            return self._clients.is_open(request_id)
        if request_id not in self._takes_updates or request_id in self._aborted:
            return False
        on_its_way = any(it.id == request_id and it.do == "submit" for it in self._on_their_way.values())
        return on_its_way or request_id in self.state.lives.open

    def _allows(self, line: s.Arriving) -> bool:
        match line:
            case s.Send(do="submit"):
                return self._lenient or not self._is_open(line.id)
            case s.Send():
                return self._is_open(line.id) and self._takes_updates[line.id]
            case s.Cancel():  # it may cross the request's last output
                return self._is_open(line.id) or (line.id not in self._aborted and line.id in self.state.probe.held)
        return True

    def _actions(self, line: s.Arriving, *, in_step: bool) -> list[ev.Action]:
        if not self._allows(line):
            return []
        if isinstance(line, s.Send):
            self._takes_updates[line.id] = line.resumable or line.do == "update"
            self._aborted.discard(line.id)
        elif isinstance(line, s.Cancel):
            self._aborted.add(line.id)
        if not isinstance(line, s.KvDone):
            self.played.add(line, in_step=in_step and self._in_a_turn)
        return super()._actions(line, in_step=in_step and self._in_a_turn)

    def turn(self, *, ready: bool = False) -> Iterator[Move]:
        if not (self.is_draining and self._has_drained):
            self.played.add(s.Drain() if self.is_draining else s.Step(ready=ready))
        if (turns := self.state.turns) > self._most_turns:
            raise CannotJudge(f"the engine is still busy after {turns:,} turns, though no check broke")
        self._has_drained, self._in_a_turn = self.is_draining, True
        yield from super().turn(ready=ready)
        self._in_a_turn = False

    def drain(self) -> Iterator[Move]:
        yield from super().drain()
        self._has_drained = False

    def _expect(self, line: s.Expect) -> None:
        """An `expect` was written for another timing, so it is ignored."""

    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        """A report waits until the workers can know of its transfer."""
        pending, later = self.state.transfers.pending, []
        named: Callable[[str], str] = self._clients.id_in_the_scenario if self._clients else str
        known = (it for it in self._reports if named(it.request_id) in self._takes_updates)
        reports = {(it.direction, it.request_id): it for it in known}
        self._reports = []
        for key, report in reports.items():
            if self._lenient or (key in pending and pending[key].step <= batch):
                self._reports.append(report)
                name = "saved" if report.direction == "save" else "failed" if report.failed else "loaded"
                self.played.add_to_this_turn(s.KvDone(**{name: (named(report.request_id),)}))
            elif key in pending and not self.is_draining:
                later.append(report)
        due = super().completions(batch)
        self._reports = later
        return due
