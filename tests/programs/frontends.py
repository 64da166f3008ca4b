"""Generate through `LLM` or `AsyncLLM` with a tiny random model, and print each request's tokens as JSON."""

import asyncio
import json
import sys
from pathlib import Path

import tiny_model

PROMPTS = [{"prompt_token_ids": list(range(start, start + 20))} for start in (10, 10, 50)]


def with_llm(settings, params):
    from vllm import LLM

    return {it.request_id: list(it.outputs[0].token_ids) for it in LLM(**settings).generate(PROMPTS, params)}


async def with_async_llm(settings, params):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**settings))

    async def ask(request_id, prompt):
        outputs = [it async for it in engine.generate(prompt, params, request_id)]
        return request_id, list(outputs[-1].outputs[0].token_ids)

    try:
        return dict(await asyncio.gather(*(ask(f"client-{n}", prompt) for n, prompt in enumerate(PROMPTS))))
    finally:
        engine.shutdown()


def main(frontend, scheduling, parallelism=None):
    from vllm import SamplingParams

    settings = tiny_model.settings(async_scheduling=scheduling == "async", worker_cls="watched_worker.WatchedWorker")
    if parallelism == "lockstep":
        parallelism, settings["hf_overrides"] = "data", {"num_local_experts": 2}
    if parallelism:
        del settings["worker_cls"]
        settings |= {
            f"{parallelism}_parallel_size": 2,
            "distributed_executor_backend": None if parallelism == "data" else "mp",
        }
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, detokenize=False)
    tokens = with_llm(settings, params) if frontend == "LLM" else asyncio.run(with_async_llm(settings, params))
    Path("tokens.json").write_text(json.dumps(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
