"""The course of `trace check`: the user's inputs, the bundled scenarios, a search, and then the cures."""

import contextlib
import itertools
import random
import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.names import EngineName
from vllm_trace.replayer.cases.records import CaseResult, ShrunkCase
from vllm_trace.replayer.cases.reproducers import headline, release_of
from vllm_trace.replayer.check_change import confirm
from vllm_trace.replayer.check_change.doubts import Doubts
from vllm_trace.replayer.check_change.given import InputOnBothSides, bundled, toured
from vllm_trace.replayer.check_change.pair import Pair
from vllm_trace.replayer.check_change.report import Checked, markdown
from vllm_trace.replayer.check_change.search import CURED, GONE, NEW, Search
from vllm_trace.replayer.check_change.sides import Sides, open_sides
from vllm_trace.replayer.compare.inputs import Options
from vllm_trace.replayer.fuzz.command import made_up_cases
from vllm_trace.replayer.fuzz.folder import Found, ScenarioFolder, require_empty
from vllm_trace.replayer.fuzz.generation import ON_REQUEST, SHARES
from vllm_trace.replayer.fuzz.groups import FailingCase, Group
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.shrink.start import InputRun
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.schema import Scenario

MINUTES = 3.0
_CURING_SECONDS = 45
"""After so long, no further cure is looked into."""
_TOURED_AT_ONCE = 24


@dataclass(frozen=True)
class CheckOptions:
    changed: EngineName
    base: EngineName
    inputs: Sequence[Trace | Scenario]
    folder: Path | None
    seed: int | None
    minutes: float
    jobs: int | None
    flags: Sequence[str]
    """The options that `trace replay` needs to run a scenario on the changed code."""


def check(wanted: CheckOptions, engines: Engines, options: Options, progress: Progress) -> Checked:
    if wanted.folder is not None:
        require_empty(wanted.folder)
    sides = open_sides(engines, wanted.changed, wanted.base, options)
    with contextlib.closing(Pair(engines, sides, options, wanted.jobs, progress)) as pair:
        course = _Course(wanted, engines, options, sides, pair, progress)
        try:
            if pair.change.lines:
                course.run()
        except KeyboardInterrupt:
            return course.report(interrupted=True)
        return course.report(interrupted=False)


class _Course:
    def __init__(
        self, wanted: CheckOptions, engines: Engines, options: Options, sides: Sides, pair: Pair, progress: Progress
    ) -> None:
        self._wanted, self._engines, self._options, self._sides, self._pair = wanted, engines, options, sides, pair
        self._progress, self._doubts = progress, Doubts(pair.change)
        self._search = Search(pair, self._doubts, progress)
        self._seed = random.randrange(10**6) if wanted.seed is None else wanted.seed
        path = wanted.folder or Path(tempfile.mkdtemp(prefix="trace-check-"))
        self._folder = ScenarioFolder(path, release_of(wanted.changed, None), wanted.flags)
        self._new, self._cured, self._notes = list[Found](), list[Found](), list[str]()

    def run(self) -> None:
        pair, search = self._pair, self._search
        pair.start()
        features = set(SHARES) - {ON_REQUEST}
        source = made_up_cases(pair.pool, pair.target, pair.change, self._seed, features, None)
        for given in self._wanted.inputs:
            self._judge_input(given)
        self._progress("Running the bundled scenarios")
        search.take(list(bundled(pair)))
        with contextlib.closing(toured(pair, source, random.Random(self._seed))) as tour:
            while not search.new and (part := list(itertools.islice(tour, _TOURED_AT_ONCE))):
                search.take(part)
        if not search.cases:
            self._doubts.others.append("No scenario can be run on the changed code.")
        elif not self._new and pair.change.files:
            search.run(source, self._wanted.minutes)
        for group in search.new:
            self._new.append(self._folder.keep(replace(group, number=len(self._new) + 1), "new-"))
        self._confirm_cures()

    def _judge_input(self, source: Trace | Scenario) -> None:
        """The user asked about this very input, so any failure that only the changed code has in it is new."""
        path = Path(source.name if isinstance(source, Scenario) else source.path).absolute()
        try:
            both = InputOnBothSides(self._engines, self._sides, self._options, source)
        except CannotJudge as error:
            self._doubts.others.append(f"{path.name} can't be judged: {error}")
            return
        compared = both.compared
        self._doubts.lines |= compared.changed.lines
        if obstacle := compared.changed.obstacle or (compared.base and compared.base.obstacle):
            self._doubts.others.append(f"{path.name} can't be judged: {obstacle.message}")
        elif compared.new.failure:
            self._new.append(self._shrunk_input(source) or self._as_it_is(compared.new, path))
        elif compared.cured.failure and (judgement := both.verdict()).verdict != "fixed":
            self._doubts.others.append(f"{path.name} fails only on the base. {judgement.reason}")
        elif compared.cured.failure:
            self._cured.append(self._as_it_is(compared.cured, path))
        elif compared.changed.failure:
            self._notes.append(f"{path.name} fails on both sides: {headline(compared.changed)}.")

    def _shrunk_input(self, source: Trace | Scenario) -> Found | None:
        try:
            start = InputRun(self._engines, self._wanted.changed, source, self._options).smallest_start()
        except CannotJudge:
            return None
        (compared,) = self._pair.each([start.played.scenario], start.rules, clean_too=False)
        failing = FailingCase(compared.new, start.rules, 0, self._search.seconds)
        minimal = compared.new.failure and confirm.shrunk(self._pair, failing.played, start.rules, NEW, clean_too=False)
        return self._folder.keep(Group(len(self._new) + 1, minimal, failing, 1), "new-") if minimal else None

    def _as_it_is(self, played: CaseResult, path: Path) -> Found:
        """An input may hold users' prompts, so it is named and not copied."""
        assert played.failure is not None
        command = shlex.join(["trace", "replay", str(path), *self._wanted.flags, "--bisect"])
        counts = len(played.scenario.actions()), 1, 0, round(self._search.seconds, 1)
        return Found(str(path), headline(played), played.failure, played.first_finding, (), *counts, command)

    def _confirm_cures(self) -> None:
        """A cure takes the verdict `fixed`, so a change that only switches a feature off cures nothing."""
        deadline, known = time.monotonic() + _CURING_SECONDS, list[ShrunkCase]()
        for failing in self._search.maybe_cured.values():
            if time.monotonic() > deadline:
                self._notes.append("There was no time to confirm every cure.")
                return
            self._progress("Confirming a cure")
            minimal = confirm.shrunk(self._pair, failing.played, failing.rules, CURED, clean_too=True)
            if minimal is None or any(it.played.scenario.script == minimal.played.scenario.script for it in known):
                continue
            known.append(minimal)
            if self._is_fixed(minimal) and not confirm.is_an_old_bug(self._pair, minimal, failing.rules, GONE, NEW):
                self._cured.append(self._folder.keep(Group(len(self._cured) + 1, minimal, failing, 1), "cured-"))

    def _is_fixed(self, minimal: ShrunkCase) -> bool:
        options = replace(self._options, worker=False) if minimal.only_without_the_worker else self._options
        with contextlib.suppress(CannotJudge):
            both = InputOnBothSides(self._engines, self._sides, options, minimal.played.scenario)
            return both.verdict().verdict == "fixed"
        return False

    def report(self, *, interrupted: bool) -> Checked:
        change, search, doubts = self._pair.change, self._search, self._doubts
        warnings = [*["It was interrupted."] * interrupted, *doubts]
        if search.unconfirmed:
            warnings.append(f"{search.unconfirmed} cases failed only on the changed code, but not again in a replay.")
        moved = dict.fromkeys(headline(it.played) for it in search.moved)
        notes = [*self._notes, *(f"The base has this failure too, with other timing: {it}." for it in moved)]
        notes += () if self._new else doubts.contrast.notes()
        not_run = change.not_run(doubts.lines)
        checked = Checked(
            outcome="failed" if self._new else "unknown" if warnings else "clean",
            vllm=str(self._wanted.changed),
            base=str(self._wanted.base),
            seed=self._seed,
            folder=str(self._folder.path),
            new=tuple(self._new),
            cured=tuple(self._cured),
            changed_lines=len(change.lines),
            lines_run=len(change.lines) - len(not_run),
            not_run=tuple(not_run),
            warnings=tuple(warnings),
            notes=tuple(notes),
            cases=search.cases,
            shared=search.shared,
            seconds=round(search.seconds, 1),
            interrupted=interrupted,
        )
        self._folder.write_report(checked, markdown(checked))
        return checked
