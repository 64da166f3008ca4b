"""`trace show`: print a trace's summary, one of its steps, or the history of one request."""

import contextlib
from dataclasses import asdict
from typing import Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output
from vllm_trace.traces.errors import InputError


@click.command()
@click.argument("source", metavar="TRACE")
@click.argument("other", required=False)
@click.option("--step", type=int, metavar="N", help="One step: its actions, its batch and its outputs.")
@click.option(
    "--request", metavar="ID", help="One request's tokens and history. A response's id or an X-Request-Id works too."
)
@click.option(
    "--state/--no-state",
    default=None,
    help="With either, add what changed in the scheduler and the worker. This replays. [default: if that is quick]",
)
@options.stream
@options.code
@options.as_json
def show(
    source: str,
    other: str | None,
    step: int | None,
    request: str | None,
    state: bool | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Print what a trace holds. Only the state needs an engine.

    With OTHER, the two are the recordings of a prefiller and its decoder, and a request is followed across both.
    """
    from vllm_trace.cli.reports import show as views
    from vllm_trace.replayer.journal.filling import filled, is_quick, states_in
    from vllm_trace.replayer.journal.subject import Subject
    from vllm_trace.replayer.session import Session
    from vllm_trace.traces.inputs import open_trace
    from vllm_trace.traces.summary import RequestHistory, StepEvents, Summary, find_request, find_step, summarize

    if other is not None:
        if step is not None or state or given["stream"]:
            raise click.UsageError("--step, --state and --stream are for one trace. Give only that one.")
        return _across(source, other, request, as_json=as_json)
    if step is not None and request is not None:
        raise click.UsageError("--step and --request don't go together.")
    if state and step is None and request is None:
        raise click.UsageError("--state goes with --step or --request.")
    subject = Subject(source, **given)
    trace = open_trace(source, subject.stream)
    subject.check()
    found: Summary | StepEvents | RequestHistory
    if request is not None:
        found = find_request(trace, request)
    else:
        found = summarize(trace) if step is None else find_step(trace, step)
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
    if trace.damage is None:
        return 0
    output.error(str(summarize(trace).truncated))
    return InputError.exit_code


def _across(source: str, other: str, request: str | None, *, as_json: bool) -> int:
    from vllm_trace.cli.reports.hand_overs import print_hand_overs
    from vllm_trace.cli.reports.show import print_request
    from vllm_trace.traces.hand_overs import label, of_a_request, open_both, required_hand_overs
    from vllm_trace.traces.summary import find_request

    traces = open_both(source, other)
    found = required_hand_overs(*traces)
    found = found if request is None else of_a_request(found, traces, request)
    halves = {(half.side, half.id): half for it in found for half in (it.source, it.target) if request is not None}
    histories = [(label(traces[side]), find_request(traces[side], own)) for side, own in halves]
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
