"""Reasons why a search that found no failure is still not clean."""

from collections import Counter
from collections.abc import Iterator

from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.replayer.pool.engines import Engine

_ENOUGH_CALLS = 10
"""A utility call may rightly raise now and then. One that was made this often and never worked is broken."""


class Caveats:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._obstacles: Counter[str] = Counter()
        self._runners: set[str | None] = {None}
        self._worked: set[str] = set()
        self._errors: dict[str, Counter[str]] = {}

    def note(self, played: CaseResult) -> None:
        if played.obstacle is not None:
            if not played.obstacle.is_unsupported:
                self._obstacles[played.obstacle.message[:400]] += 1
            return
        self._runners.add(played.runner)
        for name, error in played.calls:
            if error is None:
                self._worked.add(name)
            else:
                self._errors.setdefault(name, Counter())[error] += 1

    def __iter__(self) -> Iterator[str]:
        if unreplayed := set.intersection(*(set(self._engine.unreplayed(it)) for it in self._runners)):
            yield f"No case runs this changed code, so none says anything of it: {', '.join(sorted(unreplayed))}."
        for why, _ in self._obstacles.most_common(1):
            yield f"{self._obstacles.total():,} of the cases can't be judged: {why}"
        for name, errors in self._errors.items():
            if name not in self._worked and errors.total() >= _ENOUGH_CALLS:
                yield f"The call {name} raised all {errors.total():,} times: {errors.most_common(1)[0][0]}"
