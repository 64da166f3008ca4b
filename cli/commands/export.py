"""`trace export`: convert a run to a scenario file, a test or a Perfetto timeline."""

from dataclasses import asdict
from typing import Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output


@click.command()
@click.argument("source", metavar="INPUT")
@click.option(
    "--to", required=True, type=click.Choice(["scenario", "pytest", "vllm-test", "perfetto"]), help="What to write."
)
@click.option("-o", "--output", "target", required=True, metavar="FILE", help="A new file.")
@options.one_engine
@options.worker
@options.stream
@options.code
@options.as_json
def export(source: str, target: str, as_json: bool, **given: Any) -> int:
    """Write a run as a scenario, as a test, or as a timeline for Perfetto.

    A `pytest` test replays the run with vllm-trace. A `vllm-test` needs only vLLM and pytest.

    A scenario or a test holds all of the input, with its tokens. `trace shrink` first makes it small and private.

    Exit codes: 0 written, 2 bad input, 125 it can't be written, or doesn't end as the input does.
    """
    from vllm_trace.replayer.session import Session

    with output.progress() as progress, Session(progress) as session:
        done = session.export(source, target, **given)
    if as_json:
        output.print_json(asdict(done))
    else:
        output.line(("EXPORTED", "bold green") if done.faithful else ("NOT THE SAME", "bold yellow"), f"  {target}")
        output.line(done.reason)
        if given["to"] == "scenario":
            output.next_command("replay", target, *output.flags("--code", *given["code"]), "--bisect")
        elif given["to"] == "pytest":
            output.next_command(target, "--trace-vllm", "CHECKOUT", program="pytest")
        elif given["to"] == "vllm-test":
            output.next_command(target, program="pytest")
    return 0 if done.faithful else 125
