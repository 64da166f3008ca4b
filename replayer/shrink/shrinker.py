"""Apply the reductions to a failing scenario until none keeps its failure, then see which ingredients it needs."""

import contextlib
import hashlib
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Set
from dataclasses import replace

from vllm_trace.replayer.cases.ingredients import WORKER, ingredients, removals, spare
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase
from vllm_trace.replayer.failure import Signature
from vllm_trace.replayer.shrink.reductions import REDUCTIONS, Candidates, size
from vllm_trace.traces.scenario.edits import is_sound
from vllm_trace.traces.scenario.renaming import renamed
from vllm_trace.traces.scenario.schema import Scenario

PlayEach = Callable[[Iterable[Scenario], PlayOptions], Generator[CaseResult, None, None]]
"""Answers in order. It may read ahead, to play several at once."""


class Shrinker:
    def __init__(
        self,
        failing: CaseResult,
        rules: PlayOptions,
        play_each: PlayEach,
        replay: Callable[[Scenario, PlayOptions], CaseResult],
        avoid: Set[int] = frozenset(),
    ) -> None:
        """`avoid` holds the tokens that the result should not have."""
        self.best, self.tries = failing, 0
        self.deadline = math.inf
        """From this `time.monotonic()` on, no smaller scenario is tried."""
        self.on_try: Callable[[], None] = lambda: None
        self.approves: Callable[[CaseResult], bool] = lambda played: True
        self._first, self._wanted, self._rules = failing, rules, rules
        self._play_each, self._replay, self._avoid = play_each, replay, avoid
        self._tried: set[bytes] = set()

    def minimize(self) -> ShrunkCase | None:
        """None if an ordinary replay doesn't confirm the result."""
        without, with_it = replace(self._wanted, worker=False), replace(self._wanted, worker=True)
        for rules in dict.fromkeys([without, self._wanted]):
            self._rules = rules
            if (start := self._first_to_fail([self._first.scenario])) is None:
                continue
            self.best = start[1]
            self._reduce()
            if not self._fails(confirmed := self._replay(self.best.scenario, self._wanted)):
                continue
            others, had = self._without_each_need(), ingredients(self._first)
            needs = tuple(others)
            if rules.worker and not self._fails(self._replay(confirmed.scenario, without)):
                needs += (WORKER,)
            if self._wanted.worker:
                had += (WORKER,)
            usual = confirmed if self._wanted.worker else self._replay(confirmed.scenario, with_it)
            differs = not (self._fails(usual) or usual.obstacle)
            signatures = frozenset(filter(None, others.values()))
            return ShrunkCase(confirmed, needs, spare(had, needs), differs, self.tries, signatures)
        return None

    def _fails(self, played: CaseResult) -> bool:
        return played.signature == self._first.signature

    def _reduce(self) -> None:
        self._tried.clear()
        while any([self._exhaust(reduction) for reduction in REDUCTIONS]):  # noqa: C419
            pass
        if found := self._first_to_fail([renamed(self.best.scenario, self._avoid)]):
            self.best = found[1]

    def _exhaust(self, reduction: Callable[[CaseResult], Candidates]) -> bool:
        """After a success it goes on from the same place, since what came before it has just failed."""
        before, place = self.best, 0
        while found := self._first_to_fail(itertools.islice(reduction(self.best), place, None), smaller=True):
            place, self.best = place + found[0], found[1]
        return self.best is not before

    def _first_to_fail(self, candidates: Iterable[Scenario], *, smaller: bool = False) -> tuple[int, CaseResult] | None:
        """With its place among the candidates. The answer doesn't depend on how many are played at once."""
        limit, waiting = size(self.best.scenario), deque[tuple[int, bytes]]()

        def worth_a_try() -> Iterator[Scenario]:
            for place, it in enumerate(candidates):
                if smaller and time.monotonic() > self.deadline:
                    return
                # One of the same size may come out smaller: its steps merge, or an action has nothing left to do.
                if not smaller or (is_sound(it) and it != self.best.scenario and size(it) <= limit):
                    key = hashlib.blake2b(repr(it).encode(), digest_size=12).digest()
                    if not smaller or key not in self._tried:
                        waiting.append((place, key))
                        yield it

        with contextlib.closing(self._play_each(worth_a_try(), self._rules)) as answers:
            for played in answers:
                place, key = waiting.popleft()
                self._tried.add(key)
                self.tries += 1
                self.on_try()
                if self._fails(played) and (not smaller or self._is_better(played, limit)):
                    return place, played
        return None

    def _is_better(self, played: CaseResult, limit: tuple[int, ...]) -> bool:
        """A rule that breaks only now may be another bug's doing, and the scenario would then fail on the fix too."""
        broken = {it.rule for it in self._first.findings}
        breaks_no_other_rule = all(it.rule in broken for it in played.findings)
        return size(played.scenario) < limit and breaks_no_other_rule and self.approves(played)

    def _without_each_need(self) -> dict[str, Signature | None]:
        """The ingredients without which it no longer fails so, or can't be run, each with how it fails then."""
        less = removals(self.best.scenario, is_chunked=self.best.is_chunked)
        answers = self._play_each(less.values(), self._rules)
        return {name: played.signature for name, played in zip(less, answers, strict=True) if not self._fails(played)}
