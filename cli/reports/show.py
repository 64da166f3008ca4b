"""Print a trace's summary, a step or a request's history as text, for `trace show`."""

from collections.abc import Sequence
from typing import Any

from vllm_trace.cli.reports.output import console, heading, line, next_command, table
from vllm_trace.cli.reports.replay import print_traceback
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.requests import Request
from vllm_trace.traces.summary import RequestHistory, StepEvents, Summary
from vllm_trace.tui.activity.words import facts_of
from vllm_trace.tui.finding_text import headline, why_no_state
from vllm_trace.tui.state_text import Column, change_lines, changes_in_words, changes_of_a_step
from vllm_trace.tui.step_text import StepText
from vllm_trace.tui.text import brief, count, name_of, pairs, request_suffix

_MOST_IDS, _HISTORY_ENDS, _WIDEST = 6, 20, 120


def print_step(view: StepEvents, journal: Journal | None) -> None:
    line((f"Step {view.step}", "bold"), (f"  {view.time or ''}", "dim"))
    events = [ev.KINDS[it["kind"]](*list(it.values())[1:]) for it in view.events]
    for it in (StepText(view.step, reused_ids=journal.reused_ids) if journal else StepText(view.step)).lines(events):
        line(it)
    if journal is None:
        return
    heading("What changed")
    if not journal.has_state(view.step):
        line(f"  {why_no_state(journal)}")
    for it in change_lines(changes_of_a_step(journal, view.step, None, None), min(console().width, _WIDEST), None):
        line(it)
    for failure in journal.failures:
        if failure.step == view.step:
            line(headline(failure))


def print_request(view: RequestHistory, journal: Journal | None) -> None:
    for n, request in enumerate((*view.earlier, view)):
        _print_request(request)
        if journal is None:
            continue
        line((f"What changed in {name_of((view.id, n))}", "bold"))
        rows = []
        for step, before, after in journal.changes((view.id, n)):
            rows.append((f"step {step}", "", "; ".join(it.plain for it in changes_in_words(Column("", before, after)))))
        table([(it[0], it[2]) for it in _ends_of(rows)] or [(why_no_state(journal),)])
        line()
    if view.siblings:
        line(f"That id also stands for {count(len(view.siblings), 'other request')}: {_first_ids(view.siblings)}")


def _first_ids(ids: Sequence[str]) -> str:
    return ", ".join(ids[:_MOST_IDS]) + (", ..." if len(ids) > _MOST_IDS else "")


def _ends_of(rows: Sequence[tuple[str, ...]]) -> Sequence[tuple[str, ...]]:
    if len(rows) <= 3 * _HISTORY_ENDS:
        return rows
    gap = ("...", "", f"{len(rows) - 2 * _HISTORY_ENDS} more; --json lists all")
    return [*rows[:_HISTORY_ENDS], gap, *rows[-_HISTORY_ENDS:]]


def print_summary(summary: Summary, source: str) -> None:
    redacted = ", redacted" if summary.redacted else ""
    line((source, "bold"), f"  vLLM {summary.vllm}, {summary.model}, format {summary.format}", redacted)
    span = f", from {summary.first_step:,} to {summary.last_step:,}" if summary.steps != summary.last_step else ""
    ids = _first_ids(summary.requests)
    rows = [
        ("steps", f"{summary.steps:,} in {summary.seconds:,.1f} s{span}"),
        ("requests", f"{len(summary.requests):,}" + (f" ({ids})" if ids else "")),
        ("generated", count(summary.generated_tokens, "token")),
        ("disruptions", f"{count(summary.aborts, 'abort')}, {count(summary.preemptions, 'preemption')}"),
        ("ended", summary.ended),
    ]
    if summary.gap is not None:
        rows.append(("gap", summary.gap))
    if summary.checkpoints:
        rows.append(("checkpoints", f"{len(summary.checkpoints)}, the last before step {summary.checkpoints[-1]:,}"))
    for it in summary.findings[:_MOST_IDS]:
        rows.append(("finding", f"step {it['step']:,}{request_suffix(it['request'])}: {it['rule']}"))
    if len(summary.streams) > 1:
        rank = f" (data-parallel rank {summary.data_parallel_rank})" if summary.data_parallel_rank is not None else ""
        rows.append(("stream", f"{summary.stream}{rank} of {', '.join(summary.streams)}; choose with --stream"))
    table(rows)
    if summary.failure is not None:
        print_traceback(summary.failure)
    next_command("replay", source, "--bisect")


def _details(entry: dict[str, Any]) -> str:
    fields = {name: it for name, it in entry.items() if name not in ("step", "event")}
    return pairs({name: it for name, it in fields.items() if it is not False and it not in (None, [], "")})


def _print_request(request: RequestHistory) -> None:
    line((f"Request {request.id}", "bold"), f"  (the client saw {request.client_id})" if request.client_id else "")
    tokens = [("prompt", brief(request.prompt_token_ids)), ("output", str(request.output_token_ids))]
    facts = facts_of(request) if isinstance(request, Request) else []
    table([*tokens, ("finish_reason", request.finish_reason or "none yet"), *facts])
    heading("History")
    table(_ends_of([(f"step {it['step']}", it["event"], _details(it)) for it in request.history]))
    line()
