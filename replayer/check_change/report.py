"""What `trace check` reports: report.json, and report.md for a pull request."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from vllm_trace.engine.provision.changes import ChangedLine
from vllm_trace.replayer.fuzz.folder import Found
from vllm_trace.replayer.results import EXIT_CODES, JsonReport, Outcome
from vllm_trace.traces.text import printable

_MOST_ROWS, _LONGEST_SCENARIO = 30, 6000
"""GitHub takes comments of up to 65,536 characters."""


@dataclass(frozen=True)
class Checked(JsonReport):
    """The result of `trace check`, which report.json holds too."""

    outcome: Outcome
    vllm: str
    base: str
    seed: int
    folder: str
    """Where the scenarios and the report are."""
    new: tuple[Found, ...]
    cured: tuple[Found, ...]
    changed_lines: int
    lines_run: int
    not_run: tuple[ChangedLine, ...]
    warnings: tuple[str, ...]
    """Reasons why the change can't be called clean."""
    notes: tuple[str, ...]
    cases: int
    shared: int
    """Cases that fail on both sides."""
    seconds: float
    interrupted: bool

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome]

    @property
    def headline(self) -> str:
        if self.new:
            return f"{len(self.new)} new failure{'s' * (len(self.new) > 1)}"
        if self.warnings:
            return "no new failure, but the change can't be judged"
        return "no new failure" if self.changed_lines else "the change touches no code"

    @property
    def summary(self) -> str:
        if not self.changed_lines:
            return "Both sides have the same statements, so nothing was run. Comments and docstrings don't count."
        ran = f"{self.cases:,} cases ran {self.lines_run:,} of the {self.changed_lines:,} changed lines"
        shared = f" {self.shared:,} of them fail on the base too, and are left out." * bool(self.shared)
        return f"{ran}, in {self.seconds:.0f} s with seed {self.seed}.{shared}"

    def not_run_by_function(self) -> list[tuple[str, str, str]]:
        """The file, the function and its lines."""
        places = groupby(self.not_run, lambda it: (it.file, it.function))
        return [(*place, ", ".join(str(it.line) for it in lines if it.line)) for place, lines in places]


def markdown(checked: Checked) -> str:
    """Whatever comes from vLLM or from a scenario stands in code spans, so it can't mention or link to anything."""
    lines = [f"## trace check: {checked.headline}", "", f"Against {_code(checked.base)}. {checked.summary}"]
    lines += [f"\n**Not judged:** {_code(it)}" for it in checked.warnings]
    for title, failures in (("New", checked.new), ("Cured", checked.cured)):
        for it in failures:
            lines += ["", f"### {title}: {_code(it.title)}", "", *_failure(it, Path(checked.folder, it.file))]
    if rows := checked.not_run_by_function():
        lines += ["", "### Changed lines that never ran", ""]
        lines += [f"- {_code(' '.join(filter(None, row)))}" for row in rows[:_MOST_ROWS]]
        lines += [f"- and {len(rows) - _MOST_ROWS} more, in report.json"] * (len(rows) > _MOST_ROWS)
    lines += [f"\nNote: {_code(it)}" for it in checked.notes]
    if checked.outcome == "clean" and checked.changed_lines:
        lines += ["", "This is evidence, not proof. No GPU, model or network took part."]
    return "\n".join(lines) + "\n"


def _failure(found: Found, file: Path) -> Iterator[str]:
    for failure in dict.fromkeys(filter(None, (found.first_finding, found.failure))):
        yield f"- Step {failure.step}: {_code(failure.message[:300] or found.title)}"
    if found.needs:
        yield f"- It needs {', '.join(found.needs)}."
    yield f"- {_code(found.command)}"
    # A user's own input is named by its absolute path, and is not quoted.
    if not Path(found.file).is_absolute() and len(text := file.read_text()) <= _LONGEST_SCENARIO:
        fence = _fence(text, 3)
        yield f"\n<details><summary>{found.file}</summary>\n\n{fence}toml\n{text}{fence}\n\n</details>"


def _code(text: str) -> str:
    text, fence = printable(text), _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _fence(text: str, least: int) -> str:
    runs: Sequence[str] = re.findall("`+", text)
    return "`" * max([least, *(len(it) + 1 for it in runs)])
