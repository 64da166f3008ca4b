"""`--bisect` on one engine. Runs are deterministic, so we run again and look closely where the first run says."""

from dataclasses import dataclass, replace

from vllm_trace.replayer.checks.ledger import AUDITED
from vllm_trace.replayer.observers import checksums as parting
from vllm_trace.replayer.pool.engines import Engine
from vllm_trace.replayer.protocol import Job, Run
from vllm_trace.replayer.results import Bisection


@dataclass(frozen=True)
class CompletedJob:
    engine: Engine
    job: Job
    run: Run

    def again(self, job: Job, doing: str) -> "CompletedJob":
        job = replace(job.with_no_other_effects(), make_plan=False)
        return CompletedJob(self.engine, job, self.engine.run(job, doing, quiet=True))


def sharpened(ran: CompletedJob) -> CompletedJob:
    """A large engine is audited only now and then, so a broken count may be older than its finding."""
    run = ran.run
    steps = range(run.last_clean_audit, run.findings[0].step + 1) if run.findings else range(0)
    if len(steps) <= 2 or not any(it.rule in AUDITED for it in run.findings):
        return ran
    return ran.again(replace(ran.job, audit_steps=steps), "Auditing every step")


def explain(ran: CompletedJob) -> Bisection:
    run = ran.run
    if run.first_bad is None:
        return Bisection()
    told = ran.again(
        replace(ran.job, story_of=run.named_requests, story_until=run.first_bad), "Tracing the failure back"
    ).run
    return Bisection(run.first_bad.step, None, run.first_bad.request, told.history, told.changes, told.worker_view)


def compare(bisection: Bisection, baseline: CompletedJob, other: CompletedJob) -> Bisection:
    step = parting.first_difference(baseline.run.checksums, other.run.checksums, other.run.first_step)
    if step is None:
        return bisection
    one, two = (it.again(replace(it.job, focus=step), f"Looking at step {step}").run for it in (baseline, other))
    return replace(bisection, first_difference=step, differences=parting.differences(one.snapshot, two.snapshot))
