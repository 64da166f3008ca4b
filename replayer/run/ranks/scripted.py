"""Run the data-parallel ranks of a scenario as one. Each rank's busy loop has a thread, and the client the main one."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack

from vllm_trace.engine.interface import BusyLoop, Halt, Hung
from vllm_trace.engine.running import RunningEngine
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.run.ranks.client import Client, RankDriver
from vllm_trace.replayer.run.several import MakeRunner, Several
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces.scenario.schema import Scenario, rank_name


class Ranks(Several):
    def __init__(
        self,
        scenario: Scenario,
        engines: Sequence[RunningEngine],
        states: Sequence[RunState],
        make: MakeRunner,
        stack: ExitStack,
    ) -> None:
        names = list(map(rank_name, range(len(engines))))
        self._sides = [RankDriver(state, scenario, engine) for state, engine in zip(states, engines, strict=True)]
        runners = [make(it.engine, it.state, it, ()) for it in self._sides]
        super().__init__(dict(zip(names, states, strict=True)), dict(zip(names, runners, strict=True)))
        client = Client(scenario, self._sides, lambda: any(it.is_over for it in runners))
        stack.callback(client.close)
        self._script, self._was_cut_off = client.play(), False

    def start(self) -> None:
        super().start()
        for side, runner in zip(self._sides, self._runners.values(), strict=True) if not self.is_over else ():
            side.rank.threads.start(functools.partial(runner.make, BusyLoop(runner.come_to_rest)))

    def advance(self) -> None:
        try:
            next(self._script)
        except StopIteration:
            self.is_over = True
            for runner in self._runners.values():
                runner.make(None)
        except (Halt, Hung) as error:
            self.is_over = self._was_cut_off = True
            busy = (it.rank.number for it in self._sides if it.rank.is_running)
            self._runners[rank_name(next(busy, 0))].stop(error)
        self._note_findings()

    def finish(self) -> Run:
        for runner in self._runners.values():
            runner.is_over = True  # its thread may emit events as it is unwound
        return self._merged(self._runners, was_cut_off=self._was_cut_off)
