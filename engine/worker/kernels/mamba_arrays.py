"""NumPy versions of the Triton kernels that count accepted drafts and copy Mamba states. See `arrays.py`."""

from collections.abc import Iterator

import numpy as np

from vllm_trace.engine.worker.kernels.arrays import Launch, stands_for


def _requests(k: Launch, count: int) -> Iterator[tuple[int, int]]:
    """Each row of the batch with its request's index, less those that are marked as gone."""
    indices = k.idx_mapping_ptr[:count].tolist() if k.get("idx_mapping_ptr") is not None else range(count)
    return ((row, index) for row, index in enumerate(indices) if index >= 0)


@stands_for("1d32e510d639")  # _scatter_num_accepted_kernel
def _scatter_num_accepted(k: Launch) -> None:
    for row, index in _requests(k, k.grid[0]):
        k.num_accepted_ptr[index] = max(k.num_sampled_ptr[row], 1)


@stands_for("73cebf72f92d")  # _fill_num_accepted_kernel
def _fill_num_accepted(k: Launch) -> None:
    k.num_accepted_ptr[[index for _, index in _requests(k, k.grid[0])]] = k.num_sampled


@stands_for("b5d085f20945", "15c2e1369d03")  # batch_memcpy_kernel
def _batch_memcpy(k: Launch) -> None:
    for source, target, size in zip(
        *(it[: k.grid[0]].tolist() for it in (k.src_ptrs, k.dst_ptrs, k.sizes)), strict=True
    ):
        k.bytes_at(target, size)[:] = k.bytes_at(source, size)


@stands_for("4ab2f78a7e9b")  # get_aligned_state_indices_multi_group_kernel
def _aligned_state_indices(k: Launch) -> None:
    rows, slots = np.arange(k.num_requests)[:, None], np.arange(k.NUM_STATE_SLOTS)
    first = np.maximum((k.seq_lens_ptr[rows * k.seq_lens_stride] - 1) // k.CACHE_BLOCK_SIZE, 0)
    places = rows * k.state_indices_stride_1 + slots * k.state_indices_stride_2
    for group in range(k.NUM_GROUPS):
        blocks = k.at(k.block_table_ptrs_ptr[group])[rows * k.block_table_stride_req + first + slots]
        k.state_indices_ptr[group * k.state_indices_stride_0 + places] = blocks


@stands_for("43e5331eb265", "61035ebdb0d2")  # preprocess_mamba_align_fused_kernel
def _preprocess(k: Launch) -> None:
    for row, index in _requests(k, k.num_reqs):
        before = k.src_col_ptr[index] = k.state_idx_ptr[index]
        k.src_off_ptr[index] = max(k.num_accepted_tokens_ptr[index] - 1, 0)
        end = k.num_computed_tokens_ptr[index] + k.query_start_loc_ptr[row + 1] - k.query_start_loc_ptr[row]
        after = k.state_idx_ptr[index] = (end - 1) // k.MAMBA_BLOCK_SIZE
        if 0 <= before != after:
            k.num_accepted_tokens_ptr[index] = 1


def _copy_a_state(k: Launch, state: int, table_row: int, source: int, target: int, bias: int) -> None:
    """Between two columns of a block table. A window is shifted by the bias; another state lies so many blocks on."""
    table = k.at(k.block_table_ptrs_ptr[k.state_group_indices_ptr[state]])[table_row * k.block_table_stride_req :]
    base, stride = int(k.state_base_addrs_ptr[state]), int(k.state_block_strides_ptr[state])
    width, item = int(k.state_conv_widths_ptr[state]), int(k.state_elem_sizes_ptr[state])
    start, to = (base + stride * int(table[it]) for it in (source + bias * (width == 0), target))
    size, offsets = item * int(k.state_inner_sizes_ptr[state]), [0]
    if width > 0:
        start, size = start + bias * size, max(width - bias, 0) * size
        if k.get("CONV_STATE_DIM_FIRST"):
            offsets = [row * int(k.state_dim_row_stride_ptr[state]) for row in range(k.state_dim_row_count_ptr[state])]
    for offset in offsets:
        k.bytes_at(to + offset, size)[:] = k.bytes_at(start + offset, size)


@stands_for("80838b980fa9", "82e9e743f552", "10d68a6e33e9", "a54b5c17c36e", "a702adedb8b8", tables_by_row=True)
@stands_for("7e3d68832ed3", "b16a5a2ac829", "75e1d8b2b98c")  # precopy_mamba_align_fused_kernel
def _precopy(k: Launch, *, tables_by_row: bool = False) -> None:
    assert not k.get("ZERO_TEMPORAL_TOKEN_BIAS"), "states that are replayed are not run"
    for row, index in _requests(k, k.num_reqs):
        source, target = int(k.src_col_ptr[index]), int(k.mamba_state_idx_ptr[index])
        for state in range(k.grid[1]) if 0 <= source != target else ():
            _copy_a_state(k, state, row if tables_by_row else index, source, target, int(k.token_bias_ptr[index]))


@stands_for("aa21cc08cea9", "3c451e70948f", tables_by_row=True, resets_in_place=True)
@stands_for("05895670f8a0", "d34cf0462482", "3b7e35a063e9", "062eb1cf4891", tables_by_row=True)
@stands_for("7477db1308fb", "91fa59548e74", "1f503498da67")  # postprocess_mamba_fused_kernel
def _postprocess(k: Launch, *, tables_by_row: bool = False, resets_in_place: bool = False) -> None:
    """Where the count is reset in place, the programs for a request's later states see the new one."""
    assert not k.get("SKIP_TEMPORAL_STATE_COPY"), "states that are replayed are not run"
    counts = k.num_accepted_tokens_ptr
    resets = counts if resets_in_place and k.get("HAS_IDX_MAPPING") else k.num_accepted_tokens_out_ptr
    for row, index in _requests(k, k.num_reqs):
        for state in range(k.grid[1]):
            accepted, source = int(counts[index]), int(k.mamba_state_idx_ptr[index])
            computed = int(k.num_computed_tokens_ptr[index])
            if k.get("PRECOMPUTED_NEW_COMPUTED"):
                undrafted = computed - accepted + 1
            else:
                undrafted = computed + int(k.num_scheduled_tokens_ptr[index] - k.num_draft_tokens_ptr[index])
            blocks = (undrafted + accepted - 1) // k.block_size
            if (bias := blocks * k.block_size - undrafted) < 0:
                break
            if source == blocks - 1 and not state:
                resets[index] = 1
            if source != blocks - 1 or bias:
                _copy_a_state(k, state, row if tables_by_row else index, source, blocks - 1, bias)
