"""The Python API: one method for each verb of the command line, which opens the input and hands it on."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.names import EngineName, parse_engine, parse_range, spelling_of
from vllm_trace.engine.provision.patch import read_patch
from vllm_trace.replayer.cases.reproducers import release_of
from vllm_trace.replayer.check_change.command import MINUTES, CheckOptions, check
from vllm_trace.replayer.check_change.report import Checked
from vllm_trace.replayer.check_change.sides import names_of
from vllm_trace.replayer.compare.course import judge
from vllm_trace.replayer.compare.inputs import Options, RecordingReplay, Replay, replay_of
from vllm_trace.replayer.compare.joined import Joined, joined
from vllm_trace.replayer.compare.members import PortableInput
from vllm_trace.replayer.compare.outcomes import unknown
from vllm_trace.replayer.compare.ranges import Range, RangeResult
from vllm_trace.replayer.export import FORMATS, Exported, as_a_scenario, as_a_timeline, as_a_vllm_test
from vllm_trace.replayer.fuzz.command import FuzzOptions, fuzz
from vllm_trace.replayer.fuzz.folder import Found
from vllm_trace.replayer.fuzz.report import Fuzzed
from vllm_trace.replayer.journal.filling import States, filled, states_in
from vllm_trace.replayer.journal.subject import Subject
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.pool.local import open_pool
from vllm_trace.replayer.pool.slots import Target
from vllm_trace.replayer.protocol import CHECKPOINT_EVERY, Effects
from vllm_trace.replayer.redact import Redacted, redact
from vllm_trace.replayer.results import Result
from vllm_trace.replayer.shrink.command import Shrunk, shrink
from vllm_trace.replayer.shrink.start import InputRun
from vllm_trace.replayer.triage import command as triaging
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.writer import new_trace
from vllm_trace.traces.hand_overs import label, open_both, required_hand_overs
from vllm_trace.traces.inputs import locate, locate_code, open_input, open_trace
from vllm_trace.traces.scenario.connectors import engine_names
from vllm_trace.traces.scenario.edits import with_settings
from vllm_trace.traces.scenario.reader import parse_scenario, read_scenario, unknown_word
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.scenario.writer import scenario_text
from vllm_trace.traces.text import require_new

if TYPE_CHECKING:
    from vllm_trace.replayer.what_if.command import WhatIfResult

PathLike = str | os.PathLike[str]


class Session:
    """Keeps engines alive between replays: importing vLLM takes seconds, and a small replay milliseconds."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress = progress or (lambda doing: None)
        self.engines = Engines(self._progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.engines.close()

    def replay(
        self,
        input: PathLike | Trace | Scenario,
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
        tokenizer: str | None = None,
    ) -> Result:
        """As `trace replay`. Bad input raises `InputError`; whatever can't be judged has the outcome `unknown`."""
        source = _opened(input, stream)
        effects = Effects(checkpoint_every=max(checkpoint_every, 1))
        options = replace(_options(patches, code, worker), bisect=bisect, from_step=from_step, effects=effects)
        options = replace(options, tokenizer=tokenizer, every_rank=stream is None and not isinstance(input, Trace))
        return self._replay(source, vllm, options, output)

    def _replay(
        self,
        source: Trace | Scenario,
        vllm: PathLike | None,
        options: Options,
        output: PathLike | None,
        decide: Callable[[Replay, EngineName], Result] = judge,
    ) -> Result:
        name = None
        with new_trace(Path(output)) if output is not None else contextlib.nullcontext() as folder:
            if folder is not None:
                options = replace(options, effects=replace(options.effects, output=str(folder.absolute())))
            replay = replay_of(self.engines, options, source)
            try:
                name = parse_engine(os.fspath(vllm)) if vllm else replay.own_engine()
                return decide(replay, name)
            except CannotJudge as error:
                return unknown(str(name) if name else None, error, bisect=options.bisect)

    def what_if(
        self,
        input: PathLike | Trace,
        settings: Mapping[str, Any],
        *,
        vllm: PathLike | None = None,
        patches: Sequence[PathLike] = (),
        bisect: bool = False,
        worker: bool | None = None,
        output: PathLike | None = None,
        stream: str | None = None,
        code: Sequence[PathLike] = (),
        from_step: int | None = None,
        tokenizer: str | None = None,
    ) -> "WhatIfResult":
        """As `trace replay --set`. A scenario has no times, so it is only run with the settings."""
        from vllm_trace.replayer.what_if.command import WhatIfResult, what_if  # NumPy would delay every other command

        source = _opened(input, stream)
        options = replace(_options(patches, code, worker), bisect=bisect, from_step=from_step)
        if isinstance(source, Scenario):
            changed = parse_scenario(
                scenario_text(with_settings(source, **settings)), Path(f"{source.name} with --set")
            )
            return WhatIfResult(**vars(self._replay(changed, vllm, options, output)))

        def predict(replay: Replay, name: EngineName) -> Result:
            assert isinstance(replay, RecordingReplay)
            return what_if(replay, source, name, settings, tokenizer)

        return WhatIfResult(**vars(self._replay(source, vllm, options, output, predict)))

    def triage(
        self,
        log: str,
        *,
        vllm: PathLike | None = None,
        seed: int | None = None,
        minutes: float = triaging.MINUTES,
        known: bool = True,
        output: PathLike | None = None,
        jobs: int | None = None,
    ) -> triaging.Triaged:
        """As `trace triage`, for the text of a log. After Ctrl-C it returns what it knows."""
        name = parse_engine(os.fspath(vllm)) if vllm else None
        wanted = triaging.TriageOptions(name, seed, minutes, known, Path(output) if output else None, jobs)
        return triaging.triage(log, wanted, self.engines, self._progress)

    def replay_both(self, first: PathLike | Trace, second: PathLike | Trace, **options: Any) -> Joined:
        """As `trace replay A B`, for the recordings of a prefiller and a decoder. The options are those of `replay`."""
        traces = open_both(first, second)
        found = required_hand_overs(*traces)
        return joined([self.replay(it, **options) for it in traces], found, list(map(label, traces)))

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
        jobs: int | None = None,
        ray: str | None = None,
    ) -> RangeResult:
        """As `trace replay --vllm FIRST..LAST`. `on_run` gets each engine's result as it comes."""
        source = _opened(input, stream)
        options = replace(_options(patches, code, worker), from_step=from_step)
        members = Range(replay_of(self.engines, options, source), parse_range(vllm), on_run)
        if bisect:
            return members.bisect()
        with open_pool(jobs, ray, self._progress) as pool:
            return members.sweep(pool, PortableInput.of(source, options, is_remote=pool.is_remote))

    def shrink(
        self,
        input: PathLike | Trace,
        output: PathLike,
        *,
        vllm: PathLike | None = None,
        patches: Sequence[PathLike] = (),
        fixed_by: Sequence[PathLike] = (),
        worker: bool | None = None,
        stream: str | None = None,
        code: Sequence[PathLike] = (),
        jobs: int | None = None,
        ray: str | None = None,
    ) -> Shrunk:
        """As `trace shrink`. After Ctrl-C it returns the best so far."""
        source, options = _opened(input, stream), _options(patches, code, worker)
        require_new(Path(output))
        target = Target(self._engine_for(source, vllm, options), options.patches, options.code)
        with_the_fix = _options([*patches, *fixed_by], code, worker).patches
        fixed = Target(target.name, with_the_fix, options.code) if fixed_by else None
        with open_pool(jobs, ray, self._progress, self.engines) as pool:
            for it in filter(None, (target, fixed)):
                pool.warm_up(it)
            input_run = InputRun(self.engines, target.name, source, options)
            return shrink(input_run, pool, target, fixed, release_of(target.name, source), Path(output), self._progress)

    def export(
        self,
        input: PathLike | Trace,
        output: PathLike,
        *,
        to: str,
        vllm: PathLike | None = None,
        worker: bool | None = None,
        stream: str | None = None,
        code: Sequence[PathLike] = (),
    ) -> Exported:
        """As `trace export`."""
        if to not in FORMATS:
            raise unknown_word("export", "format", to, FORMATS)
        source, options, path = _opened(input, stream), _options((), code, worker), Path(output)
        require_new(path)
        if to == "perfetto":
            return as_a_timeline(source, path, lambda saved: self._replay(source, vllm, options, saved))
        name = self._engine_for(source, vllm, options)
        input_run = InputRun(self.engines, name, source, replace(options, from_step=1))
        if to == "vllm-test":
            return as_a_vllm_test(input_run, path)

        def replay(file: Path) -> Result:
            return judge(replay_of(self.engines, options, replace(read_scenario(file), vllm=None)), name)

        return as_a_scenario(input_run, release_of(name, source), path, as_a_test=to == "pytest", replay=replay)

    def fuzz(
        self,
        output: PathLike,
        *,
        around: PathLike | Trace | None = None,
        vllm: PathLike | None = None,
        patches: Sequence[PathLike] = (),
        seed: int | None = None,
        cases: int | None = None,
        minutes: float | None = None,
        worker: bool | None = None,
        reuse_ids: bool = False,
        without: Sequence[str] = (),
        having: Sequence[str] = (),
        stream: str | None = None,
        code: Sequence[PathLike] = (),
        jobs: int | None = None,
        ray: str | None = None,
        on_found: Callable[[Found], None] = lambda found: None,
    ) -> Fuzzed:
        """As `trace fuzz`. After Ctrl-C it returns what it has found."""
        source, options = None if around is None else _opened(around, stream), _options(patches, code, worker)
        name = self._engine_for(source, vllm, options) if source else parse_engine(os.fspath(vllm or "latest"))
        flags, target = _flags(name, vllm, patches, code), Target(name, options.patches, options.code)
        wanted = FuzzOptions(Path(output), source, seed, cases, minutes, reuse_ids, without, flags, on_found, having)
        with open_pool(jobs, ray, self._progress, self.engines) as pool:
            return fuzz(wanted, self.engines, pool, target, options, self._progress)

    def check(
        self,
        inputs: Sequence[PathLike | Trace] = (),
        *,
        vllm: PathLike | None = None,
        patches: Sequence[PathLike] = (),
        base: PathLike | None = None,
        seed: int | None = None,
        minutes: float = MINUTES,
        output: PathLike | None = None,
        code: Sequence[PathLike] = (),
        jobs: int | None = None,
    ) -> Checked:
        """As `trace check`. Raises `TraceError` if a side can't be had. After Ctrl-C it returns what it has found."""
        sources, options = [_opened(it, None) for it in inputs], _options(patches, code, None)
        given = (os.fspath(it) if it else None for it in (vllm, base))
        changed, unchanged = names_of(*given, has_patches=bool(patches))
        flags, folder = _flags(changed, vllm or spelling_of(changed), patches, code), Path(output) if output else None
        wanted = CheckOptions(changed, unchanged, sources, folder, seed, minutes, jobs, flags)
        return check(wanted, self.engines, options, self._progress)

    def _engine_for(self, source: Trace | Scenario, vllm: PathLike | None, options: Options) -> EngineName:
        return parse_engine(os.fspath(vllm)) if vllm else replay_of(self.engines, options, source).own_engine()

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
        options = replace(_options((), code, None), every_rank=stream is None and not isinstance(input, Trace))

        def start_over(trace: Trace, folder: Path) -> None:
            name = self._engine_for(trace, vllm, options)
            RecordingReplay(self.engines, options, trace).save_the_control(name, folder)

        trace = input if isinstance(input, Trace) else open_trace(input, stream)
        replay = functools.partial(self._replay, vllm=vllm, options=options, output=None)
        return redact(trace, Path(output), replay, start_over, every_rank=options.every_rank)

    def states(self, trace: Trace, *, step: int | None = None, request: str | None = None) -> list[States]:
        """As `trace show --state`. Raises `TraceError` if the trace can't be replayed that far."""
        with filled(Subject(str(trace.path), trace.stream), self.fill, step) as journal:
            return states_in(journal, step, request)

    def fill(self, subject: Subject, journal: Path, output: Path | None) -> Result:
        """Replay and bisect, and write down every state on the way."""
        effects = Effects(journal=str(journal), follows=subject.follows and output is None)
        options = replace(_options(subject.patches, subject.code, subject.worker), bisect=True, effects=effects)
        if subject.part is not None:
            options = replace(options, bisect=False, from_step=subject.part, to_next_checkpoint=True)
        return self._watch(subject, options, output)

    def _watch(self, subject: Subject, options: Options, output: Path | None) -> Result:
        """Of a scenario's engines, the one that fails first is looked at."""
        source = open_input(subject.source, subject.stream)
        if isinstance(source, Trace):
            options = replace(options, every_rank=subject.stream is None and not source.is_recording)
        elif engine_names(source):
            first = self._replay(source, subject.vllm, replace(options, bisect=False, effects=Effects()), None)
            failure = next(iter(first.findings), first.failure)
            options = replace(options, effects=replace(options.effects, engine=failure.engine if failure else None))
        return self._replay(source, subject.vllm, options, output)

    def debug(self, subject: Subject, step: int, on_stop: Callable[[], None]) -> Result:
        """Replay, and stop in Python's debugger. The user may have changed the state or left, so it proves nothing."""
        options = replace(_options(subject.patches, subject.code, subject.worker), effects=Effects(debug_at=step))
        self.engines.console.on_stop = on_stop
        return self._watch(subject, options, None)


def _opened(input: PathLike | Trace | Scenario, stream: str | None) -> Trace | Scenario:
    return input if isinstance(input, Trace | Scenario) else open_input(input, stream)


def _options(patches: Sequence[PathLike], code: Sequence[PathLike], worker: bool | None) -> Options:
    diffs = tuple(read_patch(locate(name, ".patch")) for name in patches)
    return Options(diffs, tuple(str(locate_code(name)) for name in code), worker=worker)


def _flags(name: EngineName, vllm: PathLike | None, patches: Sequence[PathLike], code: Sequence[PathLike]) -> list[str]:
    """What `trace replay` needs to run a scenario on this code. A release is named in the scenario itself."""
    engine = [("--vllm", vllm)] if vllm and not isinstance(name, str) else []
    pairs = [*engine, *(("--patch", it) for it in patches), *(("--code", it) for it in code)]
    return [os.fspath(word) for pair in pairs for word in pair]


def replay(input: PathLike | Trace, **options: Any) -> Result:
    """One replay in a session of its own. The options are those of `Session.replay`."""
    with Session() as session:
        return session.replay(input, **options)
