"""Answer "does this setting avoid the failure?" where nothing failed, but the recorded race did not come about.

Other timing alone makes most races go away, so that proves nothing. It does if the engine can't meet the race at all:
with fewer batches in flight than the race needs, as without async scheduling.
"""

from dataclasses import replace

from vllm_trace.replayer.compare.outcomes import Baseline
from vllm_trace.replayer.compare.runs import CompletedJob
from vllm_trace.replayer.compare.verdict import Judgement
from vllm_trace.replayer.protocol import Run

_BETWEEN_STEPS = ("submit", "update", "close")
"""These come while the batch queue has a free place. An abort or a transfer's report may come while it is full."""


def judged_as_a_setting(judgement: Judgement, done: CompletedJob, baseline: Baseline, queue_size: int) -> Judgement:
    """`judgement` is the one that a patch would get for the guided run `done`. `queue_size` is that engine's."""
    control = baseline.control
    any_race = replace(baseline, control=replace(control, run=replace(control.run, race_points={})))
    if baseline.judge(done).verdict != "inconclusive" or any_race.judge(done).verdict != "fixed":
        return judgement
    if (why := _why_it_is_ruled_out(control.run, queue_size)) is not None:
        return Judgement("clean", "avoided", f"Nothing failed, and the recorded race can't happen here: {why}.")
    doubt = "The settings may only have moved it, so that other timing still fails."
    return replace(judgement, reason=f"{judgement.reason} {doubt}")


def _why_it_is_ruled_out(control: Run, queue_size: int) -> str | None:
    assert control.first_bad is not None
    for (what, request_id, _), point in control.race_points.items():
        most = queue_size - (what in _BETWEEN_STEPS)
        is_in_the_race = point.step <= control.first_bad.step and request_id in control.named_requests
        if is_in_the_race and point.progress is not None and (needed := point.progress.in_flight) > most:
            batches = f"{needed} batch{'es' * (needed > 1)}"
            now = f"at most {most}" if most else "none"
            return f"the {what} of {request_id!r} came with {batches} in flight, and this engine then has {now}"
    return None
