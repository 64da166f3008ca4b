"""Play cases, many a second, and report how each went. This runs in the engine's process."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vllm_trace.engine import line_probes
from vllm_trace.engine.build import scenario_engine
from vllm_trace.replayer.cases.coverage import States
from vllm_trace.replayer.cases.driver import CaseDriver
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions
from vllm_trace.replayer.checks.stall import RETURNS
from vllm_trace.replayer.protocol import Job
from vllm_trace.replayer.run.job import run_jobs
from vllm_trace.replayer.run.loop import Runner, run_engines
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces.errors import TraceError
from vllm_trace.traces.scenario.edits import blocks_for
from vllm_trace.traces.scenario.reader import parse_scenario
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.scenario.writer import scenario_text


def play(scenario: Scenario, rules: PlayOptions) -> CaseResult:
    line_probes.start()
    try:
        engine = scenario_engine(scenario, quick=True)
        state = RunState(engine.probe)
        driver = CaseDriver(state, scenario, engine.submit_for, lenient=rules.lenient)
        states = States(state, worker=rules.worker)
        (run,) = run_engines(Runner(engine, state, driver, [states], worker=rules.worker), seconds=rules.step_seconds)
    except TraceError as error:
        return CaseResult(scenario, obstacle=error.obstacle)
    played = replace(scenario, script=driver.played.script())
    if played.needs_connector != scenario.needs_connector:
        played = replace(played, engine={**played.engine, "kv_transfer_config": {}})
    longest = max((len(it.prompt) for it in played.sends()), default=0)
    is_short = states.preempts or states.fewest_free <= blocks_for(played, longest)
    result, reached = CaseResult.of(played, run), frozenset(states.reached)
    result = replace(result, states=reached, tokens_scheduled=state.tokens_scheduled)
    return replace(result, is_short_of_blocks=is_short, is_chunked=states.chunks)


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
