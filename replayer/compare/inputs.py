"""The runs that a verdict can take, for a scenario and for a recording. `course.py` puts them in order."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_trace.engine.provision.checkouts import recorded_commit
from vllm_trace.engine.provision.names import Checkout, EngineName
from vllm_trace.engine.provision.patch import Patch
from vllm_trace.engine.provision.releases import parse_release
from vllm_trace.engine.replayed_code import is_connector, modified_files
from vllm_trace.replayer.compare.outcomes import Baseline, result_alone
from vllm_trace.replayer.compare.runs import CompletedJob, run_on
from vllm_trace.replayer.compare.start_points import StartPoints
from vllm_trace.replayer.compare.verdict import control_holds
from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.observers.behaviour import OVERLAPS_BATCHES
from vllm_trace.replayer.pool.engines import Engine, Engines
from vllm_trace.replayer.protocol import Collect, Effects, Job, Recording
from vllm_trace.traces.activity.tokenizer import tokenizer_for
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.ranks import whole_ranks
from vllm_trace.traces.scenario import recorded_connector
from vllm_trace.traces.scenario.schema import Scenario, rank_name


@dataclass(frozen=True)
class Options:
    patches: tuple[Patch, ...] = ()
    code: tuple[str, ...] = ()
    worker: bool | None = None
    """None leaves the choice to us."""
    bisect: bool = False
    from_step: int | None = None
    to_next_checkpoint: bool = False
    tokenizer: str | None = None
    """As the user has named it."""
    every_rank: bool = False
    """The user has chosen no stream, so the recordings of data-parallel ranks are replayed together."""
    effects: Effects = Effects()  # noqa: RUF009
    """They apply to the run that is judged, and to no other."""


class Replay(ABC):
    """One input with its options."""

    def __init__(self, engines: Engines, options: Options) -> None:
        self._engines, self.options = engines, options
        self.may_drop_worker = options.worker is None
        self._checksums = options.bisect and bool(options.patches)

    def patched_engine(self, name: EngineName) -> Engine:
        return self._engines.get(name, self.options.patches, self.options.code)

    def unpatched_engine(self, name: EngineName) -> Engine:
        return replace(self._engines.get(name, (), self.options.code), is_baseline=True)

    def start(self, name: EngineName) -> Engine:
        """Start the patched engine's process, which then imports vLLM while the baseline is run."""
        engine = self.patched_engine(name)
        if isinstance(name, Checkout):  # the process has to know which files to measure
            with contextlib.suppress(CannotJudge):
                engine = engine.as_a_change_to(self.unpatched_engine(self.baseline_name(name)))
        engine.process.start()
        return engine

    def reopened(self, engine: Engine) -> Engine:
        """The same code, since a session closes engines that it has not used for a while."""
        return self.patched_engine(engine.name) if engine.patched else self.unpatched_engine(engine.name)

    def is_the_baseline(self, candidate: Engine) -> bool:
        return self.baseline_name(candidate.name) == candidate.name and not self.options.patches

    @abstractmethod
    def own_engine(self) -> EngineName:
        """The default of --vllm."""

    @abstractmethod
    def baseline_name(self, candidate: EngineName) -> EngineName:
        """The code that the candidate is compared with."""

    @abstractmethod
    def run_alone(self, engine: Engine) -> CompletedJob:
        """The only run, when there is nothing to compare."""

    @abstractmethod
    def exact_run(self, baseline: EngineName) -> CompletedJob | None:
        """Replay a recording exactly on the recorded code, and make its plan. A scenario has no such run."""

    @abstractmethod
    def control_run(self, baseline: EngineName, candidate: Engine, exact: CompletedJob | None) -> Baseline:
        """Run the baseline code under the driver that will lead the candidate."""

    @abstractmethod
    def settings(self, baseline: Baseline) -> Mapping[str, Any]:
        """The input's engine, as vLLM's arguments."""

    def notes(self, done: CompletedJob) -> Iterable[Finding]:
        """Warnings about which part of the input this run covers."""
        return ()


class ScenarioReplay(Replay):
    def __init__(self, engines: Engines, options: Options, scenario: Scenario) -> None:
        super().__init__(engines, options)
        self._scenario = scenario
        self.job = Job(scenario, worker=options.worker is not False)

    def own_engine(self) -> EngineName:
        if self._scenario.vllm is None:
            name = self._scenario.name
            raise InputError(f'{name} names no release. Add a line like vllm = "0.36.0", or pass --vllm.')
        return parse_release(self._scenario.vllm)

    def baseline_name(self, candidate: EngineName) -> EngineName:
        return candidate if self.options.patches or not self._scenario.vllm else self.own_engine()

    def run_alone(self, engine: Engine) -> CompletedJob:
        job = replace(self.job, effects=self.options.effects)
        return run_on(engine, job, "Running the scenario", may_drop_worker=self.may_drop_worker)

    def exact_run(self, baseline: EngineName) -> None:
        return None

    def control_run(self, baseline: EngineName, candidate: Engine, exact: CompletedJob | None) -> Baseline:
        engine, job = self.unpatched_engine(baseline), self.job.collecting(checksums=self._checksums)
        control = run_on(engine, job, "Running the baseline", may_drop_worker=self.may_drop_worker)
        return Baseline(job, control)

    def settings(self, baseline: Baseline) -> Mapping[str, Any]:
        return self._scenario.engine


class RecordingReplay(Replay):
    def __init__(self, engines: Engines, options: Options, trace: Trace) -> None:
        super().__init__(engines, options)
        self._trace = trace
        self._starts = StartPoints(trace, options.from_step or options.effects.debug_at)
        # No failure can lie in a model runner that the recorded engine never had.
        self._worker = bool(trace.header.get("worker")) if options.worker is None else options.worker
        public = trace.vllm.partition("+")[0]
        is_release = all(part.isdigit() or part.startswith("post") for part in public.split("."))
        self._why_answers: str | None = ""
        """Why the last exact run did without the connector's own code. None if it ran that."""
        self._why_alone = ""
        """Why a data-parallel rank was replayed without its peers, though the user chose no stream."""
        self._release = parse_release(public) if is_release else None

    @functools.cached_property
    def _tokenizer(self) -> str | None:
        found = tokenizer_for(self._trace, self.options.tokenizer)
        return None if found is None else str(found.file.absolute())

    def own_engine(self) -> EngineName:
        if self._release is None:
            raise CannotJudge(
                f"{self._trace.path} was recorded on vLLM {self._trace.vllm}, which is no release. Name a checkout "
                "that has that code with --vllm, or the nearest release and the difference as --patch."
            )
        return self._release

    def recorded_code(self, candidate: EngineName) -> EngineName | None:
        """The recorded release, or the recorded commit in the candidate's repository."""
        return self._release or recorded_commit(self._trace.vllm, candidate)

    def baseline_name(self, candidate: EngineName) -> EngineName:
        return self.recorded_code(candidate) or candidate

    def is_the_baseline(self, candidate: Engine) -> bool:
        """The recorded vLLM may have had changes that its release lacks, and that the candidate has."""
        if super().is_the_baseline(candidate):
            return True
        release = self.unpatched_engine(self.baseline_name(candidate.name))
        recorded = self._trace.header.get("fingerprint", {})
        return not modified_files(recorded, candidate.fingerprint) and bool(
            modified_files(recorded, release.fingerprint)
        )

    def run_alone(self, engine: Engine) -> CompletedJob:
        exactly = functools.partial(self._exactly, engine, Collect(), self.options.effects)
        if self.options.to_next_checkpoint:
            return exactly(self._starts.one_part())
        if not (self.options.every_rank and self.options.from_step is None and self._trace.header.get("data_parallel")):
            return self._starts.replay(exactly)
        # A crash of one rank is found sooner from its last checkpoint.
        if self._trace.crash() and (alone := self._starts.replay(exactly)).run.raised and alone.run.is_faithful:
            return alone
        return self._with_every_rank(engine) or self._starts.replay(exactly)

    def _with_every_rank(self, engine: Engine) -> CompletedJob | None:
        try:
            streams = tuple(it.stream for it in whole_ranks(self._trace))
            recording = Recording(
                str(self._trace.path.absolute()), streams[0], tokenizer=self._tokenizer, ranks=streams
            )
            watched = rank_name(self._trace.header["data_parallel_rank"])
            job = Job(recording, self._worker, effects=replace(self.options.effects, engine=watched))
            done = run_on(engine, job, "Replaying every rank", may_drop_worker=self.may_drop_worker)
            if (divergence := done.run.fidelity.divergence) is not None:
                raise CannotJudge(f"together, the replay {divergence}")
            if done.run.obstacle is not None and done.run.obstacle.is_unsupported:
                raise CannotJudge(done.run.obstacle.clause)
        except CannotJudge as error:
            self._why_alone = str(error).rstrip(".")
            return None
        return done

    def exact_run(self, baseline: EngineName) -> CompletedJob:
        engine = self.unpatched_engine(baseline)
        return self._starts.replay(functools.partial(self._exactly, engine, Collect(plan=True), Effects()))

    def _exactly(self, engine: Engine, collect: Collect, effects: Effects, part: Recording) -> CompletedJob:
        """Through the recorded connector's own code if that replays exactly, and else with its answers."""

        def run(part: Recording) -> CompletedJob:
            job = Job(replace(part, tokenizer=self._tokenizer), self._worker, collect=collect, effects=effects)
            return run_on(engine, job, "Replaying", may_drop_worker=self.may_drop_worker)

        self._why_answers = _why_no_real_connector(self._trace, part)
        if self._why_answers is None:
            try:
                done = run(replace(part, real_connector=True))
            except CannotJudge as error:
                self._why_answers = f"it can't be built here ({error})"
            else:
                if done.run.fidelity.divergence is None and (done.run.obstacle is None or done.run.fidelity.outside):
                    return done
                problem = (
                    f"the replay {done.run.fidelity.divergence}"
                    if done.run.obstacle is None
                    else done.run.obstacle.clause
                )
                self._why_answers = f"with it {problem}"
        return run(part)

    def control_run(self, baseline: EngineName, candidate: Engine, exact: CompletedJob | None) -> Baseline:
        """Requests that start over at a checkpoint may miss a race that was under way there. Then it starts earlier."""
        assert exact is not None and isinstance(exact.job.input, Recording)
        found = self._guided(exact, candidate)
        for earlier in self._starts.before(exact.job.input):
            if control_holds(found.control.run, exact.run):
                break
            longer = self._exactly(exact.engine, Collect(plan=True), Effects(), earlier)
            if longer.run.last_step < exact.run.last_step or not longer.run.is_faithful:
                break
            exact, found = longer, self._guided(longer, candidate)
        return found

    def _guided(self, exact: CompletedJob, candidate: Engine) -> Baseline:
        plan, carried = exact.run.plan, not candidate.takes_the_config_of(exact.engine)
        assert plan is not None and isinstance(exact.job.input, Recording)
        # Recorded answers keep a run closest to the recording, so only a change to the connector does without them.
        changed = candidate.as_a_change_to(exact.engine).change.files if exact.job.input.real_connector else ()
        has_both_sides = bool(plan.setup and plan.setup.connector)
        is_real = any(map(is_connector, changed)) and (has_both_sides or not carried)
        carried |= is_real and has_both_sides
        if carried and plan.setup is None:
            name = candidate.name
            raise CannotJudge(f"the recorded config can't be put in the terms of vLLM {name}: {plan.why_no_setup}.")
        job = replace(exact.job, input=replace(exact.job.input, plan=plan, carried=carried, real_connector=is_real))
        job = job.collecting(plan=False, checksums=self._checksums)
        return Baseline(job, run_on(exact.engine, job, "Running the control"), exact)

    def required_baseline(self, baseline: EngineName, candidate: Engine) -> Baseline:
        """The exact run and the control. Raises `CannotJudge` if the recording does not replay exactly."""
        exact = self.exact_run(baseline)
        if not exact.run.is_faithful:
            raise CannotJudge(result_alone(exact).reason)
        return self.control_run(baseline, candidate, exact)

    def save_the_control(self, name: EngineName, folder: Path) -> None:
        """Save the guided run of the recorded code, which needs no checkpoint to be replayed."""
        engine = self.start(name)
        job = self.required_baseline(name, engine).job
        run_on(engine, replace(job, effects=Effects(str(folder), checkpoint_every=2**62)), "Starting over")

    def transcribed(self, name: EngineName) -> CompletedJob:
        """A run with a transcript and a plan. It is exact on the recorded code, and guided on any other."""
        engine, collect = self.start(name), Collect(plan=True, transcript=True)
        if self.is_the_baseline(engine):
            return self._starts.replay(functools.partial(self._exactly, engine, collect, Effects()))
        job = self.required_baseline(self.baseline_name(name), engine).job.collecting(transcript=True)
        return run_on(engine, job, "Replaying", may_drop_worker=self.may_drop_worker)

    def settings(self, baseline: Baseline) -> Mapping[str, Any]:
        plan = baseline.exact.run.plan if baseline.exact else None
        if plan is not None and plan.setup is not None:
            return plan.setup.settings
        return {"async_scheduling": OVERLAPS_BATCHES in baseline.control.run.behaviour.features}

    def notes(self, done: CompletedJob) -> Iterable[Finding]:
        yield from self._starts.notes(done)
        if self._why_answers and not getattr(done.job.input, "real_connector", False):
            message = f"the KV connector's recorded answers stood in for it, because {self._why_answers}"
            yield Finding.warning("The KV connector's own code is replayed", message)
        if self._why_alone:
            message = f"its peers' recorded answers stood in for them, so a hang is not seen: {self._why_alone}"
            yield Finding.warning("Data-parallel ranks are replayed together", message)
        replayed = getattr(done.job.input, "ranks", ()) or (self._trace.stream,)
        if others := ", ".join(name for name in self._trace.streams if name not in replayed):
            message = f"only {', '.join(replayed)} was replayed; choose {others} with --stream"
            yield Finding.warning("A trace holds one engine", message)


def _why_no_real_connector(trace: Trace, part: Recording) -> str | None:
    """Empty if the engine had none."""
    recorded = trace.header.get("connector")
    if not recorded or str(recorded.get("class")).startswith("vllm_trace."):
        return ""
    if recorded_connector.from_a_header(trace.header) is None:
        return "the trace does not have the settings of a connector that a replay can run"
    return "a checkpoint does not hold its state" if part.origin.is_checkpoint else None


def replay_of(engines: Engines, options: Options, source: Trace | Scenario) -> ScenarioReplay | RecordingReplay:
    if isinstance(source, Trace):
        return RecordingReplay(engines, options, source)
    if options.tokenizer is not None:
        raise InputError(f"{source.name} is a scenario, which has a tokenizer of its own. Drop --tokenizer.")
    if options.from_step is not None:
        raise InputError(f"{source.name} is a scenario, which has no checkpoints to start from. Drop --from.")
    return ScenarioReplay(engines, options, source)
