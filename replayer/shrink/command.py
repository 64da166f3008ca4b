"""`trace shrink`: from a failing input to the smallest scenario that fails in the same way."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.replayer.cases.ingredients import removals, spare
from vllm_trace.replayer.cases.records import PLAY, REPLAY, CaseResult, PlayOptions
from vllm_trace.replayer.cases.reproducers import reproducer
from vllm_trace.replayer.compare.outcomes import result_alone
from vllm_trace.replayer.failure import Failure, Finding
from vllm_trace.replayer.pool.slots import Pool, PoolSlot, Target, in_order
from vllm_trace.replayer.results import JsonReport
from vllm_trace.replayer.shrink.shrinker import Shrinker
from vllm_trace.replayer.shrink.start import InputRun
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.text import replace_text


@dataclass(frozen=True)
class Extent:
    requests: int
    actions: int
    steps: int

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {name[: None if count != 1 else -1]}" for name, count in vars(self).items())


@dataclass(frozen=True)
class Shrunk(JsonReport):
    vllm: str
    scenario: str
    """The text that was written."""
    failure: Failure
    before: Extent
    after: Extent
    tries: int
    needs: tuple[str, ...] = ()
    not_needed: tuple[str, ...] = ()
    worker: bool = True
    """False if it takes --no-worker to fail in this way."""
    left_out: Finding | None = None
    """The input's first finding, if that is about another request and the crash comes without it."""
    interrupted: bool = False
    """Ctrl-C ended the search. The scenario fails, but may get smaller, and its ingredients are not known."""


def shrink(
    input_run: InputRun,
    pool: Pool,
    target: Target,
    fixed: Target | None,
    release: str | None,
    output: Path,
    progress: Progress,
) -> Shrunk:
    """The file always holds the best so far. On `fixed` the result has to be clean."""
    result = result_alone(input_run.done)
    if result.outcome == "clean":
        raise InputError(
            f"there is no failure to shrink: {result.reason} Name an engine on which it fails with --vllm."
        )
    if result.failure is None:
        raise CannotJudge(f"the failure can't be shrunk, since a replay doesn't reproduce it. {result.reason}")
    start = input_run.smallest_start()
    first = start.played
    requests = max(len(input_run.whole.ids()), len(getattr(input_run.done.run.transcript, "by_recency", ())))
    before = Extent(requests, len(input_run.whole.actions()), input_run.done.run.steps)

    def play_each(scenarios: Iterable[Scenario], rules: PlayOptions) -> Generator[CaseResult, None, None]:
        return in_order(pool, target, PLAY, ((it, rules) for it in scenarios))

    def replay(scenario: Scenario, rules: PlayOptions) -> CaseResult:
        played: CaseResult = pool.submit(PoolSlot.call, target, REPLAY, scenario, rules).result()
        return played

    def is_clean_when_fixed(failing: CaseResult) -> bool:
        if fixed is None:
            return True
        played: CaseResult = pool.submit(PoolSlot.call, fixed, PLAY, failing.scenario, start.rules).result()
        return played.signature is None and played.obstacle is None

    if not is_clean_when_fixed(first):
        raise InputError("the input is not clean under --fixed-by. `trace replay --patch` shows what it does there.")

    def keep(best: CaseResult, **known: Any) -> Shrunk:
        assert best.failure is not None
        text = reproducer(best, release, known.get("needs", ()), worker=known.get("worker", True))
        replace_text(output, text)
        sizes = (before, _extent(best), shrinker.tries)
        return Shrunk(str(target.name), text, best.failure, *sizes, left_out=start.left_out, **known)

    kept = first

    def on_try() -> None:
        nonlocal kept
        if shrinker.best is not kept:
            keep(kept := shrinker.best)
        now = _extent(kept)
        progress(f"Shrinking: {now}; try {shrinker.tries:,}")

    shrinker = Shrinker(first, start.rules, play_each, replay, start.old_tokens)
    shrinker.on_try, shrinker.approves = on_try, is_clean_when_fixed
    try:
        keep(first)
        minimal = shrinker.minimize()
    except KeyboardInterrupt:
        return keep(shrinker.best, interrupted=True)
    if minimal is None:
        output.unlink()
        raise CannotJudge(
            "the shrunk scenario did not fail again in a replay of its own. Please report it, with the input."
        )
    not_needed = spare([*removals(input_run.whole), *minimal.not_needed], minimal.needs)
    return keep(minimal.played, needs=minimal.needs, not_needed=not_needed, worker=not minimal.only_without_the_worker)


def _extent(played: CaseResult) -> Extent:
    return Extent(len(played.scenario.ids()), len(played.scenario.actions()), played.steps)
