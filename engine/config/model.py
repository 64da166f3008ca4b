"""The stand-in model: a config file, a small tokenizer and a KV cache layout, but no weights."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm import ModelRegistry
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends import utils as attention_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

from vllm_trace.engine.interface import MAMBA_SHAPES, Layer, Setup
from vllm_trace.traces.errors import NotInThisVllm
from vllm_trace.traces.scenario.rank_problems import MOST_RANKS
from vllm_trace.traces.scenario.schema import EOS_TOKEN_ID, GDN, REASONING_WORDS

_ARCHITECTURE = "StandInForCausalLM"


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
for _prefix in ("", "Eagle", "Eagle3", "DFlash"):
    ModelRegistry.register_model(_prefix + _ARCHITECTURE, StandInForCausalLM)


def write_model(folder: Path, setup: Setup, max_model_len: int) -> None:
    config = {
        "architectures": [_ARCHITECTURE],
        "model_type": "llama",
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "num_hidden_layers": 8,
        "max_position_embeddings": max_model_len,
        "vocab_size": setup.vocab_size,
        "eos_token_id": EOS_TOKEN_ID,
        "torch_dtype": "float32",
    }
    if setup.ranks > 1:
        config["num_local_experts"] = MOST_RANKS
    if setup.mrope:  # under the names of transformers 4 and 5
        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
        config |= {"rope_scaling": rope, "rope_parameters": rope}
    (folder / "config.json").write_text(json.dumps(config))
    if setup.tokenizer:
        _write_tokenizer(folder, setup.vocab_size, REASONING_WORDS if "reasoning_parser" in setup.settings else {})


def _write_tokenizer(folder: Path, vocab_size: int, markers: dict[int, str]) -> None:
    """Three special tokens, every byte, and words like `w300` for the rest."""
    words = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [markers.get(number, f"w{number}") for number in range(len(words), vocab_size)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"unk_token": words[0], "bos_token": words[1], "eos_token": words[EOS_TOKEN_ID]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def worker_answers(groups: Sequence[Layer], config: Any) -> dict[str, Any]:
    """What a worker would report at start-up: a layer for each KV cache group, all with pages of one size."""
    sizes = [it.block_size or config.cache_config.block_size for it in groups if it.kind != "mamba"]
    elements = 16 * math.lcm(*sizes)
    layers = {
        f"layers.{number}.{it.kind}": _mamba_layer(it, config, 8 * elements)
        if it.kind == "mamba"
        else _attention_layer(it, it.block_size or config.cache_config.block_size, elements)
        for number, it in enumerate(groups)
    }
    layouts = [layout.name for layout in getattr(attention_utils, "KVCacheLayout", ())]
    return {
        "get_kv_cache_spec": layers,
        "get_kv_cache_layer_configs": layers,
        "get_supported_kv_cache_layouts": layouts,
        "extensible_kv_cache_unsupported_reason": "there is no device",
        "determine_available_memory": 2**40,
    }


def _attention_layer(layer: Layer, block_size: int, elements: int) -> Any:
    shape = {"num_kv_heads": layer.heads, "head_size": elements // block_size}
    shape |= {"block_size": block_size, "dtype": torch.float32}
    window = {"sliding_window": layer.window} if layer.window else {}
    if not hasattr(managers.FullAttentionManager, "layer_config"):
        return (kv.SlidingWindowSpec if window else kv.FullAttentionSpec)(**shape, **window)
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    return manager.layer_config(kv.AttentionSpec(**shape), **window)


def _mamba_layer(layer: Layer, config: Any, page_size: int) -> Any:
    cache, drafter = config.cache_config, config.speculative_config
    state: dict[str, Any] = {"shapes": MAMBA_SHAPES, "dtypes": (torch.float32,) * 2, "page_size_padded": page_size}
    usual = cache.block_size if cache.enable_prefix_caching else config.model_config.max_model_len
    state["block_size"] = layer.block_size or usual
    spare = {"num_speculative_blocks": drafter.num_speculative_tokens if drafter else 0}
    if layer.mamba_type == GDN:
        usual_type = kv.MambaSpec.mamba_type
        state["mamba_type"] = "gdn_attention" if isinstance(usual_type, str) else type(usual_type)["GDN_ATTN"]
    if layer.checkpoint_alignment and cache.enable_prefix_caching:
        if not hasattr(getattr(managers.MambaManager, "Params", kv.MambaSpec), "prefill_checkpoint_alignment"):
            raise NotInThisVllm("it saves no Mamba state from inside a chunk")
        spare |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": layer.checkpoint_alignment}
    if not hasattr(managers.MambaManager, "layer_config"):
        return kv.MambaSpec(**state, **spare, mamba_cache_mode=cache.mamba_cache_mode)
    caching = cache.enable_prefix_caching
    return managers.MambaManager.layer_config(kv.MambaSpec(**state), **spare, enable_prefix_caching=caching)
