"""Run one job on one engine. This runs in the engine's process."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_trace.engine.build import carried_engine, restored_engine, scenario_engine
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.source import source_around
from vllm_trace.replayer.drivers.exact import ExactDriver
from vllm_trace.replayer.drivers.guided import GuidedDriver
from vllm_trace.replayer.drivers.scripted import ScriptedDriver
from vllm_trace.replayer.journal.states import StateWriter
from vllm_trace.replayer.observers.checksums import StepChecksums
from vllm_trace.replayer.observers.history import HistoryObserver
from vllm_trace.replayer.observers.plan import Planner
from vllm_trace.replayer.observers.transcript import Transcriber
from vllm_trace.replayer.protocol import Job, Recording, Run
from vllm_trace.replayer.run.debugger import Debugger
from vllm_trace.replayer.run.loop import Drive
from vllm_trace.replayer.run.saving import Saver
from vllm_trace.replayer.state.run_state import Observer, Rule, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.reader import Trace, opening
from vllm_trace.traces.format.seek import following
from vllm_trace.traces.limits import Damaged
from vllm_trace.traces.scenario.schema import Scenario

_AS_RECORDED = Rule("warning", "The engine is set up as it was recorded")
_PROGRESS_EVERY = 200


def run_job(job: Job, code: Sequence[Any], progress: Callable[[int], None]) -> Run:
    if isinstance(job.input, Scenario):
        with scenario_engine(job.input, quick=job.quick) as engine:
            for send in job.input.sends():
                engine.submit_for(send, 0.0)  # a typo in the last line is reported before the first runs
            runner = _Runner(job, engine, progress)
            return runner.run(ScriptedDriver(engine, runner.state, job.input, job.started))
    trace = Trace(job.input.path, job.input.stream)
    run, own = _run_recording(job, job.input, trace, code, progress)
    recorded = trace.header["fingerprint"]
    run.modified_files = tuple(name for name in {**recorded, **own} if recorded.get(name) != own.get(name))
    run.recorded_a_worker, run.truncated = bool(trace.header.get("worker")), trace.truncation
    return run


def _run_recording(
    job: Job, recording: Recording, trace: Trace, code: Sequence[Any], progress: Callable[[int], None]
) -> tuple[Run, dict[str, str]]:
    """With the fingerprint of the code that ran."""
    plan, setup, origin = recording.plan, recording.setup, recording.origin
    try:
        checkpoint = trace.checkpoint(origin.segment) if origin.is_checkpoint else None
    except Damaged as error:
        raise CannotJudge(f"{error}. Start elsewhere with --from.") from error
    header = {**trace.header, "steps_before": origin.steps_before}
    with carried_engine(header, code, setup) if setup else restored_engine(header, code, verify=not plan) as engine:
        if checkpoint is not None and plan is None:
            engine.restore(checkpoint)
        runner = _Runner(job, engine, progress)
        events: Iterator[ev.Stamped] = trace.events(origin.segment, recording.until)
        if runner.journal and job.follows and recording.until is None:
            events = following(trace, runner.journal.write, origin.segment)
        if checkpoint is not None:
            events = itertools.islice(events, len(list(opening(checkpoint, with_header=True))), None)
        for note in engine.notes:
            runner.state.report(_AS_RECORDED, None, note)
            runner.state.caveat(note)
        if plan is not None:
            run = runner.run(GuidedDriver(engine, runner.state, plan, events, setup, rebuilt=checkpoint is not None))
        else:
            run = runner.run(ExactDriver(events, header, knows_rows=checkpoint is None), checkpoint)
        if job.make_plan:
            try:
                run.setup = engine.setup()
            except Exception as error:  # it matters only if other code is to run this
                run.setup = " ".join(str(error).split())[:300]
    return run, engine.header["fingerprint"]


class _Runner:
    """Adds the observers that the job asks for."""

    def __init__(self, job: Job, engine: RunningEngine, progress: Callable[[int], None]) -> None:
        self._job, self._engine, self._progress = job, engine, progress
        state = self.state = RunState(engine.probe, job.baseline_fields, engine.header.get("steps_before", 0))
        self._planner = Planner(state) if job.make_plan else None
        self._transcriber = Transcriber(state) if job.transcribe else None
        self._fingerprints = StepChecksums(state, job.focus) if job.checksums else None
        self._story = HistoryObserver(state, job.story_of, job.story_until) if job.story_until else None
        self.journal = StateWriter(state, job.journal, source_around) if job.journal else None
        self._debugger = Debugger(state, job.debug_at) if job.debug_at else None
        self._saver: Saver | None = None

    def _on_event(self, event: ev.Event) -> None:
        if self._saver is not None:
            self._saver.add(event)
        if isinstance(event, ev.Schedule) and self.state.step % _PROGRESS_EVERY == 0:
            self._progress(self.state.step)

    def run(self, driver: ExactDriver | GuidedDriver | ScriptedDriver, checkpoint: ev.Checkpoint | None = None) -> Run:
        job = self._job
        optional: list[Observer | None] = [self._planner, self._transcriber, self._fingerprints, self._story]
        optional += [self.journal, self._debugger]
        drive = Drive(self._engine, self.state, list(filter(None, optional)), job.audit_steps)
        drive.debugger, drive.on_event = self._debugger, self._on_event
        if job.output:
            self._saver = Saver(Path(job.output), self._engine, self.state, checkpoint, job.checkpoint_every)
            drive.on_rest = self._saver.at_rest
        with contextlib.ExitStack() as stack:
            for part in (self._saver, self.journal, self._debugger):
                if part is not None:
                    stack.callback(part.close)
            run = drive.run(driver, worker=job.worker, triton=job.triton)
            cut_short = run.obstacle or run.gap or run.divergence
            self._on_event(ev.Gap("the replay that wrote this trace could not go on") if cut_short else ev.End())
        if isinstance(driver, GuidedDriver):
            run.divergence, run.invented = driver.divergence, driver.invented
        if self._planner is not None:
            run.plan = self._planner.plan
        if self._transcriber is not None:
            try:
                run.transcript = self._transcriber.transcript(*self._engine.in_a_scenario())
            except Exception as error:  # a scenario that is run can do without one
                run.transcript = " ".join(str(error).split())[:300]
        if self._fingerprints is not None:
            run.checksums, run.snapshot = self._fingerprints.checksums, self._fingerprints.snapshot
        if self._story is not None:
            run.history, run.changes = self._story.history(), self._story.changes()
            run.worker_view = self._story.worker_view
        return run
