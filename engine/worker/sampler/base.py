"""What following a sampler takes on either runner: when to do it, the notes on each draw, and the way out."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol, TypeVar

from vllm_trace.engine.interface import Allowed, StandInFailed, anything
from vllm_trace.engine.scores import MOST_COLUMNS, Draw, Logprobs, SamplerView, Scores
from vllm_trace.engine.standins.blame import is_ours, wants_a_device
from vllm_trace.engine.standins.link import ours

_R = TypeVar("_R")
Seam = tuple[Any, str, Any]
"""A module, one of its names, and the stand-in for that."""

# A row of logits costs more than the rest of a request's step. So a run has an allowance, counted in logits.
_A_ROW_AT_LEAST = 2**15
_AT_FIRST, _MORE_EACH_BATCH, _MOST_IN_A_BATCH = 2**26, 2**12, 2**22
_MOST_FOR_PROMPTS = 2**24

signature = cache(inspect.signature)


class Chooser(Protocol):
    """What a sampler needs of `worker/runner.py`."""

    config: Any
    runner: Any

    @property
    def row_ids(self) -> list[str]: ...

    def choose(
        self, counts: list[int], width: int, dtype: Any, drafts: list[list[int]] | None = None
    ) -> tuple[Any, list[int]]: ...


class FollowedSampler:
    def __init__(self, worker: Chooser) -> None:
        self._worker, config = worker, worker.config
        self.vocab_size: int = config.model_config.get_vocab_size()
        self._mode: str = config.model_config.logprobs_mode
        self._allowance = _AT_FIRST
        self._scores_prompts = config.scheduler_config.max_num_batched_tokens * self.vocab_size <= _MOST_FOR_PROMPTS
        self._filters: tuple[Any, Any] = None, None
        self.seams: list[Seam] = []
        self.lacks: frozenset[str] = frozenset()
        self.failure: str | None = None
        self.is_on = False
        """Whether vLLM's sampler runs on this batch."""
        self.view = SamplerView(self._mode, anything)

    def begin(self, scheduler_output: Any) -> None:
        drafts = scheduler_output.scheduled_spec_decode_tokens
        rows = len(scheduler_output.num_scheduled_tokens) + sum(map(len, drafts.values()))
        cost = rows * max(self.vocab_size, _A_ROW_AT_LEAST)
        self._allowance += _MORE_EACH_BATCH
        self.is_on = self.failure is None and cost <= min(self._allowance, _MOST_IN_A_BATCH)
        self._allowance -= cost * self.is_on

    @contextlib.contextmanager
    def sampling(self, allowed: Allowed) -> Iterator[SamplerView]:
        """The stand-ins are in place only meanwhile, because several engines can share vLLM's modules."""
        self.view = SamplerView(self._mode, allowed, self.lacks)
        before = [(owner, name, getattr(owner, name)) for owner, name, _ in self.seams]
        try:
            for owner, name, stand_in in self.seams:
                setattr(owner, name, stand_in)
            yield self.view
        finally:
            for owner, name, real in before:
                setattr(owner, name, real)
            self.view.failure = self.failure

    def attempt(self, real: Callable[[], _R], instead: Callable[[], _R]) -> _R:
        """Run a part of vLLM's sampler. If the stand-ins fall short of it, the run goes on without."""
        try:
            return real()
        except (Exception, StandInFailed) as error:
            if isinstance(error, Exception) and not (is_ours(error) or wants_a_device(error)):
                raise
            self.failure = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            self.is_on, self.view.draws, self.view.prompt_logprobs = False, None, None
            return instead()

    def scoring_prompts(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """For a method that computes prompt logprobs. It keeps state between batches, so it always runs or never."""

        def score(*args: Any, **kwargs: Any) -> Any:
            if self.failure is not None or not self._scores_prompts:
                return {}
            self.view.prompt_logprobs = {}
            return self.attempt(lambda: real(*args, **kwargs), dict)

        return score

    def note_filters(self, logits: Any, k: Any, p: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of `apply_top_k_top_p`, which is a part of the choice."""
        self._filters = k, p
        return logits

    def draws(
        self, logits: Any, greedy: Sequence[bool], seeds: Sequence[int | None], counters: Sequence[int] | None = None
    ) -> list[Draw]:
        filters, self._filters, unset = self._filters, (None, None), [None] * len(logits)
        top_k, top_p = (unset if it is None else it.tolist() for it in filters)
        return list(map(Draw, scores_of(logits), greedy, top_k, top_p, seeds, counters or unset))

    def note_draws(self, draws: Sequence[Draw], counts: Sequence[int]) -> None:
        self.view.draws = dict(zip(self._worker.row_ids, split(draws, counts), strict=False))

    @ours
    def note_output(self, view: SamplerView | None, output: Any) -> None:
        if view is None:
            return
        lists = output.logprobs
        if view.draws is not None and lists is not None:
            starts = lists.cu_num_generated_tokens or range(len(output.req_ids))
            for request_id, start, tokens in zip(output.req_ids, starts, output.sampled_token_ids, strict=False):
                view.logprobs[request_id] = _logprobs(lists, slice(start, start + len(tokens)))
        if view.prompt_logprobs is not None:
            given = output.prompt_logprobs_dict.items()
            view.prompt_logprobs = {key: _logprobs(it, slice(None)) for key, it in given if it is not None}


def split(flat: Sequence[_R], counts: Sequence[int]) -> list[list[_R]]:
    return [list(flat[start:end]) for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def scores_of(logits: Any) -> list[Scores]:
    scores = []
    for row in logits.numpy():  # one by one, they stay in the processor's cache
        (tokens,) = (row != row[-1]).nonzero()
        scores.append(Scores(float(row[-1]), dict(zip(tokens.tolist(), row[tokens].tolist(), strict=True))))
    return scores


def _logprobs(columns: Any, rows: slice) -> list[Logprobs]:
    ids, values = (it[rows, :MOST_COLUMNS].tolist() for it in columns[:2])
    return list(map(Logprobs, ids, values, columns[2][rows].tolist()))
