"""Search the changed code until a case fails there and not on the base, or the time is up."""

import time
from collections import deque
from collections.abc import Iterable
from operator import attrgetter

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.replayer.cases.ingredients import TIMING, WORKER, ingredients
from vllm_trace.replayer.cases.records import ShrunkCase
from vllm_trace.replayer.check_change import confirm
from vllm_trace.replayer.check_change.difference import Compared
from vllm_trace.replayer.check_change.doubts import Doubts
from vllm_trace.replayer.check_change.pair import Pair, finish
from vllm_trace.replayer.failure import Signature
from vllm_trace.replayer.fuzz.groups import FailingCase, Group
from vllm_trace.replayer.fuzz.sources import Batch, Source
from vllm_trace.replayer.pool.slots import Pending
from vllm_trace.replayer.shrink.reductions import size

NEW, GONE, CURED = map(attrgetter, ("new", "gone", "cured"))

_UNDER_WAY = 6
"""Batches. With a fixed number, a seed gives the same search however fast each engine is."""
_ON_THE_BASE_EVERY = 8
"""Of one batch in so many, the clean cases run on the base too. That is how the search finds what the change cures."""
_MOST_IN_VAIN = 3
"""Cases with one failure that an ordinary replay does not confirm, after which that failure is passed over."""


class Search:
    def __init__(self, pair: Pair, doubts: Doubts, progress: Progress) -> None:
        self._pair, self._doubts, self._progress, self._began = pair, doubts, progress, time.monotonic()
        self.cases = self.shared = 0
        self.new: list[Group] = []
        self.moved: list[ShrunkCase] = []
        """Old bugs that the changed code meets in other scenarios than the base does."""
        self.maybe_cured: dict[Signature, FailingCase] = {}
        """The smallest case of each failure that the base has and the changed code hasn't."""
        self._in_vain: list[Signature | None] = []

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def run(self, source: Source, minutes: float) -> None:
        deadline, pending, given_out = time.monotonic() + 60 * minutes, deque[tuple[Batch, Pending]](), 0
        while not self.new and time.monotonic() < deadline:
            while len(pending) < max(_UNDER_WAY, 2 * self._pair.pool.size) and (batch := source.batch(2**62)):
                given_out += 1
                clean_too = given_out % _ON_THE_BASE_EVERY == 0
                pending.append((batch, self._pair.submit(batch.scenarios, batch.rules, clean_too=clean_too)))
            batch, work = pending.popleft()
            results: list[Compared] = work.result()
            for it in results:
                if it.changed.obstacle is None:
                    source.learn(batch, it.changed)
            self.take(results)
            change = self._pair.change
            ran = len(change.lines) - len(change.not_run(self._doubts.lines))
            self._progress(f"{self.cases:,} cases, which ran {ran} of the {len(change.lines)} changed lines")
        finish(it for _, it in pending)

    def take(self, results: Iterable[Compared]) -> None:
        """Count these cases, and look into those that fail only on the changed code until one is confirmed."""
        suspects = []
        for it in results:
            self._doubts.note(it)
            self.cases += it.changed.obstacle is None
            self.shared += (on_both := bool(it.changed.failure and it.base and it.base.failure))
            if (new := it.new).signature is not None:
                suspects.append((on_both, FailingCase(new, it.rules, self.cases, self.seconds)))
            elif (cured := it.cured).signature is not None:
                known = self.maybe_cured.get(cured.signature)
                if known is None or size(cured.scenario) < size(known.played.scenario):
                    self.maybe_cured[cured.signature] = FailingCase(cured, it.rules, self.cases, self.seconds)
        # A scenario on which the base is clean is the easiest to understand.
        for _, failing in sorted(suspects, key=lambda it: (it[0], size(it[1].played.scenario))):
            if not self.new and not self._is_explained(failing):
                self._look_into(failing, sum(it.signature == failing.signature for _, it in suspects))

    def _is_explained(self, failing: FailingCase) -> bool:
        has = {*ingredients(failing.played), *TIMING, WORKER}
        is_moved = any(it.played.signature == failing.signature and has.issuperset(it.needs) for it in self.moved)
        return is_moved or self._in_vain.count(failing.signature) >= _MOST_IN_VAIN

    def _look_into(self, failing: FailingCase, count: int) -> None:
        self._progress("Shrinking a case that fails only on the changed code")
        minimal = confirm.shrunk(self._pair, failing.played, failing.rules, NEW, clean_too=False)
        if minimal is None:
            self._in_vain.append(failing.signature)
        elif confirm.is_an_old_bug(self._pair, minimal, failing.rules, NEW, GONE):
            self.moved.append(minimal)
        else:
            self.new.append(Group(len(self.new) + 1, minimal, failing, count))

    @property
    def unconfirmed(self) -> int:
        return len(self._in_vain)
