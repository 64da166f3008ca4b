"""Run a job with the worker if that can be done, and without it if the user left the choice to us."""

import shutil
from dataclasses import replace
from pathlib import Path

from vllm_trace.engine.provision.dependencies import triton_layer
from vllm_trace.engine.records import NeedsTriton
from vllm_trace.replayer.bisect import Ran, sharpened
from vllm_trace.replayer.engines import Engine
from vllm_trace.replayer.jobs import Job
from vllm_trace.replayer.results import Finding
from vllm_trace.replayer.verdict import describe_divergence
from vllm_trace.traces.errors import CannotJudge


def attempt(engine: Engine, job: Job, doing: str, *, worker_is_optional: bool = False) -> Ran:
    ran = _run(engine, job, doing, quiet=False)
    if isinstance(ran.run.no_worker, NeedsTriton) and not worker_is_optional:
        triton = triton_layer(engine.installed.python, engine.progress)
        ran = _run(engine, replace(job, triton=str(triton)), doing, quiet=True)
    if worker_is_optional and (problem := _trouble_with_the_worker(ran)):
        ran = _run(engine, replace(job, worker=False), doing, quiet=True)
        if ran.run.divergence is None or not job.is_exact:
            note = Finding("warning", "The worker is replayed", 0, None, f"only the core was replayed: {problem}")
            ran.run.warnings = (note, *ran.run.warnings)
    if ran.run.no_worker is not None:
        raise CannotJudge(f"{ran.run.no_worker}. --no-worker replays the engine core alone.")
    return sharpened(ran)


def _trouble_with_the_worker(ran: Ran) -> str | None:
    if ran.run.no_worker is not None:
        return str(ran.run.no_worker)
    if ran.job.is_exact and ran.job.worker and ran.run.divergence is not None:
        return f"with the worker it {describe_divergence(ran.run.divergence)}"
    return None


def _run(engine: Engine, job: Job, doing: str, *, quiet: bool) -> Ran:
    """It takes the place of any earlier run that was saved."""
    for stream in Path(job.output).glob("engine-*") if job.output else ():
        shutil.rmtree(stream)
    return Ran(engine, job, engine.run(job, doing, quiet=quiet))
