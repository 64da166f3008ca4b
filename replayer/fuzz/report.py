"""The folder that a search writes: a scenario for each group of failures, report.md and report.json."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_trace.replayer.cases.reproducers import headline, reproducer
from vllm_trace.replayer.failure import Failure, Finding
from vllm_trace.replayer.fuzz.groups import Group
from vllm_trace.replayer.results import EXIT_CODES, JsonReport
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.text import printable, replace_text


@dataclass(frozen=True)
class Found:
    file: str
    title: str
    failure: Failure
    first_finding: Finding | None
    needs: tuple[str, ...]
    actions: int
    cases: int
    """How many failed in this way, with these ingredients."""
    first_case: int
    seconds: float
    """Until the first of them."""
    command: str


@dataclass(frozen=True)
class Fuzzed(JsonReport):
    """The result of a search, which report.json holds too."""

    vllm: str
    seed: int
    failures: tuple[Found, ...]
    warnings: tuple[str, ...]
    cases: int
    with_the_worker: int
    failed: int
    unconfirmed: int
    states: int
    seconds: float
    jobs: int
    refused: dict[str, int]
    """Why cases could not be run, and how often. Most are combinations of features that this vLLM doesn't offer."""
    interrupted: bool

    @property
    def exit_code(self) -> int:
        is_unsure = self.failed or self.warnings or not self.cases
        return EXIT_CODES["failed" if self.failures else "unknown" if is_unsure else "clean"]

    @property
    def summary(self) -> str:
        cases = f"{self.cases:,} cases on vLLM {self.vllm} in {self.seconds:.0f} s with seed {self.seed}"
        reached = f"They reached {self.states:,} states, and {self.failed:,} failed."
        return f"{cases}, {self.with_the_worker:,} of them with the worker. {reached}"


class Report:
    def __init__(self, folder: Path, vllm: str, release: str | None, seed: int, flags: Sequence[str]) -> None:
        """`flags` are those that a replay of its scenarios needs."""
        self._folder, self._vllm, self._release, self._seed, self._flags = folder, vllm, release, seed, flags
        self.on_found: Callable[[Found], None] = lambda found: None
        self._told: set[tuple[int, tuple[str, ...]]] = set()

    def keep(self, group: Group) -> None:
        it = group.minimal
        text = reproducer(it.played, self._release, it.needs, worker=not it.only_without_the_worker)
        replace_text(self._path(group), text)
        if (group.number, it.needs) not in self._told:
            self._told.add((group.number, it.needs))
            self.on_found(self._found(group))

    def _path(self, group: Group) -> Path:
        played = group.minimal.played
        words = [played.first_finding.kind] if played.first_finding else []
        words += [played.failure.function or ""] if isinstance(played.failure, Raised) else []
        name = "-".join([f"{group.number:02}", *re.findall("[a-z0-9]+", " ".join(words).lower())])
        return self._folder / f"{name}.toml"

    def _found(self, group: Group) -> Found:
        it, played, path = group.minimal, group.minimal.played, self._path(group)
        assert played.failure is not None
        flags = [*self._flags, "--no-worker"] if it.only_without_the_worker else self._flags
        command = shlex.join(["trace", "replay", str(path), *flags, "--bisect"])
        counts = len(played.scenario.actions()), group.count, group.first.case, round(group.first.seconds, 1)
        return Found(path.name, headline(played), played.failure, played.first_finding, it.needs, *counts, command)

    def write(self, groups: Sequence[Group], warnings: Sequence[str], **counts: Any) -> Fuzzed:
        fuzzed = Fuzzed(self._vllm, self._seed, tuple(map(self._found, groups)), tuple(warnings), **counts)
        replace_text(self._folder / "report.json", json.dumps(fuzzed.to_json(), indent=1) + "\n")
        replace_text(self._folder / "report.md", _markdown(fuzzed))
        return fuzzed


def _markdown(fuzzed: Fuzzed) -> str:
    cut_short = " It did not run to its end." if fuzzed.interrupted else ""
    lines = [f"# trace fuzz on vLLM {fuzzed.vllm}", "", fuzzed.summary + cut_short]
    lines += [f"\nWarning: {printable(it)}" for it in fuzzed.warnings]
    for it in fuzzed.failures:
        lines += ["", f"## [{it.file}]({it.file})", "", f"{it.title}.", ""]
        shown = dict.fromkeys(filter(None, (it.first_finding, it.failure)))
        lines += [f"- Step {failure.step}: `{printable(failure.message)[:300]}`" for failure in shown]
        lines += [f"- It needs {', '.join(it.needs) or 'nothing special'}."]
        lines += [f"- Cases: {it.cases:,}. The first was case {it.first_case:,}, after {it.seconds:.0f} s."]
        lines += [f"- `{it.command}`"]
    if fuzzed.refused:
        lines += ["", "## Not run", ""]
        lines += [f"- {count:,} times: {printable(why)}" for why, count in fuzzed.refused.items()]
    return "\n".join(lines) + "\n"
