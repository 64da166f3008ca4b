"""Run vLLM's V2 GPUModelRunner (vllm.v1.worker.gpu.model_runner) in a replay. It keeps its state on the device."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu import cudagraph_utils, model_runner
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_trace.engine.cpu import host
from vllm_trace.engine.interface import Allowed, Duty, Inherited, ModelInput, Sampling
from vllm_trace.engine.standins.link import ours, replaced
from vllm_trace.engine.standins.moved import standing_in
from vllm_trace.engine.worker.duties import dummies, pools
from vllm_trace.engine.worker.duties.connector import DRAFTER, FORWARD, ConnectorCalls
from vllm_trace.engine.worker.duties.drafter import Speculator, draft_count_faults
from vllm_trace.engine.worker.embeddings import prompt_embeddings
from vllm_trace.engine.worker.graphs import capture_graphs
from vllm_trace.engine.worker.order.tensors import DEVICE, unobserved
from vllm_trace.engine.worker.passive import Passive, Unavailable
from vllm_trace.engine.worker.runner import Worker
from vllm_trace.engine.worker.sampler.v2 import V2Sampler

_SAMPLERS = ("Sampler", "RejectionSampler", "PromptLogprobsWorker", "StructuredOutputsWorker")
# A field that may be None is one that only some requests ask for, such as logprobs.
_EMPTY_SAMPLER_OUTPUT = {
    field.name: None if "None" in str(field.type) else Unavailable(f"SamplerOutput.{field.name}")
    for field in dataclasses.fields(SamplerOutput)
}


@functools.cache
def _takes_aligned_indices(builder: type) -> bool:
    return "self.mamba_aligned_state_indices" in inspect.getsource(inspect.getattr_static(builder, "__init__"))


@functools.cache
def _pass_for_cuda(owner: type, name: str) -> None:
    """For a method that asserts that its tensors are on the GPU."""
    method = getattr(owner, name)

    def call(*args: Any) -> Any:
        with replaced(torch.Tensor, "is_cuda", True):
            return method(*args)

    setattr(owner, name, call)


class _SamplingStates:
    """Temperatures, seeds and the like, which the runner hands on to the drafter."""

    def __getattr__(self, name: str) -> Any:
        return SimpleNamespace(gpu=Unavailable(f"the sampler's {name}"))


class _Sampler(Passive):
    """For a release whose own can't be built without a device."""

    sampling_states = _SamplingStates()

    def __init__(self, real_class: type, *args: Any, **kwargs: Any) -> None:
        super().__init__(real_class)

    def compute_prompt_logprobs(self, *args: Any) -> dict[str, Any]:
        return {}

    compute_prompt_token_id_logprobs = compute_prompt_logprobs


class V2Worker(Worker):
    spares_broadcasts = "max_seq_len_np" in InputBatch.__dataclass_fields__
    _sampled: Any = None
    _connector: ConnectorCalls | None = None
    _previous_rows: list[str]
    _latest_rows: list[str]
    _introduced: list[tuple[Any, list[int]]]

    def _build(self, kv_cache_config: Any) -> Any:
        self.sampler = sampler = V2Sampler(self)
        if self._is_made_up and self._has_a_connector:
            self._connector = ConnectorCalls(self.process.report)
            self.model.on_pass = functools.partial(self._connector.note, FORWARD)
        load = functools.partial(self._load, kv_cache_config)
        runner = sampler.attempt(lambda: load(()), lambda: load(_SAMPLERS))
        if runner.sampler is not None:
            sampler.install(runner)
        runner.sample = functools.partial(self._sample, sampler)
        runner.kv_block_zeroer = SimpleNamespace(zero_block_ids=self.model.zero_blocks)
        tables = runner.block_tables
        self.process.tables += [*(it.gpu for it in tables.block_tables), *tables.input_block_tables]
        self.process.tables += self.model.state_tensors
        self._previous_rows, self._latest_rows, self._introduced = [], [], []
        if self.model.state_tensors:
            self._index_states_as_on_a_gpu(runner)
        if self._facts.get("warms_up"):
            self._run_a_dummy(runner.max_num_tokens)
        if self.config.compilation_config.cudagraph_mode:
            capture_graphs(runner, self.model, [model_runner, cudagraph_utils])
            if not self.model.has_graphs and getattr(runner.cudagraph_manager, "needs_capture", bool)():
                self.process.report(Duty.GRAPHS, "", "its graph manager has sizes to capture, and none was")
            if runner.speculator is not None and self.model.has_graphs:
                runner.speculator.check_its_graphs()
        if self._facts.get("warms_up"):
            self._run_a_dummy(runner.max_num_reqs)
        return runner

    def _run_a_dummy(self, num_tokens: int, **how: Any) -> None:
        runner, batches, adapters = self.runner, [], self.model.adapters
        execute_model = runner.execute_model

        def execute_and_note(*args: Any, **kwargs: Any) -> Any:
            output = execute_model(*args, **kwargs)
            batches.append(getattr(runner.execute_model_state, "input_batch", None))
            return output

        if how.get("uniform_decode") and "num_active_loras" in inspect.signature(runner._dummy_run).parameters:
            how["num_active_loras"] = 0
        if adapters is not None:
            adapters.forget_the_mapping()
        if self._connector is not None:
            self._connector.begin(0)
        try:
            with replaced(runner, "execute_model", execute_and_note):
                super()._run_a_dummy(num_tokens, **how)
        finally:
            if self._connector is not None:
                self._connector.end_a_dummy()
        asked = dummies.Asked(num_tokens, how.get("is_profile", False))
        for batch in filter(None, batches):
            with unobserved():
                faults = list(dummies.faults_in(batch, asked, self.config))
            if how.get("uniform_decode") and self.model.has_passed_over_a_graph(num_tokens):
                faults.append(("forward pass", "is eager, though a graph fits it"))
            if adapters is not None and self._facts.get("warms_up"):
                faults += dummies.faults_in_the_adapters(adapters.mapping, batch, asked, adapters.max_loras)
            for name, fault in faults:
                self.process.report(Duty.DUMMY_BATCH, name, f"its {name} {fault}")

    def _index_states_as_on_a_gpu(self, runner: Any) -> None:
        """Where a builder's device is CUDA, it lets the runner find all groups' state slots with one kernel."""
        context = getattr(runner.model_state, "_mamba_ctx", None)
        for builder in (it.get_metadata_builder(0) for groups in runner.attn_groups for it in groups):
            if context is not None and _takes_aligned_indices(builder.__class__):
                builder.mamba_aligned_state_indices = None
                _pass_for_cuda(context.__class__, "compute_aligned_state_indices")

    def _load(self, kv_cache_config: Any, left_out: tuple[str, ...]) -> Any:
        samplers = {name: getattr(model_runner, name) for name in left_out if hasattr(model_runner, name)}
        memory, init_model_state = pools.Pools(self.process.report), getattr(model_runner, "init_model_state", None)

        def load_weights(**options: Any) -> Any:
            memory.allocate("the model", pools.WEIGHTS)
            return self.model

        def make_the_state(*args: Any, **kwargs: Any) -> Any:
            memory.allocate("the model's state", pools.RUNTIME)
            return init_model_state and init_model_state(*args, **kwargs)

        speculator = functools.partial(Speculator, self, self.process.report, sees_images=self._drafter_sees_images)
        stand_ins = {
            **({"init_model_state": make_the_state} if init_model_state else {}),
            **{name: functools.partial(_Sampler, real_class) for name, real_class in samplers.items()},
            "init_speculator": lambda *args, **kwargs: speculator(),
            "get_model_loader": lambda config: SimpleNamespace(load_model=load_weights),
            "init_kv_cache": lambda *args, **kwargs: {},
            # It would collect garbage twice, which takes longer than a small run.
            "DeviceMemoryProfiler": lambda: contextlib.nullcontext(SimpleNamespace(consumed_memory=0)),
        }
        host.answer_views_of_host_memory()
        with contextlib.ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(standing_in(model_runner, name, stand_in))
            stack.enter_context(replaced(torch.cuda, "graph_pool_handle", lambda: (0, 0)))  # 0.17 asks torch for it
            runner = self.runner = model_runner.GPUModelRunner(self.config, DEVICE)
            runner.use_aux_hidden_state_outputs = False
            self._give_a_lora_manager(runner)
            memory.load_model(runner)
            if self._facts.get("warms_up"):
                self._run_a_dummy(runner.max_num_tokens, skip_attn=True, is_profile=True)
            with self._connector.offered() if self._connector else contextlib.nullcontext():
                runner.initialize_kv_cache(kv_cache_config)
        if left_out and runner.sampler is not None:
            # Nothing reads these counts, so all requests share one row.
            counts = torch.zeros(runner.vocab_size, dtype=torch.int32).expand(runner.max_num_reqs, -1)
            runner.sampler.penalties_state = SimpleNamespace(output_bin_counts=counts)
        return runner

    def _execute(self, scheduler_output: Any, intermediate_tensors: Any) -> Any:
        runner, self._scheduled = self.runner, scheduler_output
        model_runner.copy_kv_cache_blocks_inplace = self.model.copy_blocks
        if self._connector is not None:
            self._connector.begin(self._batch)
        if self._introduced:
            with replaced(runner, "add_requests", functools.partial(self._add_requests, runner.add_requests)):
                output = runner.execute_model(scheduler_output, intermediate_tensors)
        else:
            output = runner.execute_model(scheduler_output, intermediate_tensors)
        if runner.speculator is not None:
            runner.speculator.check_its_requests(scheduler_output, self.held)
        if not scheduler_output.total_num_scheduled_tokens:
            self._end_the_step()
        return output

    def _pooled(self, output: Any) -> Any:
        if self.runner.is_pooling_model and output is None:
            output = self.runner.pool()
            self._end_the_step()
        return output

    def sample(self, grammar_output: Any, allowed: Allowed | None) -> Any:
        output = super().sample(grammar_output, allowed)
        self._end_the_step()
        return output

    def _end_the_step(self) -> None:
        if self._connector is not None:
            self._connector.end(self._scheduled)

    def draft(self, inputs: dict[str, Any]) -> Any:
        """In place of the speculator's `propose`."""
        if not self.row_ids:  # a dummy batch
            if (count := inputs.get("num_speculative_tokens")) not in (None, self.runner.num_speculative_steps):
                self.process.report(Duty.DUMMY_BATCH, "drafts", f"its drafter is asked for {count} drafts, not for all")
            return None
        if self._connector is not None:
            self._connector.note(DRAFTER)
        if "mm_inputs" in inputs:
            self.note_images_for_the_drafter(inputs["mm_inputs"])
        return torch.tensor(self.propose(self.runner.num_speculative_steps), dtype=torch.int64)

    @ours
    def note_output(self, batch: int, output: Any, given: ModelInput | None) -> None:
        if self._connector is not None:
            self._connector.take_its_report(batch, output)
        if given is not None and given.sampled_from and len(given.sampled_from) > len(given.req_ids):
            for name, message in draft_count_faults(output, given):
                self.process.report(Duty.DRAFT_COUNTS, name, f"in batch {batch}, {message}")

    def _introduce(self, request: Inherited, cached: Any, row: int, drafts: list[int]) -> None:
        data = NewRequestData.from_request(request.request, request.tables, request.tokens)
        data.num_computed_tokens = cached.num_computed_tokens[row]
        if data.prompt_embeds is not None:
            data.prompt_embeds = prompt_embeddings(data.prompt_embeds, data.prompt_token_ids)
        self._introduced.append((data, drafts))

    def _add_requests(self, add: Any, scheduler_output: Any) -> None:
        """Only now have finished requests made room. One that decodes is made to look so, and not like a prefill."""
        introduced, self._introduced, batch = self._introduced, [], copy.copy(scheduler_output)
        batch.scheduled_new_reqs = [*batch.scheduled_new_reqs, *(data for data, _ in introduced)]
        add(batch)
        states = self.runner.req_states
        for data, drafts in introduced:
            index, tokens = states.req_id_to_index[data.req_id], data.prefill_token_ids
            if states.prompt_len.np[index] <= data.num_computed_tokens == len(tokens) - 1:
                states.prefill_len.np[index] -= 1
            states.last_sampled_tokens[index] = tokens[-1]
            states.draft_tokens[index, : len(drafts)] = torch.tensor(drafts, dtype=torch.int64)
        states.prefill_len.copy_to_uva()

    def _rows(self) -> list[str]:
        state = self.runner.execute_model_state
        rows = list((state.input_batch if hasattr(state, "input_batch") else state[0]).req_ids)
        self._previous_rows, self._latest_rows = self._latest_rows, rows
        return rows

    @property
    def held(self) -> Any:
        return self.runner.req_states.req_id_to_index

    @property
    def cached_images(self) -> Collection[str]:
        return list(getattr(self.runner.encoder_cache, "encoder_outputs", ()))

    @property
    def held_embeddings(self) -> Collection[str]:
        state: Any = getattr(getattr(self.runner, "model_state", None), "prompt_embeds_state", None)
        # A later stage never applies them, and keeps them until the request ends.
        is_freeing = getattr(state, "free_after_prefill", False) and self.process.group.is_first_rank
        return list(state.tensors) if is_freeing else ()

    def _sample(self, sampler: V2Sampler, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
        self._sampled = input_batch
        return sampler.sample(self._only_the_choice, hidden_states, input_batch, grammar_output)

    def _only_the_choice(self, hidden_states: Any, batch: Any, counts: list[int]) -> tuple[Any, Any, Any]:
        self.model.compute_logits(hidden_states[batch.logits_indices])
        tokens, numbers = self.choose(counts, max(counts), torch.int64)
        sampled, rejected = get_num_sampled_and_rejected(
            torch.tensor(numbers, dtype=torch.int32),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self.runner.req_states.prefill_len.gpu,
        )
        known = {"sampled_token_ids": tokens, "num_sampled": sampled, "num_rejected": rejected}
        output = SamplerOutput(**{name: known.get(name, it) for name, it in _EMPTY_SAMPLER_OUTPUT.items()})
        return output, sampled, rejected

    def _verifiable(self, rows: list[Sampling]) -> list[Sampling]:
        """Drafts that pad the end of a prefill are always rejected."""
        if not self._sampled.num_draft_tokens:
            return rows
        pairs = zip(rows, self.runner.req_states.prefill_len.np[self._sampled.idx_mapping_np].tolist(), strict=True)
        return [row._replace(drafts=[-1] * len(row.drafts)) if row.position <= end else row for row, end in pairs]

    def _details(self, request_id: str, tokens: slice) -> dict[str, Any]:
        states = self.runner.req_states
        index = states.req_id_to_index.get(request_id)
        if index is None:
            return {}
        row, previous = (
            it.index(request_id) if request_id in it else None for it in (self._latest_rows, self._previous_rows)
        )
        total = int(states.total_len.gpu[index])
        output = states.all_token_ids.gpu[index, int(states.prompt_len.np[index]) : total]
        return {
            "row": row,
            "previous_row": previous,
            "num_computed_tokens": int(states.num_computed_tokens.gpu[index]),
            "num_tokens": total,
            "output_token_ids": output[tokens].tolist(),
            "draft_token_ids": states.draft_tokens[index].tolist(),
        }
