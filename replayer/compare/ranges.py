"""One input on a range of releases or commits: run them all, or search for the point at which the result changes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from vllm_trace.engine.provision.names import EngineName, title_of
from vllm_trace.replayer.compare.members import AnyReplay, Judged, PortableInput, judge_in_a_slot, judge_member
from vllm_trace.replayer.compare.outcomes import Baseline, unknown
from vllm_trace.replayer.compare.search import find_change
from vllm_trace.replayer.failure import Signature
from vllm_trace.replayer.pool.slots import Pending, Pool
from vllm_trace.replayer.results import EXIT_CODES, JsonReport, Result
from vllm_trace.traces.errors import CannotJudge

_Change = Literal["fixed", "broken", "changed"]


@dataclass(frozen=True)
class Boundary:
    before: str
    after: str
    change: _Change
    skipped: tuple[str, ...] = ()
    """The members between the two, which can't be judged. The change may lie in any of them."""
    title: str = ""
    """The subject line of the commit `after`."""


@dataclass(frozen=True)
class RangeResult(JsonReport):
    runs: tuple[Result, ...]
    """Of the members that were tried, oldest first."""
    boundaries: tuple[Boundary, ...]
    reason: str
    members: int
    exit_code: int


class Range:
    def __init__(self, replay: AnyReplay, members: Sequence[EngineName], on_run: Callable[[Result], None]) -> None:
        self._replay, self._members, self._on_run = replay, members, on_run
        self._results: dict[int, Result] = {}
        self._runs: dict[int, Judged] = {}

    def sweep(self, pool: Pool, portable: PortableInput) -> RangeResult:
        """Unless the input has a failure of its own, members are judged by the first that fails.

        Those that were begun before that was known are run again.
        """
        count, begun = len(self._members), dict[int, Pending]()
        for index in range(count):
            failing = self._failing(range(index))
            if failing is not None and failing is self._runs.get(index - 1) and failing.result.verdict is None:
                while begun:
                    begun.popitem()[1].cancel()
            for it in range(index, min(index + pool.size + 1, count)):
                begun[it] = begun.get(it) or pool.submit(judge_in_a_slot, portable, self._members[it], failing)
            self._note(index, begun.pop(index).result)
        self._give_verdicts(lambda name, last: pool.submit(judge_in_a_slot, portable, name, last).result)
        outcomes = {result.outcome for result in self._results.values()}
        worst = next(it for it in ("failed", "unknown", "clean") if it in outcomes)
        counts = ", ".join(
            f"{count} {it}" for it in EXIT_CODES if (count := sum(r.outcome == it for r in self._results.values()))
        )
        return self._result(f"Of {len(self._members)} engines: {counts}.", EXIT_CODES[worst])

    def bisect(self) -> RangeResult:
        """Like `git bisect`, it finds one boundary. Where there are several, it prefers one of outcome."""
        count, no_boundary = len(self._members), EXIT_CODES["unknown"]
        self._start(0, count - 1)
        found = find_change(count, self._judged, self._signature)
        self._give_verdicts(lambda name, last: functools.partial(judge_member, self._replay, name, last))
        if not found:
            return self._result("Fewer than two engines in the range can be judged.", no_boundary)
        low, high = found[0], found[-1]
        if self._signature(low) == self._signature(high):
            alike = "fail in the same way" if self._signature(low) else "are clean"
            ends = f"Both {self._members[low]} and {self._members[high]} {alike}."
            return self._result(ends + " Something between them may differ." * (len(found) > 2), no_boundary)
        return self._result(self._what_else_changes(low), 0)

    def _what_else_changes(self, found: int) -> str:
        judged = [index for index in sorted(self._results) if self._results[index].outcome != "unknown"]
        reason = f"{len(self._results)} of {len(self._members)} engines were run."
        for one, other in pairwise(judged):
            if one != found and self._signature(one) != self._signature(other):
                reason += f" The result changes again between {self._members[one]} and {self._members[other]}."
        return reason

    def _start(self, *indices: int) -> None:
        """Importing vLLM takes most of the time, and several can do that at once."""
        for index in indices:
            with contextlib.suppress(CannotJudge):  # its run will say so
                self._replay.start(self._members[index])

    def _signature(self, index: int) -> Signature | None:
        return self._runs[index].run.signature if self._results[index].outcome == "failed" else None

    def _failing(self, among: Iterable[int]) -> Judged | None:
        failed = (it for it in among if it in self._results and self._results[it].outcome == "failed")
        return next((self._runs[index] for index in failed), None)

    def _judged(self, index: int) -> bool:
        if index not in self._results:
            self._note(index, lambda: judge_member(self._replay, self._members[index], self._failing(range(index))))
        return self._results[index].outcome != "unknown"

    def _note(self, index: int, judged: Callable[[], Judged]) -> None:
        try:
            self._runs[index] = judged()
            self._results[index] = self._runs[index].result
        except CannotJudge as error:
            self._results[index] = unknown(str(self._members[index]), error)
        self._on_run(self._results[index])

    def _give_verdicts(self, start: Callable[[EngineName, Judged], Callable[[], Judged]]) -> None:
        """Compare the members that had no failure before them with the last that fails. `start` runs one again."""
        if (last := self._failing(reversed(range(len(self._members))))) is None:
            return
        baseline, again = Baseline(last.job, last.completed(self._replay)), {}
        for index, result in self._results.items():
            if result.verdict is None and result.outcome == "clean":
                again[index] = start(self._members[index], last)  # `fixed` takes the whole course of a verdict
            elif result.verdict is None and result.outcome == "failed":
                judged = baseline.judge(self._runs[index].completed(self._replay))
                self._results[index] = replace(result, verdict=judged.verdict if judged.outcome == "failed" else None)
        for index, finish in again.items():
            with contextlib.suppress(CannotJudge):  # it stays clean, which is enough to say where the failure began
                if finish().result.verdict == "fixed":
                    self._results[index] = replace(self._results[index], verdict="fixed")

    def _result(self, reason: str, exit_code: int) -> RangeResult:
        tried, boundaries = sorted(self._results), []
        for one, other in pairwise(index for index in tried if self._results[index].outcome != "unknown"):
            between, before, after = range(one + 1, other), self._signature(one), self._signature(other)
            if before != after and all(index in self._results for index in between):
                first, *skipped, last = map(str, self._members[one : other + 1])
                change: _Change = "broken" if before is None else "fixed" if after is None else "changed"
                boundaries.append(Boundary(first, last, change, tuple(skipped), title_of(self._members[other])))
        runs = tuple(self._results[index] for index in tried)
        return RangeResult(runs, tuple(boundaries), reason, len(self._members), exit_code)
