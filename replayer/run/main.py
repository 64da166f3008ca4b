"""The entry point of an engine's process: import vLLM once, then run the jobs that the tool sends."""

import gc
import pkgutil
import sys
import traceback
from pathlib import Path

from vllm_trace.engine.process import bytecode
from vllm_trace.engine.process.channel import Channel
from vllm_trace.replayer.protocol import Done, RemoteCall, Steps
from vllm_trace.traces.errors import CannotJudge, TraceError

GC_THRESHOLDS = (100_000, 20, 20)
"""A replay makes many short-lived lists and hardly any cycles."""


def main() -> None:
    channel = Channel()
    # Importing makes a great many objects and no garbage.
    gc.disable()
    bytecode.install(sys.argv[1], Path(sys.argv[2]))
    from vllm_trace.engine.worker import kernels

    kernels.install()
    from vllm_trace.engine.config.recorded import load_code
    from vllm_trace.engine.standins import user_code
    from vllm_trace.replayer.run.job import run_job

    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    gc.enable()
    for job in channel.jobs():
        try:
            user_code.modules = user_code.modules or load_code(job.code)
            if isinstance(job, RemoteCall):
                channel.send(Done(pkgutil.resolve_name(job.function)(*job.arguments)))
                continue
            channel.send(Done(run_job(job, user_code.modules, lambda steps: channel.send(Steps(steps)))))
        except TraceError as error:
            channel.send(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} in {place.name}, line {place.lineno}: {error}"
            channel.send(CannotJudge(f"vllm-trace itself failed: {cause}. Please report it, with the input."))


if __name__ == "__main__":
    main()
