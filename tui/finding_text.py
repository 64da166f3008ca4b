"""What went wrong in a run, as lines: the findings, what led to the first, and the traceback with vLLM's source."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from vllm_trace.replayer.failure import Failure, Finding
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.traces.raised import Raised
from vllm_trace.tui.text import COLOURS, joined, request_suffix, text

_MOST_FRAMES = 5


def headline(failure: Failure) -> Text:
    what = failure.kind if isinstance(failure, Finding) else failure.summary
    return joined((f"! {what}", "bold red"), f"{request_suffix(failure.request)}: {failure.message}")


def status_of(journal: Journal) -> Text:
    """The run's verdict, or how far its replay has got."""
    result, through = journal.result, journal.replayed.get("through", 0)
    if result is not None:
        word = (result.verdict or result.outcome).upper() if result.steps or result.failure else "NO STATE"
        return text(word, COLOURS[result.outcome])
    if through and journal.last_step and not (journal.is_recording and journal.last_step - through < 100):
        before = journal.replayed.get("since", 1) - 1
        return text(f"replaying {min((through - before) / max(journal.last_step - before, 1), 1):.0%}", "yellow")
    if journal.is_recording and through:
        return text("following", "yellow")
    return text(_progress(journal).split(" on ")[0].split(" (")[0] if journal.replays else "not replayed", "yellow")


def _progress(journal: Journal) -> str:
    return str(journal.replayed.get("doing", "Starting"))


def why_no_state(journal: Journal) -> str:
    if journal.is_replaying_a_part:
        return "The state comes from a replay, which starts at the checkpoint before this step…"
    if journal.result is not None:
        return f"The replay did not get here. {journal.result.reason}"
    progress = f". {_progress(journal)}…" if journal.replays else ", and none was asked for."
    return f"The state comes from a replay{progress}"


def finding_lines(journal: Journal) -> Iterator[Text]:
    """The lines of the findings pane, not yet wrapped."""
    result, findings = journal.result, [it for it in journal.failures if isinstance(it, Finding)]
    if result is not None and result.failure and result.bisect is not None and result.bisect.history:
        yield text(f"What led to step {result.bisect.first_bad_step}", "bold")
        for it in result.bisect.history:
            line = f"{it.step:>3} {it.source.upper() if it.bad else it.source:<9} {it.text}"
            yield text(line, "bold red" if it.bad else "")
    if findings:
        yield text("Broken rules", "bold")
    for finding in findings:
        yield joined(f"{finding.step:>3} ", (f"{finding.kind:<9}", "red"), f" {finding.rule}.")
        yield text(f"{'':14}Step {finding.step}{request_suffix(finding.request)}: {finding.message}", "dim")
    if journal.crash is not None:
        yield from _traceback(journal.crash, journal.replayed.get("sources", {}))
    yield joined(status_of(journal), "  ", result.reason if result else why_no_state(journal))
    for warning in result.warnings if result else ():
        yield joined(("warning", "yellow"), f", step {warning.step}" if warning.step else "", f": {warning.message}")
    if truncated := journal.recorded.get("truncated"):
        yield text(truncated, "yellow")


def _traceback(raised: Raised, sources: Mapping[tuple[str, int], Mapping[int, str]]) -> Iterator[Text]:
    yield text(f"vLLM's traceback, step {raised.step}", "bold")
    for frame in raised.traceback[-_MOST_FRAMES:]:
        yield text(f"  {frame.file}:{frame.line} in {frame.function}")
        around = sources.get((frame.file, frame.line)) if frame is raised.traceback[-1] else None
        lines = around or {frame.line: frame.source}
        indent = min(len(it) - len(it.lstrip()) for it in [*filter(None, lines.values()), " " * 80])
        for number, source in lines.items():
            is_here = bool(around) and number == frame.line
            yield text(f"  {'▸' if is_here else ' '}{number:>5}  {source[indent:]}", "bold" if is_here else "dim")
    yield joined("  ", (raised.type, "bold red"), f": {raised.message[:600]}")
