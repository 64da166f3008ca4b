"""Find what is wrong with the InputBatch of the V2 runner's dummy run, which the drafter and sampler get too."""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from vllm_trace.engine.interface import AdapterMapping

_Fault = tuple[str, str]
"""A field, and what is wrong with it."""


class Asked(NamedTuple):
    num_tokens: int
    is_a_profile: bool
    """The worker sizes the KV cache by the memory that this run takes, so it must be the worst case."""


def faults_in(batch: Any, asked: Asked, config: Any) -> Iterator[_Fault]:
    starts = batch.query_start_loc.tolist()
    counts, rows = [end - start for start, end in pairwise(starts)], batch.num_reqs
    own = {
        "query_start_loc_np": starts,
        "idx_mapping_np": batch.idx_mapping.tolist(),
        "num_scheduled_tokens": counts[:rows],
        # It has no drafts, so each request has the logits of its last token.
        "logits_indices": [end - 1 for end in starts[1 : rows + 1]],
        "cu_num_logits": list(range(rows + 1)),
        "cu_num_logits_np": list(range(rows + 1)),
    }
    for name, right in own.items():
        if (found := getattr(batch, name).tolist()) != right:
            yield name, f"is {found}, where the rest of the batch says {right}"
    if len(counts) != batch.num_reqs_after_padding or starts[-1] != batch.num_tokens:
        yield "query_start_loc", f"is {starts}, for {batch.num_reqs_after_padding} rows and {batch.num_tokens} tokens"
    yield from _of_its_size(counts, asked, config)
    # MoE layers skip padding, and would then take less memory.
    can_choose = "is_padding" in inspect.signature(batch.make_dummy).parameters
    if can_choose and asked.is_a_profile in batch.is_padding.tolist():
        yield "is_padding", "is set in a profile run" if asked.is_a_profile else "is not set for each of its tokens"


def _of_its_size(counts: list[int], asked: Asked, config: Any) -> Iterator[_Fault]:
    longest, most_rows = config.model_config.max_model_len, config.scheduler_config.max_num_seqs
    if max(counts) > longest or len(counts) > most_rows:
        yield "rows", f"have {counts} tokens, with max_model_len {longest} and max_num_seqs {most_rows}"
    if config.speculative_config is None:  # a drafter's slots come out of the same budget
        least = min(asked.num_tokens, longest * most_rows)
        if sum(counts) < least or (asked.is_a_profile and len(counts) < min(least, most_rows)):
            yield "rows", f"have {counts} tokens, though {asked.num_tokens} were asked for"


def faults_in_the_adapters(mapping: AdapterMapping, batch: Any, asked: Asked, most: int) -> Iterator[_Fault]:
    """The mapping need not cover a graph's padding."""
    if not min(asked.num_tokens, batch.num_tokens) <= len(mapping.tokens) <= batch.num_tokens_after_padding:
        yield "LoRA mapping", f"has {len(mapping.tokens)} tokens, and the batch {batch.num_tokens}"
    if asked.is_a_profile and (used := len(set(mapping.tokens) - {0})) < min(most, batch.num_reqs):
        yield "LoRA mapping", f"has {used} adapters in a profile run, where a real batch can have {most}"
