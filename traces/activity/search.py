"""Find the requests whose prompt or answer holds a text, whatever its case.

Decoding every request would take too long. So each token of the vocabulary is decoded once, to its *piece*. The text
lies within one piece, or in a *chain* of neighbours: each but the last ends with the text's beginning or lies inside
it, and each but the first begins with its end or lies inside it. Token ids show the chains, and only those are joined
and searched. A piece with part of a character may be any of this, so a chain that has one is decoded as a whole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vllm_trace.traces import events as ev
from vllm_trace.traces import limits
from vllm_trace.traces.activity.segment import Array, Segment, joined, stretches
from vllm_trace.traces.activity.tokenizer import Tokenizer
from vllm_trace.traces.format.reader import Trace

_PART_OF_A_CHARACTER = "\ufffd"
_TOKENS_AT_ONCE = 2**22
_LEADS, _FOLLOWS, _HOLDS, _IS_PARTIAL = 1, 2, 4, 8
"""What a piece may be in a chain, and whether it holds the whole text or part of a character."""


class _Excerpts(NamedTuple):
    """What counts of some stretches of tokens: their chains, and the two ends, where one may meet another stretch."""

    owner: Array
    token: Array
    is_next: Array
    """Nothing was left out before it."""


class _Taken(NamedTuple):
    found: Array
    """Slots."""
    answers: _Excerpts
    """By slot. An answer may go on in the next segment."""


class TextSearch:
    """A `Question` for a `Run`, whose `answers` then go to `found`."""

    columns: tuple[str, ...] = ("token_ids", "num_token_ids", "prompt_token_ids", "shared_prompt")

    def __init__(self, trace: Trace, tokenizer: Tokenizer, wanted: str) -> None:
        self._trace, self._tokenizer, self._wanted = trace, tokenizer, wanted.lower()
        pieces = [*map(str.lower, tokenizer.pieces()), ""]  # the last for ids that it lacks
        self._pieces = pa.array(pieces, pa.large_string())
        self._roles = _roles(self._pieces, self._wanted)

    def take(self, segment: Segment) -> _Taken:
        slots, column = segment.delivered().slots, segment.lists("token_ids")
        tokens = column.values.to_numpy()[column.are_in(segment.rows(ev.Output))]
        if len(tokens) != len(slots):
            raise ValueError("an event's tokens don't add up")
        order = slots.astype(np.min_scalar_type(segment.num_slots)).argsort(kind="stable")  # a radix sort if small
        found, answers = self._excerpts(tokens.take(order), np.bincount(slots, minlength=segment.num_slots))
        return _Taken(np.concatenate([found, len(segment.ids) + self._in_prompts(segment)]), answers)

    def found(self, parts: Sequence[tuple[_Taken, Array]]) -> list[int]:
        answers: _Excerpts = joined([it.answers._replace(owner=numbers[it.answers.owner]) for it, numbers in parts])
        order = answers.owner.argsort(kind="stable")
        found = [numbers[it.found] for it, numbers in parts] + [self._search(_Excerpts(*(it[order] for it in answers)))]
        return sorted(set(np.concatenate(found).tolist()) - {-1})

    def _in_prompts(self, segment: Segment) -> Array:
        """The submits whose prompt holds the text."""
        lengths = segment.prompt_lengths
        if segment.lists("shared_prompt").values.to_numpy().min(initial=0) < 0:
            raise ValueError("a shared prompt is malformed")
        submits = (lengths <= limits.PROMPT_TOKENS).nonzero()[0]
        rounds = np.split(submits, np.diff(lengths[submits].cumsum() // _TOKENS_AT_ONCE).nonzero()[0] + 1)
        return np.concatenate([it[self._in_these_prompts(segment, segment.submit_rows[it])] for it in rounds])

    def _in_these_prompts(self, segment: Segment, rows: Array) -> Array:
        """A prompt is some runs of earlier prompts, and then its own tokens. A run that many share is read once."""
        own, shared = segment.lists("prompt_token_ids"), segment.lists("shared_prompt")
        counts, known = shared.lengths[rows], dict[tuple[int, ...], int]()
        runs = shared.values.to_numpy()[stretches(shared.offsets[rows], counts)].reshape(-1, 3).tolist()
        of_runs = np.array([known.setdefault(it, len(known)) for it in map(tuple, runs)], int)
        tokens = [self._run_of_tokens(*it) for it in known]
        lengths = np.concatenate([np.array(list(map(len, tokens)), int), own.lengths[rows]])
        every = own.values.to_numpy()
        tokens.append(every if own.lengths[rows].sum() == len(every) else every[own.are_in(rows)])
        found, excerpts = self._excerpts(np.concatenate(tokens), lengths)

        prompt = np.arange(len(rows)).repeat(counts // 3 + 1)
        stretch = np.insert(of_runs, (counts // 3).cumsum(), len(known) + np.arange(len(rows)))
        bounds = excerpts.owner.searchsorted(np.arange(len(lengths) + 1))
        places = stretches(bounds[stretch], sizes := np.diff(bounds)[stretch])
        chains = _Excerpts(prompt.repeat(sizes), excerpts.token[places], excerpts.is_next[places])
        return np.concatenate([prompt[np.bincount(found, minlength=len(lengths))[stretch] > 0], self._search(chains)])

    def _run_of_tokens(self, segment: int, start: int, length: int) -> Array:
        """Of a segment that is lost, none."""
        tokens = self._trace.prompts.tokens_of(segment)[start : start + length]
        return tokens.to_numpy() if len(tokens) else np.zeros(0, np.int32)

    def _excerpts(self, tokens: Array, lengths: Array) -> tuple[Array, _Excerpts]:
        """Of stretches that are laid end to end. Also gives those in which one piece holds the text."""
        size = self._tokenizer.size
        if tokens.min(initial=0) < 0 or tokens.max(initial=0) > size:
            tokens = np.where((tokens < 0) | (tokens > size), size, tokens)
        roles, ends = self._roles.take(tokens), lengths.cumsum()
        is_linked = (roles[:-1] & (roles[1:] >> 1) & _LEADS).view(bool)
        is_kept = roles >= _IS_PARTIAL
        is_kept[:-1] |= is_linked
        is_kept[1:] |= is_linked
        firsts = (ends - lengths)[lengths > 0]
        is_kept[firsts] = is_kept[firsts - 1] = True
        kept, holding = is_kept.nonzero()[0], ((roles & _HOLDS) > 0).nonzero()[0]
        excerpts = _Excerpts(ends.searchsorted(kept, side="right"), tokens[kept], is_kept[kept - 1])
        return np.diff(holding.searchsorted(ends), prepend=0).nonzero()[0], excerpts

    def _search(self, excerpts: _Excerpts) -> Array:
        """The owners whose excerpts hold the text. Those of each lie together, in order."""
        owners, tokens, is_next = excerpts
        starts = np.append(((np.diff(owners, prepend=-2) != 0) | ~is_next).nonzero()[0], len(tokens))
        texts = pc.binary_join(pa.LargeListArray.from_arrays(starts, self._pieces.take(tokens)), _NOTHING)
        holds = _where(pc.match_substring(texts, _encoded(self._wanted)))
        partial = starts.searchsorted((self._roles[tokens] >= _IS_PARTIAL).nonzero()[0], side="right") - 1
        for it in set(partial.tolist()):
            holds[it] |= self._wanted in self._tokenizer.piece(tokens[starts[it] : starts[it + 1]].tolist()).lower()
        return owners[starts[:-1][holds]]


_NOTHING = pa.scalar("", pa.large_string())


def _roles(pieces: Any, wanted: str) -> Array:
    """The roles of each piece."""
    sizes = range(1, min(len(wanted) - 1, pc.max(pc.utf8_length(pieces)).as_py()) + 1)
    leads = np.fromiter(map(wanted.__contains__, pieces.to_numpy(zero_copy_only=False)), bool, len(pieces))
    follows = leads.copy()
    for size in sizes:
        leads |= _where(pc.ends_with(pieces, _encoded(wanted[:size])))
        follows |= _where(pc.starts_with(pieces, _encoded(wanted[-size:])))
    roles = leads * _LEADS + follows * _FOLLOWS + _where(pc.match_substring(pieces, _encoded(wanted))) * _HOLDS
    if not wanted.isascii():
        roles |= _where(pc.match_substring(pieces, _PART_OF_A_CHARACTER)) * (_LEADS | _FOLLOWS | _IS_PARTIAL)
    return roles.astype(np.uint8)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _where(mask: Any) -> Array:
    return mask.to_numpy(zero_copy_only=False, writable=True)
