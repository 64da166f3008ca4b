"""The model that a scenario runs on: a config file, a small tokenizer and a KV cache layout, but no weights."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm import ModelRegistry
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends import utils as attention_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

from vllm_trace.traces.scenario import EOS_TOKEN_ID, Model

_ARCHITECTURE = "StandInForCausalLM"
_SHAPE = {"num_kv_heads": 1, "head_size": 16, "dtype": torch.float32}


class StandInForCausalLM(torch.nn.Module):
    """Only its interface is ever looked at. Registering it spares vLLM a subprocess to inspect a real one."""

    supports_pp = supports_lora = True
    packed_modules_mapping: Any = None
    embedding_modules: Any = None

    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        raise NotImplementedError("a replay builds no model")

    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any = None) -> Any:
        raise NotImplementedError("a replay runs no model")

    embed_input_ids = compute_logits = make_empty_intermediate_tensors = forward


# vLLM names an EAGLE drafter's architecture after its target's.
for _prefix in ("", "Eagle", "Eagle3"):
    ModelRegistry.register_model(_prefix + _ARCHITECTURE, StandInForCausalLM)


def write_model(folder: Path, model: Model, max_model_len: int, *, tokenizer: bool) -> None:
    config = {
        "architectures": [_ARCHITECTURE],
        "model_type": "llama",
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "num_hidden_layers": 8,
        "max_position_embeddings": max_model_len,
        "vocab_size": model.vocab_size,
        "eos_token_id": EOS_TOKEN_ID,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        _write_tokenizer(folder, model.vocab_size)


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Three special tokens, every byte, and words like `w300` for the rest."""
    words = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"w{number}" for number in range(len(words), vocab_size)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"unk_token": words[0], "bos_token": words[1], "eos_token": words[EOS_TOKEN_ID]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def worker_answers(model: Model, config: Any) -> dict[str, Any]:
    """What a worker would report at start-up: one full-attention layer, and those that the scenario adds."""
    block_size, window = config.cache_config.block_size, model.sliding_window
    if hasattr(kv, "FullAttentionSpec"):
        spec = kv.FullAttentionSpec(block_size=block_size, **_SHAPE)
        layers = {"full": spec}
        if window:
            layers["window"] = kv.SlidingWindowSpec(block_size=block_size, sliding_window=window, **_SHAPE)
    else:
        spec = kv.AttentionSpec(block_size=block_size, **_SHAPE)
        layers = {"full": managers.FullAttentionManager.layer_config(spec)}
        if window:
            layers["window"] = managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    if model.mamba:
        layers["mamba"] = _mamba_layer(config, spec.page_size_bytes)
    layouts = [layout.name for layout in getattr(attention_utils, "KVCacheLayout", ())]
    layers = {f"layers.{number}.{name}": layer for number, (name, layer) in enumerate(layers.items())}
    return {
        "get_kv_cache_spec": layers,
        "get_kv_cache_layer_configs": layers,
        "get_supported_kv_cache_layouts": layouts,
        "extensible_kv_cache_unsupported_reason": "there is no device",
        "determine_available_memory": 2**40,
    }


def _mamba_layer(config: Any, page_size: int) -> Any:
    cache, drafter = config.cache_config, config.speculative_config
    state: dict[str, Any] = {"shapes": ((1,),), "dtypes": (torch.float32,), "page_size_padded": page_size}
    state["block_size"] = cache.block_size if cache.enable_prefix_caching else config.model_config.max_model_len
    spare = {"num_speculative_blocks": drafter.num_speculative_tokens if drafter else 0}
    if "mamba_cache_mode" in kv.MambaSpec.__dataclass_fields__:
        return kv.MambaSpec(**state, **spare, mamba_cache_mode=cache.mamba_cache_mode)
    caching = cache.enable_prefix_caching
    return managers.MambaManager.layer_config(kv.MambaSpec(**state), **spare, enable_prefix_caching=caching)
