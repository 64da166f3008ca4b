"""Play cases on the changed code, and on the base those that it takes to compare the two."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.replayer.cases.records import PLAY_ALL, REPLAY, CaseResult, PlayOptions
from vllm_trace.replayer.check_change.difference import Compared
from vllm_trace.replayer.check_change.sides import Sides
from vllm_trace.replayer.compare.inputs import Options
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.pool.local import LocalPool, usable_cores
from vllm_trace.replayer.pool.slots import Pending, PoolSlot, Target
from vllm_trace.traces.scenario.schema import Scenario

_STEP_SECONDS = 1.5
"""A step of a case takes a millisecond. With the usual limit, a change that loops for ever would use up the search."""
_ENGINES_TO_A_BASE = 3


class Pair:
    def __init__(self, engines: Engines, sides: Sides, options: Options, jobs: int | None, progress: Progress) -> None:
        """The first process of each side is that of `sides`. Leave it alone while work is under way."""
        self.change, size = sides.changed.change, jobs or usable_cores()
        self.target = Target(sides.changed.name, options.patches, options.code, frozenset(self.change.files))
        self._base_target = Target(sides.base.name, (), options.code)
        self.pool = LocalPool(size, progress, engines)
        self._base_pool = LocalPool(-(-size // _ENGINES_TO_A_BASE), progress, engines)

    def start(self) -> None:
        self.pool.warm_up(self.target)
        self._base_pool.warm_up(self._base_target)

    def close(self) -> None:
        with contextlib.closing(self.pool):
            self._base_pool.close()

    def submit(self, scenarios: Sequence[Scenario], rules: PlayOptions, *, clean_too: bool = False) -> Pending:
        """Gives a list of `Compared`. The base runs those that go wrong, or also clean ones that ran a changed line."""
        return self.pool.submit(self._compare, scenarios, replace(rules, step_seconds=_STEP_SECONDS), clean_too)

    def _compare(
        self, slot: PoolSlot, scenarios: Sequence[Scenario], rules: PlayOptions, clean_too: bool
    ) -> list[Compared]:
        results: list[CaseResult] = slot.call(self.target, PLAY_ALL, scenarios, rules)
        wanted = [it for it in results if _went_wrong(it) or (clean_too and self.change.may_bear_on(it.lines))]
        on_the_base: list[CaseResult] = []
        while rest := [it.scenario for it in wanted[len(on_the_base) :]]:
            on_the_base += self._base_pool.submit(PoolSlot.call, self._base_target, PLAY_ALL, rest, rules).result()
        twins = dict(zip(map(id, wanted), on_the_base, strict=True))
        return [Compared(it, twins.get(id(it)), rules) for it in results]

    def each(
        self, scenarios: Iterable[Scenario], rules: PlayOptions, *, clean_too: bool
    ) -> Generator[Compared, None, None]:
        """In order. It reads ahead to keep the pool busy, and drops what nobody waits for any more."""
        pending: deque[Pending] = deque()
        try:
            for scenario in scenarios:
                pending.append(self.submit([scenario], rules, clean_too=clean_too))
                if len(pending) > self.pool.size:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            finish(pending)

    def replay(self, scenario: Scenario, rules: PlayOptions) -> Compared:
        """On both sides, as `trace replay` would."""
        rules = replace(rules, step_seconds=_STEP_SECONDS)
        sides = ((self.pool, self.target), (self._base_pool, self._base_target))
        changed, base = [pool.submit(PoolSlot.call, target, REPLAY, scenario, rules) for pool, target in sides]
        return Compared(changed.result(), base.result(), rules)


def finish(pending: Iterable[Pending]) -> None:
    """Cancel work that has not begun, and wait for the rest, so that the engines are free."""
    for it in [it for it in pending if not it.cancel()]:
        it.result()


def _went_wrong(played: CaseResult) -> bool:
    return bool(played.failure or played.obstacle or any(error for _, error in played.calls))
