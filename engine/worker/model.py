"""A stand-in model and attention backend for a replay. They compute nothing, and keep the runner's inputs."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.pooler import PoolingParamsUpdate
from vllm.tasks import POOLING_TASKS
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder

from vllm_trace.engine.interface import KvGroup, ModelInput
from vllm_trace.engine.standins.link import ours
from vllm_trace.traces.events import Fields


class _PassThroughBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata, self.kv_cache_spec.block_size


class _Layer(AttentionLayerBase):
    impl = None

    def __init__(self, kernel_block_size: int, reorder_batch_threshold: int | None) -> None:
        builder = type("Builder", (_PassThroughBuilder,), {"reorder_batch_threshold": reorder_batch_threshold})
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
        return [torch.zeros(1) for _ in pooling_metadata.pooling_params]


class Model(torch.nn.Module):
    """A token's hidden state, and its logits, are its place in the batch. So the sampler sees which it was given."""

    is_pooling_model = True

    def __init__(self, vllm_config: Any, kv_cache_config: Any, groups: tuple[KvGroup, ...], facts: Fields) -> None:
        super().__init__()
        self.pooler = _Pooler()
        self.has_aux_hidden_states = False
        self._groups = groups
        self._layers = [group.layer_names[0] for group in kv_cache_config.kv_cache_groups]
        self._given: Any = None
        sizes = facts.get("kernel_block_sizes") or [group.block_size for group in groups]
        for group, size in zip(kv_cache_config.kv_cache_groups, sizes, strict=True):
            layer = _Layer(size, facts.get("reorder_batch_threshold"))
            vllm_config.compilation_config.static_forward_context.update(dict.fromkeys(group.layer_names, layer))

    @ours
    def forward(self, input_ids: Any, positions: Any, **unused: Any) -> Any:
        metadata = get_forward_context().attn_metadata
        self._given = input_ids, positions, [metadata[layer] for layer in self._layers]
        places = torch.arange(len(input_ids), dtype=torch.float32).unsqueeze(1)
        return (places, [places]) if self.has_aux_hidden_states else places

    def compute_logits(self, hidden_states: Any) -> Any:
        return hidden_states

    def embed_input_ids(self, input_ids: Any) -> Any:
        raise NotImplementedError("the stand-in takes token ids")

    @property
    def has_run(self) -> bool:
        return self._given is not None

    def take_input(self, req_ids: list[str]) -> ModelInput:
        """What the last forward pass got, before the runner writes its buffers again."""
        given, self._given = self._given, None
        input_ids, positions, attention = given
        first, rows = attention[0][0], len(req_ids)
        starts, lengths = first.query_start_loc[: rows + 1].tolist(), first.seq_lens[:rows].tolist()
        slots, tables = [], []
        for (common, kernel_block_size), group in zip(attention, self._groups, strict=True):
            slots.append(common.slot_mapping[: starts[-1]].tolist())
            split, width = group.block_size // kernel_block_size, -(-max(lengths) // group.block_size)
            table = common.block_table_tensor.numpy()[:rows, : width * split : split]
            tables.append((table // split if split > 1 else table).tobytes())
        return ModelInput(list(req_ids), starts, lengths, input_ids.tolist(), positions.tolist(), slots, tables)
