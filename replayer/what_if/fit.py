"""Fit the time of a step to a recording, by least squares with no negative term."""

from typing import NamedTuple

import numpy as np

from vllm_trace.replayer.drivers.pace import Pace, terms
from vllm_trace.replayer.what_if.shapes import ShapedRun
from vllm_trace.traces.activity.lives import NEVER
from vllm_trace.traces.activity.segment import Array
from vllm_trace.traces.errors import CannotJudge

_FEWEST_STEPS, _STRETCH = 8, 8
"""The steps take turns, a stretch at a time, at being fitted and being held out. Neighbours are too much alike."""


class Fit(NamedTuple):
    pace: Pace
    steps: int
    error: float | None
    """The mean absolute error on steps that a fit to the others has not seen, as a share of their mean time."""


def fit(run: ShapedRun) -> Fit:
    """If the launch blocks, a batch's output is applied only after the next has run. The better fit tells which."""
    load, batches = run.load, run.shapes
    real = np.flatnonzero((batches.tokens > 0) & (load.landed_us < NEVER))
    if not len(real):
        raise CannotJudge("the recording has no batch that ended, so nothing says how long one takes.")
    shapes = batches.tokens[real], batches.requests[real], batches.context[real], batches.attention[real]
    table = np.stack(terms(*shapes, np.minimum), axis=1)
    launched, landed = load.batches.time_us[real], load.landed_us[real]
    outputs = np.sort(load.landed_us)
    until_the_next_event = (
        np.minimum(np.append(launched[1:], NEVER), outputs[np.searchsorted(outputs, launched)]) - launched
    )
    pauses = launched - np.append(0, outputs)[np.searchsorted(outputs, launched, side="right")]
    continues = (batches.context[real] > 0) & (pauses < load.step_us[real])
    between = float(np.mean(pauses[continues])) if continues.any() else 0.0
    fits = [_fit(table.astype(float), it.astype(float)) for it in (load.step_us[real], until_the_next_event)]
    overlaps = bool((launched[1:] < landed[:-1]).any())
    is_whole = until_the_next_event.sum() > 0.9 * load.step_us[real].sum()
    blocks = overlaps and is_whole and (fits[1][1] or 0) < (fits[0][1] or 0)
    weights, error = fits[int(blocks)]
    return Fit(Pace(tuple(weights.tolist()), between, bool(blocks), run.clock.started), len(real), error)


def _fit(table: Array, times: Array) -> tuple[Array, float | None]:
    if len(times) < _FEWEST_STEPS:
        return _least_squares(table, times), None
    is_odd = np.arange(len(times)) // min(_STRETCH, len(times) // 4) % 2 == 1
    misses = (table[~it] @ _least_squares(table[it], times[it]) - times[~it] for it in (is_odd, ~is_odd))
    return _least_squares(table, times), round(float(sum(np.abs(it).sum() for it in misses) / max(times.sum(), 1)), 4)


def _least_squares(table: Array, times: Array) -> Array:
    """Terms are taken in one by one, the most useful first, for as long as no weight turns negative."""
    scales = np.maximum(np.abs(table).max(axis=0), 1)
    products, target = (table / scales).T @ (table / scales), (table / scales).T @ times
    best, gain, taken = np.zeros(len(scales)), 0.0, list[int]()
    while True:
        tries = []
        for chosen in ([*taken, it] for it in range(len(scales)) if it not in taken):
            weights = np.zeros(len(scales))
            weights[chosen] = np.linalg.lstsq(products[np.ix_(chosen, chosen)], target[chosen], rcond=1e-10)[0]
            if weights.min() >= 0:
                tries.append((float(weights @ target), chosen, weights))
        if not tries or (better := max(tries, key=lambda it: it[0]))[0] <= gain * (1 + 1e-6):
            return np.asarray(best / scales)
        gain, taken, best = better
