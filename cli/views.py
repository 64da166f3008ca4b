"""What `trace show` prints for people."""

from collections.abc import Sequence
from typing import Any

from vllm_trace.cli.output import console, heading, line, next_command, table
from vllm_trace.cli.report import print_traceback
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.traces import events as ev
from vllm_trace.traces.summary import RequestHistory, StepEvents, Summary
from vllm_trace.tui.finding_text import headline, why_no_state
from vllm_trace.tui.state_text import Column, change_lines, changes_in_words, changes_of_a_step
from vllm_trace.tui.step_text import StepText
from vllm_trace.tui.text import brief, count, name_of

_MOST_IDS, _HISTORY_ENDS, _WIDEST = 6, 20, 120


def print_step(view: StepEvents, journal: Journal | None) -> None:
    line((f"Step {view.step}", "bold"))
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
        changes = [(step, Column("", *states)) for step, *states in journal.changes((view.id, n))]
        rows = [
            (f"step {step}", "", "; ".join(it.plain for it in changes_in_words(change))) for step, change in changes
        ]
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
    ids = _first_ids(summary.requests)
    line(
        (source, "bold"),
        f"  vLLM {summary.vllm}, {summary.model}, format {summary.format}",
        ", redacted" * summary.redacted,
    )
    span = f", from {summary.first_step:,} to {summary.last_step:,}"
    rows = [
        ("steps", f"{summary.steps:,} in {summary.seconds:,.1f} s" + span * (summary.steps != summary.last_step)),
        ("requests", f"{len(summary.requests):,}" + f" ({ids})" * bool(ids)),
        ("generated", count(summary.generated_tokens, "token")),
        ("disruptions", f"{count(summary.aborts, 'abort')}, {count(summary.preemptions, 'preemption')}"),
        ("ended", summary.ended),
    ]
    if summary.gap is not None:
        rows.append(("gap", summary.gap))
    if summary.checkpoints:
        rows.append(("checkpoints", f"{len(summary.checkpoints)}, the last before step {summary.checkpoints[-1]:,}"))
    for it in summary.findings[:_MOST_IDS]:
        whose = f", request {it['request']!r}" * bool(it["request"])
        rows.append(("finding", f"step {it['step']:,}{whose}: {it['rule']}"))
    if len(summary.streams) > 1:
        rank = f" (data-parallel rank {summary.data_parallel_rank})" * (summary.data_parallel_rank is not None)
        rows.append(("stream", f"{summary.stream}{rank} of {', '.join(summary.streams)}; choose with --stream"))
    table(rows)
    if summary.failure is not None:
        print_traceback(summary.failure)
    next_command("replay", source, "--bisect")


def _cell(value: Any) -> str:
    return "" if value in (None, []) else brief(value)


def _pairs(fields: dict[str, Any], skip: tuple[str, ...]) -> str:
    shown = {name: it for name, it in fields.items() if name not in skip and it is not False and _cell(it)}
    return "  ".join(f"{name}={brief(value)}" for name, value in shown.items())


def _print_request(request: RequestHistory) -> None:
    line((f"Request {request.id}", "bold"), f"  (the client saw {request.client_id})" * bool(request.client_id))
    table(
        [
            ("prompt", brief(request.prompt_token_ids)),
            ("output", str(request.output_token_ids)),
            ("finish_reason", request.finish_reason or "none yet"),
        ]
    )
    heading("History")
    rows = [(f"step {it['step']}", it["event"], _pairs(it, skip=("step", "event"))) for it in request.history]
    table(_ends_of(rows))
    line()
