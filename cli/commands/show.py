"""`trace show`: print a trace's summary or statistics, one of its steps, or some of its requests."""

import contextlib
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output
from vllm_trace.traces.errors import InputError

if TYPE_CHECKING:
    from vllm_trace.traces.format.reader import Trace

_QUESTIONS = ("step", "request", "find", "at", "slowest", "stats")


@click.command()
@click.argument("source", metavar="TRACE")
@click.argument("other", required=False)
@click.option("--step", type=int, metavar="N", help="One step: its actions, its batch and its outputs.")
@click.option(
    "--request",
    metavar="ID",
    help="One request's text, times and history. A response's id or an X-Request-Id works too.",
)
@click.option("--find", metavar="TEXT", help="The requests whose prompt or answer holds this text.")
@click.option("--at", metavar="TIME", help="The requests that were in the server then: 14:03, or an ISO 8601 time.")
@click.option("--slowest", type=click.IntRange(1), metavar="N", help="The slowest requests, and what held them back.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="The most that --find and --at list. [default: 100]")
@click.option("--stats", is_flag=True, default=None, help="Latencies, and the load over time.")
@click.option("--ranks", is_flag=True, help="Data-parallel ranks side by side: their last turns, or those at --step.")
@options.tokenizer
@click.option(
    "--state/--no-state",
    default=None,
    help="With --step or --request, add what changed in vLLM. This replays. [default: if that is quick]",
)
@options.stream
@options.code
@options.as_json
def show(source: str, other: str | None, state: bool | None, as_json: bool, **given: Any) -> int:
    """Print what a trace holds. Only the state needs an engine.

    With OTHER, the two are the recordings of a prefiller and its decoder, and a request is followed across both.

    \b
      trace show run --find "cut short"
      trace show run --at 14:03
      trace show run --slowest 5
    """
    from vllm_trace.traces.inputs import open_trace

    asked = [name for name in _QUESTIONS if given[name] is not None]
    if len(asked) > 1:
        raise click.UsageError(f"--{asked[0]} and --{asked[1]} don't go together.")
    if given["ranks"] and (other or state or set(asked) - {"step"}):
        raise click.UsageError("Only --step and --stream go with --ranks.")
    if other is not None:
        if set(asked) - {"request"} or state or given["stream"]:
            raise click.UsageError("Only --request goes with two traces. For the other options, give one.")
        return _across(source, other, given["request"], given["tokenizer"], as_json=as_json)
    if state and asked not in (["step"], ["request"]):
        raise click.UsageError("--state goes with --step or --request.")
    if given["limit"] and asked not in (["find"], ["at"]):
        raise click.UsageError("--limit goes with --find or --at.")
    trace = open_trace(source, given["stream"])
    if given["ranks"]:
        _ranks(trace, given["step"], as_json=as_json)
    elif asked == ["stats"]:
        _stats(trace, source, given["stream"], as_json=as_json)
    elif asked in (["find"], ["at"], ["slowest"]):
        _requests(trace, source, given, as_json=as_json)
    else:
        _one_thing(trace, source, given, state, as_json=as_json)
    if trace.damage is None:
        return 0
    output.error(str(trace.truncation))
    return InputError.exit_code


def _ranks(trace: "Trace", step: int | None, *, as_json: bool) -> None:
    from vllm_trace.traces.lockstep import side_by_side
    from vllm_trace.tui.activity.ranks import rows_of

    turns = side_by_side(trace, step)
    if as_json:
        output.print_json({"turns": list(map(asdict, turns))})
    else:
        header, *rows = rows_of(turns)
        output.table(rows, header)


def _stats(trace: "Trace", source: str, stream: str | None, *, as_json: bool) -> None:
    from vllm_trace.cli.reports.activity import print_stats
    from vllm_trace.traces.activity.queries import stats

    if as_json:
        output.print_json(asdict(stats(trace)))
    else:
        print_stats(stats(trace), source)
        output.next_command("view", source, *output.flags("--stream", stream), "--overview")


def _requests(trace: "Trace", source: str, given: dict[str, Any], *, as_json: bool) -> None:
    from vllm_trace.cli.reports.activity import print_requests
    from vllm_trace.traces.activity.queries import find_requests

    wanted = {name: given[name] for name in ("at", "slowest", "limit", "tokenizer") if given[name] is not None}
    found = find_requests(trace, text=given["find"], **wanted)
    if as_json:
        output.print_json({"requests": list(map(_as_json, found.requests)), "total": found.total})
        return
    print_requests(found, given["find"])
    if found.requests:
        flags = output.flags("--stream", given["stream"]) + output.flags("--tokenizer", given["tokenizer"])
        output.next_command("show", source, *flags, "--request", found.requests[0].id)


def _as_json(request: Any) -> Any:
    """`asdict` copies each token by itself, which takes seconds for a hundred long prompts."""
    import msgspec

    return msgspec.to_builtins(request)


def _one_thing(trace: "Trace", source: str, given: dict[str, Any], state: bool | None, *, as_json: bool) -> None:
    from vllm_trace.cli.reports import show as views
    from vllm_trace.replayer.journal.filling import filled, is_quick, states_in
    from vllm_trace.replayer.journal.subject import Subject
    from vllm_trace.replayer.session import Session
    from vllm_trace.traces.activity.queries import request_by_id, step_with_its_time
    from vllm_trace.traces.activity.requests import Request
    from vllm_trace.traces.summary import StepEvents, Summary, summarize

    subject, step = Subject(source, given["stream"], code=given["code"]), given["step"]
    subject.check()
    found: Summary | StepEvents | Request
    if given["request"] is not None:
        found = request_by_id(trace, given["request"], given["tokenizer"])
    else:
        found = summarize(trace) if step is None else step_with_its_time(trace, step)
    with contextlib.ExitStack() as stack:
        journal, states = None, {}
        if state or (state is None and not as_json and not isinstance(found, Summary) and is_quick(subject)):
            with output.progress() as progress, Session(progress) as session:
                journal = stack.enter_context(filled(subject, session.fill, step))
        if state and journal is not None:
            states["states"] = list(map(asdict, states_in(journal, step, getattr(found, "id", None))))
        if as_json:
            output.print_json(asdict(found) | states)
        elif isinstance(found, Summary):
            views.print_summary(found, source)
        elif isinstance(found, StepEvents):
            views.print_step(found, journal)
            _suggest_next(source, subject.stream, found.step, has_state=journal is not None)
        else:
            views.print_request(found, journal)
            _suggest_next(source, subject.stream, found.history[-1]["step"], has_state=journal is not None)


def _across(source: str, other: str, request: str | None, tokenizer: str | None, *, as_json: bool) -> int:
    from vllm_trace.cli.reports.hand_overs import print_hand_overs
    from vllm_trace.cli.reports.show import print_request
    from vllm_trace.traces.activity.queries import request_by_id
    from vllm_trace.traces.hand_overs import label, of_a_request, open_both, required_hand_overs

    traces = open_both(source, other)
    found = required_hand_overs(*traces)
    found = found if request is None else of_a_request(found, traces, request)
    halves = {(half.side, half.id): half for it in found for half in (it.source, it.target) if request is not None}
    histories = [(label(traces[side]), request_by_id(traces[side], own, tokenizer)) for side, own in halves]
    if as_json:
        requests = [{"trace": name, **asdict(history)} for name, history in histories]
        output.print_json({"hand_overs": list(map(asdict, found)), "requests": requests})
        return 0
    for name, history in histories:
        output.line((f"In {name}", "dim"))
        print_request(history, None)
    print_hand_overs(found)
    output.next_command(
        *(["view", source, other] if request else ["show", source, other, "--request", found[0].target.id])
    )
    return 0


def _suggest_next(source: str, stream: str | None, step: int, *, has_state: bool) -> None:
    place = [source, *output.flags("--stream", stream), "--step", step]
    output.next_command(*(["view", *place] if has_state else ["show", *place, "--state"]))
