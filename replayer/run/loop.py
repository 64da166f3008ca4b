"""Drive one engine to its end under every check, and collect what was found. This runs in the engine's process."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm_trace.engine.interface import Halt, Lacking, NoWorker, StandInFailed, WorkerFailed
from vllm_trace.engine.running import Crashed, RunningEngine
from vllm_trace.engine.tap.crash import place_of
from vllm_trace.replayer.checks import all_checks
from vllm_trace.replayer.checks.content import VALID_IDS, Content
from vllm_trace.replayer.checks.ledger import Ledger
from vllm_trace.replayer.checks.stall import RETURNS
from vllm_trace.replayer.drivers.exact import ExactDriver
from vllm_trace.replayer.drivers.simulated import SimulatedDriver
from vllm_trace.replayer.observers.behaviour import BehaviourObserver
from vllm_trace.replayer.observers.endings import Endings
from vllm_trace.replayer.observers.race import RacePoints
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.results import INVALID_ID, Finding
from vllm_trace.replayer.run.watchdog import Hung, watchdog
from vllm_trace.replayer.state.monitor import Monitor
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.limits import STEP_SECONDS
from vllm_trace.traces.raised import Raised

if TYPE_CHECKING:
    from vllm_trace.replayer.run.debugger import Debugger


class Drive:
    _driver: ExactDriver | SimulatedDriver

    def __init__(
        self, engine: RunningEngine, state: RunState, observers: Sequence[Observer], audit_steps: range = range(0)
    ) -> None:
        self._engine, self._state = engine, state
        self._ledger, self.content = Ledger(state, audit_steps), Content(state)
        self._race_points, self._endings = RacePoints(state), Endings(state)
        self._behaviour = BehaviourObserver(state)
        checks = all_checks(state, self.content, self._ledger)
        self._monitor = Monitor(state, [*checks, self._race_points, self._endings, self._behaviour, *observers])
        self._halted = False
        self.debugger: Debugger | None = None
        self.on_event: Callable[[ev.Event], None] = lambda event: None
        self.on_rest: Callable[[], None] = lambda: None

    def run(self, driver: ExactDriver | SimulatedDriver, *, worker: bool = False, triton: str | None = None) -> Run:
        run, self._driver = Run(first_step=self._state.step + 1), driver
        run.obstacle = self._drive(run, worker, triton)
        if run.obstacle is None:
            self._monitor.end()
            run.behaviour = self._behaviour.behaviour()
        if isinstance(driver, ExactDriver):
            run.recorded, run.divergence, run.gap = driver.recorded, driver.divergence, driver.gap
            run.explains_recorded = driver.stopped_at_crash and self._found_the_invalid_id(driver.recorded)
            run.obstacle = run.obstacle or (None if run.explains_recorded else driver.obstacle)
        self._collect(run)
        return run

    def _on_event(self, step: int, event: ev.Event) -> None:
        if self._halted:
            return
        try:
            if isinstance(self._driver, ExactDriver) and not isinstance(event, ev.Start):
                self._driver.expect(step, event)
        except Halt:
            self._halted = True
            raise
        self._monitor.on_event(step, event)
        if not isinstance(self._driver, ExactDriver):
            self._driver.on_event(step, event)
        self.on_event(event)

    def _settle(self) -> None:
        self._monitor.settle()
        self.on_rest()

    def _found_the_invalid_id(self, recorded: Raised | None) -> bool:
        """The device reports its assert late, but before the batch with the id has landed."""
        unlanded = self._state.batches.in_flight
        found = any(it.rule == VALID_IDS.words and it.step in unlanded for it in self._state.findings)
        return found and recorded is not None and bool(INVALID_ID.search(recorded.message))

    def _drive(self, run: Run, worker: bool, triton: str | None) -> str | None:
        """Returns the obstacle, if our own code was one."""
        try:
            if self._engine.inherited is not None:
                self._monitor.inherit(self._engine.inherited)
            if worker:
                self._engine.add_worker(self._monitor.on_model_input, triton)
                run.runner = self._engine.runner
                if (stages := self._engine.pipeline_stages) > 1:
                    message = f"one model runner stood for all {stages}; the hand-over between them was not replayed"
                    self._state.warnings.append(Finding("warning", "Each pipeline stage is replayed", 0, None, message))
            self._engine.start(self._driver, self._on_event)
            with contextlib.nullcontext() if self.debugger else watchdog(lambda: self._monitor.rests, place_of):
                self._driver.run(self._engine, self._settle)
        except Hung as error:
            if isinstance(self._driver, ExactDriver) and not self._driver.exhausted:
                return f"The recorded step ended, but in the replay, {error}. {STEP_SECONDS} raises the limit."
            self._state.report(RETURNS, None, str(error), step=self._monitor.step_in_hand)
        except Crashed as error:
            if self.debugger is not None:
                with contextlib.suppress(Halt):
                    self.debugger.post_mortem(error.__cause__)
            raised = self._monitor.raised
            as_recorded = isinstance(self._driver, ExactDriver) and self._driver.recorded is not None
            if raised is None or raised.file is None or (error.ours and not as_recorded):
                return self._our_fault(f"{type(error.__cause__).__name__}: {error.__cause__}")
            self._monitor.settle()
        except NoWorker as error:
            run.no_worker, run.is_refused = error, not isinstance(error, WorkerFailed)
            return f"{error}."
        except StandInFailed as error:
            return self._our_fault(str(error))
        except Lacking as error:
            run.is_refused = True
            return f"This vLLM can't run the input: {error}."
        except Halt:
            pass
        else:
            self._ledger.audit()
        return None

    def _our_fault(self, cause: str) -> str:
        """What the checks saw up to here may be our doing too."""
        self._monitor.raised = None
        self._state.findings.clear()
        failed = "vllm-trace's stand-ins failed on this code, which says nothing about vLLM"
        return f"{failed}: {cause}. Please report it, with the input."

    def _collect(self, run: Run) -> None:
        state = self._state
        run.last_step, run.raised = state.step, self._monitor.raised
        # A batch is judged only when it lands. Within its step it still comes before the count that it leaves behind.
        run.findings = tuple(sorted(state.findings, key=lambda finding: (finding.step, finding.kind == "ledger")))
        run.warnings, run.caveats = tuple(state.warnings), tuple(state.caveats)
        run.race_points = self._race_points.met_as
        run.last_clean_audit = self._ledger.last_clean_audit
        run.output_fields = state.probe.output_fields
        run.improper_ends = self._endings.improper()
        named = run.named_requests if run.first_step > 1 else ()
        run.strangers = frozenset(it for it in named if it not in state.lives.latest)
        run.inherited = run.strangers | state.inherited.intersection(named)
