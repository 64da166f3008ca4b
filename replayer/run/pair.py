"""Run a prefiller and a decoder as one, under their router."""

from collections.abc import Sequence

from vllm_trace.engine.interface import Halt, Hung, Place
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.replayer.checks.connectors.conditions import Conditions
from vllm_trace.replayer.checks.connectors.hand_over import HandOver
from vllm_trace.replayer.drivers.router import Router, SideDriver
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.run.several import MakeRunner, Several
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario.schema import ENGINES, Scenario


class Pair(Several):
    clients_id = staticmethod(connectors.clients_id)

    def __init__(
        self, scenario: Scenario, engines: Sequence[RunningEngine], states: Sequence[RunState], make: MakeRunner
    ) -> None:
        assert engines[0].machine is not None
        cluster = self._cluster = engines[0].machine.cluster
        conditions = Conditions(scenario, lambda: cluster.now, [it.probe for it in engines])
        sides, runners = {}, {}
        for name, state, engine in zip(ENGINES, states, engines, strict=True):
            state.transfers.sees_the_peer = True
            sides[name] = SideDriver(state, scenario, engine.submit_for)
            runners[name] = make(engine, state, sides[name], [HandOver(state, name, conditions)])
        super().__init__(dict(zip(ENGINES, states, strict=True)), runners)
        cluster.on_copy = self._copy
        self._router = Router(scenario, sides, cluster, conditions, thaw)
        self._moves = self._router.moves()

    def _copy(self, source: Place, target: Place) -> None:
        self._runners[target.engine].monitor.copy_from(self._runners[source.engine].monitor, source.block, target.block)

    def advance(self) -> None:
        try:
            name, move = next(self._moves, (None, None))
        except (Halt, Hung) as error:  # from a connector's thread
            name, move = None, None
            self._runners[self._cluster.last_engine].stop(error)
        for runner in [self._runners[it] for it in ([name] if name else self._router.living)]:
            with runner.engine.in_effect():
                runner.make(move)
        self.is_over = name is None or self._runners[name].is_over
        self._note_findings()

    def finish(self) -> Run:
        return self._merged(self._router.living, was_cut_off=False)
