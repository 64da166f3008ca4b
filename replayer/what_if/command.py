"""Run a recording's traffic under other settings: on a simulated clock, and if it failed, again into its race."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vllm_trace.engine.provision.names import EngineName
from vllm_trace.replayer.compare.course import final_verdict, run_candidate
from vllm_trace.replayer.compare.inputs import RecordingReplay
from vllm_trace.replayer.compare.outcomes import Baseline, result_against, result_alone
from vllm_trace.replayer.compare.runs import CompletedJob, run_on
from vllm_trace.replayer.drivers.pace import Pace
from vllm_trace.replayer.pool.engines import Engine
from vllm_trace.replayer.protocol import Effects, Job, Recording
from vllm_trace.replayer.results import Result
from vllm_trace.replayer.what_if.avoidance import judged_as_a_setting
from vllm_trace.replayer.what_if.fit import fit
from vllm_trace.replayer.what_if.settings import require_a_prediction, with_settings
from vllm_trace.replayer.what_if.shapes import ShapedRun
from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.requests import DISCONNECT, EITHER, describe
from vllm_trace.traces.activity.run import Run
from vllm_trace.traces.activity.stats import Figures, figures_of
from vllm_trace.traces.activity.tokenizer import tokenizer_for
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.writer import new_trace

_ONLY_FOR_THE_SCHEDULER = ("enable_prefix_caching", "num_gpu_blocks_override", "max_model_len", "scheduling_policy")
"""Besides the fields of SchedulerConfig."""
_BEYOND = 0.02
"""The share of the predicted time in steps unlike any recorded one, from which that is said."""


@dataclass(frozen=True)
class WhatIf:
    settings: dict[str, Any]
    recorded: Figures
    predicted: Figures
    fitted_steps: int
    step_time_error: float | None
    """On steps that the model of step times was not fitted to. None if there are too few."""
    caveats: tuple[str, ...]
    avoids_the_failure: bool | None
    """False if anything still fails. None if the recording has no failure, or the verdict is `inconclusive`."""


@dataclass(frozen=True)
class WhatIfResult(Result):
    what_if: WhatIf | None = None


def what_if(
    replay: RecordingReplay, trace: Trace, name: EngineName, settings: Mapping[str, Any], tokenizer: str | None
) -> WhatIfResult:
    require_a_prediction(settings)
    engine, recorded = replay.start(name), ShapedRun(trace)
    engine.call("engine.config.arguments:check_settings", dict(settings), "--set")
    _require_room(recorded, settings)
    exact = replay.exact_run(replay.baseline_name(name))
    assert isinstance(exact.job.input, Recording)
    if not exact.run.is_faithful or (plan := exact.run.plan) is None:
        raise CannotJudge(f"the settings can't be judged. {result_alone(exact).reason}")
    if plan.setup is None:
        raise CannotJudge(f"the recorded engine can't be built with other settings: {plan.why_no_setup}.")
    control = replace(exact.job.input, plan=plan, carried=True, real_connector=False)
    turn_via = ev.LOOP if plan.turn_via == ev.LOOP else ev.OWN_STEP  # the recorded method may not fit the settings
    changed = replace(control, plan=replace(plan, setup=with_settings(plan.setup, settings), turn_via=turn_via))

    fitted, (disconnects, unsure) = fit(recorded), _disconnects(recorded, tokenizer)
    with _saved(replay.options.effects.output) as folder:
        pace: Pace = replace(fitted.pace, disconnects=disconnects)
        job = Job(replace(changed, pace=pace), bool(replay.options.worker), effects=Effects(folder, 2**62))
        timed = run_on(engine, job, "Simulating")
        if timed.run.obstacle is not None:
            raise CannotJudge(timed.run.obstacle.message)
        predicted = ShapedRun(Trace(folder))
    differing = {key for key, it in settings.items() if {**plan.setup.settings, **plan.setup.tuning}.get(key) != it}
    caveats = [*_about_the_model(engine, differing, recorded, predicted), *timed.run.caveats]
    if unsure:
        caveats.append(
            f"{unsure:,} aborts may be stop strings or disconnects, and count as the first. --tokenizer tells"
        )
    if exact.run.fidelity.gap or exact.run.fidelity.truncated:
        caveats.append(f"the recording is not whole, so only its traffic up to step {exact.run.last_step:,} was run")
    if timed.run.raised is not None:
        caveats.append("the simulated engine crashed, so the figures cover only the requests that had ended by then")
    then, now = map(figures_of, (recorded, predicted), _in_both(recorded, predicted, exact.run.first_step))
    result = _outcome(replay, exact, timed, control, changed, predicted.trace.header["batch_queue_size"])
    avoids = None if result.verdict in (None, "inconclusive") else result.outcome == "clean"
    answer = WhatIf(dict(settings), then, now, fitted.steps, fitted.error, tuple(caveats), avoids)
    return WhatIfResult(**{**vars(result), "warnings": (*result.warnings, *replay.notes(exact))}, what_if=answer)


def _outcome(
    replay: RecordingReplay,
    exact: CompletedJob,
    timed: CompletedJob,
    control: Recording,
    changed: Recording,
    queue_size: int,
) -> Result:
    """Other timing alone makes most races go away. So a recorded failure is judged by a guided run, as a patch is."""
    bisect, done = replay.options.bisect, timed
    if exact.run.failure is None:
        return replace(result_alone(timed, bisect=bisect), exact=None, diverged_at=None, divergence=None)
    job = replace(exact.job, input=control).collecting(plan=False)
    baseline = Baseline(replace(job, input=changed), run_on(exact.engine, job, "Running the control"), exact)
    if timed.run.failure is None or timed.run.signature != exact.run.signature:
        done, baseline = run_candidate(replay, timed.engine, baseline, Effects())
        done = timed if timed.run.failure and not done.run.failure else done
    judgement = judged_as_a_setting(final_verdict(replay, done, baseline), done, baseline, queue_size)
    return result_against(done, baseline, judgement, bisect=bisect)


def _require_room(recorded: Run, settings: Mapping[str, Any]) -> None:
    longest, limit = int(recorded.load.prompt_tokens.max(initial=0)), settings.get("max_model_len")
    if isinstance(limit, int) and longest >= limit:
        raise InputError(
            f"--set max_model_len={limit}: the server would refuse a prompt of {longest:,} tokens. Set more."
        )


@contextlib.contextmanager
def _saved(output: str | None) -> Iterator[str]:
    if output is not None:
        yield output
        return
    with tempfile.TemporaryDirectory() as folder, new_trace(Path(folder, "run")) as trace:
        yield str(trace)


def _disconnects(run: Run, tokenizer: str | None) -> tuple[frozenset[tuple[str, int]], int]:
    """Also returns how many aborts can't be told."""
    aborted = [number for number, it in enumerate(run.requests.finish_reasons) if it == "abort"]
    own, keys, unsure = tokenizer_for(run.trace, tokenizer), set(), 0
    for start in range(0, len(aborted), 100):
        numbers = aborted[start : start + 100]
        causes = {(it.id, it.use): it.ended_by for it in describe(run, numbers, own)}
        for number in numbers:
            cause = causes.get((run.requests.ids[number], run.requests.uses[number]))
            unsure += cause == EITHER
            if cause == DISCONNECT:
                keys.add((run.requests.ids[number], int(run.requests.submit_us[number])))
    return frozenset(keys), unsure


def _in_both(recorded: Run, predicted: Run, first_step: int) -> list[Any]:
    """For each run, a mask of the requests that came during the replayed part and ended in both."""
    runs = recorded.requests, predicted.requests
    is_new = (runs[0].submit_step >= first_step - 1) & ~runs[0].is_inherited, ~runs[1].is_inherited
    ended: list[dict[tuple[str, int], int]] = [{}, {}]
    for run, new, own in zip(runs, is_new, ended, strict=True):
        uses: Counter[str] = Counter()
        for number in np.flatnonzero(new).tolist():
            uses[request_id := run.ids[number]] += 1
            if run.finish_reasons[number]:
                own[request_id, uses[request_id]] = number
    both = ended[0].keys() & ended[1].keys()
    return [np.isin(np.arange(len(new)), [own[it] for it in both]) for new, own in zip(is_new, ended, strict=True)]


def _about_the_model(engine: Engine, differing: set[str], recorded: ShapedRun, predicted: ShapedRun) -> Iterator[str]:
    if recorded.clock.started is None:
        yield "no server recorded this trace, so its times are a replay's, and say nothing about a device"
    known = {*engine.call("engine.config.arguments:keys_of", "scheduler_config"), *_ONLY_FOR_THE_SCHEDULER}
    if costly := sorted(differing - (known - {"async_scheduling", "async_scheduling_depth"})):
        yield f"{', '.join(costly)} may change what a step costs, which the recording can't show"
    if recorded.setting("scheduler.use_pp") == 1:
        yield "pipeline stages overlap their batches, and the simulated device computes one at a time"
    was_run, total = recorded.load.step_us > 0, max(predicted.load.step_us.sum(), 1)
    for name in ("requests", "tokens") if was_run.any() else ():
        then, now = getattr(recorded.shapes, name)[was_run], getattr(predicted.shapes, name)
        share = predicted.load.step_us[(now > then.max()) | (now < then.min())].sum() / total
        if share > _BEYOND:
            span = f"{then.min():,}" + f" to {then.max():,}" * bool(then.min() < then.max())
            seen = f"the recorded steps had {span} {name}"
            yield f"{share:.0%} of the predicted time is in steps beyond what was recorded: {seen}"
