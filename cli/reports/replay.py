"""Print a replay's result: the verdict, the first bad step and what led to it; for a range, a row for each vLLM."""

import re
from collections.abc import Sequence
from typing import Any

from vllm_trace.cli.reports.output import heading, line, table, warning
from vllm_trace.replayer.compare.joined import Joined
from vllm_trace.replayer.compare.ranges import RangeResult
from vllm_trace.replayer.failure import VALID_IDS, Finding
from vllm_trace.replayer.results import Bisection, Change, Result
from vllm_trace.traces.raised import Raised
from vllm_trace.tui.text import COLOURS, brief, count, request_suffix, text

_MOST_FINDINGS, _MOST_CHANGES, _MOST_FRAMES = 4, 6, 4


def print_report(result: Result, source: str, patches: Sequence[str]) -> None:
    engine = " + ".join([f"vLLM {result.vllm}" if result.vllm else "vLLM", *patches])
    facts = [f"{source} on {engine}"]
    if result.steps:
        facts.append(f"{count(result.steps, 'step')} {'with' if result.worker else 'without'} the worker")
    if result.invented_answers:
        facts.append(count(result.invented_answers, "invented answer"))
    line(((result.verdict or result.outcome).upper(), COLOURS[result.outcome]), "  ", (", ".join(facts), "dim"))
    line(result.reason)
    # A run that no longer fails is best understood from the failure that it no longer has.
    failing = result if result.failure or result.baseline is None else result.baseline
    if result.bisect is not None and result.bisect.first_bad_step is not None:
        _print_bisection(result.bisect, failing, "" if failing is result else " of the baseline")
    else:
        _print_findings(result.findings)
    if isinstance(failing.failure, Raised) and (failing is result or result.bisect is not None):
        print_traceback(failing.failure, short=failing is not result)
    if result.bisect is not None and patches and result.baseline is not None:
        _print_divergence(result.bisect)
    about_steps = [it for it in result.warnings if it.step]
    for finding in (it for it in result.warnings if it not in about_steps[_MOST_FINDINGS:]):
        warning(finding.message, _place(finding))


def print_joined(result: Joined, names: Sequence[str], patches: Sequence[str]) -> None:
    line((result.outcome.upper(), COLOURS[result.outcome]), "  ", result.reason)
    _print_findings(result.findings)
    for name, run in zip(names, result.runs, strict=True):
        line()
        print_report(run, name, patches)


def _place(finding: Finding) -> str:
    return (f", step {finding.step}" if finding.step else "") + request_suffix(finding.request)


def _print_findings(findings: Sequence[Finding]) -> None:
    if findings:
        line()
    for finding in findings[:_MOST_FINDINGS]:
        line((finding.kind, "red"), f"{_place(finding)}: {finding.rule}.")
        line(f"  {finding.message}")
    if len(findings) > _MOST_FINDINGS:
        line((f"and {len(findings) - _MOST_FINDINGS} more; --json lists them", "dim"))


def _print_bisection(bisection: Bisection, failing: Result, whose: str) -> None:
    heading(f"First bad step{whose}: {bisection.first_bad_step}{request_suffix(bisection.request)}")
    if failing.findings:
        line("  Broken rule (", (failing.findings[0].kind, "red"), f"): {failing.findings[0].rule}.")
    else:
        line("  No check broke before vLLM raised.")
    heading("What led there")
    rows = [
        (f"step {it.step}", it.source.upper() if it.bad else it.source, it.text, it.bad) for it in bisection.history
    ]
    table([text(cell, "red" if is_bad else "") for cell in cells] for *cells, is_bad in rows)
    if later := _effects(failing.findings):
        heading("What followed")
        table((f"step {it.step}", text(it.kind.upper(), "red"), it.message) for it in later)
    if bisection.changes:
        heading("Fields that changed")
        table((_label(it), f"{brief(it.before)} -> {brief(it.after)}") for it in bisection.changes[:_MOST_CHANGES])
    for request_id, view in list(bisection.worker_view.items())[:2]:
        line((f"  The worker's view of {request_id!r}: ", "dim"), _worker_view(view))


def _effects(findings: Sequence[Finding]) -> list[Finding]:
    """The later findings worth showing: the first, and the first invalid token id, which on a GPU ends the run."""
    invalid = [it for it in findings[1:] if it.rule == VALID_IDS.words]
    return list(dict.fromkeys([*findings[1:2], *invalid[:1]]))


def _worker_view(view: dict[str, Any]) -> str:
    rows = f"row {brief(view['row'])}, previous row {brief(view['previous_row'])}"
    tokens = f"{view['num_computed_tokens']} of {view['num_tokens']} tokens computed"
    return f"{rows}, {tokens}" + (f", drafts {brief(view['draft_token_ids'])}" if view["draft_token_ids"] else "")


def _label(change: Change) -> str:
    return f"{change.request!r} {change.field}" if change.request else change.field


def print_traceback(raised: Raised, *, short: bool = False) -> None:
    heading(f"vLLM's traceback, step {raised.step}" if raised.step else "vLLM's traceback")
    frames = raised.traceback[-(1 if short else _MOST_FRAMES) :]
    for frame in frames:
        line(f"  {frame.file}{f':{frame.line}' if frame.line else ''} in {frame.function}")
    if frames:
        line((f"    {frames[-1].source}", "dim"))
    is_bare = bool(frames) and raised.message == frames[-1].source
    line("  ", (raised.type, "bold red"), "" if is_bare else f": {raised.message[:600]}")


def _print_divergence(bisection: Bisection) -> None:
    if bisection.first_difference is None:
        heading("The patched and the unpatched run never part.")
        return
    heading(f"The runs part at step {bisection.first_difference}")
    rows = [(_label(it), brief(it.before), brief(it.after)) for it in bisection.differences[:_MOST_CHANGES]]
    table(rows, header=("", "unpatched", "patched"))


def short_hashes(text: str) -> str:
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28}\b", r"\1", text)


def _what_happened(result: Result) -> str:
    failure = result.failure
    if result.outcome == "unknown":
        return short_hashes(result.reason)
    if failure is None:
        return f"{result.steps:,} steps, no check broke"
    what = f"{failure.kind}: {failure.rule}" if isinstance(failure, Finding) else failure.summary
    return f"step {failure.step}, {what}"


def print_range_row(result: Result, stderr: bool = False) -> None:
    outcome = (f"{result.outcome:<8}", COLOURS[result.outcome])
    scope = "worker" if result.worker else "core" if result.steps else ""
    name = f"  {short_hashes(result.vllm or ''):<13} "
    line(name, outcome, (f"{scope:<7}", "dim"), _what_happened(result), stderr=stderr)


def print_boundaries(result: RangeResult) -> None:
    runs = {it.vllm: it for it in result.runs}
    for boundary in result.boundaries:
        before, after = short_hashes(boundary.before), short_hashes(boundary.after)
        title = f": {boundary.title}" if boundary.title else ""
        heading(f"{boundary.change.capitalize()} between {before} and {after}{title}")
        for name in (boundary.before, boundary.after):
            print_range_row(runs[name])
        if boundary.skipped:
            line(f"  The change may also lie in {short_hashes(', '.join(boundary.skipped))}, which can't be judged.")
    line()
    line("" if result.boundaries else "No boundary. ", short_hashes(result.reason))
    notices = {it.message for run in result.runs for it in run.warnings if not it.step}
    for message in sorted(notices)[:4]:
        warning(message)
