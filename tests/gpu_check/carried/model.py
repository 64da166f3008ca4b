"""A small Llama with random weights, and a draft model that agrees with it only some of the time."""

import json

import torch
from safetensors.torch import save_file

VOCABULARY, HIDDEN = 512, 128
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "vocab_size": VOCABULARY,
    "torch_dtype": "float32",
}
_LAYER = "model.layers.0"
_MATRICES = {
    "model.embed_tokens": (VOCABULARY, HIDDEN),
    "lm_head": (VOCABULARY, HIDDEN),
    **{f"{_LAYER}.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
    **{f"{_LAYER}.self_attn.{name}_proj": (HIDDEN // 2, HIDDEN) for name in "kv"},
    **{f"{_LAYER}.mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")},
}
_NORMS = ("model.norm", f"{_LAYER}.input_layernorm", f"{_LAYER}.post_attention_layernorm")
_DRAFT_NOISE = 0.1


def write_models(target, draft):
    """vLLM's own dummy weights are so small that every request would get the same token at every position."""
    generator = torch.Generator().manual_seed(0)

    def matrices():
        return {name: torch.randn(shape, generator=generator) / HIDDEN**0.5 for name, shape in _MATRICES.items()}

    weights = matrices()
    _write(target, weights)
    _write(draft, {name: weights[name] + _DRAFT_NOISE * noise for name, noise in matrices().items()})


def _write(folder, matrices):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    weights = matrices | {name: torch.ones(HIDDEN) for name in _NORMS}
    save_file({f"{name}.weight": it for name, it in weights.items()}, folder / "model.safetensors")
