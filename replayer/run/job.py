"""Carry out a `Job`: build its engine, choose its driver and its observers, and hand them to the loop."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_trace.engine import line_probes
from vllm_trace.engine.build import carried_engine, restored_engine, restored_ranks, scenario_engines
from vllm_trace.engine.interface import LateCopies
from vllm_trace.engine.process import channel
from vllm_trace.engine.replayed_code import modified_files
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.source import source_around
from vllm_trace.replayer.drivers.base import Driver
from vllm_trace.replayer.drivers.exact import ExactDriver
from vllm_trace.replayer.drivers.guided import GuidedDriver
from vllm_trace.replayer.drivers.plan import Plan, PlannedCall, PlannedSubmit, Planner
from vllm_trace.replayer.drivers.scripted import ScriptedDriver
from vllm_trace.replayer.drivers.timed import TimedDriver
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.frontend.recording import RecordedClients
from vllm_trace.replayer.journal.states import StateWriter
from vllm_trace.replayer.observers.checksums import StepChecksums
from vllm_trace.replayer.observers.history import histories
from vllm_trace.replayer.observers.transcript import Transcriber
from vllm_trace.replayer.protocol import Collect, Effects, Job, Recording, Run
from vllm_trace.replayer.run.debugger import Debugger
from vllm_trace.replayer.run.loop import Runnable, Runner, run_engines
from vllm_trace.replayer.run.pair import Pair
from vllm_trace.replayer.run.races import made_late, with_races_judged
from vllm_trace.replayer.run.ranks.recorded import RecordedRanks
from vllm_trace.replayer.run.saving import Saver
from vllm_trace.replayer.run.several import MakeRunner
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge, Obstacle
from vllm_trace.traces.format.reader import Trace, opening
from vllm_trace.traces.format.seek import following
from vllm_trace.traces.format.writer import StreamWriter
from vllm_trace.traces.limits import Damaged
from vllm_trace.traces.scenario.connectors import engine_names
from vllm_trace.traces.scenario.schema import Scenario, rank_name

_AS_RECORDED = Rule("warning", "The engine is set up as it was recorded")
_PROGRESS_EVERY = 200


def run_jobs(*jobs: Job, seconds: float | None = None) -> list[Run]:
    """Each gets an engine of its own, and they are stepped together."""
    line_probes.start()
    with contextlib.ExitStack() as stack:
        prepared = [_PreparedJob(job, stack) for job in jobs]
        may_hang = any(it.effects.debug_at for it in jobs)
        runs = run_engines(*(it.runner for it in prepared), may_hang=may_hang, seconds=seconds)
        runs = [it.completed(run) for it, run in zip(prepared, runs, strict=True)]
    return [
        with_races_judged(run, it.engines, functools.partial(_run_with_late_copies, job, seconds), job.baseline)
        for job, it, run in zip(jobs, prepared, runs, strict=True)
    ]


def _run_with_late_copies(job: Job, seconds: float | None, late: list[LateCopies]) -> Run:
    with contextlib.ExitStack() as stack:
        prepared = _PreparedJob(replace(job, collect=Collect(), effects=Effects()), stack)
        made_late(prepared.engines, late)
        return run_engines(prepared.runner, seconds=seconds)[0]


class _PreparedJob:
    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        source = job.input
        self._job, self._stack = job, stack
        self._trace: Trace | None = None
        self._checkpoint: ev.Checkpoint | None = None
        self._traces_of_ranks: list[Trace] = []
        engines = self.engines = self._engines(source)
        states = [RunState(it.probe, it.header.get("steps_before", 0), job.baseline.output_fields) for it in engines]
        engine, state, collect, effects = engines[0], states[0], job.collect, job.effects
        for note in engine.notes:
            state.report(_AS_RECORDED, None, note)
            state.caveat(note)
        self._engine, self._state = engine, state
        self._planner = Planner(state) if collect.plan else None
        self._transcriber = Transcriber(state) if collect.transcript else None
        self._checksums = StepChecksums(state, collect.snapshot_at) if collect.checksums else None
        names = engine_names(source) if isinstance(source, Scenario) else [*map(rank_name, range(len(source.ranks)))]
        self._histories = histories(states, names, *collect.history) if collect.history else {}
        watched = self._watched = dict(zip(names, states, strict=False)).get(effects.engine or "", state)
        self._journal = StateWriter(watched, effects.journal, source_around) if effects.journal else None
        debugger = self._debugger = Debugger(watched, effects.debug_at) if effects.debug_at else None
        for closing in (self._journal, debugger):
            if closing is not None:
                stack.callback(closing.close)
        self._savers: list[Saver] = []
        # The viewer opens the first stream. Of a prefiller and a decoder it needs no other.
        saved = [watched, *(it for it in states if it is not watched and engine.rank)] if effects.journal else states
        self._writers = {it: StreamWriter(Path(effects.output)) for it in saved if effects.output}
        for writer in self._writers.values():
            stack.callback(writer.close)
        tokenizer = None if isinstance(source, Scenario) else source.tokenizer
        self._clients = {it: RecordedClients(it, tokenizer, is_exact=job.is_exact) for it in states if self._trace}
        self.runner: Runnable
        with engine.in_effect():
            for send in source.sends() if isinstance(source, Scenario) else ():
                engine.submit_for(send, 0.0)  # a typo in the last line is reported before the first runs
            if isinstance(source, Scenario) and len(engines) > 1:
                self.runner = several_engines(source, engines, states, self._runner, stack)
            elif self._traces_of_ranks:
                pairs = zip(self._traces_of_ranks, states, strict=True)
                events = [self._clients[own].watching(trace.events()) for trace, own in pairs]
                self.runner = RecordedRanks(events, engines, states, self._runner)
            else:
                self.runner = self._runner(engine, state, self._driver(job))

    def _engines(self, source: Scenario | Recording) -> list[RunningEngine]:
        if isinstance(source, Scenario):
            return scenario_engines(source, self._stack, quick=self._job.quick)
        if not source.ranks:
            return [self._rebuilt(source)]
        self._traces_of_ranks = [Trace(source.path, it) for it in source.ranks]
        self._trace = self._traces_of_ranks[0]
        return restored_ranks([it.header for it in self._traces_of_ranks], self._stack)

    def _runner(self, engine: RunningEngine, state: RunState, driver: Driver, more: Sequence[Observer] = ()) -> Runner:
        """Of several engines, each has a history."""
        job, effects = self._job, self._job.effects
        of_the_first = (self._planner, self._transcriber, self._checksums) * (state is self._state)
        watching = (self._journal, self._debugger) * (state is self._watched)
        observers = [
            *more,
            *filter(None, [self._histories.get(state), self._clients.get(state), *of_the_first, *watching]),
        ]
        if (writer := self._writers.get(state)) is not None:
            origin = self._checkpoint if job.is_exact else None
            saver = Saver(state, engine, writer, origin, effects.checkpoint_every, driver.time_us)
            self._savers.append(saver)
            observers.append(saver)
        audits = range(*job.collect.audits)
        return Runner(engine, state, driver, [*observers, _Progress(state)], worker=job.worker, audits=audits)

    def _rebuilt(self, recording: Recording) -> RunningEngine:
        trace = self._trace = Trace(recording.path, recording.stream)
        plan, origin = recording.plan, recording.origin
        try:
            self._checkpoint = trace.checkpoint(origin.segment) if origin.is_checkpoint else None
        except Damaged as error:
            raise CannotJudge(f"{error}. Start elsewhere with --from.") from error
        header = {**trace.header, "steps_before": origin.steps_before}
        real_connector = self._stack if recording.real_connector else None
        if recording.carried and plan and plan.setup:
            return carried_engine(header, plan.setup, real_connector)
        engine = restored_engine(header, verify=plan is None, real_connector=real_connector)
        if self._checkpoint is not None and plan is None:
            engine.restore(self._checkpoint)
        return engine

    def _driver(self, job: Job) -> Driver:
        source, engine, checkpoint = job.input, self._engine, self._checkpoint
        if isinstance(source, Scenario):
            return ScriptedDriver(self._state, source, engine.submit_for, job.baseline.started_transfers)
        assert self._trace is not None
        events: Iterator[ev.Stamped] = self._trace.events(source.origin.segment, source.until)
        if self._journal and job.effects.follows and source.until is None:
            events = following(self._trace, self._journal.write, source.origin.segment)
        if checkpoint is not None:
            events = itertools.islice(events, len(list(opening(checkpoint, with_header=True))), None)
        events = self._clients[self._state].watching(events)
        if source.plan is None:
            return ExactDriver(events, self._trace.header, knows_rows=checkpoint is None)
        plan = _fitted(source.plan, engine, carried=source.carried)
        if source.pace is not None:
            return TimedDriver(self._state, plan, events, source.pace, checkpoint.inherited if checkpoint else ())
        compares_all = not (source.carried or engine.header.get("redacted"))
        return GuidedDriver(
            self._state,
            plan,
            events,
            rebuilt=checkpoint is not None,
            compares_all=compares_all,
            lands_copies=source.real_connector and source.carried,
        )

    def completed(self, run: Run) -> Run:
        """Add what the optional observers have collected."""
        engine, fidelity = self._engine, run.fidelity
        for clients in self._clients.values():
            run.clients += clients.replayed
            if clients.unexplained and not (run.failure or run.obstacle):
                run.obstacle = Obstacle(clients.unexplained)
        for saver in self._savers:
            saver.end(is_whole=not (run.obstacle or fidelity.gap or (fidelity.divergence and self._job.is_exact)))
        if self._planner is not None:
            run.plan = self._planner.plan
            try:
                run.plan.setup = engine.setup() if self._trace else None
            except Exception as error:  # it matters only if another release is to run the plan
                run.plan.why_no_setup = " ".join(str(error).split())[:300]
        if self._transcriber is not None:
            try:
                run.transcript = self._transcriber.transcript(*engine.in_a_scenario())
            except Exception as error:  # a scenario that is run can do without one
                run.why_no_transcript = " ".join(str(error).split())[:300]
        if self._checksums is not None:
            run.checksums, run.snapshot = self._checksums.checksums, self._checksums.snapshot
        if self._histories:
            run.history = next(iter(self._histories.values())).history()
        if self._trace is not None:
            fidelity.modified_files = modified_files(self._trace.header["fingerprint"], engine.header["fingerprint"])
            fidelity.had_worker = bool(self._trace.header.get("worker"))
            fidelity.truncated = next(
                filter(None, (it.truncation for it in (self._trace, *self._traces_of_ranks))), None
            )
        return run


def several_engines(
    scenario: Scenario,
    engines: Sequence[RunningEngine],
    states: Sequence[RunState],
    make: MakeRunner,
    stack: contextlib.ExitStack,
) -> Runnable:
    if scenario.ranks == 1:
        return Pair(scenario, engines, states, make)
    from vllm_trace.replayer.run.ranks.scripted import Ranks  # vLLM's client takes long to import, and few runs need it

    return Ranks(scenario, engines, states, make, stack)


def _fitted(plan: Plan, engine: RunningEngine, *, carried: bool) -> Plan:
    """Without the calls that this release has no need of. Raises `Unsupported` if it lacks what a request uses."""
    if carried and plan.setup:
        meaningful = frozenset(plan.setup.names_read)
        for it in plan.inputs:
            if isinstance(it, PlannedSubmit):
                engine.require_fields_of(it.action, meaningful)
    needed = [it for it in plan.inputs if not (isinstance(it, PlannedCall) and engine.can_do_without(it.action))]
    return replace(plan, inputs=needed)


class _Progress(Observer):
    def on_schedule(self, batch: Batch) -> None:
        if batch.step % _PROGRESS_EVERY == 0:
            channel.tell_tool(channel.Steps(batch.step))
