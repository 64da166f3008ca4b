"""Run a job with the worker if that can be done, and without it if the user left the choice to us."""

import shutil
from dataclasses import replace
from pathlib import Path

from vllm_trace.engine.interface import NeedsTriton, NoWorker, WorkerFailed
from vllm_trace.engine.provision.dependencies import triton_layer
from vllm_trace.replayer.compare.bisect import CompletedJob, sharpened
from vllm_trace.replayer.compare.verdict import describe_divergence
from vllm_trace.replayer.pool.engines import Engine
from vllm_trace.replayer.protocol import Job
from vllm_trace.traces.errors import CannotJudge


def attempt(
    engine: Engine, job: Job, doing: str, *, worker_is_optional: bool = False, quiet: bool = False
) -> CompletedJob:
    """If the worker is given up, the run's `worker_left_out` says why. A failure of the core counts all the same."""
    ran = _run(engine, job, doing, quiet=quiet)
    if isinstance(ran.run.no_worker, NeedsTriton):
        try:
            triton = triton_layer(engine.installed.python, engine.progress)
        except CannotJudge as error:
            ran.run.no_worker = WorkerFailed(f"{ran.run.no_worker}, but {str(error).rstrip('.')}")
        else:
            ran = _run(engine, replace(job, triton=str(triton)), doing, quiet=True)
    if worker_is_optional and (problem := _trouble_with_the_worker(ran)):
        ran = sharpened(_run(engine, replace(job, worker=False), doing, quiet=True))
        if ran.run.divergence is None or not job.is_exact:
            ran.run.worker_left_out = problem
        return ran
    if ran.run.no_worker is not None:
        raise CannotJudge(f"{ran.run.no_worker}. --no-worker replays the engine core alone.")
    return sharpened(ran)


def _trouble_with_the_worker(ran: CompletedJob) -> NoWorker | None:
    if ran.run.no_worker is None and ran.job.is_exact and ran.job.worker and ran.run.divergence is not None:
        return WorkerFailed(f"with the worker it {describe_divergence(ran.run.divergence)}")
    return ran.run.no_worker


def _run(engine: Engine, job: Job, doing: str, *, quiet: bool) -> CompletedJob:
    """It takes the place of any earlier run that was saved."""
    for stream in Path(job.output).glob("engine-*") if job.output else ():
        shutil.rmtree(stream)
    return CompletedJob(engine, job, engine.run(job, doing, quiet=quiet))
