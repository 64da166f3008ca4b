"""The engines of a session. An engine is one version of vLLM, imported once in a process that is kept for more jobs."""

import contextlib
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TextIO

from vllm_trace.engine.process.channel import Need, Printed, RemoteCall, Returned, Steps
from vllm_trace.engine.process.launch import EngineProcess
from vllm_trace.engine.provision import checkouts
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.changes import Change, change_of
from vllm_trace.engine.provision.dependencies import triton_layer
from vllm_trace.engine.provision.names import EngineName
from vllm_trace.engine.provision.patch import Patch, Patched, apply_patches, text_in
from vllm_trace.engine.provision.releases import Installed
from vllm_trace.engine.replayed_code import config_fingerprint, fingerprint, is_fingerprinted, short_hash
from vllm_trace.replayer.pool.console import Console
from vllm_trace.replayer.pool.run_cache import cached_run
from vllm_trace.replayer.protocol import Effects, Job, Run
from vllm_trace.traces.errors import CannotJudge, TraceError

_ENTRY_POINT = "vllm_trace.replayer.run.main"
_MOST_ENGINES = 6


@dataclass(frozen=True)
class Engine:
    name: EngineName
    process: EngineProcess
    installed: Installed
    patched: Patched | None
    code: tuple[str, ...]
    unchanged: Patched
    """The files that its patches and uncommitted edits change, as they were before."""
    progress: Progress
    console: Console
    is_baseline: bool = False
    """Its runs may come from the cache, and then its process never starts."""
    change: Change = field(default_factory=Change)
    """Each run says which of these lines it ran."""

    @property
    def fingerprint(self) -> dict[str, str]:
        own = fingerprint(self.installed.source)
        for name, text in self.patched.texts.items() if self.patched else ():
            own.pop(name, None)
            if text is not None and name.endswith(".py") and is_fingerprinted(name):
                own[name] = short_hash(text.encode("utf-8", "surrogateescape"))
        return own

    def text(self, file: str) -> str | None:
        """One of its source files, as its patches leave it."""
        patched = self.patched.texts if self.patched else {}
        return patched[file] if file in patched else text_in(self.installed.source, file)

    def takes_the_config_of(self, other: "Engine") -> bool:
        return config_fingerprint(self.installed.source) == config_fingerprint(other.installed.source)

    def as_a_change_to(self, baseline: "Engine") -> "Engine":
        """Treat a checkout as a patch to the baseline, so that both get the same verdict for the same code."""
        if self.name == baseline.name:
            return self
        more = checkouts.as_in_the_baseline(baseline.installed.source, self.name, self.installed.source)
        return self.changed_from(Patched(self.unchanged.texts | more.texts, self.unchanged.compiled))

    def changed_from(self, unchanged: Patched) -> "Engine":
        """The same code, taken as a change to those files. Raises `CannotJudge` if one has a syntax error."""
        change = change_of({it: (old, self.text(it)) for it, old in unchanged.texts.items()}, unchanged.compiled)
        self.process.measure(change.files)
        return replace(self, unchanged=unchanged, change=change)

    def run(self, job: Job, doing: str, *, quiet: bool = False) -> Run:
        """`quiet` drops what vLLM prints, for a pass that repeats an earlier one."""

        def compute() -> Run:
            self.progress(label := f"{doing} on {self.process.label}")
            console = self.console if job.effects.debug_at else None
            printer = console or (None if quiet else sys.stderr)
            runs: list[Run] = self.call("replayer.run.job:run_jobs", job, doing=label, printer=printer)
            return runs[0]

        is_fixed = (isinstance(self.name, str) or self.name.commit is not None) and not (self.patched or self.code)
        if self.is_baseline and is_fixed and job.effects == Effects():
            return cached_run(str(self.name), job, compute)
        return compute()

    def call(self, function: str, *arguments: Any, doing: str = "", printer: Console | TextIO | None = None) -> Any:
        """Call a function of this package in the engine's process, which starts if it has to."""
        with self.process.in_a_call():
            self.process.send(RemoteCall(function, arguments, self.code))
            while not isinstance(message := self.process.receive(), Returned | TraceError):
                if isinstance(message, Steps) and doing:
                    self.progress(f"{doing}, step {message.done:,}")
                elif isinstance(message, Printed) and printer is not None:
                    printer.write(message.text)
                elif message is Need.LINE:
                    self.process.send(printer.ask() if isinstance(printer, Console) else "")
                elif message is Need.TRITON:
                    self.process.send(self._triton())
        if isinstance(message, TraceError):
            raise message
        return message.value

    def _triton(self) -> str | CannotJudge:
        try:
            return str(triton_layer(self.installed.python, self.progress))
        except CannotJudge as error:
            return CannotJudge(str(error))


_Open = tuple[Engine, contextlib.ExitStack]


class Engines:
    def __init__(self, progress: Progress) -> None:
        self._progress, self.console = progress, Console()
        self._open: dict[Hashable, _Open] = {}

    def get(self, name: EngineName, patches: Sequence[Patch] = (), code: tuple[str, ...] = ()) -> Engine:
        """It stays usable until several others have been asked for. Its process starts with its first job."""
        key = (name, checkouts.state_of(name), tuple(str(file) for it in patches for file in it.files), code)
        self._open[key] = self._open.pop(key) if key in self._open else self._provide(name, patches, code)
        if len(self._open) > _MOST_ENGINES:
            self._open.pop(next(iter(self._open)))[1].close()
        return self._open[key][0]

    def _provide(self, name: EngineName, patches: Sequence[Patch], code: tuple[str, ...]) -> _Open:
        with contextlib.ExitStack() as stack:
            installed = stack.enter_context(checkouts.provided(name, self._progress))
            unchanged = checkouts.before_its_edits(name)
            patched = apply_patches(patches, installed.source, str(name)) if patches else None
            if patched is not None:
                unchanged.texts = {it: text_in(installed.source, it) for it in patched.texts} | unchanged.texts
                unchanged.compiled += patched.compiled
            process = EngineProcess(installed, patched, _ENTRY_POINT, is_a_release=isinstance(name, str))
            stack.callback(process.close)
            engine = Engine(name, process, installed, patched, code, unchanged, self._progress, self.console)
            return engine.changed_from(unchanged), stack.pop_all()

    def interrupt(self) -> None:
        for engine, _ in list(self._open.values()):
            engine.process.interrupt()

    def resume(self) -> None:
        """After `interrupt`, once the threads that used them have ended."""
        for engine, _ in self._open.values():
            engine.process.resume()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()
