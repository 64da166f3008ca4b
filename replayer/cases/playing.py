"""Play cases, many a second, and report how each went. This runs in the engine's process."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vllm_trace.engine import line_probes
from vllm_trace.engine.build import scenario_engines
from vllm_trace.engine.interface import LateCopies
from vllm_trace.engine.running import RunningEngine
from vllm_trace.replayer.cases.coverage import States
from vllm_trace.replayer.cases.driver import CaseDriver
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions
from vllm_trace.replayer.checks.stall import RETURNS
from vllm_trace.replayer.drivers.base import Driver
from vllm_trace.replayer.protocol import FromBaseline, Job, Run
from vllm_trace.replayer.run.job import run_jobs, several_engines
from vllm_trace.replayer.run.loop import Runner, run_engines
from vllm_trace.replayer.run.races import made_late, with_races_judged
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces.errors import TraceError
from vllm_trace.traces.scenario.edits import blocks_for
from vllm_trace.traces.scenario.reader import parse_scenario
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.scenario.writer import scenario_text


def play(scenario: Scenario, rules: PlayOptions) -> CaseResult:
    line_probes.start()
    try:
        with ExitStack() as stack:
            engines = scenario_engines(scenario, stack, quick=True)
            played, run, seen = _run(scenario, rules, engines, stack)
        run = with_races_judged(run, engines, functools.partial(_run_again, scenario, rules), FromBaseline())
    except TraceError as error:
        return CaseResult(scenario, obstacle=error.obstacle)
    if played.needs_connector != scenario.needs_connector:
        played = replace(played, engine={**played.engine, "kv_transfer_config": {}})
    longest = max((len(it.prompt) for it in played.sends()), default=0)
    return replace(
        CaseResult.of(played, run),
        states=frozenset(reached for it in seen for reached in it.reached),
        tokens_scheduled=sum(it.state.tokens_scheduled for it in seen),
        blocks_copied=sum(it.blocks_copied for it in seen),
        is_short_of_blocks=any(it.preempts or it.fewest_free <= blocks_for(played, longest) for it in seen),
        is_chunked=any(it.chunks for it in seen),
    )


def _run_again(scenario: Scenario, rules: PlayOptions, late: list[LateCopies]) -> Run:
    with ExitStack() as stack:
        return _run(scenario, rules, made_late(scenario_engines(scenario, stack, quick=True), late), stack)[1]


def _run(
    scenario: Scenario, rules: PlayOptions, engines: list[RunningEngine], stack: ExitStack
) -> tuple[Scenario, Run, list[States]]:
    """Also returns the scenario as it was played. The client of several engines skips what it must in any replay."""
    states, seen = [RunState(it.probe) for it in engines], list[States]()

    def runner(engine: RunningEngine, state: RunState, driver: Driver, more: Sequence[Observer] = ()) -> Runner:
        seen.append(States(state, worker=rules.worker))
        return Runner(engine, state, driver, [*more, seen[-1]], worker=rules.worker)

    if len(engines) > 1:
        (run,) = run_engines(several_engines(scenario, engines, states, runner, stack), seconds=rules.step_seconds)
        return scenario, run, seen
    driver = CaseDriver(states[0], scenario, engines[0].submit_for, lenient=rules.lenient)
    (run,) = run_engines(runner(engines[0], states[0], driver), seconds=rules.step_seconds)
    return replace(scenario, script=driver.played.script()), run, seen


def play_all(scenarios: Sequence[Scenario], rules: PlayOptions) -> list[CaseResult]:
    """The cases share their engine's settings. If those are refused, or a step hangs, the rest are left out."""
    results: list[CaseResult] = []
    for scenario in scenarios:
        results.append(played := play(scenario, rules))
        is_refused = played.obstacle and not played.steps and len(results) == 1
        if is_refused or any(it.rule == RETURNS.words for it in played.findings):
            break
    return results


def replay(scenario: Scenario, rules: PlayOptions) -> CaseResult:
    """Run a case as `trace replay` would: from its text, and with a config of its own."""
    try:
        written = parse_scenario(scenario_text(scenario), Path(scenario.name))
        return CaseResult.of(scenario, *run_jobs(Job(written, rules.worker), seconds=rules.step_seconds))
    except TraceError as error:
        return CaseResult(scenario, obstacle=error.obstacle)
