"""Run one job on one engine. This runs in the engine's process."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_trace.engine.building import carried_engine, restored_engine, scenario_engine
from vllm_trace.engine.records import Halt, Lacking, NoWorker, StandInFailed
from vllm_trace.engine.running import Crashed, RunningEngine
from vllm_trace.engine.seams.crash import place_of
from vllm_trace.engine.seams.source import source_around
from vllm_trace.replayer.books import Books, Observer, Rule
from vllm_trace.replayer.checks import all_checks
from vllm_trace.replayer.checks.content import VALID_IDS
from vllm_trace.replayer.checks.ledger import Ledger
from vllm_trace.replayer.checks.stall import RETURNS
from vllm_trace.replayer.cues import Cues
from vllm_trace.replayer.debugging import Debugger
from vllm_trace.replayer.endings import Endings
from vllm_trace.replayer.exact import Exact
from vllm_trace.replayer.jobs import Job, Run
from vllm_trace.replayer.journal.states import StateWriter
from vllm_trace.replayer.monitor import Monitor
from vllm_trace.replayer.parting import Fingerprints
from vllm_trace.replayer.plan import Planner
from vllm_trace.replayer.race import Meetings
from vllm_trace.replayer.script import Script
from vllm_trace.replayer.story import Story
from vllm_trace.replayer.watchdog import LIMIT, Hung, watchdog
from vllm_trace.traces import events as ev
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.reader import Trace
from vllm_trace.traces.scenario import Scenario
from vllm_trace.traces.seek import following
from vllm_trace.traces.writer import StreamWriter

_AS_RECORDED = Rule("warning", "The engine is set up as it was recorded")
_PROGRESS_EVERY = 200
_INVALID_ID = re.compile("device-side assert|index out of range in self")
"""What torch says of an id that the embedding lacks, on a GPU and on a CPU."""


def run_job(job: Job, code: Sequence[Any], progress: Callable[[int], None]) -> Run:
    if isinstance(job.input, Scenario):
        with scenario_engine(job.input) as engine:
            books = Books(engine.probe, job.baseline_fields)
            return _Runner(job, engine, books, progress).run(Script(engine, books, job.input, job.started))
    trace, plan, setup = Trace(job.input.path, job.input.stream), job.input.plan, job.input.setup
    header, had_worker = trace.header, bool(trace.header.get("worker"))
    with carried_engine(header, code, setup) if setup else restored_engine(header, code, verify=not plan) as engine:
        books = Books(engine.probe, job.baseline_fields)
        runner = _Runner(job, engine, books, progress)
        events = following(trace, runner.journal.write) if runner.journal and job.follows else trace.events()
        driver = Cues(engine, books, plan, events, setup) if plan else Exact(events, had_worker=had_worker)
        for note in engine.notes:
            books.report(_AS_RECORDED, None, note)
            books.caveat(note)
        run = runner.run(driver)
        if job.make_plan:
            try:
                run.setup = engine.setup()
            except Exception as error:  # it matters only if other code is to run this
                run.setup = " ".join(str(error).split())[:300]
    recorded, own = trace.header["fingerprint"], engine.header["fingerprint"]
    run.modified_files = tuple(name for name in {**recorded, **own} if recorded.get(name) != own.get(name))
    run.recorded_a_worker = had_worker
    run.truncated = trace.truncation(run.steps)
    return run


class _Runner:
    _driver: Exact | Cues | Script

    def __init__(self, job: Job, engine: RunningEngine, books: Books, progress: Callable[[int], None]) -> None:
        self._job, self._engine, self._books, self._progress = job, engine, books, progress
        self._ledger = Ledger(books, job.audit_steps)
        self._meetings, self._endings = Meetings(books), Endings(books)
        self._planner = Planner(books) if job.make_plan else None
        self._fingerprints = Fingerprints(books, job.focus) if job.checksums else None
        self._story = Story(books, job.story_of, job.story_until) if job.story_until else None
        self.journal = StateWriter(books, job.journal, source_around) if job.journal else None
        self._debugger = Debugger(books, job.debug_at) if job.debug_at else None
        optional: list[Observer | None] = [self._planner, self._fingerprints, self._story, self.journal, self._debugger]
        self._monitor = Monitor(
            books, [*all_checks(books, self._ledger), self._meetings, self._endings, *filter(None, optional)]
        )
        self._writer = StreamWriter(Path(job.output)) if job.output else None
        self._began = time.monotonic_ns()
        self._halted = False

    def _on_event(self, step: int, event: ev.Event) -> None:
        if self._halted:
            return
        try:
            if isinstance(self._driver, Exact) and not isinstance(event, ev.Start):
                self._driver.expect(step, event)
        except Halt:
            self._halted = True
            raise
        self._monitor.on_event(step, event)
        if not isinstance(self._driver, Exact):
            self._driver.on_event(step, event)
        self._write(event)
        if isinstance(event, ev.Schedule) and step % _PROGRESS_EVERY == 0:
            self._progress(step)

    def _write(self, event: ev.Event) -> None:
        if self._writer is not None:
            self._writer.add(ev.Stamped(self._books.step, (time.monotonic_ns() - self._began) // 1000, event))

    def run(self, driver: Exact | Cues | Script) -> Run:
        run, self._driver = Run(), driver
        with contextlib.ExitStack() as stack:
            for part in (self._writer, self.journal, self._debugger):
                if part is not None:
                    stack.callback(part.close)
            run.obstacle = self._drive(run)
            if run.obstacle is None:
                self._monitor.end()
            if isinstance(driver, Exact):
                run.recorded, run.divergence = driver.recorded, driver.divergence
                run.explains_recorded = driver.stopped_at_crash and self._found_the_invalid_id(driver.recorded)
                run.obstacle = run.obstacle or (None if run.explains_recorded else driver.obstacle)
            elif isinstance(driver, Cues):
                run.divergence, run.invented = driver.divergence, driver.invented
            cut_short = run.obstacle or (isinstance(driver, Exact) and driver.divergence)
            self._write(ev.Gap("the replay that wrote this trace could not go on") if cut_short else ev.End())
        self._collect(run)
        return run

    def _found_the_invalid_id(self, recorded: Raised | None) -> bool:
        """The device reports its assert late, but before the batch with the id has landed."""
        unlanded = self._books.batches.in_flight
        found = any(it.rule == VALID_IDS.words and it.step in unlanded for it in self._books.findings)
        return found and recorded is not None and bool(_INVALID_ID.search(recorded.message))

    def _drive(self, run: Run) -> str | None:
        """Returns the obstacle, if our own code was one."""
        try:
            if self._job.worker:
                self._engine.add_worker(self._monitor.on_model_input, self._job.triton)
                run.runner = self._engine.runner
            self._engine.start(self._driver, self._on_event)
            with contextlib.nullcontext() if self._debugger else watchdog(lambda: self._monitor.rests, place_of):
                self._driver.run(self._engine, self._monitor.settle)
        except Hung as error:
            if isinstance(self._driver, Exact) and not self._driver.exhausted:
                return f"The recorded step ended, but in the replay, {error}. {LIMIT} raises the limit."
            self._books.report(RETURNS, None, str(error), step=self._monitor.step_in_hand)
        except Crashed as error:
            if self._debugger is not None:
                with contextlib.suppress(Halt):
                    self._debugger.post_mortem(error.__cause__)
            raised = self._monitor.raised
            as_recorded = isinstance(self._driver, Exact) and self._driver.recorded is not None
            if raised is None or raised.file is None or (error.ours and not as_recorded):
                return self._our_fault(f"{type(error.__cause__).__name__}: {error.__cause__}")
            self._monitor.settle()
        except NoWorker as error:
            run.no_worker = error
            return f"{error}."
        except StandInFailed as error:
            return self._our_fault(str(error))
        except Lacking as error:
            return f"This vLLM can't run the input: {error}."
        except Halt:
            pass
        else:
            self._ledger.audit()
        return None

    def _our_fault(self, cause: str) -> str:
        """What the checks saw up to here may be our doing too."""
        self._monitor.raised = None
        self._books.findings.clear()
        fault = f"vllm-trace's stand-ins failed on this code, which says nothing about vLLM: {cause}"
        return f"{fault}. Please report it, with the input."

    def _collect(self, run: Run) -> None:
        books = self._books
        run.steps, run.raised = books.step, self._monitor.raised
        # A batch is judged only when it lands. Within its step it still comes before the count that it leaves behind.
        run.findings = tuple(sorted(books.findings, key=lambda finding: (finding.step, finding.kind == "ledger")))
        run.warnings, run.caveats = tuple(books.warnings), tuple(books.caveats)
        run.meetings, run.unreported = self._meetings.met_as, frozenset(books.transfers.pending)
        run.last_clean_audit = self._ledger.last_clean_audit
        run.output_fields = books.probe.output_fields
        run.improper_ends = self._endings.improper()
        if self._planner is not None:
            run.plan = self._planner.plan
        if self._fingerprints is not None:
            run.checksums, run.snapshot = self._fingerprints.checksums, self._fingerprints.snapshot
        if self._story is not None:
            run.history, run.changes = self._story.history(), self._story.changes()
            run.worker_view = self._story.worker_view
