"""The loop of every run: ask the driver for a move, make it on the engine, and let the checks look.

Replays, the cases of `trace fuzz` and `trace shrink`, and the follower beside a live server all run through here.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from vllm_trace.engine import line_probes
from vllm_trace.engine.interface import Crashed, Deliver, Halt, Hung, Move, StandInFailed
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.tap.crash import place_of
from vllm_trace.replayer.checks import all_checks
from vllm_trace.replayer.checks.content import Content
from vllm_trace.replayer.checks.ends import Ends
from vllm_trace.replayer.checks.ledger import Ledger
from vllm_trace.replayer.checks.stall import RETURNS
from vllm_trace.replayer.drivers.base import Driver
from vllm_trace.replayer.failure import INVALID_ID, VALID_IDS, Finding
from vllm_trace.replayer.observers.behaviour import BehaviourObserver
from vllm_trace.replayer.observers.race import RacePoints
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.run.watchdog import watchdog
from vllm_trace.replayer.state.monitor import Monitor
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import Cause, Obstacle
from vllm_trace.traces.limits import STEP_SECONDS, step_seconds

_WHOLE_WORKER = "Each part of the worker that the engine uses is replayed"


class Runnable(Protocol):
    """A `Runner`, or `Several` of them: a prefiller and a decoder, or data-parallel ranks."""

    engine: RunningEngine
    is_over: bool

    def progress(self) -> int: ...

    def start(self) -> None: ...

    def advance(self) -> None: ...

    def finish(self) -> Run: ...


def run_engines(*runners: Runnable, may_hang: bool = False, seconds: float | None = None) -> list[Run]:
    """Run them all to their ends, one move each in turn. `may_hang` turns the watchdog off, as a debugger needs.

    `seconds` is the CPU time that a step may take, if not the usual.
    """
    seconds = seconds or step_seconds()
    for runner in runners:
        with runner.engine.in_effect():
            runner.start()
    while active := [it for it in runners if not it.is_over]:
        for runner in active:
            watching = contextlib.nullcontext() if may_hang else watchdog(runner.progress, place_of, seconds)
            with runner.engine.in_effect(), watching:
                runner.advance()
                while len(active) == 1 and not runner.is_over:
                    runner.advance()
    return [it.finish() for it in runners]


class Runner:
    """One engine with its driver and its observers. It holds all the state of a run."""

    def __init__(
        self,
        engine: RunningEngine,
        state: RunState,
        driver: Driver,
        observers: Sequence[Observer] = (),
        *,
        worker: bool = False,
        audits: range = range(0),
    ) -> None:
        self.engine, self._state, self._driver, self._wants_worker = engine, state, driver, worker
        self._ledger, self.content = Ledger(state, audits), Content(state)
        self._race, self._ends, self._behaviour = RacePoints(state), Ends(state), BehaviourObserver(state)
        checks = all_checks(state, self.content, self._ledger)
        self.monitor = Monitor(state, [*checks, self._ends, self._race, self._behaviour, *observers])
        self._moves: Iterator[Move] = driver.moves()
        self._run = Run(first_step=state.step + 1, fidelity=driver.fidelity)
        self._is_quiet = False
        """The move only lets the engine look at its queue, and no event has come of it. The checks have seen it so."""
        self.is_over = False

    def progress(self) -> int:
        return self.monitor.rests

    def start(self) -> None:
        try:
            if self.engine.inherited is not None:
                self.monitor.inherit(self.engine.inherited)
            if self._wants_worker:
                self.engine.add_worker(self.monitor.on_model_input)
                for part in self.engine.left_out_of_the_worker:
                    self._state.warnings.append(Finding.warning(_WHOLE_WORKER, f"this run did without {part}"))
            self.engine.start(self._driver, self._on_event)
        except Halt as halt:
            self.stop(halt)

    def advance(self) -> None:
        """Make the driver's next move, if it has one."""
        try:
            self.make(next(self._moves, None))
        except (Halt, Hung) as error:
            self.stop(error)

    def make(self, move: Move | None) -> None:
        """None ends the run."""
        try:
            if move is None:
                self.is_over = True
                self._ledger.audit()
                return
            self._is_quiet = isinstance(move, Deliver) and not move.actions
            self.engine.perform(move)
            if not self._is_quiet:
                self.come_to_rest()
        except (Halt, Hung, Crashed) as error:
            self.stop(error)

    def come_to_rest(self) -> None:
        self._driver.after_move()
        self.monitor.at_rest()

    def _on_event(self, step: int, event: ev.Event) -> None:
        if self.is_over:
            return
        self._is_quiet = False
        try:
            self._driver.before_event(step, event)
        except Halt:
            self.is_over = True  # vLLM may emit more while its stack unwinds
            raise
        self.monitor.on_event(step, event)
        self._driver.after_event(step, event)

    def stop(self, error: BaseException) -> None:
        """Decide whose doing it is that the run has ended early."""
        self.is_over = True
        if isinstance(error, StandInFailed):
            self._give_up(error.obstacle)
        elif isinstance(error, Hung) and self._driver.knows_that_the_step_ends:
            message = f"The recorded step ended, but in the replay, {error}. {STEP_SECONDS} raises the limit."
            self._run.obstacle = Obstacle(message)
        elif isinstance(error, Hung):
            self._state.report(RETURNS, None, str(error), step=self.monitor.step_in_hand)
        elif isinstance(error, Crashed):
            self.monitor.observers.on_exception(error.__cause__)
            raised = self.monitor.raised
            if raised is None or raised.file is None or (error.ours and self._driver.fidelity.crash is None):
                self._give_up(Obstacle(f"{type(error.__cause__).__name__}: {error.__cause__}"))
            else:
                self.monitor.at_rest()

    def _give_up(self, obstacle: Obstacle) -> None:
        if obstacle.in_worker:
            message = f"{obstacle.message}."
        elif obstacle.cause is Cause.UNSUPPORTED:
            message = f"This vLLM can't run the input: {obstacle.message}."
        else:
            self.monitor.raised = None  # what the checks saw up to here may be our doing too
            self._state.findings.clear()
            failed = "vllm-trace's stand-ins failed on this code, which says nothing about vLLM"
            message = f"{failed}: {obstacle.message}. Please report it, with the input."
        self._run.obstacle = replace(obstacle, message=message)

    def finish(self, *, was_cut_off: bool = False) -> Run:
        run, state, fidelity = self._run, self._state, self._driver.fidelity
        if run.obstacle is None:
            with self.engine.in_effect():
                if not was_cut_off:
                    self.monitor.observers.on_end()
                run.behaviour = self._behaviour.behaviour()
        fidelity.crash_is_explained = fidelity.outside is not None and self._found_the_invalid_id()
        if run.obstacle is None and fidelity.outside is not None and not fidelity.crash_is_explained:
            run.obstacle = Obstacle(fidelity.outside)
        run.last_step, run.runner, run.raised = state.step, self.engine.runner, self.monitor.raised
        # A batch is judged only when it lands. Within its step it still comes before the count that it leaves behind.
        run.findings = tuple(sorted(state.findings, key=lambda finding: (finding.step, finding.kind == "ledger")))
        run.warnings, run.caveats = tuple(state.warnings), tuple(state.caveats)
        run.race_points, run.improper_ends = self._race.points, self._ends.improper()
        run.last_clean_audit, run.lines = self._ledger.last_clean_audit, line_probes.lines_run()
        named = run.named_requests if run.first_step > 1 else ()
        fidelity.already_over = frozenset(it for it in named if it not in state.lives.latest)
        fidelity.inherited = fidelity.already_over | state.inherited.intersection(named)
        return run

    def _found_the_invalid_id(self) -> bool:
        """The device reports its assert late, but before the batch with the id has landed."""
        crash, in_flight = self._driver.fidelity.crash, self._state.batches.in_flight
        found = any(it.rule == VALID_IDS.words and it.step in in_flight for it in self._state.findings)
        return found and crash is not None and bool(INVALID_ID.search(crash.message))
