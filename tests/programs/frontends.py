"""Generate through `LLM` or `AsyncLLM` with a tiny random model, and print each request's tokens as JSON."""

import asyncio
import json
import sys
from pathlib import Path

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "vocab_size": 512,
    "torch_dtype": "float32",
}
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


def main(frontend, scheduling):
    from vllm import SamplingParams

    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(CONFIG))
    settings = {"model": "model", "load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 4}
    settings |= {"block_size": 16, "num_gpu_blocks_override": 32, "async_scheduling": scheduling == "async"}
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, detokenize=False)
    tokens = with_llm(settings, params) if frontend == "LLM" else asyncio.run(with_async_llm(settings, params))
    Path("tokens.json").write_text(json.dumps(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
