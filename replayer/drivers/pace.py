"""How long a step takes on a simulated clock. `what_if/fit.py` fits it to a recording."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_trace.traces import events as ev

_KNEES = (1, 2, 4, 8, 16, 64, 256)


def terms(
    tokens: Any, requests: Any, context: Any, attention: Any, least: Callable[[Any, int], Any] = min
) -> list[Any]:
    """For numbers, or with NumPy's `minimum` for arrays. A device's time for n tokens bends, either way, at small n."""
    bends = [it for knee in _KNEES for it in (least(tokens, knee), tokens - least(tokens, knee))]
    return [*bends, requests, least(tokens - requests, 1), context, attention]


@dataclass(frozen=True)
class Pace:
    microseconds: tuple[float, ...]
    """For each of the `terms`."""
    between_batches: float = 0.0
    """What the engine's own code takes before it launches a batch, in microseconds."""
    launch_blocks: bool = False
    """The executor computes a batch before it returns from its launch, so nothing overlaps with that."""
    started: float | None = None
    """The Unix time at which the recording's `time_us` was 0."""
    disconnects: frozenset[tuple[str, int]] = frozenset()
    """The aborts that keep their time, by the id and the time of their submit. Others follow a stop string."""

    def of(self, batch: ev.Schedule) -> float:
        counts, computed = batch.num_scheduled_tokens, batch.num_computed_tokens
        attention = sum(it * (start + it / 2) for it, start in zip(counts, computed, strict=True) if it > 1)
        own = terms(sum(counts), len(counts), sum(computed), attention)
        return float(sum(it * each for it, each in zip(own, self.microseconds, strict=True)))
