"""Steer a search at changed lines: first at those that have not run, then at new states of cases that run them.

A line that has not run is approached from the cases that got nearest to it in its function. A line that most cases run
needs no steering, and is left to the search by states.
"""

import random
from collections import Counter, defaultdict
from typing import Generic, TypeVar

from vllm_trace.engine.provision.changes import Change
from vllm_trace.replayer.cases.records import CaseResult

_Parent = TypeVar("_Parent")
_COMMON = 0.4
"""The share of cases above which a line is run often enough."""
_KEPT, _CONTENDERS = 64, 3


class Aim(Generic[_Parent]):
    def __init__(self, rng: random.Random, change: Change) -> None:
        self._rng = rng
        self._approaches = [it.approach for it in change.lines.values() if it.in_a_function]
        self._watched = frozenset(line for it in self._approaches for line in it)
        self._parents: defaultdict[int, list[_Parent]] = defaultdict(list)
        """For each line, the latest cases that ran it in a state that was new there."""
        self._states: defaultdict[int, set[int]] = defaultdict(set)
        self._cases, self._hits, self._tries = Counter[bool](), Counter[int](), Counter[int]()
        self._in_the_core: set[int] = set()
        """The lines that a case without the worker has run."""

    def learn(self, parent: _Parent, played: CaseResult, *, worker: bool) -> None:
        lines = self._watched & played.lines
        self._cases[worker] += 1
        self._hits.update(lines)
        if not worker:
            self._in_the_core |= lines
        for line in lines:
            # A case that fails is a poor parent: its children would mostly fail as it does.
            if not self._parents[line] or not (played.signature or played.states <= self._states[line]):
                self._states[line] |= played.states
                self._parents[line] = [*self._parents[line][1 - _KEPT :], parent]

    @property
    def needs_the_worker(self) -> bool:
        return not self._in_the_core.issuperset(self._hits)

    @property
    def has_lines_to_reach(self) -> bool:
        return any(it[0] not in self._hits for it in self._approaches)

    def choose(self) -> tuple[_Parent, bool] | None:
        """A case to vary, and whether its line runs only with the worker. None if no line needs steering."""
        nearest = ((next((line for line in it if line in self._hits), None), it[0]) for it in self._approaches)
        rare = [(line, goal) for line, goal in nearest if line is not None and not self._is_common(line)]
        if not rare:
            return None
        # Lines that have not run get three tries for each one of those that have.
        contenders = self._rng.choices(rare, k=_CONTENDERS)
        line, goal = min(contenders, key=lambda it: self._tries[it[1]] * (3 if it[0] == it[1] else 1))
        self._tries[goal] += 1
        return self._rng.choice(self._parents[line]), line not in self._in_the_core

    def _is_common(self, line: int) -> bool:
        cases = self._cases.total() if line in self._in_the_core else self._cases[True]
        return self._hits[line] > _COMMON * cases
