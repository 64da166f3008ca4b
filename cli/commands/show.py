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
def show(source: str, step: int | None, request: str | None, state: bool | None, as_json: bool, **given: Any) -> int:
    """Print what a trace holds. Only the state needs an engine."""
    from vllm_trace.cli.reports import show as views
    from vllm_trace.replayer.journal.filling import filled, is_quick, states_in
    from vllm_trace.replayer.journal.subject import Subject
    from vllm_trace.replayer.session import Session
    from vllm_trace.traces.inputs import open_trace
    from vllm_trace.traces.summary import RequestHistory, StepEvents, Summary, find_request, find_step, summarize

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


def _suggest_next(source: str, stream: str | None, step: int, *, has_state: bool) -> None:
    place = [source, *output.flags("--stream", stream), "--step", step]
    output.next_command(*(["view", *place] if has_state else ["show", *place, "--state"]))
