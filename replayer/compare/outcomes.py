"""Put a run's `Result` together: its judgement, its baseline's, and what --bisect adds."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm_trace.engine.interface import NoWorker
from vllm_trace.engine.provision.releases import TESTED
from vllm_trace.replayer.compare import bisect as bisecting
from vllm_trace.replayer.compare.bisect import CompletedJob
from vllm_trace.replayer.compare.verdict import (
    Judgement,
    capitalized,
    does_less,
    judge_against,
    judge_alone,
    with_the_worker_left_out,
    without_a_control,
)
from vllm_trace.replayer.protocol import Recording
from vllm_trace.replayer.results import Bisection, Finding, Result


@dataclass(frozen=True)
class Baseline:
    control: CompletedJob
    """The baseline code, under the driver that leads the run to be judged."""
    exact: CompletedJob | None = None
    """For a recording, its exact replay."""
    at_home: CompletedJob | None = None
    """The recorded code under that driver, if the control is other code."""


def unknown(version: str | None, error: Exception, *, bisect: bool = False) -> Result:
    return Result(version, "unknown", None, capitalized(str(error)), bisect=Bisection() if bisect else None)


def alone(ran: CompletedJob, *, bisect: bool) -> Result:
    judgement = judge_alone(ran.run, recording=ran.job.is_exact)
    return _result(ran, judgement, bisecting.explain(ran) if bisect else None, ran.run.worker_left_out)


def against(
    ran: CompletedJob, baseline: Baseline, *, bisect: bool, exercise: Callable[[], str | None] = lambda: None
) -> Result:
    """`exercise` is called if all else says `fixed`, and returns what the code has lost on healthy traffic."""
    control, exact = baseline.control, baseline.exact
    judgement = (exact and without_a_control((baseline.at_home or control).run, exact.run)) or judge_against(
        ran.run, control.run, exact.run if exact else None, ran.engine.unreplayed(ran.run.runner)
    )
    runs = [it.run for it in (ran, control, baseline.at_home, exact) if it is not None]
    left_out = None if ran.run.runner else next(filter(None, (it.worker_left_out for it in runs)), None)
    if judgement.verdict == "fixed" and (lost := exercise()):
        judgement = does_less(lost)
    shown = exact if exact and not baseline.at_home and (exact.run.failure or not control.run.failure) else control
    bisection = None
    if bisect:
        # The report is about the failure at hand: this run's, or else the one that it no longer has.
        bisection = bisecting.explain(ran if ran.run.failure else shown)
        if ran.job.checksums:
            bisection = bisecting.compare(bisection, control, ran)
    result = _result(ran, judgement, bisection, left_out)
    return replace(result, baseline=alone(shown, bisect=False), truncated=exact.run.truncated if exact else None)


def _result(ran: CompletedJob, judgement: Judgement, bisection: Bisection | None, left_out: NoWorker | None) -> Result:
    judgement = with_the_worker_left_out(judgement, left_out)
    run, name, recording = ran.run, ran.engine.name, isinstance(ran.job.input, Recording)
    untested = (
        f"vLLM {name} is not among the releases that this vllm-trace was tested with, {TESTED[0]} to {TESTED[-1]}"
    )
    notices = []
    if isinstance(name, str) and name not in TESTED:
        notices.append(Finding("warning", "The release is a tested one", 0, None, untested))
    if left_out is not None:
        notices.append(Finding("warning", "The worker is replayed", 0, None, f"only the core was replayed: {left_out}"))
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
        warnings=(*notices, *run.warnings),
        bisect=bisection,
        divergence=run.divergence,
        invented_answers=run.invented,
        truncated=run.truncated,
        first_step=run.first_step,
    )
