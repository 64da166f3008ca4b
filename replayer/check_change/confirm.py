"""Shrink a case that fails on one side only, and make sure that the change is its cause.

A change that only schedules otherwise moves an old bug's window: some scenarios fall into it and others out of it. So
variations of the shrunk scenario are run on both sides too. If those fail on either side alone, the bug is old.
"""

import contextlib
import random
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace

from vllm_trace.replayer.cases.ingredients import WORKER
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase
from vllm_trace.replayer.check_change.difference import Compared
from vllm_trace.replayer.check_change.pair import Pair, finish
from vllm_trace.replayer.failure import Signature
from vllm_trace.replayer.fuzz.generation import CaseGenerator
from vllm_trace.replayer.fuzz.mutation import varied
from vllm_trace.replayer.shrink.shrinker import Shrinker
from vllm_trace.traces.scenario.schema import Scenario

View = Callable[[Compared], CaseResult]
"""Picks one side's run, with the faults that only it has."""

_SHRINKING_SECONDS = 20
_BATCHES, _VARIATIONS = 12, 16
_ENOUGH = 12
"""So many variations that fail on the one side, with none on the other, settle it."""
_LOPSIDED = 4
"""An old bug fails on the other side at least once for so many times on this."""
_FEATURES = ("aborts", "shared-prefixes", "overlong-sessions")


def shrunk(pair: Pair, failing: CaseResult, rules: PlayOptions, view: View, *, clean_too: bool) -> ShrunkCase | None:
    """None if an ordinary replay of both sides doesn't confirm it."""

    def play_each(scenarios: Iterable[Scenario], how: PlayOptions) -> Generator[CaseResult, None, None]:
        with contextlib.closing(pair.each(scenarios, how, clean_too=clean_too)) as answers:
            yield from map(view, answers)

    shrinker = Shrinker(failing, rules, play_each, lambda scenario, how: view(pair.replay(scenario, how)))
    shrinker.deadline = time.monotonic() + _SHRINKING_SECONDS
    return shrinker.minimize()


def is_an_old_bug(pair: Pair, minimal: ShrunkCase, rules: PlayOptions, this: View, other: View) -> bool:
    scenario, rng = minimal.played.scenario, random.Random(0)
    generator = CaseGenerator(rng, _FEATURES, replace(scenario, script=()))
    rules = replace(rules, worker=WORKER in minimal.needs)
    batches = ([varied(scenario, generator, rng) for _ in range(_VARIATIONS)] for _ in range(_BATCHES))
    pending = [pair.submit(it, rules, clean_too=True) for it in batches]
    here, there, wanted = 1, 0, _cause(minimal.played.signature)
    deadline = time.monotonic() + _SHRINKING_SECONDS
    try:
        while pending and (there or here < _ENOUGH) and time.monotonic() < deadline:
            for compared in pending.pop(0).result():
                here += _cause(this(compared).signature) == wanted
                there += _cause(other(compared).signature) == wanted
    finally:
        finish(pending)
    return there * _LOPSIDED >= here


def _cause(signature: Signature | None) -> Signature | None:
    return signature.cause if signature else None
