"""Sort a search's failing cases into groups, and choose the few that are worth shrinking.

A group is one failure together with the ingredients that its smallest case needs, such as drafts and an abort. A case
belongs to a group if it fails in the same way and has those ingredients. A case that belongs to no group is shrunk.
Now and then one that does is shrunk too, since two bugs can look alike. `bugs.py` joins the groups of one bug.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from vllm_trace.replayer.cases.ingredients import TIMING, WORKER, ingredients
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase
from vllm_trace.replayer.failure import Signature
from vllm_trace.replayer.shrink.reductions import size

_SAMPLING = 4
"""Of the explained cases of one failure, the 4th, the 16th, the 64th and so on are shrunk."""
_CASES_TO_A_SAMPLE = 150
"""Samples wait for so many cases each. On code with many bugs, shrinking them would take most of the search's time."""
_MOST_IN_VAIN = 3
"""Unexplained cases of one sort that shrink to nothing new, after which they are only sampled too."""
_Sort = tuple[Signature, frozenset[str]]
"""A failure, and what its case lacks of the ingredients that all groups of that failure need."""


@dataclass
class FailingCase:
    played: CaseResult
    rules: PlayOptions
    case: int
    seconds: float
    ingredients: frozenset[str] = frozenset()
    count: int = 1

    @property
    def signature(self) -> Signature:
        assert self.played.signature is not None
        return self.played.signature


@dataclass(eq=False)
class Group:
    number: int
    minimal: ShrunkCase
    first: FailingCase
    count: int = 0
    needs: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.needs = frozenset(self.minimal.needs).difference(TIMING)

    @property
    def rank(self) -> tuple[int, tuple[int, ...]]:
        return len(self.needs), size(self.minimal.played.scenario)


class Groups:
    def __init__(self) -> None:
        self.all: list[Group] = []
        self.unconfirmed = 0
        """Cases whose shrunk form did not fail in an ordinary replay. They are not reported as failures."""
        self._of: defaultdict[Signature, list[Group]] = defaultdict(list)
        self._waiting: defaultdict[Signature, dict[frozenset[str], FailingCase]] = defaultdict(dict)
        self._shrinking: set[Signature] = set()
        self._samples: list[FailingCase] = []
        self._sampled = 0
        self._passed_over: Counter[tuple[_Sort, bool]] = Counter()
        self._in_vain: Counter[_Sort] = Counter()

    def add(self, failing: FailingCase) -> None:
        failing.ingredients = frozenset([*ingredients(failing.played), *[WORKER] * failing.rules.worker])
        signature, sort = failing.signature, self._sort(failing)
        if (is_explained := self._explain(failing)) or self._in_vain[sort] >= _MOST_IN_VAIN:
            self._passed_over[sort, is_explained] += 1
            if _is_a_power(self._passed_over[sort, is_explained]):
                self._samples.append(failing)
        elif (known := self._waiting[signature].setdefault(failing.ingredients, failing)) is not failing:
            known.count += 1

    def _sort(self, failing: FailingCase) -> _Sort:
        needs = [it.needs for it in self._of[failing.signature]] or [frozenset()]
        return failing.signature, frozenset.intersection(*needs) - failing.ingredients

    def _explain(self, failing: FailingCase) -> bool:
        group = next((it for it in self._of[failing.signature] if it.needs <= failing.ingredients), None)
        if group is not None:
            group.count += failing.count
            group.first = min(group.first, failing, key=lambda it: it.case)
        return group is not None

    def to_shrink(self, *, cases_run: int) -> FailingCase | None:
        """One at a time for each failure, since its result may explain the others. Samples go by `cases_run`."""
        for signature, cases in self._waiting.items():
            if cases and signature not in self._shrinking:
                self._shrinking.add(signature)
                return cases.pop(min(cases, key=lambda it: (len(it), cases[it].case)))
        if self._samples and self._sampled * _CASES_TO_A_SAMPLE < cases_run:
            self._samples[0].count, self._sampled = 0, self._sampled + 1
            return self._samples.pop(0)
        return None

    def shrunk(self, failing: FailingCase, minimal: ShrunkCase | None) -> Group | None:
        """Returns the group, if it is new or has a smaller case now."""
        signature, changed = failing.signature, None
        if failing.count:
            self._shrinking.remove(signature)
        if minimal is None:
            self.unconfirmed += failing.count
            self._in_vain[self._sort(failing)] += 1
        else:
            changed = self._file(Group(len(self.all) + 1, minimal, failing, failing.count))
        waiting = self._waiting[signature]
        for key, it in list(waiting.items()):
            if self._explain(it) or self._in_vain[self._sort(it)] >= _MOST_IN_VAIN:
                del waiting[key]
        return changed

    def _file(self, new: Group) -> Group | None:
        groups = self._of[new.first.signature]
        known = next((it for it in groups if it.needs <= new.needs or new.needs <= it.needs), None)
        if known is None:
            groups.append(new)
            self.all.append(new)
            return new
        known.count += new.count
        if new.rank < known.rank:
            known.minimal, known.needs = new.minimal, new.needs
            return known
        self._in_vain[self._sort(new.first)] += bool(new.count)
        return None


def _is_a_power(number: int) -> bool:
    return number == _SAMPLING or (number % _SAMPLING == 0 and _is_a_power(number // _SAMPLING))
