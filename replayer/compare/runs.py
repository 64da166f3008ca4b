"""Run one job on one engine, and run it again where the first try calls for that."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_trace.replayer.checks.ledger import AUDITED
from vllm_trace.replayer.pool.engines import Engine
from vllm_trace.replayer.protocol import Effects, Job, Run
from vllm_trace.traces.errors import CannotJudge, Obstacle


@dataclass(frozen=True)
class CompletedJob:
    engine: Engine
    job: Job
    run: Run

    def again(self, doing: str, **collect: Any) -> "CompletedJob":
        """Runs are deterministic, so a second one can look closely at what the first has found."""
        job = replace(self.job.collecting(**collect), effects=Effects())
        return CompletedJob(self.engine, job, self.engine.run(job, doing, quiet=True))


def run_on(engine: Engine, job: Job, doing: str, *, may_drop_worker: bool = False, quiet: bool = False) -> CompletedJob:
    """If the worker is dropped, the run's `worker_left_out` says why. A failure of the core counts all the same."""
    done = _run(engine, job, doing, quiet=quiet)
    obstacle, divergence = done.run.obstacle, done.run.fidelity.divergence
    in_worker = obstacle if obstacle and obstacle.in_worker else None
    if in_worker and not may_drop_worker:
        raise CannotJudge(f"{in_worker.message} --no-worker replays the engine core alone.")
    if in_worker or (may_drop_worker and job.worker and job.is_exact and divergence):
        done = _with_the_first_bad_audit(_run(engine, replace(job, worker=False), doing, quiet=True))
        if done.run.fidelity.divergence is None or not job.is_exact:
            done.run.worker_left_out = in_worker or Obstacle(f"with the worker it {divergence}", in_worker=True)
        return done
    return _with_the_first_bad_audit(done)


def _run(engine: Engine, job: Job, doing: str, *, quiet: bool) -> CompletedJob:
    for stream in Path(job.effects.output).glob("engine-*") if job.effects.output else ():
        shutil.rmtree(stream)  # an earlier try has saved it
    return CompletedJob(engine, job, engine.run(job, doing, quiet=quiet))


def _with_the_first_bad_audit(done: CompletedJob) -> CompletedJob:
    """A large engine's blocks and queues are audited only now and then, so a fault may be older than its finding."""
    run = done.run
    if not any(it.rule in AUDITED for it in run.findings) or run.findings[0].step - run.last_clean_audit < 2:
        return done
    return done.again("Auditing every step", audits=(run.last_clean_audit, run.findings[0].step + 1))
