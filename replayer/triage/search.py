"""Search for a case that fails at one statement."""

import time
from collections import deque
from collections.abc import Iterable

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.replayer.cases.records import PLAY_ALL, PlayOptions, ShrunkCase
from vllm_trace.replayer.fuzz.sources import Batch
from vllm_trace.replayer.pool.slots import Pending, Pool, PoolSlot, Target
from vllm_trace.replayer.triage.engines import LikeTheLog
from vllm_trace.replayer.triage.place import Place
from vllm_trace.traces.scenario.schema import Scenario

_SHRINK = "replayer.triage.shrinking:shrink_at"
_BATCH, _UNDER_WAY = 16, 4


class Search:
    def __init__(self, pool: Pool, target: Target, place: Place, statement: set[int], progress: Progress) -> None:
        """`statement` has the numbers of its lines, as `CaseResult.lines` does."""
        self._pool, self._target, self._place, self._statement, self._progress = (
            pool,
            target,
            place,
            statement,
            progress,
        )
        self.cases = self.cases_there = 0
        """Those that ran, and those that ran the statement."""
        self.refusal = ""

    def among(self, scenarios: Iterable[Scenario]) -> ShrunkCase | None:
        batches = (Batch([it], PlayOptions(worker)) for it in scenarios for worker in (False, True))
        return next(filter(None, (self._take(it, self._submit(it)) for it in batches)), None)

    def run(self, source: LikeTheLog, minutes: float) -> ShrunkCase | None:
        """vLLM's own frontend makes ids unique, so an id is used again only when half the time has found nothing."""
        began, pending = time.monotonic(), deque[tuple[Batch, Pending]]()
        try:
            while (spent := (time.monotonic() - began) / 60) < minutes:
                if spent > minutes / 2:
                    source.allow_reused_ids()
                while len(pending) < max(_UNDER_WAY, self._pool.size):
                    pending.append((batch := source.batch(_BATCH), self._submit(batch)))
                if found := self._take(*pending.popleft(), source):
                    return found
                self._progress(f"{self.cases:,} cases, {self.cases_there:,} of them at the failing line")
        finally:
            for _, it in pending:
                it.cancel()
        return None

    def _submit(self, batch: Batch) -> Pending:
        return self._pool.submit(PoolSlot.call, self._target, PLAY_ALL, batch.scenarios, batch.rules)

    def _take(self, batch: Batch, pending: Pending, source: LikeTheLog | None = None) -> ShrunkCase | None:
        for played in pending.result():
            if played.obstacle is not None:
                self.refusal = played.obstacle.message
                continue
            self.cases += 1
            self.cases_there += not self._statement.isdisjoint(played.lines)
            if source is not None:
                source.learn(batch, played)
            if self._place.has(played.failure):
                self._progress("Shrinking a case that fails there")
                shrinking = self._pool.submit(PoolSlot.call, self._target, _SHRINK, self._place, played, batch.rules)
                found: ShrunkCase | None = shrinking.result()
                if found is not None:
                    return found
        return None
