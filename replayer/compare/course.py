"""One input with its options, on one engine: decide which runs that takes, and against which baseline it is judged."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_trace.engine.interface import BuildFailed, Setup
from vllm_trace.engine.process.launch import ProcessDied
from vllm_trace.engine.provision.checkouts import recorded_commit
from vllm_trace.engine.provision.names import EngineName
from vllm_trace.engine.provision.patch import Patch
from vllm_trace.engine.provision.releases import parse_release
from vllm_trace.engine.replayed_code import RUNNERS
from vllm_trace.replayer.compare.attempts import attempt
from vllm_trace.replayer.compare.bisect import CompletedJob
from vllm_trace.replayer.compare.exercises import exercises, relevant
from vllm_trace.replayer.compare.outcomes import Baseline, against, alone
from vllm_trace.replayer.compare.start_points import StartPoints
from vllm_trace.replayer.compare.verdict import lost_in_an_exercise, without_a_control
from vllm_trace.replayer.observers.behaviour import OVERLAPS_BATCHES
from vllm_trace.replayer.pool.engines import Engine, Engines
from vllm_trace.replayer.protocol import CHECKPOINT_EVERY, Job, Recording, Run
from vllm_trace.replayer.results import Finding, Result
from vllm_trace.traces.errors import CannotJudge, InputError, UnknownSetting
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.schema import Scenario


@dataclass(frozen=True)
class Options:
    patches: tuple[Patch, ...] = ()
    code: tuple[str, ...] = ()
    output: str | None = None
    bisect: bool = False
    worker: bool | None = None
    journal: str | None = None
    follows: bool = False
    debug_at: int | None = None
    from_step: int | None = None
    to_next_checkpoint: bool = False
    checkpoint_every: int = CHECKPOINT_EVERY

    def for_the_judged_run(self, job: Job) -> Job:
        job = replace(job, checkpoint_every=self.checkpoint_every)
        return replace(job, output=self.output, journal=self.journal, follows=self.follows, debug_at=self.debug_at)


class Trial(ABC):
    def __init__(self, engines: Engines, options: Options) -> None:
        self._engines, self._options = engines, options

    @abstractmethod
    def own_engine(self) -> EngineName:
        """The default of --vllm."""

    @abstractmethod
    def on(self, name: EngineName) -> Result:
        """Raises `CannotJudge` if the engine can't be had or can't run the input."""

    @abstractmethod
    def in_a_range(self, name: EngineName, failing: Baseline | None) -> tuple[CompletedJob, Baseline | None]:
        """`failing` is a member that failed. Returns this one's run, and the baseline to judge it by."""

    def engine(self, name: EngineName) -> Engine:
        """With the patches."""
        return self._engines.get(name, self._options.patches, self._options.code)

    def started(self, name: EngineName) -> Engine:
        """Returns at once, while its process imports vLLM."""
        engine = self.engine(name)
        engine.process.start()
        return engine

    def _baseline_engine(self, name: EngineName) -> Engine:
        return replace(self._engines.get(name, (), self._options.code), is_baseline=True)

    def _may_drop_the_worker(self, engine: Engine) -> bool:
        return self._options.worker is None and not engine.patches_the_worker

    def _beside(
        self, engine: Engine, job: Job, baseline: Baseline, *, saved: bool = True
    ) -> tuple[CompletedJob, Baseline]:
        """Run as the baseline ran. Where the worker can't be had, a failure that needs none is still judged."""
        control = baseline.control
        engine = engine.as_a_change_to(control.engine)
        started = frozenset(key for key, point in control.run.race_points.items() if point.started)
        job = replace(
            job,
            worker=control.job.worker,
            started=started if isinstance(job.input, Scenario) else frozenset(),
            baseline_fields=control.run.output_fields,
            checksums=control.job.checksums,
        )
        job = self._options.for_the_judged_run(job) if saved else job
        optional = self._may_drop_the_worker(engine) and engine.name != control.engine.name
        ran = attempt(engine, job, "Replaying", worker_is_optional=optional)
        if ran.job.worker == job.worker or control.run.failure is None:
            return ran, baseline
        without = attempt(
            self._engine_of(control), replace(control.job.with_no_other_effects(), worker=False), "Running the control"
        )
        if without.run.signature == control.run.signature:
            return ran, replace(baseline, control=without)
        return attempt(engine, job, "Replaying"), baseline

    def judged(self, ran: CompletedJob, baseline: Baseline, *, bisect: bool) -> Result:
        return against(ran, baseline, bisect=bisect, exercise=lambda: self._lost_on_healthy_traffic(ran, baseline))

    def _lost_on_healthy_traffic(self, ran: CompletedJob, baseline: Baseline) -> str | None:
        """Run the exercises of the features that the input uses, on the baseline and on the candidate."""
        control, settings = baseline.control, self._settings(baseline)
        names = relevant(settings, control.run.behaviour.inputs | ran.run.behaviour.inputs)
        for name in names:
            try:
                expected = _exercised(self._engine_of(control), control, settings, name)
            except (BuildFailed, ProcessDied) as error:
                return f"a healthy run with {name} can't be compared: {str(error).rstrip('.')}"
            except (CannotJudge, InputError):
                continue  # the baseline doesn't offer this
            try:
                lost = lost_in_an_exercise(_exercised(self.engine(ran.engine.name), ran, settings, name), expected)
            except (CannotJudge, InputError) as error:
                lost = str(error).rstrip(".")
            if lost:
                return f"in a healthy run with {name}, {lost}"
        return None

    @abstractmethod
    def _settings(self, baseline: Baseline) -> Mapping[str, Any]:
        """The input's engine, as vLLM's arguments."""

    def _engine_of(self, ran: CompletedJob) -> Engine:
        """It may have been closed since."""
        if ran.engine.patched is None:
            return self._baseline_engine(ran.engine.name)
        return self.engine(ran.engine.name)


class ScenarioTrial(Trial):
    def __init__(self, engines: Engines, options: Options, scenario: Scenario) -> None:
        super().__init__(engines, options)
        self._scenario = scenario
        self._job = Job(scenario, options.code, worker=options.worker is not False)

    def own_engine(self) -> EngineName:
        if self._scenario.vllm is None:
            raise InputError(
                f'{self._scenario.name} names no release. Add a line like vllm = "0.36.0", or pass --vllm.'
            )
        return parse_release(self._scenario.vllm)

    def on(self, name: EngineName) -> Result:
        options, engine = self._options, self.started(name)
        own = name if options.patches or not self._scenario.vllm else self.own_engine()
        if own == name and not options.patches:
            return alone(self._run(engine), bisect=options.bisect)
        job = replace(self._job, checksums=options.bisect and bool(options.patches))
        try:
            optional = self._may_drop_the_worker(engine)
            control = attempt(self._baseline_engine(own), job, "Running the baseline", worker_is_optional=optional)
        except CannotJudge as error:
            if options.patches:
                raise
            result = alone(self._run(engine), bisect=options.bisect)
            return replace(result, reason=f"{result.reason} There is no baseline: {error}")
        try:
            return self.judged(*self._beside(engine, job, Baseline(control)), bisect=options.bisect)
        except UnknownSetting as error:
            raise CannotJudge(f"vLLM {name} lacks a setting. {error}") from error

    def in_a_range(self, name: EngineName, failing: Baseline | None) -> tuple[CompletedJob, Baseline | None]:
        engine = self.started(name)
        try:
            return self._beside(engine, self._job, failing) if failing else (self._run(engine), None)
        except UnknownSetting as error:
            raise CannotJudge(f"vLLM {name} lacks a setting. {error}") from error

    def _settings(self, baseline: Baseline) -> Mapping[str, Any]:
        return self._scenario.engine

    def _run(self, engine: Engine) -> CompletedJob:
        job = self._options.for_the_judged_run(self._job)
        return attempt(engine, job, "Running the scenario", worker_is_optional=self._may_drop_the_worker(engine))


class RecordingTrial(Trial):
    def __init__(self, engines: Engines, options: Options, trace: Trace) -> None:
        super().__init__(engines, options)
        self._trace = trace
        self._origins = StartPoints(trace, options.from_step or options.debug_at)
        # No failure can lie in a model runner that the recorded engine never had.
        worker = bool(trace.header.get("worker")) if options.worker is None else options.worker
        self._job = Job(Recording("", ""), options.code, worker)
        public = trace.vllm.partition("+")[0]
        is_release = all(part.isdigit() or part.startswith("post") for part in public.split("."))
        self._release = parse_release(public) if is_release else None

    def own_engine(self) -> EngineName:
        if self._release is None:
            raise CannotJudge(
                f"{self._trace.path} was recorded on vLLM {self._trace.vllm}, which is no release. Name a checkout "
                "that has that code with --vllm, or the nearest release and the difference as --patch."
            )
        return self._release

    def on(self, name: EngineName) -> Result:
        options, engine = self._options, self.started(name)
        home = self._home(name)
        if self._is_exact_on(engine, home):
            job, optional = options.for_the_judged_run(self._job), self._may_drop_the_worker(engine)
            exactly = functools.partial(_exactly, engine, job, optional)
            ran = exactly(self._origins.one_part()) if options.to_next_checkpoint else self._origins.replay(exactly)
            return self._noting(alone(ran, bisect=options.bisect), ran)
        baseline, job = self._control_for(engine, home)
        if baseline.control is baseline.exact:
            result = alone(baseline.control, bisect=options.bisect)
            reason = f"{'The patch' if options.patches else f'vLLM {name}'} can't be judged. {result.reason}"
            return self._noting(
                replace(result, vllm=str(name), verdict="inconclusive", reason=reason), baseline.control
            )
        if options.patches and home != name:
            unpatched, baseline = self._beside(self._baseline_engine(name), job, baseline, saved=False)
            if unpatched.run.failure is not None or baseline.control.run.failure is None:
                baseline = replace(baseline, control=unpatched, at_home=baseline.control)
        ran, baseline = self._beside(engine, job, baseline)
        return self._noting(self.judged(ran, baseline, bisect=options.bisect), ran)

    def in_a_range(self, name: EngineName, failing: Baseline | None) -> tuple[CompletedJob, Baseline | None]:
        engine = self.started(name)
        home = self._release or recorded_commit(self._trace.vllm, name) or self.own_engine()
        baseline, job = self._control_for(engine, home)
        if baseline.control is baseline.exact:
            raise CannotJudge(alone(baseline.control, bisect=False).reason)
        assert baseline.exact is not None
        has_failed = baseline.exact.run.failure is not None or baseline.control.run.failure is not None
        return self._beside(engine, job, baseline if has_failed or failing is None else failing)

    def save_the_control(self, name: EngineName, folder: Path) -> None:
        """The guided run of the recorded code, which needs no checkpoint to be replayed."""
        engine = self.started(name)
        baseline, job = self._control_for(engine, name)
        if baseline.control is baseline.exact:
            raise CannotJudge(alone(baseline.control, bisect=False).reason)
        attempt(engine, replace(job, output=str(folder), checkpoint_every=2**62), "Starting over")

    def transcribed(self, name: EngineName) -> CompletedJob:
        """With its plan. The run is exact on the recorded code, and guided on other."""
        engine, home = self.started(name), self._home(name)
        optional = self._may_drop_the_worker(engine)
        if self._is_exact_on(engine, home):
            job = replace(self._job, make_plan=True, transcribe=True)
            return self._origins.replay(functools.partial(_exactly, engine, job, optional))
        baseline, job = self._control_for(engine, home)
        if baseline.control is baseline.exact:
            raise CannotJudge(alone(baseline.control, bisect=False).reason)
        return attempt(engine, replace(job, transcribe=True), "Replaying", worker_is_optional=optional)

    def _settings(self, baseline: Baseline) -> Mapping[str, Any]:
        if baseline.exact is not None and isinstance(baseline.exact.run.setup, Setup):
            return baseline.exact.run.setup.settings
        return {"async_scheduling": OVERLAPS_BATCHES in baseline.control.run.behaviour.features}

    def _home(self, name: EngineName) -> EngineName:
        return self._release or recorded_commit(self._trace.vllm, name) or name

    def _is_exact_on(self, engine: Engine, home: EngineName) -> bool:
        """A build's own commit, or a release, may lack changes that the recorded vLLM had."""
        if home == engine.name and not self._options.patches:
            return True
        recorded = self._trace.header.get("fingerprint")
        return engine.fingerprint == recorded != self._baseline_engine(home).fingerprint

    def _control_for(self, engine: Engine, home: EngineName) -> tuple[Baseline, Job]:
        """The recorded code, led just as `engine` will be. If it doesn't replay exactly, that run is the control."""
        recorded, optional = self._baseline_engine(home), self._may_drop_the_worker(engine)
        exactly = functools.partial(_exactly, recorded, replace(self._job, make_plan=True), optional)
        exact = self._origins.replay(exactly)
        found = self._control_after(exact, engine, recorded)
        # Requests that start over at a checkpoint may miss a race that was under way there.
        assert isinstance(exact.job.input, Recording)
        for earlier in self._origins.before(exact.job.input):
            if found[0].control is exact or without_a_control(found[0].control.run, exact.run) is None:
                break
            if (longer := exactly(earlier)).run.last_step < exact.run.last_step:
                break
            exact, found = longer, self._control_after(longer, engine, recorded)
        return found

    def _control_after(self, exact: CompletedJob, engine: Engine, recorded: Engine) -> tuple[Baseline, Job]:
        assert isinstance(exact.job.input, Recording)
        if exact.run.divergence is not None or exact.run.obstacle is not None:
            return Baseline(exact, exact), exact.job
        setup = None if engine.takes_the_config_of(recorded) else exact.run.setup
        if isinstance(setup, str):
            raise CannotJudge(f"the recorded config can't be put in the terms of vLLM {engine.version}: {setup}.")
        guided = replace(exact.job.input, plan=exact.run.plan, setup=setup)
        checksums = self._options.bisect and bool(self._options.patches)
        job = replace(exact.job, input=guided, make_plan=False, checksums=checksums)
        return Baseline(attempt(recorded, job, "Running the control"), exact), job

    def _noting(self, result: Result, ran: CompletedJob) -> Result:
        trace, notes = self._trace, list(self._origins.notes(ran))
        if others := ", ".join(name for name in trace.streams if name != trace.stream):
            message = f"only {trace.stream} was replayed; choose {others} with --stream"
            notes.append(Finding("warning", "A trace holds one engine", 0, None, message))
        return replace(result, warnings=(*result.warnings, *notes))


def trial_of(engines: Engines, options: Options, source: Trace | Scenario) -> Trial:
    if isinstance(source, Trace):
        return RecordingTrial(engines, options, source)
    if options.from_step is not None:
        raise InputError(f"{source.name} is a scenario, which has no checkpoints to start from. Drop --from.")
    return ScenarioTrial(engines, options, source)


def _exercised(engine: Engine, ran: CompletedJob, settings: Mapping[str, Any], name: str) -> Run:
    """With the model runner that `ran` had."""
    (scenario,) = exercises(settings, "V2" if ran.run.runner == RUNNERS["V2"] else None, [name])
    job = Job(scenario, ran.job.code, worker=ran.job.worker, triton=ran.job.triton, quick=True)
    return attempt(engine, job, f"Exercising {name}", worker_is_optional=True, quiet=True).run


def _exactly(engine: Engine, job: Job, worker_is_optional: bool, recording: Recording) -> CompletedJob:
    return attempt(engine, replace(job, input=recording), "Replaying", worker_is_optional=worker_is_optional)
