"""The report of a replay. With --bisect it tells the whole failure in one screen."""

from collections.abc import Sequence
from typing import Any

from vllm_trace.cli.output import heading, line, table
from vllm_trace.replayer.failure import VALID_IDS, Finding
from vllm_trace.replayer.results import Bisection, Change, Result
from vllm_trace.traces.raised import Raised
from vllm_trace.tui.text import COLOURS, brief, count, text

_MOST_FINDINGS, _MOST_CHANGES, _MOST_FRAMES = 4, 6, 4


def print_report(result: Result, source: str, patches: Sequence[str]) -> None:
    engine = " + ".join([f"vLLM {result.vllm}" if result.vllm else "vLLM", *patches])
    facts = [f"{source} on {engine}"]
    if result.steps:
        facts.append(f"{count(result.steps, 'step')} {'with' if result.worker else 'without'} the worker")
    if result.invented_answers:
        facts.append(count(result.invented_answers, "invented answer"))
    line(
        ((result.verdict or result.outcome).upper(), COLOURS[result.outcome]),
        "  ",
        (", ".join(facts), "dim"),
    )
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
        _print_parting(result.bisect)
    about_steps = [it for it in result.warnings if it.step]
    for warning in (it for it in result.warnings if it not in about_steps[_MOST_FINDINGS:]):
        line(("warning", "yellow"), f"{_place(warning)}: {warning.message}")


def _place(finding: Finding) -> str:
    return f", step {finding.step}" * bool(finding.step) + f", request {finding.request!r}" * bool(finding.request)


def _print_findings(findings: Sequence[Finding]) -> None:
    if findings:
        line()
    for finding in findings[:_MOST_FINDINGS]:
        line((finding.kind, "red"), f"{_place(finding)}: {finding.rule}.")
        line(f"  {finding.message}")
    if len(findings) > _MOST_FINDINGS:
        line((f"and {len(findings) - _MOST_FINDINGS} more; --json lists them", "dim"))


def _print_bisection(bisection: Bisection, failing: Result, whose: str) -> None:
    request = f", request {bisection.request!r}" if bisection.request else ""
    heading(f"First bad step{whose}: {bisection.first_bad_step}{request}")
    if failing.findings:
        line("  Broken rule (", (failing.findings[0].kind, "red"), f"): {failing.findings[0].rule}.")
    else:
        line("  No check broke before vLLM raised.")
    heading("What led there")
    table(
        [
            text(cell, "red" * it.bad)
            for cell in (f"step {it.step}", it.source.upper() if it.bad else it.source, it.text)
        ]
        for it in bisection.history
    )
    if later := _effects(failing.findings):
        heading("What followed")
        table((f"step {it.step}", text(it.kind.upper(), "red"), it.message) for it in later)
    if bisection.changes:
        heading("Fields that changed")
        table((_subject(it), f"{brief(it.before)} -> {brief(it.after)}") for it in bisection.changes[:_MOST_CHANGES])
    for request_id, view in list(bisection.worker_view.items())[:2]:
        line((f"  The worker's view of {request_id!r}: ", "dim"), worker_view(view))


def _effects(findings: Sequence[Finding]) -> list[Finding]:
    """Of the later findings, the first, and the first invalid id, which on a GPU ends the run."""
    invalid = [it for it in findings[1:] if it.rule == VALID_IDS.words]
    return list(dict.fromkeys([*findings[1:2], *invalid[:1]]))


def worker_view(view: dict[str, Any]) -> str:
    rows = f"row {brief(view['row'])}, previous row {brief(view['previous_row'])}"
    tokens = f"{view['num_computed_tokens']} of {view['num_tokens']} tokens computed"
    return f"{rows}, {tokens}" + f", drafts {brief(view['draft_token_ids'])}" * bool(view["draft_token_ids"])


def _subject(change: Change) -> str:
    return f"{change.request!r} {change.field}" if change.request else change.field


def print_traceback(raised: Raised, *, short: bool = False) -> None:
    heading(f"vLLM's traceback, step {raised.step}")
    frames = raised.traceback[-(1 if short else _MOST_FRAMES) :]
    for frame in frames:
        line(f"  {frame.file}:{frame.line} in {frame.function}")
    if frames:
        line((f"    {frames[-1].source}", "dim"))
    is_bare = bool(frames) and raised.message == frames[-1].source
    line("  ", (raised.type, "bold red"), "" if is_bare else f": {raised.message[:600]}")


def _print_parting(bisection: Bisection) -> None:
    if bisection.first_difference is None:
        heading("The patched and the unpatched run never part.")
        return
    heading(f"The runs part at step {bisection.first_difference}")
    rows = [(_subject(it), brief(it.before), brief(it.after)) for it in bisection.differences[:_MOST_CHANGES]]
    table(rows, header=("", "unpatched", "patched"))
