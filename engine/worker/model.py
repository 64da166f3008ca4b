"""A stand-in model and attention backend for a replay. They compute nothing, and keep the runner's inputs."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.distributed import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.pooler import PoolingParamsUpdate
from vllm.sequence import IntermediateTensors
from vllm.tasks import POOLING_TASKS
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder

from vllm_trace.engine.interface import KvGroup, ModelInput, StateMark, StateRead
from vllm_trace.engine.prompts import EMBEDDING_WIDTH
from vllm_trace.engine.scores import USUAL_LOGIT, model_logits
from vllm_trace.engine.standins.link import nothing, ours
from vllm_trace.engine.state_groups import state_spec
from vllm_trace.engine.worker import embeddings
from vllm_trace.engine.worker.metadata import faults_beside_a_graph, faults_in, faults_in_the_mask
from vllm_trace.engine.worker.order import clocks, tensors
from vllm_trace.traces.events import Fields

_HIDDEN = "hidden_states"


class _Built(NamedTuple):
    common: Any
    is_for_a_capture: bool


class _PassThroughBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    built: dict[str, _Built]
    """The latest metadata, by a group's first layer."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        self.built[self.layer_names[0]] = _Built(common_attn_metadata, False)
        return common_attn_metadata, self.kv_cache_spec.block_size

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        self.built[self.layer_names[0]] = _Built(common_attn_metadata, True)
        return common_attn_metadata, self.kv_cache_spec.block_size


class _Layer(AttentionLayerBase):
    impl = None

    def __init__(self, kernel_block_size: int, reorder_batch_threshold: int | None, built: dict[str, _Built]) -> None:
        members = {"reorder_batch_threshold": reorder_batch_threshold, "built": built}
        builder = type("Builder", (_PassThroughBuilder,), members)
        methods = {
            "get_name": lambda: "CUSTOM",
            "get_builder_cls": lambda: builder,
            "get_supported_kernel_block_sizes": lambda *args, **kwargs: [kernel_block_size],
        }
        self._backend = type("Backend", (AttentionBackend,), {name: staticmethod(it) for name, it in methods.items()})

    def get_attn_backend(self) -> Any:
        return self._backend

    def get_kv_cache_spec(self, vllm_config: Any) -> None:
        """The engine has its KV cache layout already."""

    get_kv_cache_config = get_kv_cache_spec


class _Pooler:
    def get_supported_tasks(self) -> set[str]:
        return {task for task in POOLING_TASKS if "&" not in task}

    def get_pooling_updates(self, task: str) -> Any:
        return PoolingParamsUpdate()

    def __call__(self, hidden_states: Any, pooling_metadata: Any) -> list[Any]:
        outputs = [torch.zeros(1) for _ in pooling_metadata.pooling_params]
        tensors.launch([hidden_states], results=outputs)
        return outputs


def _places(count: int) -> Any:
    return torch.from_numpy(np.arange(count, dtype=np.float32).reshape(count, 1))


class _Inputs(NamedTuple):
    """The runner's own tensors, which it will write again."""

    tokens: Any
    """Their ids, or else a row for each: its embedding, which is also all that one pipeline stage gives the next."""
    positions: Any
    attention: list[Any]
    slots: list[Any]
    is_padding: Any
    output: Any


class Model(torch.nn.Module, embeddings.Embedding):
    """A token's hidden state is its place in the batch. So it is known whose logits the runner asks for."""

    is_pooling_model = True
    last_pass: clocks.Point
    __setattr__ = object.__setattr__  # it has no parameters, which a Module looks for in each assignment

    def __init__(self, vllm_config: Any, kv_cache_config: Any, groups: tuple[KvGroup, ...], facts: Fields) -> None:
        super().__init__()
        self.pooler = _Pooler()
        self.has_aux_hidden_states = self.checks_metadata = False
        self._groups, self._is_last_stage = groups, get_pp_group().is_last_rank
        self._layers = [group.layer_names[0] for group in kv_cache_config.kv_cache_groups]
        self._given: _Inputs | None = None
        self.batch = 0
        self._built: dict[str, _Built] = {}
        self.on_pass: Callable[[], None] = nothing
        self.adapters: Any = None
        """The stand-in for the LoRA manager, if there is one."""
        self.lacks_adapter_kernels = False
        """The last forward pass was a graph's, and the LoRA layers launched nothing when that was captured."""
        self._state_layers: dict[int, list[Any]] = {}
        """By KV cache group. Only the first of each is run."""
        self._states_read: dict[int, list[StateRead]] = {}
        self._first = next(number for number, it in enumerate(groups) if it.positional)
        """The first group with attention."""
        self._graph_query_len: int | None = None
        self._graph_sizes: dict[int, int] = {}
        """By the length of its rows, the number of tokens of the largest graph."""
        self._vocab_size = vllm_config.model_config.get_vocab_size()
        self._tokens: tuple[list[int], list[int]] = [], []
        self.sampled_from: list[int] | None = None
        """The places whose logits were asked for first, which is for the sampler."""
        self.has_sampler = False
        """Whether anything will read those logits."""
        sizes = facts.get("kernel_block_sizes") or [group.block_size for group in groups]
        layers = vllm_config.compilation_config.static_forward_context
        for number, (group, size) in enumerate(zip(kv_cache_config.kv_cache_groups, sizes, strict=True)):
            if state_spec(group) is not None:
                from vllm_trace.engine.worker.mamba.layer import StateLayer  # few runs need vLLM's Mamba modules

                num_drafts = getattr(vllm_config.speculative_config, "num_speculative_tokens", 0)
                layout = groups[number].block_size, kv_cache_config.num_blocks, num_drafts
                own = [StateLayer(group, *layout) for _ in group.layer_names]
                self._state_layers[number] = own
                layers.update(zip(group.layer_names, own, strict=True))
            else:
                layer = _Layer(size, facts.get("reorder_batch_threshold"), self._built)
                layers.update(dict.fromkeys(group.layer_names, layer))

    @property
    def state_tensors(self) -> list[Any]:
        return [it for layers in self._state_layers.values() for layer in layers for it in layer.tensors]

    def get_mamba_state_copy_func(self) -> Any:
        from vllm_trace.engine.worker.mamba.layer import COPY_FUNCTIONS

        return COPY_FUNCTIONS

    def get_mamba_state_copy_funcs(self, kinds: Any) -> Any:
        return dict.fromkeys(kinds, self.get_mamba_state_copy_func())

    def zero_blocks(self, blocks: list[int]) -> None:
        self.fill(blocks, None)

    def fill(self, blocks: list[int], mark: StateMark | None) -> None:
        """A block is the same memory in every KV cache group."""
        for first, *_ in self._state_layers.values():
            first.fill(blocks, mark)

    def copy_blocks(self, kv_caches: Any, num_blocks: int, copies: list[tuple[int, int]]) -> None:
        """Stands for vLLM's `copy_kv_cache_blocks_inplace`."""
        for first, *_ in self._state_layers.values():
            first.copy([source for source, _ in copies], [target for _, target in copies])

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> Any:
        return IntermediateTensors({_HIDDEN: torch.zeros(batch_size, EMBEDDING_WIDTH, device=device)})

    @ours
    def forward(
        self, input_ids: Any, positions: Any, intermediate_tensors: Any = None, inputs_embeds: Any = None, **unused: Any
    ) -> Any:
        context = get_forward_context()
        # A dummy batch may come without either.
        attention = [context.attn_metadata[it] for it in self._layers] if context.attn_metadata else []
        attending = [it for it, group in zip(self._layers, self._groups, strict=True) if group.positional]
        slots = [context.slot_mapping[it] for it in attending] if context.slot_mapping else []
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        tokens = tokens if intermediate_tensors is None else intermediate_tensors[_HIDDEN]
        with tensors.unobserved():
            is_last, count = self._is_last_stage, tokens.shape[0]
            output = _places(count) if is_last else torch.empty(count, EMBEDDING_WIDTH)
        tensors.place(output, on_the_device=True)
        self._run(_Inputs(tokens, positions, attention, slots, getattr(context, "is_padding", None), output), None)
        if not is_last:
            return IntermediateTensors({_HIDDEN: output})
        return (output, [output]) if self.has_aux_hidden_states else output

    __call__ = forward  # it has no hooks

    def _run(self, given: _Inputs, graph_query_len: int | None, *, lacks_adapter_kernels: bool = False) -> None:
        self.on_pass()
        self.lacks_adapter_kernels = lacks_adapter_kernels
        self._given, self._graph_query_len, self.sampled_from = given, graph_query_len, None
        self.last_pass = clocks.current_stream().point
        tensors.launch([given.tokens, given.positions, *given.slots], [given.output])
        with tensors.unobserved():
            is_embedded = given.tokens.dim() > 1
            if not self._is_last_stage:
                given.output.copy_(given.tokens if is_embedded else embeddings.of_tokens(given.tokens))
            self._tokens = (given.tokens[:, -1].long() if is_embedded else given.tokens).tolist(), self._indices(given)
            self._states_read = self._run_the_recurrent_layers(given) if self._state_layers and given.attention else {}

    def _indices(self, given: _Inputs) -> list[int]:
        """Each token's position in its request. Under M-RoPE only the attention metadata says that."""
        if given.positions.dim() == 1:
            return given.positions.tolist()  # type: ignore[no-any-return]
        indices = [0] * len(given.tokens)
        for common, _ in given.attention[self._first : self._first + 1]:
            for (start, end), length in zip(
                pairwise(common.query_start_loc.tolist()), common.seq_lens.tolist(), strict=False
            ):
                indices[start:end] = range(length - end + start, length)
        return indices

    def _run_the_recurrent_layers(self, given: _Inputs) -> dict[int, list[StateRead]]:
        sizes = (it.block_size for it in self._groups if it.positional)
        written = {slot // size for slots, size in zip(given.slots, sizes, strict=False) for slot in slots.tolist()}
        self.fill([it for it in written if it > 0], StateMark(self.batch, 1, 0))
        layers = self._state_layers.items()
        return {group: list(it[0].run(given.attention[group], self.batch, self._tokens[1])) for group, it in layers}

    def as_a_graph(self) -> Callable[[], None]:
        """Repeats the last forward pass, on whatever its tensors hold by then."""
        given = self._given
        assert given is not None
        size, query_len = len(given.tokens), len(given.tokens) // given.attention[self._first][0].num_reqs
        self._graph_sizes[query_len] = max(size, self._graph_sizes.get(query_len, 0))
        is_bare = self.adapters is not None and set(self.adapters.mapping.tokens) == {0}
        return functools.partial(self._run, given, query_len, lacks_adapter_kernels=is_bare)

    @property
    def has_graphs(self) -> bool:
        return bool(self._graph_sizes)

    def has_passed_over_a_graph(self, query_len: int) -> bool:
        """For a last forward pass that had one row, of so many tokens."""
        return self._graph_query_len is None and query_len in self._graph_sizes

    def has_put_out(self, tensor: Any) -> bool:
        """Whether that is the last forward pass's output, or a view of it."""
        return self._given is not None and tensor.untyped_storage() is self._given.output.untyped_storage()

    def forget(self) -> None:
        self._given = None

    def metadata_faults(self, num_rows: int | None) -> dict[str, str]:
        """Those of the last forward pass, by field. `num_rows` is None for a dummy batch."""
        given = self._given
        if not self.checks_metadata or given is None or not given.attention:
            return {}
        common, is_a_graph = given.attention[self._first][0], self._graph_query_len is not None
        faults = dict(faults_in(common, given.tokens.shape[0], num_rows, is_a_graph=is_a_graph))
        if num_rows is not None and not faults:
            faults.update(faults_in_the_mask(given.is_padding, common.query_start_loc.tolist()[-1]))
            built = self._built.pop(self._layers[self._first], None)
            if built is not None and built.is_for_a_capture:
                faults["the metadata"] = "of a real batch is built as for the capture of a graph"
            elif built is not None and is_a_graph:
                faults.update(faults_beside_a_graph(built.common, common, given.tokens.shape[0], num_rows))
        return faults

    def slots_written(self, beyond: int = 0) -> list[int]:
        """By the last forward pass, from that place in its batch on."""
        mappings = self._given.slots if self._given else ()
        return [slot for it in mappings for slot in it.tolist()[beyond:] if slot >= 0]

    @ours
    def compute_logits(self, hidden_states: Any) -> Any:
        tensors.launch([hidden_states])
        with tensors.unobserved():
            places, (ids, positions) = [int(it) for it in hidden_states.numpy().flat], self._tokens
        if self.sampled_from is None:
            self.sampled_from = places
            if not self.has_sampler:
                return hidden_states
        logits = np.empty((len(places), self._vocab_size), np.float32)
        logits.fill(USUAL_LOGIT)
        for row, place in zip(logits, places, strict=True):
            for token, value in model_logits(ids[place], positions[place], self._vocab_size).others.items():
                row[token] = value
        tensors.launch([], results=[result := torch.from_numpy(logits)])
        return result

    @property
    def has_run(self) -> bool:
        return self._given is not None

    def take_input(self, req_ids: list[str]) -> ModelInput:
        """What the last forward pass got, before the runner writes its buffers again."""
        assert self._given is not None
        attention = self._given.attention
        first, rows = attention[self._first][0], len(req_ids)
        starts, lengths = first.query_start_loc.tolist()[: rows + 1], first.seq_lens.tolist()[:rows]
        starts += starts[-1:] * (rows + 1 - len(starts))  # a graph has no more rows than it was captured with
        slots, tables = [list[int]() for _ in attention], [b""] * len(attention)
        for number, group in (it for it in enumerate(self._groups) if it[1].positional):
            common, kernel_block_size = attention[number]
            slots[number] = common.slot_mapping.tolist()[: starts[-1]]
            split, width = group.block_size // kernel_block_size, -(-max(lengths) // group.block_size)
            table = common.block_table_tensor.numpy()[:rows, : width * split : split]
            tables[number] = (table // split if split > 1 else table).tobytes()
        taken = ModelInput(list(req_ids), starts, lengths, *self._tokens, slots, tables, states=self._states_read)
        taken.graph_query_len, taken.metadata_faults = self._graph_query_len, self.metadata_faults(rows)
        if self.checks_metadata and self._graph_query_len is None and getattr(first, "is_prefilling", None) is not None:
            taken.is_prefilling = first.is_prefilling.tolist()
        if self._graph_sizes and starts == [row * starts[1] for row in range(rows + 1)]:
            taken.fits_a_graph = starts[-1] <= self._graph_sizes.get(starts[1], 0)
        if self._given.tokens.dim() > 1:
            taken.embedded = embeddings.marks_in(self._given.tokens[: starts[-1]])
        if self._given.positions.dim() > 1:
            taken.rope_positions = list(map(tuple, self._given.positions.T.tolist()))
        if stray := self.slots_written(starts[-1]):
            taken.stray_slots["padding"] = stray
        self.forget()
        return taken
