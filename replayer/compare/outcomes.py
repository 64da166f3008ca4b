"""Put a `Result` together from a run, its verdict, its baseline and what `--bisect` adds."""

from dataclasses import dataclass, replace

from vllm_trace.engine.provision.releases import TESTED
from vllm_trace.replayer.compare import verdict
from vllm_trace.replayer.compare.runs import CompletedJob
from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.observers.checksums import differences, first_difference
from vllm_trace.replayer.protocol import Job, Recording
from vllm_trace.replayer.results import Bisection, Result
from vllm_trace.traces.errors import Obstacle


@dataclass(frozen=True)
class Baseline:
    job: Job
    """What the candidate is to run."""
    control: CompletedJob
    exact: CompletedJob | None = None
    recorded_control: CompletedJob | None = None
    """The control on the recorded code, if `control` is another release."""

    def judge(self, done: CompletedJob) -> verdict.Judgement:
        """By these runs alone. `course.final_verdict` adds the exercises, and whether the changed lines ran."""
        exact = self.exact.run if self.exact else None
        on_recorded_code = (self.recorded_control or self.control).run
        if exact is not None and not verdict.control_holds(on_recorded_code, exact):
            return verdict.without_a_control(on_recorded_code, exact)
        return verdict.judge_against(done.run, self.control.run, exact)


def unknown(version: str | None, error: Exception, *, bisect: bool = False) -> Result:
    return Result(version, "unknown", None, verdict.capitalized(str(error)), bisect=Bisection() if bisect else None)


def result_alone(done: CompletedJob, *, bisect: bool = False) -> Result:
    judgement = verdict.judge_alone(done.run, recording=done.job.is_exact)
    return _result(done, judgement, explain(done) if bisect else None, done.run.worker_left_out)


def result_against(
    done: CompletedJob, baseline: Baseline, judgement: verdict.Judgement, *, bisect: bool = False
) -> Result:
    control, exact = baseline.control, baseline.exact
    runs = [it.run for it in (done, control, baseline.recorded_control, exact) if it is not None]
    left_out = None if done.run.runner else next(filter(None, (it.worker_left_out for it in runs)), None)
    shown = control
    if exact and not baseline.recorded_control and (exact.run.failure or not control.run.failure):
        shown = exact
    bisection = None
    if bisect:
        # The report is about the failure at hand: this run's, or else the one that it no longer has.
        bisection = explain(done if done.run.failure else shown)
        if done.job.collect.checksums:
            bisection = with_the_first_difference(bisection, control, done)
    result = _result(done, judgement, bisection, left_out)
    return replace(result, baseline=result_alone(shown), truncated=exact.run.fidelity.truncated if exact else None)


def explain(done: CompletedJob) -> Bisection:
    """What led to the first bad step. No search is needed: the first run names the step, a second looks closely."""
    if (bad := done.run.first_bad) is None:
        return Bisection()
    history = done.again("Tracing the failure back", plan=False, history=(done.run.named_requests, bad)).run.history
    assert history is not None
    return Bisection(bad.step, None, bad.request, *history)


def with_the_first_difference(bisection: Bisection, control: CompletedJob, candidate: CompletedJob) -> Bisection:
    step = first_difference(control.run.checksums, candidate.run.checksums, candidate.run.first_step)
    if step is None:
        return bisection
    one, other = (it.again(f"Looking at step {step}", snapshot_at=step).run.snapshot for it in (control, candidate))
    return replace(bisection, first_difference=step, differences=differences(one, other))


def _result(
    done: CompletedJob, judgement: verdict.Judgement, bisection: Bisection | None, left_out: Obstacle | None
) -> Result:
    judgement = verdict.with_the_worker_left_out(judgement, left_out)
    run, name, divergence = done.run, done.engine.name, done.run.fidelity.divergence
    notices = []
    if isinstance(name, str) and name not in TESTED:
        tested = f"the releases that this vllm-trace was tested with, {TESTED[0]} to {TESTED[-1]}"
        notices.append(Finding.warning("The release is a tested one", f"vLLM {name} is not among {tested}"))
    if left_out is not None:
        notices.append(Finding.warning("The worker is replayed", f"only the core was replayed: {left_out.clause}"))
    return Result(
        vllm=str(name),
        **vars(judgement),
        steps=run.steps,
        worker=run.runner is not None,
        exact=divergence is None if isinstance(done.job.input, Recording) else None,
        diverged_at=divergence.step if divergence else None,
        failure=run.failure,
        findings=run.findings,
        warnings=(*notices, *run.warnings),
        bisect=bisection,
        divergence=divergence,
        invented_answers=run.fidelity.invented,
        truncated=run.fidelity.truncated,
        first_step=run.first_step,
        clients=run.clients,
    )
