"""The half of costs.py that runs inside an engine. All times are CPU seconds."""

import cProfile
import gc
import json
import resource
import shutil
import sys
import time
from pathlib import Path

from vllm_trace.engine.worker.kernels import launch as kernels

kernels.install()

from recorded import sizes  # noqa: E402
from server import Server  # noqa: E402

from vllm_trace.engine.process.spawn import GC_THRESHOLDS  # noqa: E402
from vllm_trace.replayer.protocol import Job, Recording  # noqa: E402
from vllm_trace.replayer.run.job import run_jobs  # noqa: E402


def bare_scheduler(running: int, steps: int, workload: str) -> float:
    gc.collect()
    server = Server(running, workload)
    server.time_the_scheduler()
    server.serve(steps)
    return server.scheduler_seconds


def replay(trace: Path, *, worker: bool) -> float:
    """Reading the trace, building the engine and every check are included."""
    gc.collect()
    thresholds = gc.get_threshold()
    gc.set_threshold(*GC_THRESHOLDS)
    began = time.process_time()
    (run,) = run_jobs(Job(Recording(str(trace), "engine-0"), worker=worker))
    spent = time.process_time() - began
    gc.set_threshold(*thresholds)
    if problem := run.fidelity.divergence or run.obstacle or run.failure:
        raise SystemExit(f"the replay is not clean and exact: {problem}")
    return spent


def times(trace: Path, repeats: str, running: str, steps: str, workload: str) -> list[dict[str, float]]:
    load = int(running), int(steps), workload
    shutil.rmtree(trace)
    sizes(trace, running, steps, workload)
    rounds = []
    for _ in range(int(repeats)):
        core, scheduler, worker = replay(trace, worker=False), bare_scheduler(*load), replay(trace, worker=True)
        rounds.append({"core": core, "scheduler": scheduler, "worker": worker})
    return rounds


def memory(trace: Path, what: str, running: str, steps: str, workload: str) -> int:
    """The peak of a process that does only this, in KB."""
    if what == "scheduler":
        bare_scheduler(int(running), int(steps), workload)
    else:
        replay(trace, worker=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def profile(trace: Path, target: str) -> None:
    for worker in (False, True):
        with cProfile.Profile() as profiler:
            replay(trace, worker=worker)
        profiler.dump_stats(f"{target}-{'worker' if worker else 'core'}.prof")


if __name__ == "__main__":
    gc.freeze()
    name, folder, *rest = sys.argv[1:]
    print(json.dumps(globals()[name](Path(folder), *rest)))
