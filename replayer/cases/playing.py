"""Play machine-made scenarios, many a second. This runs in the engine's process, which the tool asks by `RemoteCall`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vllm_trace.engine.build import scenario_engine
from vllm_trace.engine.interface import BuildFailed, NeedsTriton
from vllm_trace.replayer.cases.coverage import States
from vllm_trace.replayer.cases.driver import CaseDriver, Endless
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase, signature_of
from vllm_trace.replayer.protocol import Job, Run
from vllm_trace.replayer.run.job import run_job
from vllm_trace.replayer.run.loop import Drive
from vllm_trace.replayer.shrink.shrinker import Shrinker
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces.errors import TraceError
from vllm_trace.traces.scenario.edits import blocks_for
from vllm_trace.traces.scenario.reader import parse_scenario
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.scenario.writer import scenario_text


def play(scenario: Scenario, rules: PlayOptions) -> CaseResult:
    try:
        with scenario_engine(scenario, quick=True) as engine:
            state = RunState(engine.probe, None, 0)
            director, states = (
                CaseDriver(engine, state, scenario, lenient=rules.lenient),
                States(state, worker=rules.worker),
            )
            run = Drive(engine, state, [states]).run(director, worker=rules.worker, triton=rules.triton)
    except TraceError as error:
        return CaseResult(scenario, obstacle=str(error), is_refused=not isinstance(error, BuildFailed | Endless))
    played = replace(scenario, script=director.played.script())
    if played.needs_connector != scenario.needs_connector:
        played = replace(played, engine={**played.engine, "kv_transfer_config": {}})
    longest = max((len(it.prompt) for it in played.sends()), default=0)
    is_short = states.preempts or states.fewest_free <= blocks_for(played, longest)
    return replace(
        _played(played, run), states=frozenset(states.reached), is_short_of_blocks=is_short, is_chunked=states.chunks
    )


def play_all(scenarios: Sequence[Scenario], rules: PlayOptions) -> list[CaseResult]:
    """They share their engine's settings. If those are refused, they are tried only once."""
    first = play(scenarios[0], rules)
    if first.obstacle and not first.steps:
        return [first]
    return [first, *(play(it, rules) for it in scenarios[1:])]


def replay(scenario: Scenario, rules: PlayOptions) -> CaseResult:
    """As `trace replay` would: from its text, and with a config of its own."""
    try:
        written = parse_scenario(scenario_text(scenario), Path(scenario.name))
        return _played(
            scenario, run_job(Job(written, worker=rules.worker, triton=rules.triton), (), lambda steps: None)
        )
    except TraceError as error:
        return CaseResult(scenario, obstacle=str(error))


def minimize(failing: CaseResult, rules: PlayOptions) -> ShrunkCase | None:
    return Shrinker(failing, rules, lambda scenarios, how: (play(it, how) for it in scenarios), replay).minimize()


def _played(scenario: Scenario, run: Run) -> CaseResult:
    if run.obstacle is not None:
        needs_triton = isinstance(run.no_worker, NeedsTriton)
        return CaseResult(
            scenario, steps=run.steps, obstacle=run.obstacle, is_refused=run.is_refused, needs_triton=needs_triton
        )
    calls = tuple((name, it.error) for (name, _), it in run.behaviour.calls.items() if it.answered)
    played = CaseResult(scenario, steps=run.steps, calls=calls, runner=run.runner)
    if run.failure is None:
        return played
    return replace(played, signature=signature_of(run), failure=run.failure, findings=run.findings)
