"""Run each part of this package on one vLLM with healthy traffic, and say which work and which seams have moved."""

import contextlib
import re
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_trace.engine.provision import dependencies
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.imports import missing_imports
from vllm_trace.engine.provision.names import EngineName
from vllm_trace.replayer.compare.exercises import exercises
from vllm_trace.replayer.compare.outcomes import result_alone
from vllm_trace.replayer.compare.runs import run_on
from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.protocol import Job, Recording
from vllm_trace.replayer.results import EXIT_CODES, JsonReport, Result
from vllm_trace.replayer.session import Session
from vllm_trace.replayer.verify.live_server import record_a_server
from vllm_trace.traces.errors import CannotJudge, TraceError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.summary import summarize

_CHECKPOINT_EVERY = 3
_FUZZ_CASES = 100
_LACKING = re.compile(r"has no (attribute|method) '?(?P<name>\w+)|stand-in for .* has no (?P<member>\w+)")


@dataclass(frozen=True)
class Seam:
    name: str
    problem: str


@dataclass(frozen=True)
class Verified(JsonReport):
    vllm: str
    parts: dict[str, str | None]
    """For each part, None or the reason why it doesn't work."""
    seams: tuple[Seam, ...]
    seconds: float

    @property
    def exit_code(self) -> int:
        return EXIT_CODES["unknown" if any(self.parts.values()) else "clean"]


def verify(name: EngineName, spelled: str, record: Sequence[str], progress: Progress) -> Verified:
    """`spelled` is the engine as `--vllm` takes it from any folder, and `record` the command `trace record`."""
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(Session(progress))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vllm-trace-")))
        test = _SelfTest(session, name, spelled, folder)
        try:
            installed = session.engines.get(name).installed
        except CannotJudge as error:
            return Verified(str(name), dict.fromkeys(test.parts, str(error)), (), 0.0)
        began = time.monotonic()
        with contextlib.suppress(CannotJudge):  # the server will say so
            dependencies.triton_layer(installed.python, progress)
        # The server takes longest, so it starts first and runs beside the rest.
        pool, abandoned = stack.enter_context(ThreadPoolExecutor(1)), threading.Event()
        stack.callback(abandoned.set)
        test.served = pool.submit(record_a_server, [*record, "--vllm", spelled], folder, abandoned)
        parts: dict[str, str | None] = dict.fromkeys(test.parts)
        for part, run in test.parts.items():
            progress(f"Verifying {part} on vLLM {name}")
            try:
                run()
            except TraceError as error:
                parts[part] = str(error)
        seams = {it: f"it is gone, and {file} imports it" for it, file in missing_imports(installed.source).items()}
        seams |= dict.fromkeys(dependencies.left_out_of(installed.python), "vLLM requires it, but it can't be had")
        seams |= test.moved_seams()
        for part, problem in parts.items():
            if lacking := _LACKING.search(problem or ""):
                seams.setdefault(lacking["name"] or lacking["member"], f"the part {part} misses it")
        return Verified(str(name), parts, tuple(Seam(*it) for it in seams.items()), round(time.monotonic() - began, 1))


class _SelfTest:
    """Each part is a method that raises `CannotJudge` if the part doesn't work."""

    served: Future[Path]

    def __init__(self, session: Session, name: EngineName, spelled: str, folder: Path) -> None:
        self._session, self._name, self._spelled, self._folder = session, name, spelled, folder
        self._traces: dict[str, Path] = {}
        self._warnings: dict[str, tuple[Finding, ...]] = {}
        self._worker_works = False
        parts = (self.record, self.replay, self.worker, self.checkpoint, self.redact, self.fuzz, self.serve)
        self.parts = {it.__name__: it for it in parts}

    def record(self) -> None:
        """The tap follows the engine core through each exercise, and a trace is written."""
        for scenario in exercises({"async_scheduling": True}, None):
            self._traces[scenario.name] = self._recorded(scenario, worker=False)

    def replay(self) -> None:
        """Each of those traces replays exactly, and goes the same way under the guided driver."""
        engine = self._session.engines.get(self._name)
        for name, path in self._recordings().items():
            recording = Recording(str(path), Trace(path).stream)
            exact = run_on(engine, Job(recording).collecting(plan=True), "Replaying")
            _require_clean(result_alone(exact), f"the exact replay of {name}")
            plan = exact.run.plan
            if plan is not None and plan.setup is None:
                raise CannotJudge(f"the config of {name} can't be carried to other code: {plan.why_no_setup}")
            guided = run_on(engine, Job(replace(recording, plan=plan, carried=True)), "Replaying")
            _require_clean(result_alone(guided), f"the guided replay of {name}")

    def worker(self) -> None:
        """Each model runner that this vLLM uses runs each exercise, and the trace replays exactly with it.

        Ranks are left out: before 0.20, the V1 runner's dummy batches write to the slots of its last real batch.
        """
        self._recordings()
        runners = [None, "V2"] if self._ask("engine.source:has_two_runners") else [None]
        for runner in runners:
            for scenario in (it for it in exercises({"async_scheduling": True}, runner) if it.ranks == 1):
                trace = self._traces[scenario.name] = self._recorded(scenario, worker=True)
                _require_clean(self._replayed(trace, worker=True), f"the replay of {scenario.name}")
        self._worker_works = True

    def checkpoint(self) -> None:
        """Each trace goes on exactly from its first checkpoint."""
        for name, path in self._recordings().items():
            summary = summarize(Trace(path))
            if not summary.checkpoints and summary.steps > 2 * _CHECKPOINT_EVERY:
                why = "".join(f" {it.message}" for it in self._warnings[name])
                raise CannotJudge(f"no checkpoint was taken in a run with {name}.{why}")
            for step in summary.checkpoints[:1]:
                _require_clean(self._replayed(path, from_step=step), f"the replay of {name} from step {step}")

    def redact(self) -> None:
        for name, path in self._recordings().items():
            done = self._session.redact(path, path.with_suffix(".redacted"), vllm=self._spelled)
            if not done.proven:
                raise CannotJudge(f"the redacted copy of {name} is not proven. {done.reason}")

    def fuzz(self) -> None:
        """Cases can be made and run. What they find is vLLM's business."""
        self._recordings()
        done = self._session.fuzz(self._folder / "found", vllm=self._spelled, seed=1, cases=_FUZZ_CASES, jobs=1)
        for warning in done.warnings:
            raise CannotJudge(warning)

    def serve(self) -> None:
        """A live server on the CPU is recorded under HTTP traffic, and replays exactly."""
        result = self._replayed(self.served.result(), worker=self._worker_works)
        _require_clean(result, "the replay of the server")
        if not result.steps:
            raise CannotJudge("the server answered, but none of its steps was recorded")

    def moved_seams(self) -> dict[str, str]:
        unknown = (name for path in self._traces.values() for name in Trace(path).header.get("unrecorded", ()))
        seams = dict.fromkeys(unknown, "the tap doesn't know this input, so a replay may diverge where it acts")
        with contextlib.suppress(TraceError):  # its process doesn't start, as the parts say
            seams |= self._ask("engine.standins.moved:notes")
        return seams

    def _ask(self, function: str) -> Any:
        return self._session.engines.get(self._name).call(function)

    def _recordings(self) -> dict[str, Path]:
        if not self._traces:
            raise CannotJudge("it was not tried, since nothing could be recorded")
        return self._traces

    def _recorded(self, scenario: Scenario, *, worker: bool) -> Path:
        path = Path(tempfile.mkdtemp(dir=self._folder), "trace")
        options = {"worker": worker, "output": path, "checkpoint_every": _CHECKPOINT_EVERY}
        result = self._replayed(scenario, **options)
        _require_clean(result, f"a healthy run with {scenario.name}")
        self._warnings[scenario.name] = result.warnings
        return path

    def _replayed(self, source: Path | Scenario, **options: Any) -> Result:
        return self._session.replay(source, vllm=self._spelled, **options)


def _require_clean(result: Result, what: str) -> None:
    if result.outcome != "clean":
        detail = f" {result.failure.message}" if result.failure else ""
        raise CannotJudge(f"{what}: {result.reason}{detail}")
