"""Paged attention in plain torch.

Keys and values really go through the slots and block tables that the model runner computed, so a wrong
block shows as wrong text, as it does on a GPU. A layer's cache is [block, head, offset, key + value]:
the shape that newer releases impose, and that older ones let the backend choose.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, AttentionType


@dataclass(frozen=True)
class Span:
    """One request's part of a batch."""

    rows: slice
    block_ids: Any
    seq_len: int

    def visible(self, sliding_window: int | None) -> Any:
        """A [query, key] mask, or None when every key is visible."""
        query_len = self.rows.stop - self.rows.start
        if query_len == 1 and sliding_window is None:
            return None
        num_computed = self.seq_len - query_len
        mask = torch.ones(query_len, self.seq_len, dtype=torch.bool).tril_(num_computed)
        return mask if sliding_window is None else mask.triu_(num_computed - sliding_window + 1)


@dataclass(frozen=True)
class Batch:
    """The attention metadata of one step, which all layers share."""

    spans: list[Span]
    # Padding has a negative slot and is not among the rows to store.
    stored_rows: Any
    stored_blocks: Any
    stored_offsets: Any


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        common, block_size = common_attn_metadata, self.kv_cache_spec.block_size
        starts = common.query_start_loc.tolist()
        requests = zip(starts, starts[1:], common.seq_lens.tolist(), common.block_table_tensor, strict=False)
        spans = [
            Span(slice(start, stop), table[: -(-seq_len // block_size)], seq_len)
            for start, stop, seq_len, table in requests
            if stop > start
        ]
        rows = (common.slot_mapping[: common.num_actual_tokens] >= 0).nonzero().flatten()
        slots = common.slot_mapping[rows]
        return Batch(spans, rows, slots // block_size, slots % block_size)


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **variants: Any,
    ) -> None:
        wanted = {
            "ALiBi": alibi_slopes is not None,
            "a soft cap": bool(logits_soft_cap),
            "an encoder": attn_type != AttentionType.DECODER,
            "a shared KV cache": kv_sharing_target_layer_name is not None,
            **{name: value is not None for name, value in variants.items()},
        }
        if features := [feature for feature, is_wanted in wanted.items() if is_wanted]:
            raise ValueError(
                f"This model's attention uses {' and '.join(features)}, which vllm-trace's CPU device "
                "lacks. Serve a Llama-like model, or record on a GPU."
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: Batch | None,
        output: Any,
        **_output_scales: Any,
    ) -> Any:
        output.zero_()
        if (batch := attn_metadata) is None:  # A dummy run.
            return output
        # Store everything before reading anything: a request may hit a prefix computed in this very step.
        entries = torch.cat((key, value), dim=-1)
        kv_cache[batch.stored_blocks, :, batch.stored_offsets] = entries[batch.stored_rows]
        for span in batch.spans:
            context = kv_cache.transpose(1, 2).index_select(0, span.block_ids).flatten(0, 1)[: span.seq_len]
            keys, values = _heads_first(context).split(self.head_size, dim=-1)
            _heads_first(output[span.rows])[:] = torch.nn.functional.scaled_dot_product_attention(
                _heads_first(query[span.rows]),
                keys,
                values,
                attn_mask=span.visible(self.sliding_window),
                scale=self.scale,
                enable_gqa=True,
            )
        return output


def _heads_first(tokens: Any) -> Any:
    """View [token, head, channel] as [1, head, token, channel], which torch's fused kernel takes."""
    return tokens.transpose(0, 1).unsqueeze(0)


class TorchAttentionBackend(AttentionBackend):
    accept_output_buffer = True

    @staticmethod
    def get_name() -> str:
        """vLLM looks this up in its enum of backends, where CUSTOM is the place for a plugin's."""
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)
