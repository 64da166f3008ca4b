"""Find the requests whose prompt or answer holds a text, whatever its case.

Decoding every request would take too long. So each token is decoded once, and Arrow joins and searches the pieces.
"""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vllm_trace.traces import limits
from vllm_trace.traces.activity.segment import Array, Segment
from vllm_trace.traces.activity.tokenizer import Tokenizer
from vllm_trace.traces.format.reader import Trace

_PART_OF_A_CHARACTER = "\ufffd"
_TOKENS_AT_ONCE = 2**22


class TextSearch:
    """Give it each segment of a `Run`, and then ask for `found`."""

    def __init__(self, trace: Trace, tokenizer: Tokenizer, wanted: str) -> None:
        self._trace, self._tokenizer, self._wanted = trace, tokenizer, wanted.lower()
        self._pieces = np.full(tokenizer.size + 1, b"", object)
        """The last is for ids that the tokenizer lacks."""
        self._is_decoded = np.arange(tokenizer.size + 1) == tokenizer.size
        self._table = pa.array(self._pieces, pa.large_binary())
        self._found: set[int] = set()
        self._open = np.zeros(0, int), np.zeros(0, int)
        """The tokens of the answers that go on, each with its request."""

    def __call__(self, segment: Segment, requests: Array, ended: list[int]) -> None:
        self._search_prompts(segment, requests[len(segment.ids) :])
        new = requests[segment.token_slots], segment.tokens
        owners, tokens = (np.concatenate(it) for it in zip(self._open, new, strict=True))
        is_over = np.isin(owners, ended)
        self._search_answers(owners[is_over], tokens[is_over])
        self._open = owners[~is_over], tokens[~is_over]

    def found(self) -> list[int]:
        self._search_answers(*self._open)
        return sorted(self._found - {-1})

    def _search_prompts(self, segment: Segment, requests: Array) -> None:
        """A prompt's beginning may be stored with an earlier one."""
        is_whole = segment.run_spans[:, 0] == segment.run_spans[:, 1]
        starts = np.append(segment.own_spans[:, 0], len(segment.own_tokens))
        self._search(np.where(is_whole, requests, -1), segment.own_tokens, starts)
        shared = np.flatnonzero(~is_whole & (segment.prompt_lengths <= limits.PROMPT_TOKENS))
        rounds = np.cumsum(segment.prompt_lengths[shared]) // _TOKENS_AT_ONCE
        for chosen in np.split(shared, np.flatnonzero(np.diff(rounds)) + 1) if len(shared) else ():
            prompts = [self._prompt(segment, it) for it in chosen]
            self._search(requests[chosen], np.concatenate(prompts), np.cumsum([0, *map(len, prompts)]))

    def _prompt(self, segment: Segment, submit: int) -> Array:
        runs = segment.runs[slice(*segment.run_spans[submit])].tolist()
        parts = [
            np.asarray(self._trace.prompts.tokens_of(number))[start : start + size] for number, start, size in runs
        ]
        return np.concatenate([*parts, segment.own_tokens[slice(*segment.own_spans[submit])]]).astype(int)

    def _search_answers(self, owners: Array, tokens: Array) -> None:
        near = owners - owners.min(initial=2**62)
        order = np.argsort(near.astype(np.min_scalar_type(near.max(initial=0))), kind="stable")  # a radix sort if small
        starts = np.flatnonzero(np.diff(owners[order], prepend=-2))
        self._search(owners[order[starts]], tokens[order], np.append(starts, len(tokens)))

    def _search(self, requests: Array, tokens: Array, starts: Array) -> None:
        """Request n has `tokens[starts[n] : starts[n + 1]]`."""
        known = np.where((tokens >= 0) & (tokens < self._tokenizer.size), tokens, self._tokenizer.size)
        pieces = self._decoded(known).take(known)
        _, ends, text = pieces.buffers()
        offsets = pa.py_buffer(np.frombuffer(ends, np.int64)[starts])
        texts = pa.Array.from_buffers(pa.large_binary(), len(requests), [None, offsets, text])
        self._found.update(requests[_holds(texts, self._wanted)].tolist())
        if not self._wanted.isascii():  # a character may be spread over several tokens
            unsure = np.flatnonzero(_holds(texts, _PART_OF_A_CHARACTER))
            whole = (self._tokenizer.text(tokens[starts[it] : starts[it + 1]].tolist()) for it in unsure)
            self._found.update(
                itertools.compress(requests[unsure].tolist(), (self._wanted in it.lower() for it in whole))
            )

    def _decoded(self, tokens: Array) -> pa.Array:
        if len(new := np.unique(tokens[~self._is_decoded[tokens]])):
            self._pieces[new] = [it.lower().encode() for it in self._tokenizer.pieces(new.tolist())]
            self._is_decoded[new], self._table = True, pa.array(self._pieces, pa.large_binary())
        return self._table


def _holds(texts: pa.Array, wanted: str) -> Array:
    return np.asarray(pc.match_substring(texts, wanted.encode(errors="replace")).to_numpy(zero_copy_only=False))
