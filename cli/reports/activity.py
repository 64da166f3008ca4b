"""Print a list of requests, a run's statistics, and a what-if beside its recording."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm_trace.cli.reports.output import line, table, warning
from vllm_trace.traces.activity.queries import Found
from vllm_trace.traces.activity.stats import TITLES, Figures, Stats
from vllm_trace.tui.activity.words import duration, facts_of, value_in_words
from vllm_trace.tui.text import brief, count

if TYPE_CHECKING:
    from vllm_trace.replayer.what_if.command import WhatIf

_BARS = " ▁▂▃▄▅▆▇█"


def print_requests(found: Found, wanted: str | None) -> None:
    for it in found.requests:
        line((it.id, "bold"), (f"  steps {it.history[0]['step']:,} to {it.history[-1]['step']:,}", "dim"))
        ids = [("output", brief(it.output_token_ids))] if it.output_text is None else []
        table([*ids, *facts_of(it, wanted, is_brief=True)])
    if found.total > len(found.requests):
        line(f"These are the last {len(found.requests):,} of {found.total:,}. --limit lists more.")
    else:
        line(count(found.total, "request") + ".")


def print_figures(columns: Sequence[Figures], header: Sequence[str] = ()) -> None:
    rows = {
        "requests that ended": [f"{it.requests:,}" for it in columns],
        "latency, median": [duration(it.latency_p50) for it in columns],
        "latency, p95": [duration(it.latency_p95) for it in columns],
        "first token, median": [duration(it.ttft_p50) for it in columns],
        "first token, p95": [duration(it.ttft_p95) for it in columns],
        "tokens a second": [f"{it.tokens_per_second or 0:,.1f}" for it in columns],
        "preemptions": [f"{it.preemptions:,}" for it in columns],
        "prompt tokens from the cache": [value_in_words("cache_hit_rate", it.cache_hit_rate) for it in columns],
    }
    table(([name, *cells] for name, cells in rows.items()), header)


def print_stats(stats: Stats, source: str) -> None:
    line((source, "bold"), f"  from {stats.times[0]} to {stats.times[-1]}" if stats.times and stats.times[0] else "")
    print_figures([stats.figures])
    rows = []
    for name, series in stats.series.items() if stats.seconds else ():
        values = [it or 0 for it in series.values]
        bars = "".join(_BARS[-int(-it * (len(_BARS) - 1) // max(values)) if it > 0 else 0] for it in values)
        peak = f"at most {value_in_words(name, max(values))}, in step {series.steps[values.index(max(values))]:,}"
        rows.append((TITLES[name], f"│{bars}│", peak if max(values) else "none"))
    line()
    table(rows)


def print_what_if(answer: "WhatIf") -> None:
    if answer.avoids_the_failure:
        line("With these settings, this traffic avoids the failure. Other traffic may still reach the same bug.")
    elif answer.avoids_the_failure is not None:
        line("The engine still fails under these settings.")
    line()
    print_figures([answer.recorded, answer.predicted], ("", "recorded", "predicted"))
    error = answer.step_time_error
    held_out = (
        "too few to hold any out"
        if error is None
        else f"on steps that are held out of the fit it is off by {error:.0%}"
    )
    line(f"The model of step times was fitted to {count(answer.fitted_steps, 'step')}; {held_out}.")
    for caveat in answer.caveats:
        warning(caveat)
