"""Run a search: keep a pool busy with cases, and with shrinking those that fail.

Answers are taken in the order in which the work was given out, and new work depends only on answers that are a fixed
number of pieces old. So a seed gives the same search however fast, and on however many cores up to `_UNDER_WAY`.
"""

import math
import time
from collections import Counter, deque

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.replayer.cases.records import PLAY_ALL, CaseResult
from vllm_trace.replayer.fuzz.caveats import Caveats
from vllm_trace.replayer.fuzz.groups import FailingCase, Groups
from vllm_trace.replayer.fuzz.report import Fuzzed, Report
from vllm_trace.replayer.fuzz.sources import Batch, Source
from vllm_trace.replayer.pool.slots import Pending, Pool, PoolSlot, Target
from vllm_trace.traces.errors import CannotJudge

_MINIMIZE = "replayer.fuzz.minimize:minimize"
_UNDER_WAY = 32
_MOST_REFUSED = 50
"""Batches in a row of which no case could be run."""


class Campaign:
    def __init__(
        self, pool: Pool, target: Target, source: Source, report: Report, caveats: Caveats, progress: Progress
    ) -> None:
        self._caveats = caveats
        self._pool, self._target, self._source, self._report, self._progress = pool, target, source, report, progress
        self._groups, self._began = Groups(), time.monotonic()
        self._pending: deque[tuple[Batch | FailingCase, Pending]] = deque()
        self._states: set[int] = set()
        self._refusals: Counter[str] = Counter()
        self._cases = self._with_the_worker = self._failed = self._promised = self._refused_in_a_row = 0

    def run(self, cases: int | None, minutes: float | None) -> Fuzzed:
        try:
            self._search(cases or 2**62, self._began + 60 * (minutes or math.inf))
        except KeyboardInterrupt:
            return self._write(interrupted=True)
        except CannotJudge:
            self._write(interrupted=True)
            raise
        return self._write(interrupted=False)

    def _search(self, cases: int, deadline: float) -> None:
        found = 0
        while True:
            if not (is_open := time.monotonic() < deadline):
                self._drop_batches()
            while len(self._pending) < max(_UNDER_WAY, self._pool.size) and self._give_out(cases * is_open):
                pass
            if not self._pending:
                return
            work, pending = self._pending.popleft()
            if isinstance(work, FailingCase):
                if self._groups.shrunk(work, pending.result()) is not None:
                    found = len(self._write(interrupted=True).failures)
            else:
                self._take(work, pending.result())
            cases_run = self._cases
            rate = cases_run / (time.monotonic() - self._began)
            self._progress(f"{cases_run:,} cases, {rate:.0f} a second, {len(self._states):,} states, {found} failures")

    def _drop_batches(self) -> None:
        """Those that have not begun, all at once: while one is waited for, the pool would begin the next."""
        waiting = self._pending
        self._pending = deque((work, it) for work, it in waiting if isinstance(work, FailingCase) or not it.cancel())

    def _give_out(self, cases: int) -> bool:
        work: Batch | FailingCase | None = self._groups.to_shrink(
            cases_run=self._cases if cases > self._promised else 0
        )
        if isinstance(work, FailingCase):
            pending = self._pool.submit(PoolSlot.call, self._target, _MINIMIZE, work.played, work.rules)
        elif cases > self._promised and (work := self._source.batch(cases - self._promised)) is not None:
            self._promised += len(work.scenarios)
            pending = self._pool.submit(PoolSlot.call, self._target, PLAY_ALL, work.scenarios, work.rules)
        else:
            return False
        self._pending.append((work, pending))
        return True

    def _take(self, batch: Batch, results: list[CaseResult]) -> None:
        for played in results:
            self._caveats.note(played)
        ran = [it for it in results if it.obstacle is None]
        self._refusals.update(it.obstacle.message[:200] for it in results if it.obstacle is not None)
        self._promised -= len(batch.scenarios) - len(ran)
        self._refused_in_a_row = 0 if ran else self._refused_in_a_row + 1
        if self._refused_in_a_row >= _MOST_REFUSED:
            raise CannotJudge(f"no case can be run: {self._refusals.most_common(1)[0][0]}")
        for played in ran:
            self._cases += 1
            self._with_the_worker += batch.rules.worker
            self._states |= played.states
            self._source.learn(batch, played)
            if played.signature is not None:
                self._failed += 1
                self._groups.add(FailingCase(played, batch.rules, self._cases, time.monotonic() - self._began))

    def _write(self, *, interrupted: bool) -> Fuzzed:
        return self._report.write(
            self._groups.all,
            list(self._caveats),
            cases=self._cases,
            with_the_worker=self._with_the_worker,
            failed=self._failed,
            unconfirmed=self._groups.unconfirmed,
            states=len(self._states),
            seconds=round(time.monotonic() - self._began, 1),
            jobs=self._pool.size,
            refused=dict(self._refusals.most_common(20)),
            interrupted=interrupted,
        )
