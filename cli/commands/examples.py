"""`trace examples`: list or print the bundled traces, scenarios and patches."""

import sys

import click

from vllm_trace.cli.reports import output


@click.command()
@click.argument("name", required=False)
def examples(name: str | None) -> None:
    """List the bundled traces, scenarios and patches, or print the scenario or patch NAME."""
    from vllm_trace.traces.inputs import EXAMPLE, describe_examples, locate

    if name is not None:
        sys.stdout.write(locate(EXAMPLE + name.removeprefix(EXAMPLE), ".toml", ".patch").read_text())
        return
    rows = describe_examples()
    output.table(rows, header=("name", "kind", "vLLM", "what it shows"))
    output.next_command("replay", rows[0][0], "--bisect")
