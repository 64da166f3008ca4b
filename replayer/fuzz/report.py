"""What `trace fuzz` reports: report.json and report.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_trace.replayer.fuzz.bugs import bugs_among
from vllm_trace.replayer.fuzz.folder import Found, ScenarioFolder
from vllm_trace.replayer.fuzz.groups import Group
from vllm_trace.replayer.results import EXIT_CODES, JsonReport
from vllm_trace.traces.text import printable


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
    def __init__(self, folder: ScenarioFolder, vllm: str, seed: int, on_found: Callable[[Found], None]) -> None:
        self._folder, self._vllm, self._seed, self._on_found = folder, vllm, seed, on_found
        self._told: set[Group] = set()

    def _keep(self, bug: Sequence[Group]) -> Found:
        """The simplest form stands for the bug."""
        found, first = self._folder.keep(bug[0]), min((it.first for it in bug), key=lambda it: it.case)
        if self._told.isdisjoint(bug):
            self._on_found(found)
        self._told.update(bug)
        variants = tuple(self._folder.keep(it, "variants/").file for it in bug[1:])
        cases, seconds = sum(it.count for it in bug), round(first.seconds, 1)
        return replace(found, cases=cases, first_case=first.case, seconds=seconds, variants=variants)

    def write(self, groups: Sequence[Group], warnings: Sequence[str], **counts: Any) -> Fuzzed:
        fuzzed = Fuzzed(self._vllm, self._seed, tuple(map(self._keep, bugs_among(groups))), tuple(warnings), **counts)
        self._folder.write_report(fuzzed, _markdown(fuzzed))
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
        lines += [f"- Another form: [{file}]({file})" for file in it.variants]
    if fuzzed.refused:
        lines += ["", "## Not run", ""]
        lines += [f"- {count:,} times: {printable(why)}" for why, count in fuzzed.refused.items()]
    return "\n".join(lines) + "\n"
