"""Run a scenario, and note each call that reaches the scheduler. This runs in the engine's process."""

from contextlib import ExitStack

from vllm_trace.engine.api_facts import api_facts
from vllm_trace.engine.build import scenario_engines
from vllm_trace.replayer.drivers.scripted import ScriptedDriver
from vllm_trace.replayer.run.loop import Runner, run_engines
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.vllm_test.writer import Story, refuse_what_it_lacks
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.schema import Scenario


class _Calls(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self.events: list[tuple[int, ev.Event]] = []

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Submit | ev.Abort | ev.Call | ev.Schedule | ev.ModelOutput):
            self.events.append((self.state.step, event))


def story_of(scenario: Scenario) -> Story:
    """Without the worker. Raises `CannotJudge` if the scenario has something that a test's template lacks."""
    refuse_what_it_lacks(scenario)
    with ExitStack() as stack:
        (engine,) = scenario_engines(scenario, stack)
        state = RunState(engine.probe)
        calls = _Calls(state)
        (run,) = run_engines(Runner(engine, state, ScriptedDriver(state, scenario, engine.submit_for), [calls]))
    return Story(scenario, run, calls.events, api_facts(), state.limits.most_in_flight)
