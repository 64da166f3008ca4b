"""The course of a verdict, in `judge`. The functions below it are its steps and its fall-backs.

The candidate is the code to be judged: `--vllm` with its patches. The baseline is the code on which the input is known
to fail or to be clean. Each takes part in up to four kinds of run:

    exact      a recording on the baseline, with every input at its recorded point and every output compared
    control    the baseline under the driver that will lead the candidate, to show that this driver keeps the failure
    candidate  the candidate under that driver
    exercises  short healthy scenarios on both, to show that a fix has not switched a feature off
"""

from dataclasses import replace

from vllm_trace.engine.provision.names import EngineName
from vllm_trace.engine.replayed_code import RUNNERS
from vllm_trace.replayer.compare import verdict
from vllm_trace.replayer.compare.exercises import exercises, relevant
from vllm_trace.replayer.compare.inputs import Replay
from vllm_trace.replayer.compare.outcomes import Baseline, result_against, result_alone
from vllm_trace.replayer.compare.runs import CompletedJob, run_on
from vllm_trace.replayer.pool.engines import Engine
from vllm_trace.replayer.protocol import Effects, FromBaseline, Job, Run
from vllm_trace.replayer.results import Result
from vllm_trace.traces.errors import CannotJudge, TraceError, UnknownSetting


def judge(replay: Replay, name: EngineName) -> Result:
    """Raises `CannotJudge` if an engine can't be had, or can't be built for the input."""
    patched = bool(replay.options.patches)
    candidate = replay.start(name)
    if replay.is_the_baseline(candidate):
        return _alone(replay, replay.run_alone(candidate))
    baseline_name = replay.baseline_name(name)

    exact = replay.exact_run(baseline_name)
    if exact is not None and not exact.run.is_faithful:
        return _without_an_exact_run(replay, exact, name)

    try:
        baseline = replay.control_run(baseline_name, candidate, exact)
    except CannotJudge as error:
        if exact is not None or patched:
            raise
        return _without_a_baseline(replay, candidate, error)
    if patched and baseline_name != name:
        baseline = _with_the_unpatched_release_as_control(replay, name, baseline)

    done, baseline = run_candidate(replay, candidate, baseline, replay.options.effects)

    result = result_against(done, baseline, final_verdict(replay, done, baseline), bisect=replay.options.bisect)
    return replace(result, warnings=(*result.warnings, *replay.notes(done)))


def _alone(replay: Replay, done: CompletedJob) -> Result:
    result = result_alone(done, bisect=replay.options.bisect)
    return replace(result, warnings=(*result.warnings, *replay.notes(done)))


def _without_an_exact_run(replay: Replay, exact: CompletedJob, name: EngineName) -> Result:
    """If the recorded code does not replay the recording, other code would prove nothing."""
    result = _alone(replay, exact)
    subject = "The patch" if replay.options.patches else f"vLLM {name}"
    return replace(result, vllm=str(name), verdict="inconclusive", reason=f"{subject} can't be judged. {result.reason}")


def _without_a_baseline(replay: Replay, candidate: Engine, error: CannotJudge) -> Result:
    """A scenario can be run on another release even if its own can't be had. It then gets no verdict."""
    result = _alone(replay, replay.run_alone(candidate))
    return replace(result, reason=f"{result.reason} There is no baseline: {error}")


def _with_the_unpatched_release_as_control(replay: Replay, name: EngineName, baseline: Baseline) -> Baseline:
    """A patch to another release than the recorded one is compared with that release, unless it has lost the bug."""
    unpatched, baseline = run_candidate(replay, replay.unpatched_engine(name), baseline, Effects())
    if unpatched.run.failure is None and baseline.control.run.failure is not None:
        return baseline
    return replace(baseline, control=unpatched, recorded_control=baseline.control)


def run_candidate(
    replay: Replay, engine: Engine, baseline: Baseline, effects: Effects
) -> tuple[CompletedJob, Baseline]:
    """Run the engine as the control ran. Returns that run, and the baseline to compare it with."""
    control = baseline.control
    engine = engine.as_a_change_to(control.engine)
    started = tuple(key for key, point in control.run.race_points.items() if point.started)
    fields, is_the_same_release = tuple(sorted(control.run.behaviour.output_fields)), engine.name == control.engine.name
    known = FromBaseline(fields, started, control.run.races, is_the_same_release)
    job = replace(baseline.job, worker=control.job.worker, baseline=known, effects=effects)
    may_drop_worker = replay.may_drop_worker and not is_the_same_release
    try:
        done = run_on(engine, job, "Replaying", may_drop_worker=may_drop_worker)
    except UnknownSetting as error:
        raise lacking_a_setting(engine.name, error) from error
    if done.job.worker == job.worker or control.run.failure is None:
        return done, baseline
    # The candidate's worker can't be replayed. A failure that needs no worker can be judged all the same.
    core_only = replace(control.job, worker=False, effects=Effects())
    without = run_on(replay.reopened(control.engine), core_only, "Running the control")
    if without.run.signature == control.run.signature:
        return done, replace(baseline, control=without)
    return run_on(engine, job, "Replaying"), baseline


def lacking_a_setting(name: EngineName, error: UnknownSetting) -> CannotJudge:
    """On another release than the scenario's own, an unknown setting is no typo."""
    return CannotJudge(f"vLLM {name} lacks a setting. {error}")


def final_verdict(replay: Replay, done: CompletedJob, baseline: Baseline) -> verdict.Judgement:
    """A verdict speaks only of changed functions that ran, on the input or in an exercise."""
    judgement, lines = exercised_verdict(replay, done, baseline)
    return verdict.with_a_change_that_never_ran(judgement, done.engine.change.never_ran(lines))


def exercised_verdict(replay: Replay, done: CompletedJob, baseline: Baseline) -> tuple[verdict.Judgement, set[int]]:
    """`fixed` stands only if the candidate also does all that the baseline does on healthy traffic.

    Also returns the measured lines that the candidate ran.
    """
    judgement, control, lines = baseline.judge(done), baseline.control, set(done.run.lines)
    if judgement.verdict != "fixed":
        return judgement, lines
    settings = replay.settings(baseline)

    def exercise(like: CompletedJob, name: str) -> Run:
        (scenario,) = exercises(settings, "V2" if like.run.runner == RUNNERS["V2"] else None, [name])
        engine = replay.patched_engine(like.engine.name) if like is done else replay.reopened(like.engine)
        job = Job(scenario, like.job.worker, quick=True)
        try:
            return run_on(engine, job, f"Exercising {name}", may_drop_worker=True, quiet=True).run
        except TraceError as error:
            return Run(obstacle=error.obstacle)

    for name in relevant(settings, control.run.behaviour.inputs | done.run.behaviour.inputs):
        lines |= (own := exercise(done, name)).lines
        if lost := verdict.lost_in_an_exercise(own, exercise(control, name)):
            return verdict.does_less(f"in a healthy run with {name}, {lost}"), lines
    return judgement, lines
