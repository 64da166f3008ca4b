"""Judge a run's races between the host and a copy by their effect: run it again, with those copies late.

vLLM has races that it survives, such as one on a value that is then not used. Such a race is a warning if a patch
has brought it in, and otherwise nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_trace.engine.interface import LateCopies, Race, Sighting
from vllm_trace.engine.running import RunningEngine
from vllm_trace.replayer.checks.worker.order import ORDERED, RACE, finding_of, form_of
from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.protocol import FromBaseline, Races, Run

_MOST_TRIED_ALONE = 8

RunAgain = Callable[[list[LateCopies]], Run]
"""Takes the late copies of each engine."""
_Seen = tuple[int, Race, Sighting]
"""With the number of its engine."""


def with_races_judged(run: Run, engines: Sequence[RunningEngine], again: RunAgain, baseline: FromBaseline) -> Run:
    """A run that fails as it is keeps that failure, and its races are not judged.

    Nor are those that the baseline had beside its own failure, which would hide whether that is cured.
    """
    seen = [(n, race, it) for n, engine in enumerate(engines) for race, it in engine.probe.worker_races().items()]
    is_stopped_by_us = run.obstacle is not None and run.fidelity.outside is None
    has_failed = bool(run.failure or run.fidelity.divergence or run.fidelity.crash_is_explained or is_stopped_by_us)
    run.races = Races(frozenset(form_of(race) for _, race, _ in seen), not has_failed)
    new = [it for it in seen if form_of(it[1]) not in baseline.races.forms]
    seen = seen if baseline.races.were_judged else new
    if has_failed or not seen:
        return run

    def harm_of(races: Sequence[_Seen]) -> str | None:
        late: list[LateCopies] = [{} for _ in engines]
        for number, _, sighting in races:
            for copy, changes in sighting.copies.items():
                late[number].setdefault(copy, {}).update(changes)
        return _harm(again(late), run)

    if (harm := harm_of(seen)) is None:
        notes = [finding_of(RACE, *it[1:], ". With the copy late, no check breaks") for it in new]
        return replace(run, warnings=(*run.warnings, *notes)) if baseline.is_the_same_release else run
    alone = ((it, harm_of([it])) for it in seen[: _MOST_TRIED_ALONE * (len(seen) > 1)])
    culprit = next((([it], own) for it, own in alone if own), None)
    races, harm = culprit or (seen, harm)
    findings = [finding_of(ORDERED, *it[1:], f". With the copy late, {harm}") for it in races]
    return replace(run, findings=tuple(findings))


def made_late(engines: list[RunningEngine], late: list[LateCopies]) -> list[RunningEngine]:
    for engine, own in zip(engines, late, strict=True):
        engine.late = own
    return engines


def _harm(late: Run, prompt: Run) -> str | None:
    if isinstance(first := late.first_bad, Finding):
        whose = f" for request {first.request!r}" if first.request else ""
        return f"the {first.kind} check breaks{whose}: {first.message}"
    if first is not None:
        return f"vLLM raises {first.summary}"
    if late.fidelity.divergence is not None:
        return f"the replay {late.fidelity.divergence}"
    if late.obstacle is not None and late.obstacle != prompt.obstacle:
        return "a kernel or the model gets inputs that it can't run on"
    return None
