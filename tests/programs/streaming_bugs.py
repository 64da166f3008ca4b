"""vLLM issues 42760 and 42490 in the shapes that were reported, on a real model runner with a real draft model."""

import asyncio
import sys

import tiny_model


def settings(**more):
    drafter = {"method": "draft_model", "model": "model", "num_speculative_tokens": 4}
    return tiny_model.settings(async_scheduling=True, speculative_config=drafter, **more)


def greedy(max_tokens, **more):
    from vllm import SamplingParams

    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **more)


async def through_async_llm(executor):
    """Four drafts, a grammar, a live peer, and two updates, each sent after an output. The first is chunked."""
    from vllm import AsyncEngineArgs
    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = settings(max_num_batched_tokens=32, distributed_executor_backend=executor)
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
    got_output = asyncio.Event()

    async def inputs():
        for prompt in ([10], range(20, 70), [50]):
            yield StreamingInput({"prompt_token_ids": list(prompt)})
            await got_output.wait()
            got_output.clear()

    async def peer():
        grammar = StructuredOutputsParams(regex=".{1,200}")
        async for _ in engine.generate({"prompt_token_ids": [60, 61]}, greedy(150, structured_outputs=grammar), "peer"):
            peer_is_live.set()

    peer_is_live = asyncio.Event()
    other = asyncio.create_task(peer())
    await peer_is_live.wait()
    try:
        async for _ in engine.generate(inputs(), greedy(3, output_kind=RequestOutputKind.DELTA), "session"):
            got_output.set()
        await other
    finally:
        other.cancel()
        engine.shutdown()


def through_engine_core():
    """Two live peers, a shared prefix, and two streaming updates with a batch in flight between them."""
    from vllm import EngineArgs
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    core = EngineCore(EngineArgs(**settings()).create_engine_config(), UniProcExecutor, False)

    def send(request_id, prompt, max_tokens, resumable=False):
        unset = dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"])
        fields = {"sampling_params": greedy(max_tokens), "arrival_time": 0.0, "resumable": resumable, **unset}
        request = EngineCoreRequest(request_id=request_id, prompt_token_ids=list(prompt), **fields)
        core.add_request(*core.preprocess_add_request(request))

    def step(times):
        for _ in range(times):
            core.post_step(core.step_fn()[1])

    shared = list(range(100, 132))
    send("peer-1", [*shared, 7], 80)
    send("peer-2", [*shared, 8], 80)
    step(2)
    send("session", [*shared, 9], 2, resumable=True)
    step(1)
    send("session", range(20, 24), 2, resumable=True)
    step(1)
    send("session", range(30, 34), 2, resumable=True)
    step(12)


if __name__ == "__main__":
    if sys.argv[1] == "EngineCore":
        through_engine_core()
    else:
        asyncio.run(through_async_llm(executor=sys.argv[2]))
