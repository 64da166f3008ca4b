"""`--bisect` on one engine. It needs no search: the first run names the step, and a second one looks at it closely."""

from dataclasses import replace

from vllm_trace.replayer.compare.runs import CompletedJob
from vllm_trace.replayer.observers.checksums import differences, first_difference
from vllm_trace.replayer.results import Bisection


def explain(done: CompletedJob) -> Bisection:
    """What led to the run's first bad step."""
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
