"""The report of a replay on a range: a row for each engine as it is run, then the boundaries."""

import re

from vllm_trace.cli.output import heading, line
from vllm_trace.replayer.compare.ranges import RangeResult
from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.results import Result
from vllm_trace.tui.text import COLOURS

_WORDS = {"fixed": "Fixed", "broken": "Broken", "changed": "Changed"}


def short(text: str) -> str:
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28}\b", r"\1", text)


def what_happened(result: Result) -> str:
    failure = result.failure
    if result.outcome == "unknown":
        return short(result.reason)
    if failure is None:
        return f"{result.steps:,} steps, no check broke"
    what = f"{failure.kind}: {failure.rule}" if isinstance(failure, Finding) else failure.summary
    return f"step {failure.step}, {what}"


def print_row(result: Result, *, stderr: bool) -> None:
    line(
        f"  {short(result.vllm or ''):<13} ",
        (f"{result.outcome:<8}", COLOURS[result.outcome]),
        (f"{'worker' if result.worker else 'core' * bool(result.steps):<7}", "dim"),
        what_happened(result),
        stderr=stderr,
    )


def print_boundaries(result: RangeResult) -> None:
    runs = {it.vllm: it for it in result.runs}
    for boundary in result.boundaries:
        before, after = short(boundary.before), short(boundary.after)
        heading(
            f"{_WORDS[boundary.change]} between {before} and {after}" + f": {boundary.title}" * bool(boundary.title)
        )
        for name in (boundary.before, boundary.after):
            print_row(runs[name], stderr=False)
        if boundary.skipped:
            line(f"  The change may also lie in {short(', '.join(boundary.skipped))}, which can't be judged.")
    line()
    line("No boundary. " * (not result.boundaries), short(result.reason))
    notices = {it.message for run in result.runs for it in run.warnings if not it.step}
    for message in sorted(notices)[:4]:
        line(("warning", "yellow"), f": {message}")
