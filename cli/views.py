"""What `trace show` prints for people."""

from collections.abc import Sequence
from typing import Any

from vllm_trace.cli.output import brief, count, heading, line, next_command, table
from vllm_trace.cli.report import print_traceback, worker_view
from vllm_trace.replayer.states import States
from vllm_trace.traces.summary import RequestHistory, StepEvents, Summary

View = Summary | StepEvents | RequestHistory

_MOST_IDS, _HISTORY_ENDS = 6, 20
_ROUTINE_ANSWERS = ("connector.build_connector_meta", "connector.update_connector_output")
_STATE_FIELDS = ("status", "num_computed_tokens", "num_output_placeholders")
_ROW_FIELDS = {
    "schedule": ("num_computed_tokens", "num_scheduled_tokens", "block_ids", "draft_token_ids"),
    "model_output": ("token_ids",),
    "output": ("token_ids", "finish_reasons"),
    "drafts": ("draft_token_ids",),
    "rewrite": ("draft_token_ids",),
}
_TITLES = {
    "schedule": "SchedulerOutput",
    "model_output": "ModelRunnerOutput of step {batch}",
    "output": "To the frontend",
    "drafts": "Draft tokens",
    "rewrite": "Drafts filled into step {batch}",
}


def print_view(view: View, source: str, states: list[States] | None) -> None:
    if isinstance(view, Summary):
        _print_summary(view, source)
        return
    if isinstance(view, StepEvents):
        _print_step(view)
        following = view.step + (states is not None)
    else:
        for request in (*view.earlier, view):
            _print_request(request)
        following = view.history[-1]["step"]
    if states is not None:
        _print_states(states)
    next_command("show", source, "--step", following, "--state")


def _print_states(states: list[States]) -> None:
    heading("State after the step")
    rows = [
        (
            f"step {state.step}",
            request_id,
            *(brief(fields.get(name, "")) for name in _STATE_FIELDS),
            worker_view(view) if (view := _in_worker(fields)) else "",
        )
        for state in states
        for request_id, fields in state.requests.items()
    ]
    table(_ends_of(rows), header=("", "request", "status", "computed", "placeholders", "in the worker"))


def _in_worker(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("worker."): it for name, it in fields.items() if name.startswith("worker.")}


def _ends_of(rows: Sequence[tuple[str, ...]]) -> Sequence[tuple[str, ...]]:
    if len(rows) <= 3 * _HISTORY_ENDS:
        return rows
    gap = ("...", "", f"{len(rows) - 2 * _HISTORY_ENDS} more; --json lists all")
    return [*rows[:_HISTORY_ENDS], gap, *rows[-_HISTORY_ENDS:]]


def _print_summary(summary: Summary, source: str) -> None:
    ids = ", ".join(summary.requests[:_MOST_IDS]) + ", ..." * (len(summary.requests) > _MOST_IDS)
    line((source, "bold"), f"  vLLM {summary.vllm}, {summary.model}, format {summary.format}")
    rows = [
        ("steps", f"{summary.steps:,} in {summary.seconds:,.1f} s"),
        ("requests", f"{len(summary.requests):,}" + f" ({ids})" * bool(ids)),
        ("generated", count(summary.generated_tokens, "token")),
        ("disruptions", f"{count(summary.aborts, 'abort')}, {count(summary.preemptions, 'preemption')}"),
        ("ended", summary.ended),
    ]
    if summary.gap is not None:
        rows.append(("gap", summary.gap))
    if len(summary.streams) > 1:
        rows.append(("stream", f"{summary.stream} of {', '.join(summary.streams)}; choose with --stream"))
    table(rows)
    if summary.failure is not None:
        print_traceback(summary.failure)
    next_command("replay", source, "--bisect")


def _print_step(view: StepEvents) -> None:
    line((f"Step {view.step}", "bold"))
    for event in view.events:
        kind = event["kind"]
        if event.get("name") in _ROUTINE_ANSWERS and not event["fields"].keys() - {"value"}:
            continue
        if kind not in _TITLES:
            details = {
                **event,
                **{name: it for name, it in event.get("fields", {}).items() if name in ("args", "value")},
            }
            line(f"  {kind}  {_pairs(details, skip=('kind', 'fields', 'via'))}")
            continue
        heading(_TITLES[kind].format(**event))
        columns = [name for name in _ROW_FIELDS[kind] if event[name]]
        rows = zip(event["req_ids"], *(map(_cell, event[name]) for name in columns), strict=False)
        if event["req_ids"]:
            table(rows, header=("request", *columns))
        if rest := _pairs(event, skip=("kind", "fields", "req_ids", "batch", "num_output_tokens", *columns)):
            line(f"  {rest}")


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
