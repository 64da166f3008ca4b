"""Where a search gets its cases: made up and steered by the states that they reach, or from around one run."""

import random
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Protocol

from vllm_trace.replayer.cases.coverage import kind_of
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions
from vllm_trace.replayer.fuzz.generation import CaseGenerator, random_generator
from vllm_trace.replayer.fuzz.mutation import moved_in_time, mutated, tightened
from vllm_trace.traces.scenario.schema import Scenario

_CASES, _CASES_WITH_THE_WORKER, _CASES_TIGHTENED = 32, 12, 12
"""In a batch. They share one config, which takes longer to make than a case to run."""
_WORKER_SHARE, _FRESH_SHARE, _V2_SHARE, _TIGHTENED_SHARE = 0.15, 0.4, 0.25, 0.4
_CONTENDERS, _TRIES = 4, 30
_WEIGHT_OF_A_FAILURE = 8
"""In visits. A broken engine reaches odd states, and the search would stay with the bugs that it has."""


@dataclass(frozen=True)
class Batch:
    scenarios: list[Scenario]
    rules: PlayOptions
    generator: CaseGenerator | None = None


class Source(Protocol):
    def batch(self, most: int) -> Batch | None:
        """None if there is nothing left to try."""

    def learn(self, batch: Batch, played: CaseResult) -> None: ...


def _count(rules: PlayOptions, most: int) -> int:
    return min(_CASES_WITH_THE_WORKER if rules.worker else _CASES, most)


class CoverageGuided:
    def __init__(
        self, rng: random.Random, features: Collection[str], worker: bool | None, *, has_two_runners: bool
    ) -> None:
        self._rng, self._features, self._worker, self._has_two_runners = rng, features, worker, has_two_runners
        self._states: dict[int, list[int]] = {}
        """By kind. A kind is drawn first, or those with the most variants would get all the attention."""
        self._reached_by: dict[int, tuple[CaseResult, CaseGenerator]] = {}
        """The case with the fewest steps."""
        self._visits: Counter[int] = Counter()
        self._for_the_worker: dict[CaseGenerator, list[Scenario]] = {}
        """Cases that reached a new state without it."""

    def batch(self, most: int) -> Batch:
        rng, parent = self._rng, None
        for generator in list(self._for_the_worker)[:1]:
            return Batch(self._for_the_worker.pop(generator)[:most], PlayOptions(worker=True), generator)
        if not self._states or rng.random() < _FRESH_SHARE:
            runner = "V2" if self._has_two_runners and rng.random() < _V2_SHARE else None
            generator = random_generator(rng, self._features, runner)
        else:
            played, generator = self._reached_by[self._rare(self._states[self._rare(list(self._states))])]
            if rng.random() < _TIGHTENED_SHARE:
                generator = tightened(played.scenario, generator, rng, self._features)
                most = min(most, _CASES_TIGHTENED)
            parent = replace(generator.engine, script=played.scenario.script)
        by_chance = rng.random() < _WORKER_SHARE and "pipeline" not in generator.features
        rules = PlayOptions(by_chance if self._worker is None else self._worker)
        count = _count(rules, most)
        scenarios = [self._child(parent, generator) if parent else generator.script() for _ in range(count)]
        return Batch(scenarios, rules, generator)

    def _rare(self, among: list[int]) -> int:
        rarest = min(self._rng.choices(among, k=_CONTENDERS), key=self._visits.__getitem__)
        self._visits[rarest] += _CASES  # also if none of the children gets there again
        return rarest

    def _child(self, parent: Scenario, generator: CaseGenerator) -> Scenario:
        child = parent
        for _ in range(self._rng.choice([1, 2, 2, 3, 4])):
            if generator.allows(changed := mutated(child, generator, self._rng)):
                child = changed
        return child

    def learn(self, batch: Batch, played: CaseResult) -> None:
        assert batch.generator is not None
        is_new = any(it not in self._reached_by for it in played.states)
        if is_new and self._worker is None and not batch.rules.worker and "pipeline" not in batch.generator.features:
            self._for_the_worker.setdefault(batch.generator, []).append(played.scenario)
        weight = 1 if played.signature is None else _WEIGHT_OF_A_FAILURE
        self._visits.update(dict.fromkeys([*played.states, *map(kind_of, played.states)], weight))
        for state in sorted(played.states):
            known = self._reached_by.get(state)
            if known is None:
                self._states.setdefault(kind_of(state), []).append(state)
            if known is None or played.steps < known[0].steps:
                self._reached_by[state] = played, batch.generator


class AroundAnInput:
    """The run itself, then its actions at other times. No case comes twice."""

    def __init__(self, rng: random.Random, run: Scenario, rules: PlayOptions) -> None:
        self._rng, self._run, self._rules = rng, run, rules
        self._parents, self._states = [run], set[int]()
        self._tried: set[int] = set()

    def batch(self, most: int) -> Batch | None:
        rules, count = self._rules, _count(self._rules, most)
        scenarios = [] if self._tried else [self._run]
        self._tried.add(hash(repr(self._run.script)))
        for _ in range(_TRIES * count):
            if len(scenarios) == count:
                break
            child = self._rng.choice([self._run, self._rng.choice(self._parents)])
            for _ in range(self._rng.choice([1, 1, 2, 3, 5])):
                child = moved_in_time(child, self._rng)
            if (key := hash(repr(child.script))) not in self._tried:
                self._tried.add(key)
                scenarios.append(child)
        return Batch(scenarios, rules) if scenarios else None

    def learn(self, batch: Batch, played: CaseResult) -> None:
        if not played.states <= self._states and played.scenario.sends():
            self._states |= played.states
            self._parents.append(played.scenario)
