"""The shape of each batch in a run, on which the time of its step depends."""

from typing import NamedTuple

import numpy as np

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.run import Run
from vllm_trace.traces.activity.segment import Array, Segment, joined
from vllm_trace.traces.format.reader import Trace


class Shapes(NamedTuple):
    """One entry for each SchedulerOutput, as in the load's `batches`."""

    tokens: Array
    requests: Array
    context: Array
    """The tokens that its requests had computed before."""
    attention: Array
    """The pairs of a query and a key in its chunks of more than one token."""


class _Shaping:
    columns: tuple[str, ...] = ("num_scheduled_tokens", "computed_minus_step")

    def take(self, segment: Segment) -> Shapes:
        rows = segment.rows(ev.Schedule)
        counts, computed = (segment.beside_the_ids(it, rows) for it in self.columns)
        tokens, relative, requests = counts.values.to_numpy(), computed.values.to_numpy(), counts.lengths[rows]
        chunks, steps = np.flatnonzero(tokens > 1), segment.step[rows]
        batch, sizes = counts.offsets[rows].searchsorted(chunks, side="right") - 1, tokens[chunks]
        attention = np.bincount(batch, sizes * (relative[chunks] + steps[batch] + sizes / 2), len(rows))
        return Shapes(counts.sums(rows, tokens), requests, computed.sums(rows, relative) + steps * requests, attention)


class ShapedRun(Run):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace, _Shaping(), with_load=True)
        self.shapes: Shapes = joined([it for it, _ in self.answers])
