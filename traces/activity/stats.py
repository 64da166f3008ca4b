"""The run at a glance: its latencies and throughput, and its load over time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vllm_trace.traces.activity.lives import NEVER
from vllm_trace.traces.activity.run import Run
from vllm_trace.traces.activity.segment import Array

TITLES = {
    "running": "Running requests",
    "waiting": "Waiting requests",
    "kv_use": "KV use",
    "cache_hit_rate": "Cache hits",
    "preemptions": "Preemptions",
    "step_seconds": "Step time",
    "findings": "Findings",
}


@dataclass(frozen=True)
class Figures:
    """Of requests that have ended. Times are in seconds, from a request's arrival at the server."""

    requests: int
    latency_p50: float | None
    latency_p95: float | None
    ttft_p50: float | None
    ttft_p95: float | None
    tokens_per_second: float | None
    preemptions: int
    cache_hit_rate: float | None
    """The share of the prompts' tokens that did not have to be computed."""


@dataclass(frozen=True)
class Series:
    values: list[float | None]
    """One for each slice of time: its highest value, the share of hits, or the number of preemptions or findings."""
    steps: list[int]
    """The step in which each value is seen."""


@dataclass(frozen=True)
class Stats:
    figures: Figures
    seconds: list[float]
    """When each slice begins, from the start of the trace."""
    times: list[str | None]
    series: dict[str, Series]


def figures_of(run: Run, chosen: Array | None = None) -> Figures:
    """`chosen` is a mask over the requests. Those from before a checkpoint never count."""
    it, load = run.requests, run.load
    is_whole = np.array([reason is not None for reason in it.finish_reasons], bool) & ~it.is_inherited
    is_whole &= True if chosen is None else chosen
    arrival, end, first = it.arrival_us[is_whole], it.end_us[is_whole], load.first_token_us[is_whole]
    seconds = (end.max() - arrival.min()) / 1e6 if len(end) else 0
    was_scheduled = is_whole & (load.cached_tokens >= 0)
    prompts = int(load.prompt_tokens[was_scheduled].sum())
    since = it.submit_step[is_whole].min(initial=NEVER) if chosen is not None else 0
    until = it.end_step[is_whole].max(initial=0) if chosen is not None else NEVER
    return Figures(
        len(end),
        *_percentiles(end - arrival),
        *_percentiles((first - arrival)[first < NEVER]),
        round(float(load.generated_tokens[is_whole].sum() / seconds), 3) if seconds > 0 else None,
        int(((run.preemptions > since) & (run.preemptions <= until)).sum()),
        round(int(load.cached_tokens[was_scheduled].sum()) / prompts, 4) if prompts else None,
    )


def _percentiles(microseconds: Array) -> tuple[float | None, float | None]:
    if not len(microseconds):
        return None, None
    median, high = np.percentile(microseconds, [50, 95]).round() / 1e6
    return float(median), float(high)


def stats_of(run: Run, points: int = 60, findings: Sequence[int] | None = None) -> Stats:
    """`findings` has the step of each. By default they are those that the trace holds, and its crash."""
    if findings is None:
        findings = [*(it.step for it in run.trace.live_findings()), *run.crashes]
    load = run.load
    steps, times = load.batches.step, np.maximum.accumulate(load.batches.time_us)
    if not len(steps):
        return Stats(figures_of(run), [], [], {name: Series([], []) for name in TITLES})
    pool = ThreadPoolExecutor(1)
    blocks_used = pool.submit(lambda: load.blocks_used)  # it takes as long as all the rest
    pool.shutdown(wait=False)
    begins = np.linspace(times[0], times[-1] + 1, min(points, len(steps)), endpoint=False)
    edges = np.append(np.searchsorted(times, begins), len(steps))

    def each_step(at: Array, weights: Array | None = None) -> Array:
        return np.bincount(np.minimum(load.index_of(at), len(steps) - 1), weights, len(steps))

    def peaks(values: Array, *, lasts: bool = False) -> Series:
        """What `lasts` holds until the step's output, also in a slice in which no step begins."""
        places = [low + int(values[low:high].argmax()) if low < high else low - 1 for low, high in pairwise(edges)]
        is_seen = (np.diff(edges) > 0) | (lasts & (load.landed_us[places] > begins))
        return Series((values[places] * is_seen).round(6).tolist(), steps[places].tolist())

    def totals(values: Array) -> Array:
        return np.array([values[low:high].sum() for low, high in pairwise(edges)])

    def counted(at: Array) -> Series:
        return Series(totals(values := each_step(at)).tolist(), peaks(values).steps)

    it, admitted = run.requests, np.unique(run.running.request, return_index=True)
    is_new = (load.cached_tokens[admitted[0]] >= 0) & ~it.is_inherited[admitted[0]]
    requests, at = admitted[0][is_new], run.running.first[admitted[1][is_new]]
    hits, prompts = (each_step(at, tokens[requests]) for tokens in (load.cached_tokens, load.prompt_tokens))
    shares = [
        float(round(hit / asked, 4)) if asked else None
        for hit, asked in zip(totals(hits), totals(prompts), strict=True)
    ]
    series = {
        "running": peaks(load.count_at_each_step(*run.running[1:]), lasts=True),
        "waiting": peaks(load.count_at_each_step(*run.waiting[1:]), lasts=True),
        "cache_hit_rate": Series(shares, peaks(prompts).steps),
        "preemptions": counted(run.preemptions),
        "step_seconds": peaks(load.step_us / 1e6, lasts=True),
        "findings": counted(np.array(findings, int)),
    }
    figures = figures_of(run)
    series["kv_use"] = peaks(np.minimum(blocks_used.result() / run.num_blocks, 1), lasts=True)
    seconds = ((begins - run.began_us) / 1e6).round(6).tolist()
    return Stats(figures, seconds, list(map(run.clock.iso, begins.tolist())), {it: series[it] for it in TITLES})
