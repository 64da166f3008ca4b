"""`trace triage`: read the log of a crash, and look for a scenario that fails in the same place."""

from typing import TYPE_CHECKING, Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output

if TYPE_CHECKING:
    from vllm_trace.replayer.triage.command import Triaged


@click.command()
@click.argument("log")
@click.option("--vllm", metavar="ENGINE", help="A release, a checkout or a revision. [default: the log's release]")
@options.seed
@click.option(
    "--minutes", type=click.FloatRange(0, min_open=True), default=3, metavar="N", help="Search so long. [default: 3]"
)
@click.option("--no-known", is_flag=True, help="Leave the known bugs out of the report and the search.")
@click.option("-o", "--output", "target", metavar="DIR", help="A new folder for the scenario. [default: this one]")
@options.jobs
@options.as_json
def triage(log: str, no_known: bool, target: str | None, as_json: bool, **given: Any) -> int:
    """Start from a vLLM log or a pasted bug report, with no trace. LOG is a file, or - for the standard input.

    \b
      trace triage server.log
      kubectl logs --previous my-pod | trace triage -

    Exit codes: 0 a scenario fails as the log does, 2 bad input, 125 none was found, 130 interrupted.
    """
    from vllm_trace.replayer.session import Session
    from vllm_trace.traces.text import read_log_text

    text = read_log_text(log)
    with output.progress(every=30) as progress, Session(progress) as session:
        done = session.triage(text, known=not no_known, output=target, **given)
    if as_json:
        output.print_json(done.to_json())
    else:
        _print(done, looked_up=not no_known)
    return 130 if done.interrupted else done.exit_code


def _print(done: "Triaged", *, looked_up: bool) -> None:
    from vllm_trace.cli.reports.replay import print_traceback
    from vllm_trace.tui.text import pairs

    output.line(("REPRODUCED", "bold green") if done.reproducer else ("NOT REPRODUCED", "bold yellow"))
    output.line(done.reason)
    facts = {"vLLM": done.vllm, "settings": pairs(done.settings), "its batch had": ", ".join(done.batch)}
    facts |= {"scenario": done.reproducer, "it needs": ", ".join(done.needs)}
    output.table((name, it) for name, it in facts.items() if it)
    if done.failure is not None:
        print_traceback(done.failure, short=True)
        if looked_up:
            output.heading("Known bugs that crash in this way" if done.known else "No known bug crashes in this way.")
    for bug in done.known:
        fix = f"Fixed in {bug.fixed_in}" if bug.fixed_in else "No release is known to fix it"
        output.line(f"  {bug.title.rstrip('.')}.")
        output.line(f"    Seen on {bug.seen_on}. {fix}. ", (" ".join(filter(None, [bug.report, bug.example])), "dim"))
    for warning in done.warnings:
        output.warning(warning)
    if done.command:
        output.line(("Next: ", "dim"), done.command)
