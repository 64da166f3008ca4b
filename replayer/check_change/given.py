"""Run the bundled scenarios and the user's inputs on both sides."""

import contextlib
import random
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from vllm_trace.engine.replayed_code import FRONTEND, OF_RANKS, is_connector, is_of_the_v2_runner, needs_a_runner
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions
from vllm_trace.replayer.check_change.difference import Compared
from vllm_trace.replayer.check_change.pair import Pair
from vllm_trace.replayer.check_change.sides import Sides
from vllm_trace.replayer.compare.course import exercised_verdict, run_candidate
from vllm_trace.replayer.compare.exercises import WITH_CONNECTORS, exercises
from vllm_trace.replayer.compare.inputs import Options, RecordingReplay, replay_of
from vllm_trace.replayer.compare.outcomes import Baseline
from vllm_trace.replayer.compare.runs import run_on
from vllm_trace.replayer.compare.verdict import Judgement
from vllm_trace.replayer.fuzz.generation import CaseGenerator
from vllm_trace.replayer.fuzz.sources import Batch, Source
from vllm_trace.replayer.fuzz.tours.connectors import connector_tour
from vllm_trace.replayer.fuzz.tours.core import core_tour
from vllm_trace.replayer.fuzz.tours.frontend import frontend_tour
from vllm_trace.replayer.fuzz.tours.runners import is_large, tour
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.protocol import Effects, Recording
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.inputs import example_names
from vllm_trace.traces.scenario.reader import read_scenario
from vllm_trace.traces.scenario.schema import Scenario


def bundled(pair: Pair) -> Iterator[Compared]:
    """The examples, which are races that have gone wrong before, and a healthy scenario for each feature."""
    examples = [replace(read_scenario(path), name=f"example:{name}") for name, path in example_names(".toml").items()]
    scenarios = [*exercises({"async_scheduling": True}, None, WITH_CONNECTORS), *examples]
    if all(map(is_connector, pair.change.files)):
        scenarios = [it for it in scenarios if it.connector]
    elif all(it in (*FRONTEND, *OF_RANKS) for it in pair.change.files):
        scenarios = [it for it in scenarios if it.frontend or it.ranks > 1]
    without_the_worker = []
    for compared in pair.each(scenarios, PlayOptions(worker=True, lenient=True), clean_too=True):
        if compared.changed.obstacle is not None:
            without_the_worker.append(compared.changed.scenario)
        yield compared
    yield from pair.each(without_the_worker, PlayOptions(lenient=True), clean_too=True)


def toured(pair: Pair, source: Source, rng: random.Random) -> Generator[Compared, None, None]:
    """The tour of the engine core, each runner, each connector, the frontend and the ranks, if their code has changed.

    The search learns from them.
    """
    files = [it for it in pair.change.files if needs_a_runner(it) or is_of_the_v2_runner(it)]
    runners = dict.fromkeys("V2" if is_of_the_v2_runner(it) else None for it in sorted(files))
    yield from _learned(pair, source, [it for runner in runners for it in tour(runner, rng)], worker=True)
    yield from _learned(pair, source, list(core_tour(pair.change.files, rng)), worker=False)
    yield from _learned(pair, source, list(connector_tour(pair.change.files, rng)), worker=False)
    yield from _learned(pair, source, list(frontend_tour(pair.change, rng)), worker=False)


def _learned(
    pair: Pair, source: Source, stops: Sequence[tuple[Scenario, CaseGenerator]], *, worker: bool
) -> Iterator[Compared]:
    """A connector's tour is long, so the base runs only those of its scenarios that go wrong."""
    results = pair.each([scenario for scenario, _ in stops], PlayOptions(worker), clean_too=worker)
    with contextlib.closing(results):
        for (scenario, generator), compared in zip(stops, results, strict=True):
            if compared.changed.obstacle is None and not is_large(scenario):
                source.learn(Batch([scenario], compared.rules, generator), compared.changed)
            yield compared


class InputOnBothSides:
    """A trace or a scenario, run as `trace replay` runs it. Raises `CannotJudge` if it can't be."""

    def __init__(self, engines: Engines, sides: Sides, options: Options, source: Trace | Scenario) -> None:
        replay = self._replay = replay_of(engines, options, source)
        if isinstance(replay, RecordingReplay):
            recorded = replay.required_baseline(replay.baseline_name(sides.base.name), sides.changed)
            job, carried = recorded.job, not sides.base.takes_the_config_of(recorded.control.engine)
            assert isinstance(job.input, Recording)
            on_the_base = replace(job, input=replace(job.input, carried=carried))
        else:
            job = on_the_base = replay.job
        control = run_on(replay.reopened(sides.base), on_the_base, "Running the base", may_drop_worker=True)
        changed = replay.patched_engine(sides.changed.name)
        self._done, self._baseline = run_candidate(replay, changed, Baseline(job, control), Effects())
        scenario = source if isinstance(source, Scenario) else Scenario(str(source.path), ())
        runs = (CaseResult.of(scenario, it.run) for it in (self._done, self._baseline.control))
        self.compared = Compared(next(runs), next(runs), PlayOptions(self._done.job.worker))

    def verdict(self) -> Judgement:
        """Whether a failure of the base is fixed, and not only missed or switched off."""
        return exercised_verdict(self._replay, self._done, self._baseline)[0]
