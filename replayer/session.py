"""Replay an input on one engine or on a range of them. This is the heart of the public API."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.names import parse_engine, parse_range
from vllm_trace.engine.provision.patch import read_patch
from vllm_trace.replayer.engines import Engines
from vllm_trace.replayer.jobs import CHECKPOINT_EVERY
from vllm_trace.replayer.journal.filling import States, filled, states_in
from vllm_trace.replayer.journal.subject import Subject
from vllm_trace.replayer.outcomes import unknown
from vllm_trace.replayer.ranges import Range, RangeResult
from vllm_trace.replayer.redacting import Redacted, redact
from vllm_trace.replayer.results import Result
from vllm_trace.replayer.trials import Options, RecordingTrial, ScenarioTrial, Trial
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.inputs import locate, locate_code, open_input, open_trace
from vllm_trace.traces.reader import Trace
from vllm_trace.traces.scenario import Scenario
from vllm_trace.traces.writer import new_trace

PathLike = str | os.PathLike[str]


class Session:
    """Keeps engines alive between replays: importing vLLM takes seconds, and a small replay milliseconds."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._engines = Engines(progress or (lambda doing: None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._engines.close()

    def replay(
        self,
        input: PathLike | Trace,
        *,
        vllm: PathLike | None = None,
        patches: Sequence[PathLike] = (),
        bisect: bool = False,
        worker: bool | None = None,
        output: PathLike | None = None,
        stream: str | None = None,
        code: Sequence[PathLike] = (),
        from_step: int | None = None,
        checkpoint_every: int = CHECKPOINT_EVERY,
    ) -> Result:
        """As `trace replay`. Bad input raises `InputError`; whatever can't be judged has the outcome `unknown`."""
        source = input if isinstance(input, Trace) else open_input(input, stream)
        options = replace(_options(patches, code, worker), bisect=bisect, from_step=from_step)
        return self._replay(source, vllm, replace(options, checkpoint_every=max(checkpoint_every, 1)), output)

    def _replay(
        self, source: Trace | Scenario, vllm: PathLike | None, options: Options, output: PathLike | None
    ) -> Result:
        name = None
        with new_trace(Path(output)) if output is not None else contextlib.nullcontext() as folder:
            trial = self._trial(source, replace(options, output=str(folder.absolute()) if folder else None))
            try:
                name = parse_engine(os.fspath(vllm)) if vllm else trial.own_engine()
                return trial.on(name)
            except CannotJudge as error:
                return unknown(str(name) if name else None, error, bisect=options.bisect)

    def replay_range(
        self,
        input: PathLike | Trace,
        vllm: str,
        *,
        patches: Sequence[PathLike] = (),
        bisect: bool = False,
        worker: bool | None = None,
        stream: str | None = None,
        code: Sequence[PathLike] = (),
        from_step: int | None = None,
        on_run: Callable[[Result], None] = lambda result: None,
    ) -> RangeResult:
        """As `trace replay --vllm FIRST..LAST`. `on_run` gets each engine's result as it comes."""
        source = input if isinstance(input, Trace) else open_input(input, stream)
        options = replace(_options(patches, code, worker), from_step=from_step)
        members = Range(self._trial(source, options), parse_range(vllm), on_run)
        return members.bisect() if bisect else members.sweep()

    def redact(
        self,
        input: PathLike | Trace,
        output: PathLike,
        *,
        vllm: PathLike | None = None,
        stream: str | None = None,
        code: Sequence[PathLike] = (),
    ) -> Redacted:
        """As `trace redact`."""
        options = _options((), code, None)

        def start_over(trace: Trace, folder: Path) -> None:
            trial = RecordingTrial(self._engines, options, trace)
            trial.save_the_control(parse_engine(os.fspath(vllm)) if vllm else trial.own_engine(), folder)

        trace = input if isinstance(input, Trace) else open_trace(input, stream)
        return redact(trace, Path(output), lambda it: self._replay(it, vllm, options, None), start_over)

    def states(self, trace: Trace, *, step: int | None = None, request: str | None = None) -> list[States]:
        """As `trace show --state`. Raises `TraceError` if the trace can't be replayed that far."""
        with filled(Subject(str(trace.path), trace.stream), self.fill, step) as journal:
            return states_in(journal, step, request)

    def fill(self, subject: Subject, journal: Path, output: Path | None) -> Result:
        """Replay and bisect, and write down every state on the way."""
        options = replace(_options(subject.patches, subject.code, subject.worker), bisect=True, journal=str(journal))
        options = replace(options, follows=subject.follows and output is None)
        if subject.part is not None:
            options = replace(options, bisect=False, from_step=subject.part, to_next_checkpoint=True)
        return self._replay(open_input(subject.source, subject.stream), subject.vllm, options, output)

    def debug(self, subject: Subject, step: int, on_stop: Callable[[], None]) -> Result:
        """Replay, and stop in Python's debugger. The user may have changed the state or left, so it proves nothing."""
        options = replace(_options(subject.patches, subject.code, subject.worker), debug_at=step)
        self._engines.console.on_stop = on_stop
        return self._replay(open_input(subject.source, subject.stream), subject.vllm, options, None)

    def _trial(self, source: Trace | Scenario, options: Options) -> Trial:
        if isinstance(source, Scenario):
            if options.from_step is not None:
                raise InputError(f"{source.name} is a scenario, which has no checkpoints to start from. Drop --from.")
            return ScenarioTrial(self._engines, options, source)
        return RecordingTrial(self._engines, options, source)


def _options(patches: Sequence[PathLike], code: Sequence[PathLike], worker: bool | None) -> Options:
    diffs = tuple(read_patch(locate(name, ".patch")) for name in patches)
    return Options(diffs, tuple(str(locate_code(name)) for name in code), worker=worker)


def replay(input: PathLike | Trace, **options: Any) -> Result:
    """One replay in a session of its own. The options are those of `Session.replay`."""
    with Session() as session:
        return session.replay(input, **options)
