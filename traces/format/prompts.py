"""Store a prefix that prompts share only once in each window, the part of a trace from one checkpoint to the next.

A prompt is a row of runs, then tokens of its own. A run is three numbers: a segment, an offset into all that
segment's own prompt tokens laid end to end, and a length. Runs never reach back beyond the start of their window,
so dropping a window breaks no later one.
"""

import functools
import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterator
from typing import Any

from vllm_trace.traces import limits
from vllm_trace.traces.format.columns import as_python

_FINE_UNTIL, _FINE, _COARSE = 512, 32, 128
_MOST_CHUNKS = 1_000_000


def _chunks(length: int) -> Iterator[tuple[int, int]]:
    """Short prompts are matched finely. Long ones would make the index too large."""
    ends = itertools.chain(range(0, _FINE_UNTIL, _FINE), itertools.count(_FINE_UNTIL, _COARSE))
    return itertools.pairwise(itertools.takewhile(lambda end: end <= length, ends))


class PromptIndex:
    """Finds, while one window is written, the prefixes that are stored already."""

    def __init__(self) -> None:
        self._places: dict[bytes, int] = {}
        """By the digest of a prefix, where its last chunk lies: the segment, then 32 bits of offset."""
        self._next = 0

    def begin(self, segment: int) -> None:
        self._next = segment << 32
        if len(self._places) > _MOST_CHUNKS:
            self._places.clear()

    def split(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        tokens, digest, shared = array("q", prompt), hashlib.blake2b(digest_size=12), 0
        runs: list[int] = []
        for start, end in _chunks(len(prompt)):
            digest.update(tokens[start:end])
            own = self._next + start - shared
            place = self._places.setdefault(digest.digest(), own)
            if place != own:
                segment, offset, shared = place >> 32, place & 0xFFFFFFFF, end
                if runs and (runs[-3], runs[-2] + runs[-1]) == (segment, offset):
                    runs[-1] += end - start
                else:
                    runs += [segment, offset, end - start]
        self._next += len(prompt) - shared
        return runs, prompt[shared:]


class Prompts:
    """Rebuilds shared prefixes for a reader. `tokens_of` gives a segment's own prompt tokens as an Arrow array."""

    def __init__(self, tokens_of: Callable[[int], Any]) -> None:
        self.tokens_of = functools.lru_cache(16)(tokens_of)

    def join(self, runs: list[int]) -> list[int]:
        if len(runs) % 3 or min(runs) < 0 or sum(runs[2::3]) > limits.PROMPT_TOKENS:
            raise ValueError("a shared prompt is malformed, or longer than the limit")
        prompt: list[int] = []
        for segment, offset, length in zip(runs[::3], runs[1::3], runs[2::3], strict=True):
            tokens = self.tokens_of(segment)
            if offset + length > len(tokens):
                raise ValueError(f"a prompt's beginning was lost with segment {segment}")
            prompt += as_python(tokens[offset : offset + length], 0)
        return prompt
