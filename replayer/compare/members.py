"""Judge one member of a range, here or in another process of a crew."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from vllm_trace.engine.provision.names import EngineName
from vllm_trace.replayer.compare.bisect import CompletedJob
from vllm_trace.replayer.compare.course import Options, Trial, trial_of
from vllm_trace.replayer.compare.outcomes import Baseline, alone
from vllm_trace.replayer.pool.local import PoolSlot
from vllm_trace.replayer.protocol import Job, Run
from vllm_trace.replayer.results import Result
from vllm_trace.traces.format.archive import write_zip
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.schema import Scenario


class Judged(NamedTuple):
    name: EngineName
    result: Result
    job: Job
    run: Run

    def ran(self, trial: Trial) -> CompletedJob:
        return CompletedJob(trial.engine(self.name), self.job, self.run)


def judge(trial: Trial, name: EngineName, failing: Judged | None) -> Judged:
    """`failing` is an earlier member that failed. Raises `CannotJudge`."""
    ran, baseline = trial.in_a_range(name, failing and Baseline(failing.ran(trial)))
    result = trial.judged(ran, baseline, bisect=False) if baseline else alone(ran, bisect=False)
    return Judged(name, replace(result, baseline=None), ran.job, ran.run)


@dataclass(frozen=True)
class PortableInput:
    """An input with its options, fit to travel."""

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
    """No member is run twice, so its engine is not kept."""
    with portable.opened() as source, contextlib.closing(slot.engines):
        return judge(trial_of(slot.engines, portable.options, source), name, failing)
