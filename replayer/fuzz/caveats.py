"""Reasons why a search that found no failure is still not clean."""

from collections import Counter
from collections.abc import Iterator

from vllm_trace.engine.provision.changes import Change, in_words
from vllm_trace.replayer.cases.records import CaseResult

_ENOUGH_CALLS = 10
"""A utility call may rightly raise now and then. One that was made this often and never worked is broken."""


class Caveats:
    def __init__(self, change: Change) -> None:
        self._change = change
        self._obstacles: Counter[str] = Counter()
        self.lines: set[int] = set()
        """The measured lines that any case ran."""
        self._worked: set[str] = set()
        self._errors: dict[str, Counter[str]] = {}

    def note(self, played: CaseResult) -> None:
        if played.obstacle is not None:
            if not played.obstacle.is_unsupported:
                self._obstacles[played.obstacle.message[:400]] += 1
            return
        self.lines |= played.lines
        for name, error in played.calls:
            if error is None:
                self._worked.add(name)
            else:
                self._errors.setdefault(name, Counter())[error] += 1

    def __iter__(self) -> Iterator[str]:
        for why, _ in self._obstacles.most_common(1):
            yield f"{self._obstacles.total():,} of the cases can't be judged: {why}"
        if lines := self._change.never_ran(self.lines):
            case = "other case" if self._obstacles else "case"
            yield f"No {case} ran this changed code, so none says anything of it: {in_words(lines)}."
        for name, errors in self._errors.items():
            if name not in self._worked and errors.total() >= _ENOUGH_CALLS:
                yield f"The call {name} raised all {errors.total():,} times: {errors.most_common(1)[0][0]}"
