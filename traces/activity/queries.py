"""The questions that `trace show` and the viewer's search answer."""

from dataclasses import dataclass

import numpy as np

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.by_id import run_with_a_request
from vllm_trace.traces.activity.lives import NEVER
from vllm_trace.traces.activity.requests import Request, add_the_clients_side, describe
from vllm_trace.traces.activity.run import Run, clock_of
from vllm_trace.traces.activity.search import TextSearch
from vllm_trace.traces.activity.stats import Stats, stats_of
from vllm_trace.traces.activity.tokenizer import NEEDED, Tokenizer, tokenizer_for
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.seek import Steps
from vllm_trace.traces.summary import StepEvents, find_step


@dataclass(frozen=True)
class Found:
    requests: list[Request]
    total: int
    """How many there are without the limit."""


def find_requests(
    trace: Trace,
    *,
    text: str | None = None,
    at: str | None = None,
    slowest: int | None = None,
    limit: int = 100,
    tokenizer: str | None = None,
) -> Found:
    """As `trace show --find`, `--at` or `--slowest`. Past the limit, the latest are listed."""
    if [text, at, slowest].count(None) != 2:
        raise InputError("give one of text, at and slowest.")
    own = tokenizer_for(trace, tokenizer)
    if text is not None:
        run, numbers = with_text(trace, own, text)
    else:
        run = Run(trace)
        numbers = by_latency(run)[:slowest] if at is None else at_a_time(run, at)
    return Found(describe(run, numbers if slowest else numbers[-limit:], own), len(numbers))


def with_text(trace: Trace, tokenizer: Tokenizer | None, text: str) -> tuple[Run, list[int]]:
    """The run, and the numbers of the requests whose prompt or answer holds the text."""
    if not text:
        raise InputError("there is no text to find. Give a word or more.")
    if trace.header.get("redacted"):
        raise InputError(f"{trace.path} is redacted, and holds no text. Search the trace that it was made from.")
    if tokenizer is None:
        raise InputError(f"the text of {trace.path} needs its model's tokenizer, which is not here. {NEEDED}")
    run = Run(trace, search := TextSearch(trace, tokenizer, text))
    return run, search.found(run.answers)


def span_of(run: Run, time: str) -> tuple[float, float]:
    """As `time_us`. A request may have arrived before the trace's first event."""
    return run.clock.span(time, min(run.began_us, int(run.requests.arrival_us.min(initial=NEVER))), run.last_us)


def at_a_time(run: Run, time: str) -> list[int]:
    """Those that were in the server then, waiting or running."""
    low, high = span_of(run, time)
    return list(np.flatnonzero((run.requests.arrival_us < high) & (run.requests.end_us >= low)).tolist())


def by_latency(run: Run) -> list[int]:
    """The slowest first. One that has not ended counts up to the end of the trace."""
    seconds = np.minimum(run.requests.end_us, run.last_us) - run.requests.arrival_us
    return list(np.argsort(-seconds, kind="stable").tolist())


def request_by_id(trace: Trace, request_id: str, tokenizer: str | None = None) -> Request:
    """What `find_request` gives, with its text and its times. One that the engine turned away has neither."""
    own, (run, found) = tokenizer_for(trace, tokenizer), run_with_a_request(trace, request_id)
    numbers = [number for number, it in enumerate(run.requests.ids) if it == found.id]
    described = iter(describe(run, numbers, own))
    requests = []
    for it in (*found.earlier, found):
        more = None if it.history[0]["event"] == "rejected" else next(described, None)
        requests.append(Request(**{**(vars(more) if more else {}), **vars(it)}))
        add_the_clients_side(requests[-1], own)
    requests[-1].earlier = [*requests[:-1]]
    return requests[-1]


def step_with_its_time(trace: Trace, step: int) -> StepEvents:
    """The time of a step that crashed before it was scheduled is that of the next, or else the trace's last."""
    found, time_us = find_step(trace, step), 0
    for made, time_us, event in Steps(trace).between(step - 1, NEVER):  # noqa: B007
        if made >= step and isinstance(event, ev.Schedule):
            break
    found.time = clock_of(trace).iso(time_us)
    return found


def stats(trace: Trace, points: int = 60) -> Stats:
    """As `trace show --stats`."""
    return stats_of(Run(trace, with_load=True), points)
