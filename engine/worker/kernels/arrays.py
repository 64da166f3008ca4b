"""NumPy versions of the Triton kernels that do a model runner's bookkeeping, so that a replay needs no Triton.

Each stands for a few exact sources, named by their digests (`Kernel.digest`), and is used for no other.
tests/replay/test_kernels.py proves each equal to the interpreted kernel, launch by launch.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

_LOWEST = 4096
"""No tensor has a lower address."""


class Launch:
    """A kernel's arguments by name. A tensor is the flat memory from its first element on, as a pointer is."""

    def __init__(self, grid: tuple[int, ...], named: dict[str, Any], tables: list[Any]) -> None:
        self.__dict__ = own = dict(named)
        for name in tensors_among(named):
            own[name] = _memory(named[name])
        self.grid, self._tables = grid, tables

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def get(self, name: str, default: Any = None) -> Any:
        """An argument that only some of a kernel's sources have."""
        return self.__dict__.get(name, default)

    def at(self, address: Any) -> Any:
        address = int(address)
        for table in self._tables:
            if table.data_ptr() == address:
                return _memory(table)
        raise IndexError("it reaches an address at which none of the engine's tensors begins")

    def bytes_at(self, address: int, size: int) -> Any:
        for table in self._tables:
            if 0 <= (offset := address - table.data_ptr()) <= table.nbytes - size:
                return _memory(table).view(np.uint8)[offset : offset + size]
        raise IndexError(f"it reaches {size} bytes that are in none of the engine's tensors")


def tensors_among(named: dict[str, Any]) -> list[str]:
    """Their names. `isinstance` is slow to say that a number is no tensor."""
    return [name for name, it in named.items() if type(it) is not int and isinstance(it, Tensor)]


def _memory(tensor: Any) -> Any:
    """The array doesn't keep the tensor alive. That makes it several times quicker to get than `Tensor.numpy`."""
    address, known = tensor.data_ptr(), tensor.__dict__.get("flat_memory")
    if known is None or known[0] != address:  # most arguments are the same tensors in each step
        storage, (whole, item) = tensor.untyped_storage(), _address_space(tensor.dtype)
        first, misaligned = divmod(storage.data_ptr() - _LOWEST, item)
        assert not misaligned
        known = tensor.flat_memory = address, whole[first + tensor.storage_offset() : first + storage.nbytes() // item]
    return known[1]


@functools.cache
def _address_space(dtype: Any) -> tuple[Any, int]:
    """All memory as one array of that type, and the size of an element."""
    own = torch.empty(0, dtype=dtype).numpy().dtype
    return np.frombuffer((ctypes.c_char * 2**60).from_address(_LOWEST), own), own.itemsize


VERSIONS: dict[str, Callable[[Launch], None]] = {}


def stands_for(*digests: str, **traits: object) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        VERSIONS.update(dict.fromkeys(digests, functools.partial(function, **traits)))
        return function

    return register


def spread(counts: Any) -> tuple[Any, Any]:
    """For rows of these lengths, each element's row and its index in the row."""
    counts = np.maximum(counts, 0)
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def places_in(starts: Any, count: int) -> tuple[Any, Any, Any]:
    """For the elements of the first rows in a list of cumulative counts: `spread`, and each element's place."""
    bounds = starts[: count + 1].tolist()
    if bounds == list(range(count + 1)):  # a batch of decodes, whose elements are its rows
        return slice(count), 0, slice(count)
    firsts, lengths = spans(starts, count)
    rows, within = spread(lengths)
    return rows, within, firsts[rows] + within


def spans(starts: Any, count: int) -> tuple[Any, Any]:
    """The starts and lengths in a list of cumulative counts."""
    return starts[:count], starts[1 : count + 1] - starts[:count]


# The V1 runner and its drafters.


@stands_for("87bee1f90cc1")  # eagle_prepare_next_token_padded_kernel
def _next_token_padded(k: Launch) -> None:
    rows = np.arange(min(k.grid[0], k.num_reqs))
    columns = np.arange(k.num_sampled_tokens_per_req)
    tokens = k.sampled_token_ids_ptr[rows[:, None] * k.stride_sampled_token_ids + columns]
    valid = (tokens != -1) & (tokens < k.vocab_size) & ~k.discard_request_mask_ptr[rows, None]
    last = tokens[rows, np.where(valid, columns, 0).max(axis=1)]
    k.next_token_ids_ptr[rows] = np.where(valid.any(axis=1), last, k.backup_next_token_ids_ptr[rows])
    k.valid_sampled_tokens_count_ptr[rows] = valid.sum(axis=1)


@stands_for("03dc6ba3dcb0", "d0810444cd6e")  # eagle_prepare_inputs_padded_kernel
def _drafter_inputs_padded(k: Launch) -> None:
    count = min(k.grid[0], k.num_reqs)
    drafts = np.diff(k.cu_num_draft_tokens_ptr[:count], prepend=0)
    rejected = np.where(drafts > 0, drafts + 1 - k.valid_sampled_tokens_count_ptr[:count], 0)
    k.token_indices_to_sample_ptr[:count] = k.query_start_loc_gpu_ptr[1 : count + 1] - 1 - rejected
    k.num_rejected_tokens_gpu_ptr[:count] = rejected


@stands_for("85316ae92ab8", "ce94b4307942", "6ada694cc85f", "15fafdb19e77")  # _compute_slot_mapping_kernel
def _slot_mapping(k: Launch) -> None:
    assert k.TOTAL_CP_WORLD_SIZE == 1
    starts, lengths = spans(k.query_start_loc_ptr, k.grid[0] - 1)
    rows, within = spread(lengths)
    places = starts[rows] + within
    size = k.get("block_size") or k.KV_CACHE_BLOCK_SIZE
    assert k.get("KV_CACHE_BLOCK_SIZE", size) == size * k.get("BLOCKS_PER_KV_BLOCK", 1)
    index, offset = np.divmod(k.positions_ptr[places], size)
    blocks = k.block_table_ptr[rows * k.block_table_stride + index].astype(np.int64)
    k.slot_mapping_ptr[places] = blocks * size + offset
    k.slot_mapping_ptr[k.num_tokens : k.max_num_tokens] = k.PAD_ID


# The V2 runner.


@stands_for("065caf68e6b7", "3698569a5f80", "847300874706", "7579789770cc")  # _apply_write_kernel
def _apply_writes(k: Launch) -> None:
    start = 0
    for write, end in enumerate(k.write_cu_lens_ptr[: k.grid[0]].tolist()):
        target, stride = k.output_ptr, k.output_stride
        if k.get("MULTI_GROUP"):
            group = k.write_group_ids_ptr[write]
            target, stride = k.at(target[group]), int(stride[group])
        first = int(k.write_indices_ptr[write]) * stride + int(k.write_starts_ptr[write])
        length = min(end - start, k.grid[1] * k.BLOCK_SIZE) if len(k.grid) > 1 else end - start
        target[first : first + length] = k.write_contents_ptr[start : start + length]
        start = end


@stands_for("27aff017b923", "0afba0f1c070")  # _prepare_prefill_inputs_kernel
def _prefill_inputs(k: Launch) -> None:
    states = k.idx_mapping_ptr[: k.grid[0]]
    starts, lengths = spans(k.query_start_loc_ptr, k.grid[0])
    computed, prefill = k.num_computed_tokens_ptr[states], k.prefill_lens_ptr[states]
    for row in np.flatnonzero(computed < prefill).tolist():
        state, start, length = int(states[row]), int(starts[row]), int(lengths[row])
        tokens = k.all_token_ids_ptr[state * k.all_token_ids_stride :]
        end = int(computed[row]) + length
        k.input_ids_ptr[start : start + length] = tokens[end - length : end]
        if k.get("num_lookahead") is None and end < prefill[row]:
            k.next_prefill_tokens_ptr[state] = tokens[end]
        for ahead in range(k.get("num_lookahead", 0)):
            token = tokens[end + ahead] if end + ahead < prefill[row] else 0
            k.next_prefill_tokens_ptr[ahead * k.next_prefill_tokens_stride + state] = token


@stands_for("930d45316455")  # _prepare_pos_seq_lens_kernel
def _positions_and_lengths(k: Launch) -> None:
    count = k.grid[0] - 1
    computed = k.num_computed_tokens_ptr[k.idx_mapping_ptr[:count]]
    k.seq_lens_ptr[:count] = computed + spans(k.query_start_loc_ptr, count)[1]
    k.seq_lens_ptr[count : k.max_num_reqs] = 0
    rows, within, places = places_in(k.query_start_loc_ptr, count)
    k.pos_ptr[places] = computed[rows] + within


@stands_for("97a4ed3acb64", "d13ee2a38c11", spares_the_prompt=False)  # _combine_sampled_and_draft_tokens_kernel
@stands_for("757d13562755", spares_the_prompt=True)
def _sampled_and_drafts(k: Launch, *, spares_the_prompt: bool) -> None:
    count = k.grid[0]
    states, ends, lengths = k.idx_mapping_ptr[:count], k.query_start_loc_ptr[1 : count + 1], k.seq_lens_ptr[:count]
    prefill, num_sampled = k.prefill_len_ptr[states], k.get("NUM_NEW_SAMPLED_TOKENS", 1)
    if num_sampled == 1 <= k.BLOCK_SIZE and k.cu_num_logits_ptr[: count + 1].tolist() == list(range(count + 1)):
        decoding, last = lengths > prefill, ends - 1  # there are no drafts
        k.logits_indices_ptr[:count] = last
        k.input_ids_ptr[last[decoding]] = k.last_sampled_tokens_ptr[states[decoding]]
        return
    first_logits, logits = spans(k.cu_num_logits_ptr, count)
    rows, within = spread(np.minimum(logits, k.BLOCK_SIZE))
    k.logits_indices_ptr[first_logits[rows] + within] = (ends - logits)[rows] + within
    decoding, drafts = lengths > prefill, logits - num_sampled
    if num_sampled > 0:
        sampled = decoding & (lengths - logits >= prefill) if spares_the_prompt else decoding
        k.input_ids_ptr[(ends - logits)[sampled]] = k.last_sampled_tokens_ptr[states[sampled]]
    rows, within = spread(np.minimum(drafts, k.BLOCK_SIZE) * decoding)
    k.input_ids_ptr[(ends - drafts)[rows] + within] = k.draft_tokens_ptr[states[rows] * k.draft_tokens_stride + within]


@stands_for("72eebc8ca45e")  # _expand_idx_mapping_kernel
def _expand_rows(k: Launch) -> None:
    starts, lengths = spans(k.cu_num_logits_ptr, k.grid[0])
    rows, within = spread(np.minimum(lengths, k.BLOCK_SIZE))
    k.expanded_idx_mapping_ptr[starts[rows] + within] = k.idx_mapping_ptr[rows]
    k.expanded_local_pos_ptr[starts[rows] + within] = within


@stands_for("4485c9502fac", "7cb67b70ab45", "ef2af4422129", "65709e80fd75")  # _gather_block_tables_kernel
def _gather_block_tables(k: Launch) -> None:
    states = k.batch_idx_to_req_idx[: min(k.get("num_reqs", k.grid[1]), k.grid[1])]
    for group in range(k.grid[0]):
        stride = int(k.block_table_strides[group])
        source = k.at(k.src_block_table_ptrs[group]).reshape(-1, stride)
        target = k.at(k.dst_block_table_ptrs[group]).reshape(-1, stride)
        counts = k.num_blocks_ptr[group * k.num_blocks_stride + states]
        columns = np.arange(max(lengths := counts.tolist(), default=0))
        blocks = source[states, : len(columns)]
        if k.get("MASK_SLIDING_WINDOW") and (reach := k.sliding_window_reach_ptr[group]) > 0:
            behind = np.maximum(k.num_computed_tokens_ptr[states] - reach, 0) // k.block_sizes_ptr[group]
            blocks[columns < behind[:, None]] = 0
        is_filled = min(lengths, default=0) == len(columns) or columns < counts[:, None]
        np.copyto(target[: len(states), : len(columns)], blocks, where=is_filled)
        target[len(states) : k.grid[1]] = 0


# _compute_slot_mappings_kernel
@stands_for("47c90e014bf3", "a4b6fa58c1ab", "44f8d082fb28", "a06248b14fcd", "4164e3914758")
def _slot_mappings(k: Launch) -> None:
    assert k.CP_SIZE == 1
    count = k.grid[1] - 1
    rows, _, places = places_in(k.query_start_loc, count)
    states, positions = k.idx_mapping[rows], k.pos[places]
    sizes, enabled = k.get("kernel_block_sizes", k.block_sizes), k.get("slot_mapping_enabled", [True] * k.grid[0])
    for group in range(k.grid[0]):
        slots, size = k.slot_mappings_ptr[group * k.slot_mappings_stride :], int(sizes[group])
        slots[k.get("num_tokens", k.query_start_loc[count]) : k.max_num_tokens] = slots[places] = k.PAD_ID
        if enabled[group]:
            table, first = k.at(k.block_table_ptrs[group]), states * int(k.block_table_strides[group])
            real = slice(None) if min(states.tolist(), default=0) >= 0 else states >= 0
            index, offset = np.divmod(positions[real], size)
            own = slots[places]
            own[real] = table[first[real] + index] * size + offset
            slots[places] = own


@stands_for("7705ef4522bf", "56279d232624")  # _get_num_sampled_and_rejected_kernel
def _sampled_and_rejected(k: Launch) -> None:
    count = k.grid[0]
    if k.get("IS_SINGLE_TOKEN"):
        k.num_sampled_ptr[:count] = 1
    past_prefill = k.seq_lens_ptr[:count] >= k.prefill_len_ptr[k.idx_mapping_ptr[:count]]
    sampled = k.num_sampled_ptr[:count]
    sampled *= past_prefill
    k.num_rejected_ptr[:count] = (spans(k.cu_num_logits_ptr, count)[1] - sampled) * past_prefill


@stands_for("765df4d6d117", "1b057160b651", "39d5f0f51be4", "20c033236810")  # _post_update_kernel
def _post_update(k: Launch) -> None:
    (live,) = (k.idx_mapping_ptr[: k.grid[0]] >= 0).nonzero()
    states, counts = k.idx_mapping_ptr[live], k.num_sampled_ptr[live]
    if k.get("draft_tokens_ptr") is not None:
        width, columns = k.num_draft_tokens, np.arange(k.num_draft_tokens)
        k.draft_tokens_out_ptr[states[:, None] * width + columns] = k.draft_tokens_ptr[live[:, None] * width + columns]
    if counts.tolist().count(1) == len(counts):  # a batch of decodes
        tokens = k.last_sampled_tokens_ptr[states] = k.sampled_tokens_ptr[live * k.sampled_tokens_stride]
        totals = k.total_len_ptr[states]
        k.all_token_ids_ptr[states * k.all_token_ids_stride + totals], k.total_len_ptr[states] = tokens, totals + 1
        if k.output_bin_counts_ptr is not None:
            k.output_bin_counts_ptr[states * k.output_bin_counts_stride + tokens] += 1
    else:
        rows, within = spread(counts)
        tokens = k.sampled_tokens_ptr[live[rows] * k.sampled_tokens_stride + within]
        k.all_token_ids_ptr[(states * k.all_token_ids_stride + k.total_len_ptr[states])[rows] + within] = tokens
        if k.output_bin_counts_ptr is not None:
            np.add.at(k.output_bin_counts_ptr, states[rows] * k.output_bin_counts_stride + tokens, 1)
        k.last_sampled_tokens_ptr[states[counts > 0]] = tokens[within == counts[rows] - 1]
        k.total_len_ptr[states] += np.maximum(counts, 0)
    lengths = 0 if k.query_start_loc_ptr is None else spans(k.query_start_loc_ptr, k.grid[0])[1][live]
    k.num_computed_tokens_ptr[states] += lengths - k.num_rejected_ptr[live]


@stands_for("e61e2b7364d9", "b42560701a0d")  # _post_update_num_computed_tokens_kernel
def _count_computed(k: Launch) -> None:
    k.num_computed_tokens_ptr[k.idx_mapping_ptr[: k.grid[0]]] += spans(k.query_start_loc_ptr, k.grid[0])[1]
