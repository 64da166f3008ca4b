"""Several engines that run as one: each has its own checks, and their runs are merged into the first one's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from vllm_trace.engine.running import RunningEngine
from vllm_trace.replayer.drivers.base import Driver
from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.observers.behaviour import Behaviour
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.run.loop import Runner
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces.raised import Raised, on_the

_Failure = TypeVar("_Failure", Finding, Raised)
_NEVER = 2**62

MakeRunner = Callable[[RunningEngine, RunState, Driver, Sequence[Observer]], Runner]


class Several:
    """The loop drives a subclass as it does a `Runner`."""

    def __init__(self, states: Mapping[str, RunState], runners: Mapping[str, Runner]) -> None:
        """Both are by the engine's name."""
        self._states, self._runners = states, runners
        self.engine, self.is_over = next(iter(runners.values())).engine, False
        self._order: list[str] = []
        """For each finding so far, the engine that it is about."""
        self._steps_at_the_first: dict[str, int] = {}

    @staticmethod
    def clients_id(request_id: str) -> str:
        """Of a request that one of the engines knows by this id."""
        return request_id

    def progress(self) -> int:
        return sum(it.progress() for it in self._runners.values())

    def start(self) -> None:
        for runner in self._runners.values():
            with runner.engine.in_effect():
                runner.start()
        self.is_over = any(it.is_over for it in self._runners.values())

    def _note_findings(self) -> None:
        for name, state in self._states.items():
            self._order += [name] * (len(state.findings) - self._order.count(name))
        if not self._steps_at_the_first and (self._order or self.is_over):
            self._steps_at_the_first = {name: it.step for name, it in self._states.items()}

    def _merged(self, living: Collection[str], *, was_cut_off: bool) -> Run:
        """An engine that is not `living`, or whose peer has crashed, is not judged by what it has left undone."""
        was_cut_off |= any(it.monitor.raised for it in self._runners.values())
        runs = {name: it.finish(was_cut_off=was_cut_off or name not in living) for name, it in self._runners.items()}
        self._note_findings()
        findings = {name: iter(it.findings) for name, it in runs.items()}
        ordered = [self._on(name, it) for name in self._order if (it := next(findings[name], None))]
        raised = next((self._on(name, it.raised) for name, it in runs.items() if it.raised), None)
        # A race is compared up to the first bad step, and the other engines count their steps differently.
        first_bad = ordered[0].engine if ordered else raised and raised.engine
        points = {
            (f"{what} {on_the(name)}", self.clients_id(request_id), number): point
            if name == first_bad
            else point._replace(step=0 if point.step <= self._steps_at_the_first.get(name, 0) else _NEVER)
            for name, run in runs.items()
            for (what, request_id, number), point in run.race_points.items()
        }
        (_, own), *others = runs.items()
        behaviour = own.behaviour
        for name, other in others:
            behaviour = self._with_the_behaviour(behaviour, name, other.behaviour)
        return replace(
            own,
            steps_of_the_others=sum(it.steps for _, it in others),
            raised=raised,
            findings=tuple(ordered),
            warnings=tuple(dict.fromkeys(warning for it in runs.values() for warning in it.warnings)),
            caveats=tuple(caveat for it in runs.values() for caveat in it.caveats),
            obstacle=next((it.obstacle for it in runs.values() if it.obstacle), None),
            behaviour=behaviour,
            race_points=points,
            improper_ends={key: it for name in living for key, it in runs[name].improper_ends.items()},
        )

    def _on(self, engine: str, failure: _Failure) -> _Failure:
        failure = replace(failure, engine=engine, request=failure.request and self.clients_id(failure.request))
        if isinstance(failure, Raised):
            return failure
        others = tuple(dict.fromkeys(it for it in map(self.clients_id, failure.others) if it != failure.request))
        is_named = engine in failure.message
        return replace(failure, others=others, message=f"{on_the(engine)}, " * (not is_named) + failure.message)

    def _with_the_behaviour(self, own: Behaviour, engine: str, other: Behaviour) -> Behaviour:
        started = {(direction, (self.clients_id(key[0]), key[1])) for direction, key in other.transfers}
        return replace(
            own,
            calls=own.calls | {(f"{name} {on_the(engine)}", number): it for (name, number), it in other.calls.items()},
            asked=own.asked | other.asked,
            not_asked=own.not_asked | other.not_asked,
            transfers=own.transfers | started,
            inputs=own.inputs | other.inputs,
            features=own.features | other.features,
            endings=own.endings | other.endings,
            stays_busy=own.stays_busy or other.stays_busy,
        )
