"""One model runner stands for all ranks of a pipeline stage. This makes its config, and lists what it can't replay."""

import copy
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from vllm.config import CompilationMode, CUDAGraphMode

from vllm_trace.engine.interface import KvGroup
from vllm_trace.engine.prompts import EMBEDDING_WIDTH, ROPE_AXES
from vllm_trace.engine.standins.link import subclass_with
from vllm_trace.engine.state_groups import kind_of, state_spec
from vllm_trace.traces.scenario.schema import MAMBA_TYPES

_V1_DRAFTERS = ("ngram", "ngram_gpu", "draft_model", "eagle", "eagle3", "mtp", "dflash")
_MOST_GRAPHS = 8
_V2_WITH_STATES = "vllm.v1.worker.gpu.model_states.mamba_hybrid"

# None of these bears on which ids, positions and slots the model gets.
_TURNED_OFF: dict[str, dict[str, Any]] = {
    "": dict.fromkeys(["kv_transfer_config", "ec_transfer_config", "watermark_config"]),
    "parallel_config": {
        **dict.fromkeys(["tensor_parallel_size", "data_parallel_size", "world_size"], 1),
        **dict.fromkeys(["enable_eplb", "enable_dbo", "use_ubatching", "enable_batch_sharded_sampling"], False),
        "data_parallel_rank": 0,
    },
    "compilation_config": {"mode": CompilationMode.NONE, "cudagraph_mode": CUDAGraphMode.NONE},
    "cache_config": {"kv_sharing_fast_prefill": False, "calculate_kv_scales": False},
    "observability_config": {"cudagraph_metrics": False, "enable_layerwise_nvtx_tracing": False},
    "model_config": {
        **dict.fromkeys(["logits_processors", "multimodal_config", "masked_token_ids"]),
        **dict.fromkeys(["is_mm_prefix_lm", "is_multimodal_raw_input_only_model"], False),
        "mrope_num_dims": ROPE_AXES,
        **dict.fromkeys(["enable_trace_replay", "return_sampling_mask"], False),
        "uses_xdrope_dim": 0,
        "disable_cascade_attn": True,
        "dtype": torch.float32,
        "get_inputs_embeds_size": lambda self: EMBEDDING_WIDTH,
        "get_hidden_size": lambda self: 1,
    },
}


def unsupported_feature(config: Any, kv_cache_config: Any, groups: tuple[KvGroup, ...], runner: str) -> str | None:
    """What this engine does that the replayed worker could not follow."""
    specs, cache = list(map(state_spec, kv_cache_config.kv_cache_groups)), config.cache_config
    states = [it for it in specs if it is not None]
    mode = getattr(cache, "mamba_cache_mode", None) if cache.enable_prefix_caching else None
    model, parallel, drafter = config.model_config, config.parallel_config, config.speculative_config
    method = getattr(drafter, "method", None)
    context_parallel = parallel.decode_context_parallel_size * getattr(parallel, "prefill_context_parallel_size", 1)
    features = {
        "a KV cache with other layers than full attention, a sliding window and Mamba state": not all(
            it.positional or spec is not None for it, spec in zip(groups, specs, strict=True)
        ),
        "a model without attention": not any(it.positional for it in groups),
        "other recurrent layers than Mamba2 and gated delta nets": set(map(kind_of, states)).difference(MAMBA_TYPES),
        "quantized or replayed Mamba states": any(len(it.shapes) != 2 for it in states),
        f"prefix caching in the mamba_cache_mode {mode!r}": states and mode not in (None, "align", "all"),
        "drafts in the mamba_cache_mode 'all'": states and mode == "all" and drafter is not None,
        "Mamba state on this release's V2 runner": states and runner == "V2" and not find_spec(_V2_WITH_STATES),
        "context parallelism": context_parallel > 1,
        "a diffusion model": getattr(model, "is_diffusion", False),
        f"the drafter {method!r}": runner == "V1" and drafter is not None and method not in _V1_DRAFTERS,
        "adaptive verification of drafts": getattr(drafter, "enable_adaptive_verification", False),
    }
    return next((feature for feature, is_used in features.items() if is_used), None)


class Parts(NamedTuple):
    """The optional parts of a model runner that are replayed."""

    graphs: bool
    encoder: bool
    """With it go the positions of M-RoPE."""
    left_out: list[str]
    """Those that the engine uses and the replay does without, each with the reason."""


def parts_of(core: Any, *, is_restored: bool) -> Parts:
    compilation, has_encoder = core.vllm_config.compilation_config, core.scheduler.max_num_encoder_input_tokens > 0
    has_graphs = bool(compilation.cudagraph_mode and compilation.cudagraph_capture_sizes)
    # Piecewise graphs need a compiled model, and capturing a real server's many sizes would take too long.
    graphs = has_graphs and compilation.cudagraph_mode == CUDAGraphMode.FULL_DECODE_ONLY
    graphs = graphs and len(compilation.cudagraph_capture_sizes) <= _MOST_GRAPHS
    has_connector = getattr(core.scheduler, "ec_connector", None) is not None
    left_out = {
        f"CUDA graphs and their padding, unless they are for decodes alone and in at most {_MOST_GRAPHS} sizes": (
            has_graphs and not graphs
        ),
        "the encoder's cache and M-RoPE, since a checkpoint doesn't say what that cache holds": has_encoder
        and is_restored,
        "the encoder's cache and M-RoPE, since a connector fills that cache": has_encoder and has_connector,
    }
    encoder = has_encoder and not (is_restored or has_connector)
    return Parts(graphs, encoder, [part for part, is_so in left_out.items() if is_so])


def for_one_worker(config: Any, state_block_size: int | None, parts: Parts) -> Any:
    """A copy, so that the scheduler keeps the recorded config."""
    own = _with(config, _TURNED_OFF[""])
    for section, values in _TURNED_OFF.items():
        if section:
            vars(own)[section] = _with(getattr(config, section), values)
    if state_block_size:  # as a hybrid model's config would say
        vars(own)["cache_config"] = _with(own.cache_config, {"mamba_block_size": state_block_size})
        vars(own)["model_config"] = _with(own.model_config, {"is_hybrid": True})
    sees = dict.fromkeys(["is_multimodal_model", "supports_multimodal_inputs"], parts.encoder)
    vars(own)["model_config"] = _with(own.model_config, sees if parts.encoder else {**sees, "uses_mrope": False})
    if parts.graphs:
        own.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    vars(own.compilation_config)["static_forward_context"] = {}
    vars(own.compilation_config)["pass_config"] = _with(config.compilation_config.pass_config, {"enable_sp": False})
    return own


def _with(record: Any, values: dict[str, Any]) -> Any:
    """Fields, properties and methods alike."""
    changed = copy.copy(record)
    known = {name: value for name, value in values.items() if name in vars(record) or hasattr(type(record), name)}
    for name in known:
        vars(changed).pop(name, None)
    changed.__class__ = subclass_with(type(record), known)
    return changed
