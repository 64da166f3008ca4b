"""Serve a fixed script on an EngineCore. Requests arrive by turn, not by the clock, so all runs batch alike."""

from collections import Counter, defaultdict

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

NUM_DRAFTS = 2
GREEDY = {"temperature": 0.0}
SUBMITS = {
    0: [("greedy", range(10, 30), 20, GREEDY), ("aborted", range(100, 106), 40, GREEDY)],
    1: [("chunked", range(200, 245), 12, GREEDY)],
    3: [("seeded", range(300, 305), 10, {"temperature": 0.3, "seed": 7})],
    5: [("aborted-in-prefill", range(400, 440), 8, GREEDY)],
    8: [("shared-prefix", [*range(10, 28), 7, 8], 8, GREEDY)],
}
"""By turn: the id, the prompt, max_tokens and how to sample."""
ABORTS = {4: "aborted", 6: "aborted-in-prefill"}
_MOST_TURNS = 300


def build_engine(target, draft):
    arguments = EngineArgs(
        model=str(target),
        speculative_config={"method": "draft_model", "model": str(draft), "num_speculative_tokens": NUM_DRAFTS},
        async_scheduling=True,
        skip_tokenizer_init=True,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        dtype="float32",
        block_size=16,
        num_gpu_blocks_override=32,
        max_model_len=96,
        max_num_batched_tokens=32,
        max_num_seqs=4,
    )
    config = arguments.create_engine_config()
    return EngineCore(config, Executor.get_class(config), False)


def serve(core):
    """Returns each request's tokens, and how often the run met each thing that the check is about."""
    tokens = defaultdict(list)
    met = Counter()
    for turn in range(_MOST_TURNS):
        for submit in SUBMITS.get(turn, ()):
            core.add_request(*core.preprocess_add_request(_request(*submit)))
        if turn in ABORTS:
            in_flight = [it for _, batch, *_ in core.batch_queue for it in batch.num_scheduled_tokens]
            met["aborts in flight"] += ABORTS[turn] in in_flight
            core.abort_requests([ABORTS[turn]])
        if turn > max(SUBMITS) and not core.scheduler.has_requests() and not core.batch_queue:
            return tokens, met
        was_busy = bool(core.batch_queue)
        outputs, executed = core.step_fn()
        core.post_step(executed)
        met["overlapping batches"] += was_busy and executed
        for output in (it for client in (outputs or {}).values() for it in client.outputs):
            if tokens[output.request_id] and output.finish_reason is None:
                met["accepted drafts"] += len(output.new_token_ids) - 1
                met["rejected drafts"] += NUM_DRAFTS + 1 - len(output.new_token_ids)
            tokens[output.request_id] += output.new_token_ids
    raise RuntimeError(f"the engine is still busy after {_MOST_TURNS} turns")


def _request(request_id, prompt, max_tokens, sampling):
    return EngineCoreRequest(
        request_id=request_id,
        prompt_token_ids=list(prompt),
        sampling_params=SamplingParams(max_tokens=max_tokens, **sampling),
        arrival_time=0.0,
        **dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"]),
    )
