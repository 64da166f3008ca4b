"""`trace check`: does this change to vLLM break anything?"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output

if TYPE_CHECKING:
    from vllm_trace.replayer.check_change.report import Checked

_WORDS = {"clean": ("CLEAN", "bold green"), "failed": ("FAILED", "bold red"), "unknown": ("UNKNOWN", "bold yellow")}
_MOST_ROWS = 20


@click.command()
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option("--vllm", metavar="ENGINE", help="The changed code. [default: the checkout that you are in, or latest]")
@options.patches
@click.option(
    "--base", metavar="ENGINE", help="The unchanged code. [default: without the patches, or the merge base with main]"
)
@options.seed
@click.option(
    "--minutes", type=click.FloatRange(0, min_open=True), default=3, metavar="N", help="Search so long. [default: 3]"
)
@click.option("-o", "--output", "target", metavar="DIR", help="A new folder for scenarios and report.")
@options.code
@options.jobs
@options.as_json
def check(target: str | None, as_json: bool, **given: Any) -> int:
    """Search a change to vLLM for failures that the code did not have before. INPUTs are traces or scenarios.

    \b
      cd ~/vllm && trace check
      trace check --vllm 0.17.1 --patch example:42492-fix --minutes 1

    Exit codes: 0 no new failure, 1 a new failure, 2 bad input, 125 changed code never ran or can't be run,
    130 interrupted.
    """
    from vllm_trace.replayer.session import Session

    with output.progress(every=30) as progress, Session(progress) as session:
        done = session.check(output=target, **given)
    if as_json:
        output.print_json(done.to_json())
    else:
        _print(done)
    return 130 if done.interrupted else done.exit_code


def _print(done: "Checked") -> None:
    output.line(_WORDS[done.outcome], f"  {done.headline}")
    output.line(f"Against {done.base}. {done.summary}")
    for title, failures in (("New", done.new), ("Cured", done.cured)):
        for it in failures:
            output.heading(f"{title}: {it.title}")
            for failure in dict.fromkeys(filter(None, (it.first_finding, it.failure))):
                if failure.message:
                    output.line(f"  step {failure.step}: {failure.message[:300]}")
            output.line(f"  {it.file}", f" needs {', '.join(it.needs)}" * bool(it.needs))
    if rows := done.not_run_by_function():
        output.heading("Changed lines that never ran")
        output.table([*rows[:_MOST_ROWS], *[("and more, in report.json",)] * (len(rows) > _MOST_ROWS)])
    output.line()
    for note in done.notes:
        output.line(note)
    for warning in done.warnings:
        output.warning(warning)
    output.line(f"The report is {Path(done.folder, 'report.md')}.")
    if done.new:
        output.line(("Next: ", "dim"), done.new[0].command)
