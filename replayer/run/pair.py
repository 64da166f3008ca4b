"""Run a prefiller and a decoder as one: each has its own checks, and their runs are merged into the decoder's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from vllm_trace.engine.interface import Halt, Hung, Place
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.replayer.checks.connectors.conditions import Conditions
from vllm_trace.replayer.checks.connectors.hand_over import HandOver
from vllm_trace.replayer.drivers.base import Driver
from vllm_trace.replayer.drivers.router import Router, SideDriver
from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.observers.behaviour import Behaviour
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.run.loop import Runner
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario.connectors import clients_id
from vllm_trace.traces.scenario.schema import DECODER, ENGINES, PREFILLER, Scenario

_Failure = TypeVar("_Failure", Finding, Raised)
_NEVER = 2**62

MakeRunner = Callable[[RunningEngine, RunState, Driver, Sequence[Observer]], Runner]


class Pair:
    """The loop drives it as it does a `Runner`."""

    def __init__(
        self, scenario: Scenario, engines: Sequence[RunningEngine], states: Sequence[RunState], make: MakeRunner
    ) -> None:
        self.engine, self.is_over = engines[0], False
        assert self.engine.machine is not None
        cluster = self._cluster = self.engine.machine.cluster
        conditions = Conditions(scenario, lambda: cluster.now, [it.probe for it in engines])
        sides = {}
        self._states, self._runners = dict(zip(ENGINES, states, strict=True)), dict[str, Runner]()
        for (name, state), engine in zip(self._states.items(), engines, strict=True):
            state.transfers.sees_the_peer = True
            sides[name] = SideDriver(state, scenario, engine.submit_for)
            self._runners[name] = make(engine, state, sides[name], [HandOver(state, name, conditions)])
        cluster.on_copy = self._copy
        self._router = Router(scenario, sides, cluster, conditions, thaw)
        self._moves = self._router.moves()
        self._order: list[str] = []
        """For each finding so far, the engine that it is about."""
        self._steps_at_the_first: dict[str, int] = {}

    def _copy(self, source: Place, target: Place) -> None:
        self._runners[target.engine].monitor.copy_from(self._runners[source.engine].monitor, source.block, target.block)

    def progress(self) -> int:
        return sum(it.progress() for it in self._runners.values())

    def start(self) -> None:
        for runner in self._runners.values():
            with runner.engine.in_effect():
                runner.start()
        self.is_over = any(it.is_over for it in self._runners.values())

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

    def _note_findings(self) -> None:
        for name, state in self._states.items():
            self._order += [name] * (len(state.findings) - self._order.count(name))
        if not self._steps_at_the_first and (self._order or self.is_over):
            self._steps_at_the_first = {name: it.step for name, it in self._states.items()}

    def finish(self) -> Run:
        """An engine that was killed, or whose peer has crashed, is not judged by what it has left undone."""
        has_crashed = any(it.monitor.raised for it in self._runners.values())
        living = self._router.living
        runs = {name: it.finish(was_cut_off=has_crashed or name not in living) for name, it in self._runners.items()}
        self._note_findings()
        own, other = runs[DECODER], runs[PREFILLER]
        findings = {name: iter(it.findings) for name, it in runs.items()}
        ordered = [_on(name, it) for name in self._order if (it := next(findings[name], None))]
        raised = next((_on(name, it.raised) for name, it in runs.items() if it.raised), None)
        # A race is compared up to the first bad step, and the other engine counts its steps differently.
        first_bad = ordered[0].engine if ordered else raised and raised.engine
        points = {
            (f"{what} on the {name}", clients_id(request_id), number): point
            if name == first_bad
            else point._replace(step=0 if point.step <= self._steps_at_the_first.get(name, 0) else _NEVER)
            for name, run in runs.items()
            for (what, request_id, number), point in run.race_points.items()
        }
        return replace(
            own,
            steps_of_the_prefiller=other.steps,
            raised=raised,
            findings=tuple(ordered),
            warnings=tuple(dict.fromkeys(own.warnings + other.warnings)),
            caveats=own.caveats + other.caveats,
            obstacle=own.obstacle or other.obstacle,
            behaviour=_merged(own.behaviour, other.behaviour),
            race_points=points,
            improper_ends={key: it for name in living for key, it in runs[name].improper_ends.items()},
        )


def _on(engine: str, failure: _Failure) -> _Failure:
    failure = replace(failure, engine=engine, request=failure.request and clients_id(failure.request))
    if isinstance(failure, Raised):
        return failure
    others = tuple(dict.fromkeys(it for it in map(clients_id, failure.others) if it != failure.request))
    return replace(failure, others=others, message=f"on the {engine}, {failure.message}")


def _merged(own: Behaviour, other: Behaviour) -> Behaviour:
    started = {(direction, (clients_id(key[0]), key[1])) for direction, key in other.transfers}
    return replace(
        own,
        calls=own.calls | {(f"{name} on the {PREFILLER}", number): it for (name, number), it in other.calls.items()},
        asked=own.asked | other.asked,
        not_asked=own.not_asked | other.not_asked,
        transfers=own.transfers | started,
        inputs=own.inputs | other.inputs,
        features=own.features | other.features,
        endings=own.endings | other.endings,
        stays_busy=own.stays_busy or other.stays_busy,
    )
