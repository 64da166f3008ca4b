"""Generate with faulty_worker.py until the engine dies. The argument is `mp`, or `ray` for actors throughout."""

import asyncio
import contextlib
import sys
from pathlib import Path

import tiny_model
from frontends import with_async_llm


async def until_the_trace_ends(generating):
    """An engine in an actor doesn't tell its frontend that it has died."""
    task = asyncio.create_task(generating)
    while not task.done() and not Path("run/engine-0/sealed").exists():
        await asyncio.sleep(0.1)
    task.cancel()
    await task


def main(backend):
    from vllm import SamplingParams
    from vllm.v1.engine.exceptions import EngineDeadError

    settings = tiny_model.settings(
        async_scheduling=True,
        worker_cls="faulty_worker.FaultyWorker",
        distributed_executor_backend=backend,
        data_parallel_backend=backend,
    )
    params = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True, detokenize=False)
    with contextlib.suppress(EngineDeadError, asyncio.CancelledError):
        asyncio.run(until_the_trace_ends(with_async_llm(settings, params)))


if __name__ == "__main__":
    main(sys.argv[1])
