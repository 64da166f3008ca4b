"""Where a search gets its cases: made up and steered by the states that they reach, or from around one run."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from vllm_trace.engine.provision.changes import Change, ChangedLine
from vllm_trace.engine.replayed_code import FRONTEND, OF_RANKS, is_connector, is_of_the_v2_runner, needs_a_runner
from vllm_trace.replayer.cases.coverage import kind_of, of_its_own_kind
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions
from vllm_trace.replayer.features import FEATURES
from vllm_trace.replayer.fuzz.aim import Aim
from vllm_trace.replayer.fuzz.cost import USUAL_STEPS, cost_of
from vllm_trace.replayer.fuzz.generation import SHARES, CaseGenerator, random_generator
from vllm_trace.replayer.fuzz.mutation import moved_in_time, tightened, varied
from vllm_trace.traces.scenario.schema import Scenario

_COST_OF_A_BATCH, _COST_ON_A_NEW_ENGINE = 280, 120
"""Each choice gets about the same time, so a cheap case has many children and a costly one few."""
_FEWEST_CASES, _MOST_CASES = 3, 24
"""In a batch. They share one config, which takes as long to make as a case to run."""
_TIME_FOR_RERUNS = 0.4
"""No case is run again with the worker while that has had a larger share of the search's time."""
_WORKER_SHARE, _FRESH_SHARE, _V2_SHARE, _TIGHTENED_SHARE = 0.15, 0.4, 0.25, 0.4
_AIMED_SHARE, _RELATED_SHARE, _AIMED_WORKER_SHARE = 0.6, 0.4, 0.8
"""Of batches that start from a case near a changed line; of those, with other features; for a change to the worker."""
_WANTED_SHARE = 0.5
_PARTS_OF_A_RUNNER = ("drafts", "padding", "mamba", "pipeline", "images", "embeddings", "lora", "structured")
_CONTENDERS, _TRIES, _FIRST_CASES = 4, 30, 200
_WEIGHT_OF_A_CHOICE, _WEIGHT_OF_A_FAILURE = 16, 8
"""In visits. A broken engine reaches odd states, and the search would stay with the bugs that it has."""


@dataclass(frozen=True)
class Batch:
    scenarios: list[Scenario]
    rules: PlayOptions
    generator: CaseGenerator | None = None


class _Parent(NamedTuple):
    """A case from which others are made."""

    played: CaseResult
    generator: CaseGenerator
    cost: int
    """Without the worker, which its children have or lack by chance."""


class Source(Protocol):
    def batch(self, most: int) -> Batch | None:
        """None if there is nothing left to try."""

    def learn(self, batch: Batch, played: CaseResult) -> None: ...


def _count(cost: int, most: int, in_all: int = _COST_OF_A_BATCH) -> int:
    return min(max(in_all // cost, _FEWEST_CASES), _MOST_CASES, most)


def _is_beside_the_core(line: ChangedLine) -> bool:
    is_of_a_feature = any(line.function.startswith(it.classes) for it in FEATURES)
    return is_of_a_feature or is_connector(line.file) or line.file in (*FRONTEND, *OF_RANKS)


class CoverageGuided:
    def __init__(
        self,
        rng: random.Random,
        features: Collection[str],
        worker: bool | None,
        change: Change,
        *,
        has_two_runners: bool,
        lacking: Collection[str] = (),
        wanted: Sequence[str] = (),
        is_strict: bool = False,
    ) -> None:
        """Each new engine has one of the `wanted` features. With none, most have one that runs the changed files."""
        for_the_change = [it.name for it in FEATURES if it.runs_a_part_of(change)]
        self._wanted = list(wanted) or [it for it in for_the_change if it in features]
        # A change may touch other files too, which plainer engines reach sooner.
        self._is_beside_the_core = bool(change.files) and all(map(_is_beside_the_core, change.lines))
        self._wanted_share = 1 if wanted or self._is_beside_the_core else _WANTED_SHARE
        self._rng, self._features, self._worker, self._has_two_runners = rng, features, worker, has_two_runners
        self._lacking, self._is_strict = lacking, is_strict
        self._is_for_a_runner = bool(change.files) and all(map(needs_a_runner, change.files))
        self._v2_share = 1 if change.files and all(map(is_of_the_v2_runner, change.files)) else _V2_SHARE
        self._aim = Aim[_Parent](rng, change)
        self._states: dict[int, list[int]] = {}
        """By kind. A kind is drawn first, or those with the most variants would get all the attention."""
        self._reached_by: dict[int, _Parent] = {}
        """The cheapest case."""
        self._visits: Counter[int] = Counter()
        self._for_the_worker: dict[CaseGenerator, list[CaseResult]] = {}
        """Cases that reached a new state without it."""
        self._spent: Counter[bool] = Counter()
        """The cost of the cases that were given out, by whether they have the worker."""
        self._cases, self._usual_lines = 0, set[int]()

    def batch(self, most: int) -> Batch:
        if self._for_the_worker and self._spent[True] < _TIME_FOR_RERUNS * self._spent.total():
            return self._reruns(most)
        rng, parent = self._rng, None
        worker_share = _AIMED_WORKER_SHARE if self._aim.needs_the_worker else _WORKER_SHARE
        worker_share = 1 if self._is_for_a_runner else worker_share
        if (aimed := self._aim.choose()) is not None and rng.random() < _AIMED_SHARE:
            parent, needs_the_worker = aimed
            worker_share = 1 if needs_the_worker else worker_share
        elif self._states and rng.random() >= _FRESH_SHARE:
            parent, aimed = self._reached_by[self._rare(self._states[self._rare(list(self._states))])], None
        if parent is None:
            runner = "V2" if self._has_two_runners and rng.random() < self._v2_share else None
            # A line that no case has come near may need several features that seldom meet.
            like = rng.choices(list(SHARES), k=4) if self._aim.has_lines_to_reach else []
            like = [*like, *rng.sample(_PARTS_OF_A_RUNNER, 2)] if self._is_for_a_runner else like
            generator, script = self.new_generator(runner, like), None
        else:
            generator, script = self._engine_near(parent, is_aimed=aimed is not None)
        by_chance = rng.random() < worker_share
        rules = PlayOptions(by_chance if self._worker is None else self._worker)
        cost = cost_of(generator.engine, parent.played.steps if parent and script else USUAL_STEPS, worker=rules.worker)
        is_new = parent is None or generator is not parent.generator
        count = _count(cost, most, _COST_ON_A_NEW_ENGINE if is_new else _COST_OF_A_BATCH)
        self._spent[rules.worker] += count * cost
        scenarios = [varied(script, generator, rng) if script else generator.script() for _ in range(count)]
        return Batch(scenarios, rules, generator)

    def _reruns(self, most: int) -> Batch:
        generator = next(iter(self._for_the_worker))
        cases = self._for_the_worker.pop(generator)[:most]
        self._spent[True] += sum(cost_of(it.scenario, it.steps, worker=True) for it in cases)
        return Batch([it.scenario for it in cases], PlayOptions(worker=True), generator)

    def new_generator(self, runner: str | None, like: Collection[str]) -> CaseGenerator:
        is_wanted = self._wanted and self._rng.random() < self._wanted_share
        wanted = self._rng.choice(self._wanted) if is_wanted else None
        is_strict = self._is_strict
        return random_generator(self._rng, self._features, runner, like, self._lacking, wanted, is_strict=is_strict)

    def _engine_near(self, parent: _Parent, *, is_aimed: bool) -> tuple[CaseGenerator, Scenario | None]:
        """The parent's engine or a similar one, with the script to vary. Other features get new scripts."""
        rng, generator = self._rng, parent.generator
        if is_aimed and rng.random() < _RELATED_SHARE:
            runner = generator.engine.model.runner
            return self.new_generator(runner, generator.features), None
        if rng.random() < _TIGHTENED_SHARE:
            generator = tightened(parent.played.scenario, generator, rng, self._features)
        return generator, replace(generator.engine, script=parent.played.scenario.script)

    def _rare(self, among: list[int]) -> int:
        rarest = min(self._rng.choices(among, k=_CONTENDERS), key=self._visits.__getitem__)
        self._visits[rarest] += _WEIGHT_OF_A_CHOICE  # also if none of the children gets there again
        return rarest

    def learn(self, batch: Batch, played: CaseResult) -> None:
        assert batch.generator is not None
        parent = _Parent(played, batch.generator, cost_of(played.scenario, played.steps))
        states = played.states | self._unusual_lines(played)
        self._aim.learn(parent, played, worker=batch.rules.worker)
        is_new = any(it not in self._reached_by for it in states)
        if is_new and self._worker is None and not (batch.rules.worker or self._is_beside_the_core):
            self._for_the_worker.setdefault(batch.generator, []).append(played)
        weight = 1 if played.signature is None else _WEIGHT_OF_A_FAILURE
        self._visits.update(dict.fromkeys([*states, *map(kind_of, states)], weight))
        for state in sorted(states):
            known = self._reached_by.get(state)
            if known is None:
                self._states.setdefault(kind_of(state), []).append(state)
            if known is None or parent.cost < known.cost:
                self._reached_by[state] = parent

    def _unusual_lines(self, played: CaseResult) -> set[int]:
        """A line of a changed file that the first cases did not run counts as a state of its own kind."""
        self._cases += 1
        if self._cases <= _FIRST_CASES:
            self._usual_lines |= played.lines
        return set(map(of_its_own_kind, played.lines - self._usual_lines))


class AroundAnInput:
    """The run itself, then its actions at other times. No case comes twice."""

    def __init__(self, rng: random.Random, run: Scenario, rules: PlayOptions) -> None:
        self._rng, self._run, self._rules = rng, run, rules
        self._parents, self._states = [run], set[int]()
        self._tried: set[int] = set()

    def batch(self, most: int) -> Batch | None:
        rules, count = self._rules, _count(cost_of(self._run, USUAL_STEPS, worker=self._rules.worker), most)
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
