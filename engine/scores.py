"""The stand-in model's logits, and the records of what vLLM's sampler made of them. This doesn't import vLLM.

Nearly all logits of a row are equal, so a row is told by its few exceptions, whatever the size of the vocabulary.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

USUAL_LOGIT = 1.0
"""It is not zero, so that a factor shows in every token."""
MOST_COLUMNS = 32
"""Of a position's logprobs, no more are kept."""


class Scores(NamedTuple):
    """A logit or a logprob for each token of the vocabulary."""

    usual: float
    others: dict[int, float]

    def of(self, token: int) -> float:
        return self.others.get(token, self.usual)


@functools.lru_cache(maxsize=1024)  # the worker asks, and then the checks
def model_logits(token: int, position: int, vocab_size: int) -> Scores:
    """After this token at this position. Tokens, values and ranks all differ from those of the positions nearby."""
    mark = (token * 31 + position * 7) % 1009
    steps = (2.9, 2.1, 1.3, 0.6, -1.5, -1.75, -2.0, -2.25)[: 4 + mark % 5]
    others = {(mark + 101 * number) % vocab_size: USUAL_LOGIT + it + mark / 4096 for number, it in enumerate(steps)}
    return Scores(USUAL_LOGIT, others)


class Draw(NamedTuple):
    """All that the choice of one token would go by."""

    logits: Scores
    is_greedy: bool
    top_k: int | None
    top_p: float | None
    seed: int | None
    counter: int | None
    """The position that selects the seed's random numbers, if the sampler goes by one."""


class Logprobs(NamedTuple):
    """Those of one position. The first column is for the token that is there."""

    ids: list[int]
    values: list[float]
    rank: int


@dataclass(eq=False)
class SamplerView:
    """What the worker's sampler did with a batch, by request. A part that was not followed is None."""

    logprobs_mode: str
    allowed: Callable[[str, int], Sequence[int] | None]
    """The scheduler's grammar masks."""
    lacks: frozenset[str] = frozenset()
    """Parameters that this sampler doesn't offer, and that vLLM's frontend therefore refuses."""
    draws: dict[str, list[Draw]] | None = None
    drafts: dict[str, list[int]] = field(default_factory=dict)
    """Those that it was given to verify."""
    logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[str, list[Logprobs]] | None = None
    failure: str | None = None
    """Why it can't be followed on this release."""


class Routed(NamedTuple):
    """Which of a ModelRunnerOutput's logprobs the scheduler put into one request's output."""

    request_id: str
    own_rows: list[int] | None
    """Where the logprobs of the tokens in this output were. None if the batch brought none."""
    rows: list[int]
    has_prompt_logprobs: bool
    """The batch brought some for it."""
    prompt_logprobs_of: str | None
