"""Judge one member of a range of releases or commits, in this process or in a slot of a pool."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from vllm_trace.engine.provision.names import EngineName
from vllm_trace.replayer.compare.course import final_verdict, lacking_a_setting, run_candidate
from vllm_trace.replayer.compare.inputs import Options, RecordingReplay, ScenarioReplay, replay_of
from vllm_trace.replayer.compare.outcomes import Baseline, result_against, result_alone
from vllm_trace.replayer.compare.runs import CompletedJob
from vllm_trace.replayer.pool.slots import PoolSlot
from vllm_trace.replayer.protocol import Effects, Job, Run
from vllm_trace.replayer.results import Result
from vllm_trace.traces.errors import UnknownSetting
from vllm_trace.traces.format.archive import write_zip
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.schema import Scenario

AnyReplay = ScenarioReplay | RecordingReplay


class Judged(NamedTuple):
    """A member's result, in a form that can come from another machine."""

    name: EngineName
    result: Result
    job: Job
    run: Run

    def completed(self, replay: AnyReplay) -> CompletedJob:
        return CompletedJob(replay.patched_engine(self.name), self.job, self.run)


def judge_member(replay: AnyReplay, name: EngineName, failing: Judged | None) -> Judged:
    """Compare it with the recording's failure, or else with the member `failing`. Raises `CannotJudge`."""
    candidate = replay.start(name)
    if isinstance(replay, RecordingReplay):
        baseline = replay.required_baseline(replay.recorded_code(name) or replay.own_engine(), candidate)
        if failing and not baseline.control.run.failure and not (baseline.exact and baseline.exact.run.failure):
            baseline = Baseline(baseline.job, failing.completed(replay))
    elif failing:
        baseline = Baseline(replay.job, failing.completed(replay))
    else:
        try:
            done = replay.run_alone(candidate)
        except UnknownSetting as error:
            raise lacking_a_setting(name, error) from error
        return Judged(name, result_alone(done), done.job, done.run)
    done, baseline = run_candidate(replay, candidate, baseline, Effects())
    result = result_against(done, baseline, final_verdict(replay, done, baseline))
    return Judged(name, replace(result, baseline=None), done.job, done.run)


@dataclass(frozen=True)
class PortableInput:
    """An input with its options, in a form that can be sent to another machine."""

    source: Scenario | tuple[Path | bytes, str]
    options: Options

    @classmethod
    def of(cls, source: Trace | Scenario, options: Options, *, is_remote: bool) -> Self:
        if isinstance(source, Scenario):
            return cls(source, options)
        if not is_remote:
            return cls((source.path.absolute(), source.stream), options)
        with tempfile.TemporaryDirectory() as folder:
            if (path := source.path).is_dir():
                write_zip(source.path, path := Path(folder, "trace.zip"))
            return cls((path.read_bytes(), source.stream), options)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Trace | Scenario]:
        if isinstance(self.source, Scenario):
            yield self.source
            return
        content, stream = self.source
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(content, bytes):
                Path(folder, "trace.zip").write_bytes(content)
            yield Trace(content if isinstance(content, Path) else Path(folder, "trace.zip"), stream)


def judge_in_a_slot(slot: PoolSlot, portable: PortableInput, name: EngineName, failing: Judged | None) -> Judged:
    """A member is seldom run twice, so its engine is not kept."""
    with portable.opened() as source, contextlib.closing(slot.engines):
        return judge_member(replay_of(slot.engines, portable.options, source), name, failing)
