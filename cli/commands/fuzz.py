"""`trace fuzz`: run random workloads on vLLM's scheduler, and report the distinct failures."""

from pathlib import Path
from typing import Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output
from vllm_trace.tui.text import count


@click.command()
@click.argument("around", metavar="[INPUT]", required=False)
@click.option("-o", "--output", "target", required=True, metavar="DIR", help="A new folder for scenarios and report.")
@click.option(
    "--vllm", metavar="ENGINE", help="A release, a checkout or a revision. [default: the input's own, or latest]"
)
@options.patches
@options.seed
@click.option("--cases", type=click.IntRange(1), metavar="N", help="Stop after so many cases.")
@click.option(
    "--minutes", type=click.FloatRange(0, min_open=True), metavar="N", help="Stop after so long. [default: 2]"
)
@click.option(
    "--worker/--no-worker", default=None, help="Replay the model runner in all cases, or none. [default: some]"
)
@click.option("--reuse-ids", is_flag=True, help="Also submit an id again after aborting it.")
@click.option("--with", "having", multiple=True, metavar="FEATURE", help="Give each case one of these, such as nixl.")
@click.option("--without", multiple=True, metavar="FEATURE", help="Leave out a feature, such as streaming. Repeatable.")
@options.stream
@options.code
@options.jobs
@options.ray
@options.as_json
def fuzz(target: str, as_json: bool, **given: Any) -> int:
    """Search for races, with made-up frontends and timings. With INPUT, move its actions in time instead.

    \b
      trace fuzz --vllm latest --minutes 10 -o found
      trace fuzz example:42492 --patch example:42492-fix --cases 500 -o near

    Exit codes: 0 nothing failed, 1 failures were found, 2 bad input, 125 can't judge, 130 interrupted.
    """
    from vllm_trace.replayer.fuzz.folder import Found
    from vllm_trace.replayer.session import Session

    def print_found(found: Found) -> None:
        needs = ", ".join(found.needs) or "nothing special"
        output.line(("found ", "red"), f"{found.file}, which needs {needs}", stderr=True)

    if given["cases"] and given["minutes"]:
        raise click.UsageError("Give --cases or --minutes, not both.")
    for option in ("having", "without"):
        given[option] = [word.strip() for it in given[option] for word in it.split(",")]
    with output.progress(every=30) as progress, Session(progress) as session:
        done = session.fuzz(target, on_found=print_found, **given)
    if as_json:
        output.print_json(done.to_json())
    else:
        word = {0: ("CLEAN", "bold green"), 1: ("FAILED", "bold red")}.get(done.exit_code, ("UNKNOWN", "bold yellow"))
        when = ", when interrupted" if done.interrupted else ""
        output.line(word, f"  {count(len(done.failures), 'distinct failure')}{when}")
        output.line(done.summary)
        if done.failures:
            rows = ((it.file, f"{it.cases:,}", it.actions, ", ".join(it.needs)) for it in done.failures)
            output.table(rows, header=("scenario", "cases", "actions", "needs"))
        if done.refused:
            output.line(f"{count(sum(done.refused.values()), 'case')} could not be run; the report says why.")
        for warning in done.warnings:
            output.warning(warning)
        output.line(f"The report is {Path(target, 'report.md')}.")
        if done.failures:
            output.line(("Next: ", "dim"), done.failures[0].command)
    return 130 if done.interrupted else done.exit_code
