"""NumPy versions of the V2 runner's Triton kernels for M-RoPE positions and prompt embeddings. See `arrays.py`."""

from typing import Any

import numpy as np

from vllm_trace.engine.prompts import UNREACHABLE
from vllm_trace.engine.worker.kernels.arrays import Launch, spans, spread, stands_for
from vllm_trace.engine.worker.order import addresses
from vllm_trace.engine.worker.order.log import Span


@stands_for("15c6dd7e48ac", prefix="mrope_")  # _prepare_mrope_positions_kernel
@stands_for("dfed9e86903d", "5bc863471ba9", prefix="")  # _prepare_rope_positions_kernel
def _rope_positions(k: Launch, *, prefix: str) -> None:
    starts, lengths = spans(k.query_start_loc_ptr, k.grid[0])
    rows, within = spread(lengths)
    places, states = starts[rows] + within, k.idx_mapping_ptr[rows].astype(np.int64)
    given = k.get("input_positions_ptr")
    indices = k.num_computed_tokens_ptr[states] + within if given is None else given[places]
    is_prefill = (indices - within if given is None else given[starts[rows]]) < k.prefill_lens_ptr[states]
    table, target = k.get(f"prefill_{prefix}positions_ptr"), k.get(f"{prefix}positions_ptr")
    by_request, by_axis = (k.get(f"prefill_{prefix}positions_stride{it}") for it in (0, 1))
    for axis in range(k.get("NUM_DIMS", 3)):
        positions = indices.astype(np.int64) + k.get(f"prefill_{prefix}delta_ptr")[states]
        positions[is_prefill] = table[(states * by_request + axis * by_axis + indices)[is_prefill]]
        target[axis * k.get(f"{prefix}positions_stride") + places] = positions


def _read(address: int, dtype: Any, count: int) -> Any:
    content = addresses.read(Span(address, address + count * np.dtype(dtype).itemsize))
    return None if content is None else np.frombuffer(content, dtype)


@stands_for("dce1ab3da849")  # _apply_prompt_embeds_kernel
def _prompt_embeddings(k: Launch) -> None:
    starts, lengths = spans(k.query_start_loc_ptr, k.grid[0])
    target, width = k.inputs_embeds_ptr, k.hidden_size
    for row, state in enumerate(k.idx_mapping_ptr[: k.grid[0]].tolist()):
        computed = int(k.num_computed_tokens_ptr[state])
        count = int(min(lengths[row], k.embeds_lens_ptr[state] - computed, k.grid[1] * k.TOKEN_BLOCK))
        if count <= 0:
            continue
        first, mask = int(k.embeds_ptrs_ptr[state]) + computed * width * target.itemsize, int(k.mask_ptrs_ptr[state])
        is_token = _read(mask + computed, np.int8, count) if mask else np.zeros(count)
        own = np.arange(count) if is_token is None else np.flatnonzero(is_token == 0)
        places = (starts[row] + own)[:, None] * k.inputs_embeds_stride + np.arange(width)
        if is_token is None or (rows := _read(first, target.dtype, count * width)) is None:
            target[places[:, :2]] = UNREACHABLE
        else:
            target[places] = rows.reshape(count, width)[own]
