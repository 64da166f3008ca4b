"""Decide a verdict from runs that have ended. These are pure functions, and `course.py` makes the runs.

A wrong `fixed` is the worst answer, so every doubt ends in `inconclusive`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_trace.engine.provision.changes import ChangedLine, in_words
from vllm_trace.replayer.failure import Finding, Signature
from vllm_trace.replayer.observers.behaviour import lost_feature, shortfall
from vllm_trace.replayer.observers.race import missed_race
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.results import Outcome, Verdict
from vllm_trace.traces.errors import Obstacle

_CORE_ALONE = "--no-worker judges the engine core alone."


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    verdict: Verdict | None
    reason: str


def judge_alone(run: Run, *, recording: bool) -> Judgement:
    """A scenario on its own release, or the exact replay of a recording."""
    fidelity, crash = run.fidelity, run.fidelity.crash
    doubt: Verdict | None = "inconclusive" if crash else None
    if recording and fidelity.divergence is not None:
        return Judgement("unknown", doubt, f"The replay {fidelity.divergence}. {_why_it_diverged(run)}")
    if run.obstacle is not None:
        broke = f"Before that, {_failing(run)}." if run.findings else "No check broke in the parts replayed."
        advice = " The worker was not replayed." if fidelity.had_worker and run.runner is None else ""
        return Judgement("unknown", doubt, f"{run.obstacle.message}{advice} {broke}")
    if crash is not None and fidelity.crash_is_explained:
        cause = f"the invalid token id behind the recorded {crash.type}"
        return Judgement("failed", "reproduced", f"The replay is exact, and the model gets {cause}.")
    if crash is not None:
        return Judgement("failed", "reproduced", f"The replay is exact, and {_failing(run)}, as recorded.")
    if run.failure is not None:
        return Judgement("failed", None, f"{capitalized(_failing(run))}.")
    if fidelity.truncated is not None:
        reason = f"The {run.steps} whole steps replay exactly and break no check, but the rest is lost."
        return Judgement("unknown", None, reason)
    if fidelity.gap is not None:
        return Judgement("unknown", None, f"{fidelity.gap} No check broke in the parts replayed.")
    steps = f"All {run.steps} steps from step {run.first_step} on" if run.first_step > 1 else f"All {run.steps} steps"
    clients = f" The frontend gave {run.clients:,} client{'s' * (run.clients > 1)} the recorded text." * bool(
        run.clients
    )
    how = " exactly as recorded" * recording
    return Judgement("clean", None, f"{steps} ran{how}, and no check broke.{clients}")


def control_holds(control: Run, exact: Run) -> bool:
    """The recorded code must fail under the guided driver as it does in its exact replay."""
    return exact.failure is None or (control.obstacle is None and control.signature.reproduces(exact.signature))


def without_a_control(control: Run, exact: Run) -> Judgement:
    reason = (
        f"The control does not hold: on the recorded code, the exact replay shows that {_failing(exact)}, but under "
        f"the guided driver {_failing(control)}. So other code would prove nothing."
    )
    return Judgement("unknown", "inconclusive", control.obstacle.message if control.obstacle else reason)


def judge_against(run: Run, control: Run, exact: Run | None) -> Judgement:
    """Judge the candidate's `run`."""
    doubt: Verdict | None = "inconclusive" if control.failure or (exact and exact.failure) else None
    if obstacle := control.obstacle or run.obstacle:
        return Judgement("unknown", doubt, obstacle.message)
    same = _fails_alike(run, control, exact)
    if run.failure is not None and not same and run.caveats:
        return Judgement("unknown", doubt, f"Here {_failing(run)}, but that may be our doing: {run.caveats[0]}.")
    if control.failure is None:
        if run.failure is not None:
            return Judgement("failed", None, f"The baseline is clean, but here {_failing(run)}.")
        if problem := _improper_end(run, control) or shortfall(run.behaviour, control.behaviour, (), whole=True):
            return Judgement("unknown", None, f"No check broke, but {problem}.")
        if exact is not None and (exact.fidelity.truncated or exact.fidelity.gap):
            return Judgement("unknown", None, "No check broke in the whole steps, but the rest is lost.")
        return Judgement("clean", None, f"No check broke in {run.steps} steps, here or in the baseline.")
    if same:
        return Judgement("failed", "reproduced", f"As in the baseline, {_failing(run)}.")
    if run.failure is not None:
        return Judgement("failed", "different-failure", f"In the baseline {_failing(control)}; now {_failing(run)}.")
    return _judge_clean_run(run, control)


def _judge_clean_run(run: Run, control: Run) -> Judgement:
    assert control.first_bad is not None
    if over := control.fidelity.already_over:
        cause = f"request {min(over)!r} had ended before step {control.first_step}, where the replay begins"
        return Judgement("unknown", "inconclusive", f"Nothing failed, but {cause}, so its race was not offered again.")
    racing = control.named_requests or None
    if lost := shortfall(run.behaviour, control.behaviour, racing, whole=control.raised is None):
        return does_less(lost)
    if run.worker_left_out is not None:
        cause = f"the baseline's worker was replayed and this one's was not: {run.worker_left_out.clause}"
        return Judgement("unknown", "inconclusive", f"Nothing failed, but {cause}. {_CORE_ALONE}")
    missed = missed_race(control.race_points, run.race_points, control.named_requests, control.first_bad.step)
    if missed is not None:
        return Judgement("unknown", "inconclusive", f"Nothing failed, but the race was not offered again: {missed}.")
    if problem := _improper_end(run, control) or next(iter(run.caveats), None):
        return Judgement("unknown", "inconclusive", f"Nothing failed, but {problem}.")
    reason = "The race was offered again, the engine did all that the baseline did, and no check broke."
    return Judgement("clean", "fixed", reason)


def with_a_change_that_never_ran(judgement: Judgement, lines: Sequence[ChangedLine]) -> Judgement:
    """A failure that the baseline lacks stands. That one is still there, or is gone, says nothing of such lines."""
    if not lines or not (judgement.outcome == "clean" or judgement.verdict == "reproduced"):
        return judgement
    seen = judgement.reason if judgement.outcome == "failed" else "Nothing failed."
    reason = f"{seen} But this changed code never ran, so it can't be judged: {in_words(lines)}."
    return Judgement("unknown", "inconclusive" if judgement.verdict else None, reason)


def does_less(lost: str) -> Judgement:
    return Judgement("unknown", "inconclusive", f"Nothing failed, but this code may do less than the baseline: {lost}.")


def lost_in_an_exercise(run: Run, control: Run) -> str | None:
    """What the candidate's `run` of an exercise lacks. Nothing is required where the baseline fails or can't run it."""
    if control.failure or (control.obstacle and control.obstacle.is_unsupported):
        return None
    if (ours := control.obstacle or control.worker_left_out) and not ours.is_unsupported:
        return f"the two can't be compared: {ours.clause}"
    if obstacle := (None if control.worker_left_out else run.worker_left_out) or run.obstacle:
        return obstacle.clause
    if run.failure:
        return _failing(run)
    now, then = run.behaviour, control.behaviour
    return _improper_end(run, control) or shortfall(now, then, None, whole=True) or lost_feature(now, then)


def with_the_worker_left_out(judgement: Judgement, why: Obstacle | None) -> Judgement:
    """A feature that the worker is known not to replay leaves a verdict on the core. A failure of ours doesn't."""
    if judgement.outcome != "clean" or why is None or why.is_unsupported:
        return judgement
    reason = f"No check broke in the engine core, but the worker could not be replayed: {why.clause}. {_CORE_ALONE}"
    return Judgement("unknown", "inconclusive" if judgement.verdict else None, reason)


def _improper_end(run: Run, control: Run) -> str | None:
    """An odd end that a clean baseline has too is the input's own doing. A failing baseline excuses none."""
    excused = {} if control.failure else control.improper_ends
    improper = [(key, how) for key, how in run.improper_ends.items() if excused.get(key) != how]
    return f"request {improper[0][0][0]!r} {improper[0][1]}" if improper else None


def _fails_alike(run: Run, control: Run, exact: Run | None) -> bool:
    """A recording holds no findings, so against a recorded exception only the exception is compared."""
    if exact and exact.fidelity.crash and not exact.fidelity.crash_is_explained:
        return Signature.of(run.raised) == Signature.of(exact.fidelity.crash)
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


def _why_it_diverged(run: Run) -> str:
    if modified := run.fidelity.modified_files:
        return f"The recorded vLLM was modified ({', '.join(modified[:3])}); pass that change with --patch."
    if run.runner is not None and not run.fidelity.had_worker:
        return "The recording was made without vLLM's model runner; --no-worker replays it as it was."
    return "Unless the trace was edited, this is a bug in vllm-trace."
