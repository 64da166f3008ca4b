"""`trace redact`: copy a trace without its users' text, and check that the copy still fails in the same way."""

from dataclasses import asdict
from typing import Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output


@click.command()
@click.argument("source", metavar="TRACE")
@click.option("-o", "--output", "target", required=True, metavar="TRACE", help="A new folder, or a .zip to attach.")
@click.option("--vllm", metavar="ENGINE", help="The recorded code, if that was no release.")
@options.stream
@options.code
@options.as_json
def redact(source: str, target: str, as_json: bool, **given: Any) -> int:
    """Write a copy that holds no text, ids or paths, and replay it to prove that it fails in the same way.

    Exit codes: 0 proven, 2 bad input, 125 written but not proven.
    """
    from vllm_trace.replayer.session import Session

    with output.progress() as progress, Session(progress) as session:
        done = session.redact(source, target, **given)
    if as_json:
        output.print_json(asdict(done))
    else:
        word = ("PROVEN", "bold green") if done.proven else ("NOT PROVEN", "bold yellow")
        output.line(word, f"  {target} is redacted")
        output.line(done.reason)
        output.next_command("replay", target, "--bisect")
    return 0 if done.proven else 125
