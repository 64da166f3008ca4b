"""Replay an input: decide which runs it takes on which engines, and put their result together."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.patch import Patch, read_patch
from vllm_trace.engine.provision.releases import parse_release
from vllm_trace.replayer import bisect as bisecting
from vllm_trace.replayer.attempts import attempt
from vllm_trace.replayer.bisect import Ran
from vllm_trace.replayer.engines import Engines
from vllm_trace.replayer.jobs import Job, Recording
from vllm_trace.replayer.results import Bisection, Finding, Result
from vllm_trace.replayer.states import States, Watch
from vllm_trace.replayer.verdict import Judgement, capitalized, judge_against, judge_alone
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.inputs import locate, open_input
from vllm_trace.traces.reader import Trace
from vllm_trace.traces.scenario import Scenario
from vllm_trace.traces.writer import new_trace

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class _Request:
    version: str
    patches: list[Patch]
    code: tuple[str, ...]
    output: str | None
    bisect: bool
    worker: bool | None


class Session:
    """Keeps engines alive between replays: importing vLLM takes seconds, and a small replay milliseconds."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._engines = Engines(progress or (lambda doing: None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._engines.close()

    def replay(
        self,
        input: PathLike | Trace,
        *,
        vllm: str | None = None,
        patches: Sequence[PathLike] = (),
        bisect: bool = False,
        worker: bool | None = None,
        output: PathLike | None = None,
        stream: str | None = None,
        code: Sequence[PathLike] = (),
    ) -> Result:
        """As `trace replay`. Bad input raises `InputError`; whatever can't be judged has the outcome `unknown`."""
        source = input if isinstance(input, Trace) else open_input(input, stream)
        diffs = [read_patch(locate(name, ".patch")) for name in patches]
        for path in code:
            if not Path(path).is_file():
                raise InputError(f"--code {path} does not exist. Give a Python file.")
        files = tuple(str(Path(path).absolute()) for path in code)
        version = None
        with new_trace(Path(output)) if output is not None else contextlib.nullcontext() as folder:
            try:
                version = parse_release(vllm) if vllm else _own_version(source)
                request = _Request(version, diffs, files, str(folder.absolute()) if folder else None, bisect, worker)
                if isinstance(source, Scenario):
                    return self._scenario(source, request)
                return self._recording(source, request)
            except CannotJudge as error:
                return Result(version, "unknown", None, capitalized(str(error)), bisect=Bisection() if bisect else None)

    def states(self, trace: Trace, *, step: int | None = None, request: str | None = None) -> list[States]:
        """As `trace show --state`. Raises `TraceError` if the trace can't be replayed that far."""
        engine = self._engines.start(_own_version(trace), (), ())
        recording = Recording(str(trace.path.absolute()), trace.stream)
        job = Job(recording, worker=bool(trace.header.get("worker")), watch=Watch(step, request))
        run = attempt(engine, job, "Replaying", worker_is_optional=True).run
        if run.divergence is not None or (run.obstacle is not None and not run.states):
            raise CannotJudge(judge_alone(run, recording=True).reason)
        return run.states

    def _scenario(self, scenario: Scenario, request: _Request) -> Result:
        engine = self._engines.start(request.version, request.patches, request.code)
        job = Job(scenario, request.code, worker=request.worker is not False)
        optional = request.worker is None and not engine.patches_the_worker

        def on_its_own() -> Result:
            saved = replace(job, output=request.output)
            return _alone(attempt(engine, saved, "Running the scenario", worker_is_optional=optional), request)

        own = request.version if request.patches or not scenario.vllm else parse_release(scenario.vllm)
        if own == request.version and not request.patches:
            return on_its_own()
        job = replace(job, checksums=request.bisect and bool(request.patches))
        try:
            baseline = self._engines.start(own, (), request.code)
            control = attempt(baseline, job, "Running the baseline", worker_is_optional=optional)
        except CannotJudge as error:
            if request.patches:
                raise
            result = on_its_own()
            return replace(result, reason=f"{result.reason} There is no baseline: {error}")
        started = frozenset(occasion for occasion, meeting in control.run.meetings.items() if meeting.started)
        job = replace(control.job, started=started, baseline_fields=control.run.output_fields, output=request.output)
        # Without a failure to compare, another release may as well do without its worker.
        optional = optional and not request.patches and control.run.failure is None
        return _against(
            attempt(engine, job, "Running the scenario", worker_is_optional=optional), control, None, request
        )

    def _recording(self, trace: Trace, request: _Request) -> Result:
        recorded = _release_of(trace)
        if recorded not in (None, request.version):
            raise CannotJudge(
                f"{trace.path} was recorded on vLLM {recorded}, and a trace replays only on its own release, "
                "with or without patches. A scenario runs on any release."
            )
        recording = Recording(str(trace.path.absolute()), trace.stream)
        engine = self._engines.start(request.version, request.patches, request.code)
        # No failure can lie in a model runner that the recorded engine never had.
        worker = bool(trace.header.get("worker")) if request.worker is None else request.worker
        job = Job(recording, request.code, worker)
        optional = request.worker is None and not engine.patches_the_worker
        if not request.patches or engine.has_the_recorded_patch(trace.header.get("fingerprint")):
            ran = attempt(engine, replace(job, output=request.output), "Replaying", worker_is_optional=optional)
            return _noting(trace, _alone(ran, request))
        baseline = self._engines.start(request.version, (), request.code)
        exact = attempt(baseline, replace(job, make_plan=True), "Replaying", worker_is_optional=optional)
        if exact.run.divergence is not None or exact.run.obstacle is not None:
            result = _alone(exact, request)
            reason = f"The patch can't be judged. {result.reason}"
            return _noting(trace, replace(result, verdict="inconclusive", reason=reason))
        job = replace(
            exact.job, input=replace(recording, plan=exact.run.plan), make_plan=False, checksums=request.bisect
        )
        control = attempt(baseline, job, "Running the control")
        job = replace(job, baseline_fields=control.run.output_fields, output=request.output)
        return _noting(trace, _against(attempt(engine, job, "Replaying"), control, exact, request))


def replay(input: PathLike | Trace, **options: Any) -> Result:
    """One replay in a session of its own. The options are those of `Session.replay`."""
    with Session() as session:
        return session.replay(input, **options)


def _alone(ran: Ran, request: _Request) -> Result:
    judgement = judge_alone(ran.run, recording=isinstance(ran.job.input, Recording))
    return _result(ran, judgement, bisecting.explain(ran) if request.bisect else None)


def _against(ran: Ran, control: Ran, exact: Ran | None, request: _Request) -> Result:
    judgement = judge_against(ran.run, control.run, exact.run if exact else None, ran.engine.unreplayed(ran.run.runner))
    baseline = exact if exact is not None and (exact.run.failure or not control.run.failure) else control
    bisection = None
    if request.bisect:
        # The report is about the failure at hand: this run's, or else the one that it no longer has.
        bisection = bisecting.explain(ran if ran.run.failure else baseline)
        if request.patches:
            bisection = bisecting.compare(bisection, control, ran)
    result = _result(ran, judgement, bisection)
    return replace(
        result,
        baseline=_alone(baseline, replace(request, bisect=False)),
        truncated=exact.run.truncated if exact else None,
    )


def _result(ran: Ran, judgement: Judgement, bisection: Bisection | None) -> Result:
    run, recording = ran.run, isinstance(ran.job.input, Recording)
    return Result(
        vllm=ran.engine.version,
        outcome=judgement.outcome,
        verdict=judgement.verdict,
        reason=judgement.reason,
        steps=run.steps,
        worker=run.runner is not None,
        exact=run.divergence is None if recording else None,
        diverged_at=run.divergence.step if run.divergence else None,
        failure=run.failure,
        findings=run.findings,
        warnings=run.warnings,
        bisect=bisection,
        divergence=run.divergence,
        invented_answers=run.invented,
        truncated=run.truncated,
    )


def _noting(trace: Trace, result: Result) -> Result:
    if len(trace.streams) < 2:
        return result
    others = ", ".join(name for name in trace.streams if name != trace.stream)
    message = f"only {trace.stream} was replayed; choose {others} with --stream"
    note = Finding("warning", "A trace holds one engine", 0, None, message)
    return replace(result, warnings=(*result.warnings, note))


def _release_of(trace: Trace) -> str | None:
    """None for a build between releases."""
    public = trace.vllm.partition("+")[0]
    return public if all(part.isdigit() or part.startswith("post") for part in public.split(".")) else None


def _own_version(source: Trace | Scenario) -> str:
    if isinstance(source, Scenario):
        if source.vllm is None:
            raise InputError(f'{source.name} names no release. Add a line like vllm = "0.35.0", or pass --vllm.')
        return parse_release(source.vllm)
    release = _release_of(source)
    if release is None:
        raise CannotJudge(
            f"{source.path} was recorded on vLLM {source.vllm}, which is no release. Choose the nearest one "
            "with --vllm, and pass the difference as --patch."
        )
    return parse_release(release)
