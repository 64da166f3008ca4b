"""NumPy versions of the Triton kernels that vLLM's samplers launch, on the terms of `arrays.py`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vllm_trace.engine.worker.kernels.arrays import Launch, spans, spread, stands_for


def _bits(words: Any, count: int) -> Any:
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")[:count].view(bool)


def apply_mask(logits: Any, words: Any) -> None:
    """Ban the tokens of one row whose bits are not set."""
    allowed = _bits(words, len(logits))
    logits[: len(allowed)][~allowed] = -np.inf


def _logits(k: Launch, row: int) -> Any:
    return k.logits_ptr[row * k.logits_stride :][: k.get("vocab_size", k.logits_stride)]


def _rows(k: Launch) -> Iterator[tuple[int, int, Any]]:
    """Each row of logits, after its number and the index of its request's state."""
    for row, state in enumerate(k.expanded_idx_mapping_ptr[: k.grid[0]].tolist()):
        yield row, state, _logits(k, row)


def _table(k: Launch, name: str, state: int, count: int | None = None) -> Any:
    """The start of a request's row in the table that two arguments describe."""
    return getattr(k, f"{name}_ptr")[state * getattr(k, f"{name}_stride") :][:count]


# The V1 rejection sampler.


@stands_for("dc97df0026e5", "2668a6799487")  # expand_kernel
def _expand(k: Launch) -> None:
    values = k.input_ptr[: k.grid[0]]
    counts = np.diff(k.cu_num_tokens_ptr[: k.grid[0]], prepend=0)
    k.output_ptr[: counts.sum()] = np.repeat(np.where(values == k.replace_from, k.replace_to, values), counts)


# The V2 runner's logits processors.


@stands_for("138682b076df", "ef52b126f48d")  # _apply_grammar_bitmask_kernel
def _grammar_masks(k: Launch) -> None:
    for number, row in enumerate(k.logits_indices_ptr[: k.grid[0]].tolist()):
        if stride := k.get("MASK_STRIDE"):
            request, position = divmod(row, stride)
            row = int(k.cu_num_logits_ptr[request]) + position
            if row >= k.cu_num_logits_ptr[request + 1]:
                continue
        apply_mask(_logits(k, row), _table(k, "bitmask", number, k.bitmask_stride))


@stands_for("1b7493b4f236", counts_the_next=False)  # _bias_kernel
@stands_for("b4287fb41f02", "be4c56bfc909", "a65235b69a87", "7e259e42d7bb", counts_the_next=True)
def _bias(k: Launch, *, counts_the_next: bool) -> None:
    for row, state, logits in _rows(k):
        if (count := k.num_allowed_token_ids_ptr[state]) > 0:
            allowed = _table(k, "allowed_token_ids", state, count)
            kept = logits[allowed]
            logits[:] = -np.inf
            logits[allowed] = kept
        if (count := k.num_logit_bias_ptr[state]) > 0:
            logits[_table(k, "bias_token_ids", state, count)] += _table(k, "bias", state, count)
        if (count := k.num_stop_token_ids_ptr[state]) > 0 and k.pos_ptr[row] + counts_the_next < k.min_lens_ptr[state]:
            stops = _table(k, "stop_token_ids", state, count)
            kept = logits[stops]
            logits[stops] = -np.inf
            if k.get("CHECK_ALL_MASKED_ROWS") and k.restore_when_all_masked_ptr[state] and logits.max() == -np.inf:
                logits[stops] = kept


@stands_for("7f2d11764695")  # _bincount_kernel
def _count_tokens(k: Launch) -> None:
    for state in k.expanded_idx_mapping_ptr[: k.grid[0]].tolist():
        tokens = _table(k, "all_token_ids", state, min(k.prefill_len_ptr[state], k.grid[1] * k.BLOCK_SIZE))
        prompt, output = np.split(tokens, [k.prompt_len_ptr[state]])
        np.bitwise_or.at(_table(k, "prompt_bin_mask", state), prompt // 32, np.int32(1) << prompt % 32)
        np.add.at(_table(k, "output_bin_counts", state), output, 1)


@stands_for("7550dde91878", "2a8da39a5bb2", "e3eb8f6ce918", "fd39aa8a86b9")  # _penalties_kernel
def _penalties(k: Launch) -> None:
    for row, state, logits in _rows(k):
        repetition = k.repetition_penalty_ptr[state]
        frequency, presence = k.frequency_penalty_ptr[state], k.presence_penalty_ptr[state]
        if repetition == 1 and not frequency and not presence:
            continue
        counts, depth = _table(k, "output_bin_counts", state, k.vocab_size).copy(), k.expanded_local_pos_ptr[row]
        drafts = k.token_ids_ptr[row - depth + 1 : row + 1][: k.get("MAX_SPEC_LEN")]
        np.add.at(counts, drafts[(drafts >= 0) & (drafts < k.vocab_size)], 1)
        in_prompt = _bits(_table(k, "prompt_bin_mask", state, -(-k.vocab_size // 32)), k.vocab_size)
        seen = np.flatnonzero(in_prompt | (counts != 0))
        own, counts = logits[seen], counts[seen].astype(np.float32)
        own *= np.where(in_prompt[seen] | (counts > 0), np.where(own > 0, 1 / repetition, repetition), 1)
        logits[seen] = own - frequency * counts - presence * (counts > 0)


@stands_for("a217228e2403", "3c0cdcf53a85", skips_the_last_token=False)  # _bad_words_kernel
@stands_for("af1265c86bff", skips_the_last_token=True)
def _bad_words(k: Launch, *, skips_the_last_token: bool) -> None:
    for row, state, logits in _rows(k):
        depth = k.expanded_local_pos_ptr[row]
        output = _table(k, "all_token_ids", state, k.total_len_ptr[state])[k.prompt_len_ptr[state] :].tolist()
        output += k.input_ids_ptr[row - depth + skips_the_last_token :][:depth].tolist()
        offsets, tokens = _table(k, "bad_word_offsets", state), _table(k, "bad_word_token_ids", state)
        for number in range(min(k.num_bad_words_ptr[state], k.grid[1])):
            before = tokens[offsets[number] : offsets[number + 1]].tolist()[:-1]
            if len(before) <= len(output) and output[len(output) - len(before) :] == before:
                logits[tokens[offsets[number + 1] - 1]] = -np.inf


@stands_for("3ebe850e5ab5", "88dfbee4e98e")  # _temperature_kernel
def _temperature(k: Launch) -> None:
    for _, state, logits in _rows(k):
        if (temperature := k.temperature_ptr[state]) not in (0, 1):
            logits[: k.grid[1] * k.BLOCK_SIZE] /= temperature


@stands_for("a00c2e2b172e", "d4457aada09e")  # _min_p_kernel
def _min_p(k: Launch) -> None:
    for _, state, logits in _rows(k):
        if min_p := k.min_p_ptr[state]:
            logits[logits < logits.max() + np.log(min_p)] = -np.inf


# Its drafts and logprobs.


@stands_for("51d18b47b48c")  # _gather_draft_sampled_kernel
def _gather_drafts(k: Launch) -> None:
    count = min(k.num_logits, k.grid[0] * k.BLOCK_SIZE)
    places, depths = k.logits_indices_ptr[:count], k.expanded_local_pos_ptr[:count]
    positions = k.pos_ptr[:count] = k.positions_ptr[places]
    pads = (depths > 0) & (positions - depths < k.prefill_len_ptr[k.expanded_idx_mapping_ptr[:count]])
    k.draft_sampled_ptr[:count] = np.where(pads, -1, k.input_ids_ptr[places])


@stands_for("b0469ffe73e7")  # _flatten_sampled_kernel
def _flatten_sampled(k: Launch) -> None:
    rows, within = spread(k.num_sampled_ptr[: k.grid[0]])
    k.flat_sampled_ptr[k.cu_num_logits_ptr[rows] + within] = k.sampled_ptr[rows * k.sampled_stride + within]


@stands_for("79d8ec3e3d2e", "62df46143ca2", "4d92b685e377")  # _topk_log_softmax_kernel
def _log_softmax(k: Launch) -> None:
    for row in range(k.grid[0]):
        logits = _logits(k, row)
        with np.errstate(invalid="ignore"):  # every token may be banned
            shifted = logits - logits.max()
        ids = k.topk_ids_ptr[row * k.get("topk_ids_stride", k.topk) :][: k.topk]
        k.output_ptr[row * k.topk :][: k.topk] = shifted[ids] - np.log(np.exp(shifted).sum())


@stands_for("741517186891", "21179d402490")  # _ranks_kernel
def _ranks(k: Launch) -> None:
    for row, token in enumerate(k.token_ids_ptr[: k.grid[0]].tolist()):
        logits = _logits(k, row)
        beyond = -k.vocab_size % k.BLOCK_SIZE if logits[token] == -np.inf else 0
        k.output_ptr[row] = np.count_nonzero(logits >= logits[token]) + beyond


@stands_for("2137b1451e4b", "0024f9954042")  # _fill_logprob_token_ids_kernel
def _logprob_token_ids(k: Launch) -> None:
    for row, state in enumerate(k.expanded_idx_mapping_ptr[: k.grid[0]].tolist()):
        count = k.num_per_req_token_ids_ptr[state]
        own = _table(k, "per_req_token_ids", state, count) if count > 0 else _table(k, "topk_indices", row, k.NUM_TOPK)
        ids = [k.sampled_token_ids_ptr[row], *own[: k.PADDED_COLS]]
        _table(k, "out_token_ids", row, len(ids))[:] = ids
        _table(k, "out_valid_mask", row, len(ids))[:] = True


@stands_for("13fa17193765")  # _prompt_logprobs_token_ids_kernel
def _next_prompt_tokens(k: Launch) -> None:
    starts, lengths = spans(k.query_start_loc_ptr, k.grid[0])
    rows, within = spread(lengths)
    states = k.idx_mapping_ptr[rows].astype(np.int64)
    places = states * k.all_token_ids_stride + k.num_computed_tokens_ptr[states] + 1 + within
    # At max_model_len the kernel reads one token past the table. Nothing uses that.
    k.prompt_logprobs_token_ids_ptr[starts[rows] + within] = k.all_token_ids_ptr.take(places, mode="clip")
