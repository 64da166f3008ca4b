"""Run vLLM's V1 GPUModelRunner (vllm.v1.worker.gpu_model_runner, up to 0.33) in a replay, with no model."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.outputs import SamplerOutput
from vllm.v1.spec_decode.ngram_proposer import NgramProposer
from vllm.v1.structured_output import utils as grammar_utils
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from vllm_trace.engine.interface import Inherited
from vllm_trace.engine.standins.link import nothing, replaced
from vllm_trace.engine.worker.device import DEVICE
from vllm_trace.engine.worker.runner import Worker

_NGRAM_SIGNATURE = inspect.signature(NgramProposer.propose)


class V1Worker(Worker):
    def _build(self, kv_cache_config: Any) -> Any:
        # It would compile its search, which is the drafter's choice and not bookkeeping.
        with replaced(NgramProposer, "__init__", nothing):
            runner = GPUModelRunner(self.config, DEVICE)
        runner.model = self.model
        self.model.has_aux_hidden_states = runner.use_aux_hidden_state_outputs
        runner.sampler, runner.rejection_sampler = self._sample, self._verify
        runner.initialize_kv_cache_tensors = runner._get_prompt_logprobs_dict = lambda *args, **kwargs: {}
        runner._zero_block_ids = nothing
        grammar_utils.xgr = SimpleNamespace(
            apply_token_bitmask_inplace=nothing, apply_token_bitmask_inplace_cpu=nothing
        )
        if drafter := getattr(runner, "drafter", None):
            drafter.propose = self._propose_lists if isinstance(drafter, NgramProposer) else self._propose_tensor
            drafter.initialize_attn_backend = drafter.initialize_cudagraph_keys = nothing
            drafter.kv_cache_gid = 0
        runner.initialize_kv_cache(kv_cache_config)
        return runner

    def _rows(self) -> list[str]:
        return list(self.runner.input_batch.req_ids)

    @property
    def held(self) -> Any:
        return self.runner.requests

    def _execute(self, scheduler_output: Any) -> Any:
        # The runner winds a seeded request's generator back after a prefill chunk, which only a GPU's can do.
        with replaced(torch, "Generator", _Generator):
            return super()._execute(scheduler_output)

    def _introduce(self, request: Inherited, cached: Any, row: int, drafts: list[int]) -> None:
        own, length = request.request, request.num_prompt_tokens
        cached.all_token_ids = {**cached.all_token_ids, own.request_id: list(request.tokens)}
        self.runner.requests[own.request_id] = CachedRequestState(
            req_id=own.request_id,
            prompt_token_ids=request.tokens[:length],
            output_token_ids=request.tokens[length:],
            block_ids=request.tables,
            num_computed_tokens=cached.num_computed_tokens[row],
            generator=None,
            mm_features=own.mm_features,
            sampling_params=own.sampling_params,
            pooling_params=own.pooling_params,
            lora_request=own.lora_request,
        )

    def _sample(self, logits: Any, sampling_metadata: Any) -> Any:
        return SamplerOutput(self.choose(logits, [1] * len(logits), 1, torch.int32)[0], None)

    def _verify(self, metadata: Any, draft_probs: Any, logits: Any, sampling_metadata: Any) -> Any:
        counts = [drafts + 1 for drafts in metadata.num_draft_tokens]
        return SamplerOutput(self.choose(logits, counts, max(counts), torch.int32)[0], None)

    def _propose_lists(self, *args: Any, **kwargs: Any) -> list[list[int]]:
        given = _NGRAM_SIGNATURE.bind(None, *args, **kwargs).arguments
        rows = zip(self.propose(None), given["sampled_token_ids"], strict=True)
        return [drafts[: given.get("num_speculative_tokens")] if sampled else [] for drafts, sampled in rows]

    def _propose_tensor(self, **inputs: Any) -> Any:
        return torch.tensor(self.propose(self.runner.num_spec_tokens), dtype=torch.int64)

    def details(self, request_id: str, tokens: slice) -> dict[str, Any]:
        state, batch = self.runner.requests.get(request_id), self.runner.input_batch
        if state is None:
            return {}
        row = batch.req_id_to_index.get(request_id)
        return {
            "row": row,
            "previous_row": (batch.prev_req_id_to_index or {}).get(request_id),
            "num_computed_tokens": int(state.num_computed_tokens),
            "num_tokens": state.num_tokens,
            "output_token_ids": state.output_token_ids[tokens],
            "prev_num_draft_len": state.prev_num_draft_len,
            "draft_token_ids": list(self._proposed.get(request_id, ())),
        }


class _Generator:
    __init__ = manual_seed = set_offset = nothing

    def get_offset(self) -> int:
        return 0
