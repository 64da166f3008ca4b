"""Run vLLM's V1 GPUModelRunner (vllm.v1.worker.gpu_model_runner, up to 0.33) in a replay, with no model."""

import contextlib
import inspect
import itertools
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from vllm.compilation import cuda_graph
from vllm.config import CUDAGraphMode
from vllm.v1.spec_decode.eagle import EagleProposer
from vllm.v1.spec_decode.ngram_proposer import NgramProposer
from vllm.v1.worker import gpu_model_runner
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from vllm_trace.engine.interface import Inherited
from vllm_trace.engine.standins.link import nothing, ours, replaced
from vllm_trace.engine.worker.embeddings import prompt_embeddings
from vllm_trace.engine.worker.graphs import capture_graphs
from vllm_trace.engine.worker.ngram import with_a_stand_in_search
from vllm_trace.engine.worker.order.tensors import DEVICE
from vllm_trace.engine.worker.runner import Worker
from vllm_trace.engine.worker.sampler.v1 import Generator, V1Sampler

_NGRAM_SIGNATURE = inspect.signature(NgramProposer.propose)


class V1Worker(Worker):
    picks_graphs_by_shape = True

    def _build(self, kv_cache_config: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # It would compile its search, which is the drafter's choice and not bookkeeping.
            stack.enter_context(replaced(NgramProposer, "__init__", nothing))
            # It would look for a mask token in the draft model's config.
            stack.enter_context(replaced(EagleProposer.__mro__[-2], "_init_parallel_drafting_params", nothing))
            # It would ask the model's processor how large an image can be.
            budget = SimpleNamespace(reset_cache=nothing)
            stack.enter_context(replaced(gpu_model_runner, "MultiModalBudget", lambda *args, **kwargs: budget))
            self.drops_drafts = getattr(self.config.speculative_config, "method", None) == "ngram_gpu"
            if self.drops_drafts:
                stack.enter_context(with_a_stand_in_search(self.propose))
            runner = GPUModelRunner(self.config, DEVICE)
        runner.model = self.model
        self._give_a_lora_manager(runner)
        if not self.process.group.is_first_rank:  # as its first dummy batch would
            runner.intermediate_tensors = self.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, None, DEVICE
            )
        self.model.has_aux_hidden_states = runner.use_aux_hidden_state_outputs
        self.sampler = sampler = V1Sampler(self)
        sampler.install(runner)
        runner.initialize_kv_cache_tensors = lambda *args, **kwargs: {}
        runner._zero_block_ids = self.model.zero_blocks
        if (drafter := getattr(runner, "drafter", None)) and not self.drops_drafts:
            drafter.propose = self._propose_lists if isinstance(drafter, NgramProposer) else self._propose_tensor
            drafter.initialize_attn_backend = drafter.initialize_cudagraph_keys = drafter.dummy_run = nothing
            drafter.kv_cache_gid, drafter.supports_mm_inputs = 0, self._drafter_sees_images
        runner.initialize_kv_cache(kv_cache_config)
        self.process.tables += [
            *(it.block_table.gpu for it in runner.input_batch.block_table.block_tables),
            *self.model.state_tensors,
        ]
        if self.config.compilation_config.cudagraph_mode:
            runner.model = cuda_graph.CUDAGraphWrapper(self.model, self.config, runtime_mode=CUDAGraphMode.FULL)
            capture_graphs(runner, self.model, [gpu_model_runner, cuda_graph])
        return runner

    def _rows(self) -> list[str]:
        return list(self.runner.input_batch.req_ids)

    @property
    def held(self) -> Any:
        return self.runner.requests

    @property
    def cached_images(self) -> Collection[str]:
        return list(self.runner.encoder_cache)

    def _execute(self, scheduler_output: Any, intermediate_tensors: Any) -> Any:
        gpu_model_runner.copy_kv_cache_blocks_inplace = self.model.copy_blocks
        with replaced(torch, "Generator", Generator):
            return self.runner.execute_model(scheduler_output, intermediate_tensors)

    def _introduce(self, request: Inherited, cached: Any, row: int, drafts: list[int]) -> None:
        own, length = request.request, request.num_prompt_tokens
        cached.all_token_ids = {**cached.all_token_ids, own.request_id: list(request.tokens)}
        embeds = None if own.prompt_embeds is None else prompt_embeddings(own.prompt_embeds, own.prompt_token_ids)
        self.runner.requests[own.request_id] = CachedRequestState(
            req_id=own.request_id,
            prompt_token_ids=own.prompt_token_ids and request.tokens[:length],
            prompt_embeds=embeds,
            output_token_ids=request.tokens[length:],
            block_ids=request.tables,
            num_computed_tokens=cached.num_computed_tokens[row],
            generator=None,
            mm_features=own.mm_features,
            sampling_params=own.sampling_params,
            pooling_params=own.pooling_params,
            lora_request=own.lora_request,
        )

    def _propose_lists(self, *args: Any, **kwargs: Any) -> list[list[int]]:
        given = _NGRAM_SIGNATURE.bind(None, *args, **kwargs).arguments
        rows = zip(self.propose(None), given["sampled_token_ids"], strict=True)
        return [drafts[: given.get("num_speculative_tokens")] if sampled else [] for drafts, sampled in rows]

    def _propose_tensor(self, **inputs: Any) -> Any:
        self.note_images_for_the_drafter(inputs.get("mm_embed_inputs"))
        if self.config.speculative_config.method == "dflash":
            self._lay_out_the_block(inputs)
        return torch.tensor(self.propose(self.runner.num_spec_tokens), dtype=torch.int64)

    def _lay_out_the_block(self, inputs: dict[str, Any]) -> None:
        """This drafter computes all its positions in one pass. Its own code finds their slots."""
        drafter, given = self.runner.drafter, {"cad": inputs["common_attn_metadata"], **inputs}
        drafter.block_size = self.runner.input_batch.block_table[0].block_size
        names = inspect.signature(drafter.set_inputs_first_pass).parameters
        count, _, metadata = drafter.set_inputs_first_pass(**{name: given.get(name) for name in names})
        self._note_drafter_writes(drafter.positions[:count], metadata)

    @ours
    def _note_drafter_writes(self, positions: Any, metadata: Any) -> None:
        assert self.given is not None
        writes = list(zip(positions.tolist(), metadata.slot_mapping.tolist(), strict=True))
        self.given.drafter_writes = [writes[a:b] for a, b in itertools.pairwise(metadata.query_start_loc.tolist())]

    def _details(self, request_id: str, tokens: slice) -> dict[str, Any]:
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
            "draft_token_ids": list(self.proposed.get(request_id, ())),
        }
