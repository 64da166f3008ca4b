"""`trace snapshot`: copy a trace while its server is still running."""

from pathlib import Path

import click

from vllm_trace.cli.reports import output
from vllm_trace.traces.errors import InputError


@click.command()
@click.argument("source", metavar="TRACE", type=Path)
@click.option("-o", "--output", "target", required=True, type=Path, metavar="COPY", help="A new folder or .zip.")
def snapshot(source: Path, target: Path) -> None:
    """Copy a trace while it is being recorded. The server is not disturbed, and nothing is dropped from the copy."""
    from vllm_trace.traces.format.reader import Trace
    from vllm_trace.traces.format.writer import copy_trace

    Trace(source)
    if not source.is_dir():
        raise InputError(f"{source} is a zip file, which no longer changes. Copy it like any file.")
    copy_trace(source, target)
    output.line(f"Copied {source} to {target}.")
    output.next_command("replay", target, "--bisect")
