"""Reasons why a check that found no new failure still can't be called clean."""

import re
from collections import Counter
from collections.abc import Iterator

from vllm_trace.engine.provision.changes import Change, in_words
from vllm_trace.replayer.cases.reproducers import headline
from vllm_trace.replayer.check_change.contrast import Contrast
from vllm_trace.replayer.check_change.difference import Compared


class Doubts:
    def __init__(self, change: Change) -> None:
        self._change = change
        self.lines: set[int] = set()
        """The measured lines that ran on the changed code."""
        self.others: list[str] = []
        self.contrast = Contrast()
        self._not_run: Counter[str] = Counter()
        self._without_a_base: Counter[str] = Counter()
        self._call_errors, self._known_call_errors = Counter[str](), set[str]()

    def note(self, compared: Compared) -> None:
        changed, base = compared.changed, compared.base
        self.lines |= changed.lines
        self.contrast.note(compared)
        if base is None:
            return
        if changed.obstacle and not base.obstacle:
            self._not_run[changed.obstacle.clause[:400]] += 1
        elif base.obstacle and changed.failure:
            self._without_a_base[f"{headline(changed)}. On the base: {base.obstacle.clause[:400]}"] += 1
        elif not (changed.failure or base.failure):
            self._call_errors.update(_in_general(name, error) for name, error in changed.calls if error)
        self._known_call_errors.update(_in_general(name, error) for name, error in base.calls if error)

    def __iter__(self) -> Iterator[str]:
        yield from self.others
        yield from self.contrast.lost_features()
        for why, _ in self._not_run.most_common(1):
            yield f"{self._not_run.total():,} of the cases run on the base, but not on the changed code: {why}."
        for why, _ in self._without_a_base.most_common(1):
            yield f"{self._without_a_base.total():,} of the cases fail, and the base can't run them: {why}."
        for error, count in self._call_errors.most_common():
            if error not in self._known_call_errors:
                yield f"In {count:,} of the cases a utility call raises as it never does on the base: {error}."
        if lines := self._change.never_ran(self.lines):
            yield f"This changed code never ran: {in_words(lines)}."


def _in_general(call: str, error: str) -> str:
    return f"{call}: {re.sub('[0-9]+', 'N', error)[:200].rstrip('.')}"
