"""The folder in which `trace fuzz` and `trace check` leave a scenario for each failure, and their report."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_trace.replayer.cases.records import ShrunkCase
from vllm_trace.replayer.cases.reproducers import headline, reproducer
from vllm_trace.replayer.failure import Failure, Finding
from vllm_trace.replayer.fuzz.groups import Group
from vllm_trace.replayer.results import JsonReport
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.text import replace_text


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
    variants: tuple[str, ...] = ()
    """The files of other forms that the same bug seems to take."""


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and earlier results are kept. Choose another -o.")


class ScenarioFolder:
    def __init__(self, path: Path, release: str | None, flags: Sequence[str]) -> None:
        """`flags` are those that a replay of its scenarios needs."""
        self.path, self._release, self._flags = path, release, flags
        self._written: dict[Group, tuple[Path, ShrunkCase]] = {}
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path} can't be created: {error.strerror}. Choose another -o.") from error

    def keep(self, group: Group, prefix: str = "") -> Found:
        """Write the group's scenario. `prefix` begins its name, and may be a folder."""
        it, played = group.minimal, group.minimal.played
        assert played.failure is not None
        words = [played.first_finding.kind] if played.first_finding else []
        words += [played.failure.function or ""] if isinstance(played.failure, Raised) else []
        name = "-".join([f"{prefix}{group.number:02}", *re.findall("[a-z0-9]+", " ".join(words).lower())]) + ".toml"
        path = self.path / name
        earlier, written = self._written.get(group, (path, None))
        if earlier != path or written is not it:
            path.parent.mkdir(exist_ok=True)
            replace_text(path, reproducer(played, self._release, it.needs, worker=not it.only_without_the_worker))
            self._written[group] = path, it
        if earlier != path:
            earlier.unlink(missing_ok=True)
        flags = [*self._flags, "--no-worker"] if it.only_without_the_worker else self._flags
        command = shlex.join(["trace", "replay", str(path), *flags, "--bisect"])
        counts = len(played.scenario.actions()), group.count, group.first.case, round(group.first.seconds, 1)
        return Found(name, headline(played), played.failure, played.first_finding, it.needs, *counts, command)

    def write_report(self, report: JsonReport, markdown: str) -> None:
        replace_text(self.path / "report.json", json.dumps(report.to_json(), indent=1) + "\n")
        replace_text(self.path / "report.md", markdown)
