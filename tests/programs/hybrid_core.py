"""Engines under the configs of real hybrid models, with the KV cache layouts that their layers would ask for."""

from bare_core import OwnExecutor, build, drain, step, submit  # isort: skip

import math
import sys

import torch
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

SHARED = {"max_position_embeddings": 8192, "vocab_size": 1000, "torch_dtype": "bfloat16", "num_key_value_heads": 2}
QWEN3_NEXT = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
NEMOTRON_H = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hidden_size": 4096,
    "num_hidden_layers": 8,
    "hybrid_override_pattern": "MMM*MMM*",
    "num_attention_heads": 32,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "chunk_size": 128,
}
MODELS = {"qwen3-next": (QWEN3_NEXT, "GDN_ATTN", 64), "nemotron-h": (NEMOTRON_H, "MAMBA2", 1)}
"""Each with its kind of layer, and the alignment at which that saves a state from inside a chunk."""


def executor_for(kind, alignment):
    class HybridExecutor(OwnExecutor):
        def _init_executor(self):
            """A block of attention is made as large as a state, as a worker would."""
            super()._init_executor()
            config, cache = self.vllm_config, self.cache_config
            model, _ = get_model_architecture(config.model_config)
            shapes = model.get_mamba_state_shape_from_config(config)
            dtypes = model.get_mamba_state_dtype_from_config(config)
            state_bytes = sum(math.prod(shape) * it.itemsize for shape, it in zip(shapes, dtypes, strict=True))
            heads = {"num_kv_heads": 1, "head_size": config.model_config.get_head_size(), "dtype": torch.bfloat16}
            cache.block_size = cache.mamba_block_size = 64 * math.ceil(state_bytes / (64 * 4 * heads["head_size"]))
            attention = kv.AttentionSpec(block_size=cache.block_size, **heads)
            state = kv.MambaSpec(
                block_size=cache.block_size,
                shapes=shapes,
                dtypes=dtypes,
                page_size_padded=attention.page_size_bytes,
                mamba_type=MambaAttentionBackendEnum[kind],
            )
            checkpoints = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": alignment}
            self.layers = {
                f"model.layers.{number}.mixer": MambaManager.layer_config(
                    state, enable_prefix_caching=True, **checkpoints
                )
                if (number + 1) % 4
                else FullAttentionManager.layer_config(attention)
                for number in range(config.model_config.hf_config.num_hidden_layers)
            }

        def collective_rpc(self, method, *args, **kwargs):
            if method == "get_kv_cache_layer_configs":
                return [self.layers] * 8
            return super().collective_rpc(method, *args, **kwargs)

    return HybridExecutor


for name in sys.argv[1:]:
    config, *layers = MODELS[name]
    core = build(SHARED | config, executor_for(*layers), enable_prefix_caching=True, max_num_batched_tokens=2048)
    document = [10 + it % 900 for it in range(2 * core.vllm_config.cache_config.block_size + 30)]
    submit(core, "first", document, 5)
    submit(core, "short", range(20, 30), 8)
    step(core, 3)
    submit(core, "crosses a block", document[: core.vllm_config.cache_config.block_size - 3][::-1], 8)
    drain(core)
    submit(core, "hit", [*document, 7], 3)
    drain(core)
