"""`trace show`."""

from dataclasses import asdict

import click

from vllm_trace.cli import output
from vllm_trace.traces.errors import InputError


@click.command()
@click.argument("source", metavar="TRACE")
@click.option("--step", type=int, metavar="N", help="One step: its actions, its batch and its outputs.")
@click.option("--request", metavar="ID", help="One request's tokens and history. The API client's id works too.")
@click.option("--state", is_flag=True, help="With either, add the state in scheduler and worker. This replays.")
@click.option("--stream", metavar="N", help="Which engine, if the trace holds several. [default: one that crashed]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def show(source: str, step: int | None, request: str | None, state: bool, stream: str | None, as_json: bool) -> int:
    """Print what a trace holds. Only --state needs an engine."""
    from vllm_trace.cli import views
    from vllm_trace.replayer.session import Session
    from vllm_trace.traces.inputs import open_trace
    from vllm_trace.traces.summary import find_request, find_step, summarize

    if step is not None and request is not None:
        raise click.UsageError("--step and --request don't go together.")
    if state and step is None and request is None:
        raise click.UsageError("--state goes with --step or --request.")
    trace = open_trace(source, stream)
    found: views.View
    if request is not None:
        found = find_request(trace, request)
    else:
        found = summarize(trace) if step is None else find_step(trace, step)
    states = None
    if state:
        with output.progress() as progress, Session(progress) as session:
            states = session.states(trace, step=step, request=getattr(found, "id", None))
    if as_json:
        output.print_json(asdict(found) | ({} if states is None else {"states": list(map(asdict, states))}))
    else:
        views.print_view(found, source, states)
    if trace.damage is None:
        return 0
    output.error(str(summarize(trace).truncated))
    return InputError.exit_code
