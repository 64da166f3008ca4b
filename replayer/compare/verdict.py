"""From runs to a result. A wrong `fixed` is the worst answer, so every doubt ends in `inconclusive`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_trace.engine.interface import NoWorker, WorkerFailed
from vllm_trace.replayer.observers.behaviour import lost_feature, shortfall
from vllm_trace.replayer.observers.race import missed_race
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.results import Divergence, Finding, Outcome, Signature, Verdict
from vllm_trace.traces.raised import Raised

_CORE_ALONE = "--no-worker judges the engine core alone."


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    verdict: Verdict | None
    reason: str


def judge_alone(run: Run, *, recording: bool) -> Judgement:
    """A scenario on its own release, or the exact replay of a recording."""
    doubt: Verdict | None = "inconclusive" if run.recorded else None
    if recording and run.divergence is not None:
        return Judgement("unknown", doubt, _diverged(run.divergence, run))
    if run.obstacle is not None:
        broke = f"Before that, {_failing(run)}." if run.findings else "No check broke in the parts replayed."
        advice = " The worker was not replayed." * (run.recorded_a_worker and run.runner is None)
        return Judgement("unknown", doubt, f"{run.obstacle}{advice} {broke}")
    if run.explains_recorded:
        assert run.recorded is not None
        cause = f"the invalid token id behind the recorded {run.recorded.type}"
        return Judgement("failed", "reproduced", f"The replay is exact, and the model gets {cause}.")
    if run.recorded is not None:
        return Judgement("failed", "reproduced", f"The replay is exact, and {_failing(run)}, as recorded.")
    if run.failure is not None:
        return Judgement("failed", None, f"{capitalized(_failing(run))}.")
    exactly = " exactly" * recording
    if run.gap is not None and run.truncated is None:
        return Judgement("unknown", None, f"{run.gap} No check broke in the parts replayed.")
    if run.truncated is not None:
        return Judgement(
            "unknown",
            None,
            f"The {run.steps} whole steps replay{exactly} and break no check, but the rest is lost.",
        )
    steps = f"All {run.steps} steps" + f" from step {run.first_step} on" * (run.first_step > 1)
    return Judgement("clean", None, f"{steps} ran{exactly}{' as recorded' * recording}, and no check broke.")


def without_a_control(control: Run, exact: Run) -> Judgement | None:
    """The recorded code must fail under the guided driver as it does in its exact replay."""
    if exact.failure is None or (control.obstacle is None and _control_holds(control, exact)):
        return None
    reason = control.obstacle or (
        f"The control does not hold: on the recorded code, the exact replay shows that {_failing(exact)}, but under "
        f"the guided driver {_failing(control)}. So other code would prove nothing."
    )
    return Judgement("unknown", "inconclusive", reason)


def judge_against(run: Run, control: Run, exact: Run | None, unreplayed: Sequence[str]) -> Judgement:
    """`control` is the baseline code under the driver that led `run`; `exact` its exact replay, for a recording."""
    recorded = exact.recorded if exact and not exact.explains_recorded else None
    doubt: Verdict | None = "inconclusive" if control.failure or (exact and exact.failure) else None
    if obstacle := control.obstacle or run.obstacle:
        return Judgement("unknown", doubt, obstacle)
    same = _same(run, control, recorded)
    if unreplayed and (same or run.failure is None):
        parts = ", ".join(unreplayed[:4]) + " and more" * (len(unreplayed) > 4)
        return Judgement("unknown", doubt, f"There are changes to code that the replay doesn't run: {parts}.")
    if run.failure is not None and not same and run.caveats:
        return Judgement("unknown", doubt, f"Here {_failing(run)}, but that may be our doing: {run.caveats[0]}.")
    if control.failure is None:
        if run.failure is not None:
            return Judgement("failed", None, f"The baseline is clean, but here {_failing(run)}.")
        if problem := _improper_end(run, control) or shortfall(run.behaviour, control.behaviour, (), whole=True):
            return Judgement("unknown", None, f"No check broke, but {problem}.")
        if exact is not None and (exact.truncated or exact.gap):
            return Judgement("unknown", None, "No check broke in the whole steps, but the rest is lost.")
        return Judgement("clean", None, f"No check broke in {run.steps} steps, here or in the baseline.")
    if same:
        return Judgement("failed", "reproduced", f"As in the baseline, {_failing(run)}.")
    if run.failure is not None:
        return Judgement("failed", "different-failure", f"In the baseline {_failing(control)}; now {_failing(run)}.")
    return _judge_clean_run(run, control)


def _judge_clean_run(run: Run, control: Run) -> Judgement:
    assert control.first_bad is not None
    if control.strangers:
        cause = (
            f"request {min(control.strangers)!r} had ended before step {control.first_step}, where the replay begins"
        )
        return Judgement("unknown", "inconclusive", f"Nothing failed, but {cause}, so its race was not offered again.")
    if lost := shortfall(
        run.behaviour, control.behaviour, control.named_requests or None, whole=control.raised is None
    ):
        return does_less(lost)
    if run.worker_left_out is not None:
        cause = f"the baseline's worker was replayed and this one's was not: {run.worker_left_out}"
        return Judgement("unknown", "inconclusive", f"Nothing failed, but {cause}. {_CORE_ALONE}")
    missed = missed_race(control.race_points, run.race_points, control.named_requests, control.first_bad.step)
    if missed is not None:
        return Judgement("unknown", "inconclusive", f"Nothing failed, but the race was not offered again: {missed}.")
    if problem := _improper_end(run, control) or next(iter(run.caveats), None):
        return Judgement("unknown", "inconclusive", f"Nothing failed, but {problem}.")
    return Judgement(
        "clean",
        "fixed",
        "The race was offered again, the engine did all that the baseline did, and no check broke.",
    )


def does_less(lost: str) -> Judgement:
    return Judgement("unknown", "inconclusive", f"Nothing failed, but this code may do less than the baseline: {lost}.")


def lost_in_an_exercise(run: Run, control: Run) -> str | None:
    """Both ran one of `exercises.py`. Nothing is owed where the baseline itself fails, or refuses the features."""
    if control.failure or control.is_refused:
        return None
    if control.obstacle or isinstance(control.worker_left_out, WorkerFailed):
        return f"the two can't be compared: {str(control.obstacle or control.worker_left_out).rstrip('.')}"
    if run.worker_left_out is not None and control.worker_left_out is None:
        return str(run.worker_left_out)
    if run.obstacle or run.failure:
        return run.obstacle.rstrip(".") if run.obstacle else _failing(run)
    return (
        _improper_end(run, control)
        or shortfall(run.behaviour, control.behaviour, None, whole=True)
        or lost_feature(run.behaviour, control.behaviour)
    )


def with_the_worker_left_out(judgement: Judgement, why: NoWorker | None) -> Judgement:
    """A feature that the worker is known not to replay leaves a verdict on the core. A failure of ours doesn't."""
    if judgement.outcome != "clean" or not isinstance(why, WorkerFailed):
        return judgement
    reason = f"No check broke in the engine core, but the worker could not be replayed: {why}. {_CORE_ALONE}"
    return Judgement("unknown", "inconclusive" if judgement.verdict else None, reason)


def _improper_end(run: Run, control: Run) -> str | None:
    """What a clean baseline does too is the input's own doing. A failing one excuses nothing."""
    excused = {} if control.failure else control.improper_ends
    improper = [(key, how) for key, how in run.improper_ends.items() if excused.get(key) != how]
    return f"request {improper[0][0][0]!r} {improper[0][1]}" if improper else None


def _control_holds(control: Run, exact: Run) -> bool:
    if exact.raised is not None:
        return control.signature == exact.signature
    # The drain may go on to a crash that nobody recorded.
    return replace(control.signature, exception=None) == exact.signature


def _same(run: Run, control: Run, recorded: Raised | None) -> bool:
    """A recording holds no findings, so against it only the exception is compared."""
    if recorded is not None:
        return Signature.of(run.raised) == Signature.of(recorded)
    return control.failure is not None and run.signature == control.signature


def _failing(run: Run) -> str:
    failure = run.failure
    if failure is None:
        return "nothing fails"
    if isinstance(failure, Finding):
        whose = f" for request {failure.request!r}" if failure.request else ""
        form = f" ({failure.form})" if failure.form else ""
        return f"the {failure.kind} check breaks at step {failure.step}{whose}{form}"
    return f"vLLM raises {failure.summary} at step {failure.step}"


def capitalized(text: str) -> str:
    """Only our own opening words: the text may also begin with a name or a path."""
    return f"T{text[1:]}" if text.startswith("the ") else text


def describe_divergence(divergence: Divergence) -> str:
    change = divergence.change
    whose = f" of {change.request!r}" if change.request else ""
    values = f"is {str(change.after)[:200]}, recorded {str(change.before)[:200]}"
    return f"diverges at step {divergence.step}: {change.field}{whose} {values}"


def _diverged(divergence: Divergence, run: Run) -> str:
    modified = run.modified_files
    cause = "Unless the trace was edited, this is a bug in vllm-trace."
    if modified:
        cause = f"The recorded vLLM was modified ({', '.join(modified[:3])}); pass that change with --patch."
    elif run.runner is not None and not run.recorded_a_worker:
        cause = "The recording was made without vLLM's model runner; --no-worker replays it as it was."
    return f"The replay {describe_divergence(divergence)}. {cause}"
