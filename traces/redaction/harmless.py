"""Redaction's allow-list: the strings and numbers that are harmless, by their field's name. All else is replaced."""

import re
from functools import lru_cache
from typing import Any

_WORD_NAME = re.compile(
    r"dtype|^(name|policy|speculative_token_tree|method|task|runner|runner_type|convert|convert_type|modality|mode"
    r"|kv_role|model_type|_backend|backend|architectures?|_architecture|quantization|attn_type|layer_types|device"
    r"|mamba_type|device_type|all2all_backend|distributed_executor_backend|data_parallel_backend"
    r"|\w*_(policy|algo|mode|layout|method|pooling_type))$"
)
_WORD = re.compile(r"[\w.+-]{0,48}|[\[\](), 0-9]*")
_FREE_FORM = re.compile(
    r"extra|_kwargs$|_args$|overrides?$|^override_|^additional_config$|^data$|label|^seed$|token_ids$|tag_id$"
    r"|runtime_env$|transfer_params$"
)
_MEASURE = re.compile(
    r"(^|_)(num|max|min|n|total)_"
    r"|(^|_)(sizes?|len|length|tokens|blocks|bytes|count|cnt|rank|index|idx|offset|stride|alignment|ratio|width|depth"
    r"|dim|dimensions|window|interval|threshold|budget|limit|boundary|start|end|unit|padded|replicas|layers|experts"
    r"|timeout|time|timestamp|ts|seconds|step|steps|seq|epoch|wave|stagger|uses|priority|watermark|logprobs)$"
    r"|_per_|_size_|_rank_|(block|group|lora_int)_id$|^(n|level|client|temperature|nnodes|sample_rate)$"
    r"|^(kv_cache_metrics_sample|prefill_hold_ttft_weight|mrope_position_delta|num_nans_in_logits|steps_before)$"
)
_MEASURES = re.compile(
    r"(^|_)(num|max|min)_|(^|_)(shapes?|sizes|ratios|section|budget|counts|endpoints|indices|blocks)$"
    r"|(block|group|layer)_ids|_per_(req|pos|step)|^(req_id_to_index|get_external_cache_hit_sources)$"
    r"|^completed_(jobs|store_events)$"
)
_LARGEST = 2**44


def is_word(name: str, text: str) -> bool:
    """Whether this is a setting whose values vLLM chooses from a list of its own, and looks like one of those."""
    return bool(_WORD_NAME.search(name) and _WORD.fullmatch(text))


def is_free_form(name: str) -> bool:
    """Whether a field holds whatever its user put there, or token ids, so that not even its shape is kept."""
    return bool(_FREE_FORM.search(name)) and name != "num_gpu_blocks_override"


@lru_cache(maxsize=4096)
def _names_a_measure(name: str, in_a_container: bool) -> bool:
    return (_MEASURES if in_a_container else _MEASURE).search(name.lower()) is not None


def is_measure(name: str, number: Any, *, in_a_container: bool = False) -> bool:
    """Whether a number is a size, a count, a place or a time. -1, 0 and 1 say no more than a switch does.

    Fewer names are trusted for the numbers in a container: `max_tokens` is a count, a list of `tokens` is text.
    """
    return number in (-1, 0, 1) or (abs(number) < _LARGEST and _names_a_measure(name, in_a_container))
