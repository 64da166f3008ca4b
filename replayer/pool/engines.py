"""The engines of a session. Each imports vLLM once, in a process of its own, and is kept for further jobs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_trace.engine import replayed_code
from vllm_trace.engine.process.channel import Asks, Printed
from vllm_trace.engine.process.launch import EngineProcess
from vllm_trace.engine.provision import checkouts
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.names import EngineName
from vllm_trace.engine.provision.patch import Patch, Patched, apply_patches, text_in
from vllm_trace.engine.provision.patch_scope import Changed, changes_outside_the_core
from vllm_trace.engine.provision.releases import Installed
from vllm_trace.replayer.pool import run_cache
from vllm_trace.replayer.pool.console import Console
from vllm_trace.replayer.protocol import Done, Job, RemoteCall, Run, Steps
from vllm_trace.traces.errors import TraceError

_ENTRY_POINT = "vllm_trace.replayer.run.main"
_MOST_ENGINES = 6


@dataclass(frozen=True)
class Engine:
    name: EngineName
    process: EngineProcess
    installed: Installed
    patched: Patched | None
    outside_the_core: Sequence[Changed]
    progress: Progress
    console: Console
    is_baseline: bool = False
    """Its runs may come from an earlier call, and then its process never starts."""

    @property
    def version(self) -> str:
        return str(self.name)

    @property
    def fingerprint(self) -> dict[str, str]:
        own, texts = replayed_code.fingerprint(self.installed.source), self.patched.texts if self.patched else {}
        for name, text in texts.items():
            own.pop(name, None)
            if (
                text is not None
                and name.endswith(".py")
                and (replayed_code.is_replayed(name) or replayed_code.is_worker(name))
            ):
                own[name] = replayed_code.short_hash(text.encode("utf-8", "surrogateescape"))
        return own

    def takes_the_config_of(self, other: "Engine") -> bool:
        return replayed_code.config_fingerprint(self.installed.source) == replayed_code.config_fingerprint(
            other.installed.source
        )

    def as_a_change_to(self, baseline: "Engine") -> "Engine":
        """So that a checkout and a patch with the same code get the same verdict."""
        if self.name == baseline.name:
            return self
        changes = checkouts.changes_from(baseline.installed.source, self.name, self.installed.source)
        return replace(self, outside_the_core=list(dict.fromkeys([*self.outside_the_core, *changes])))

    @property
    def patches_the_worker(self) -> bool:
        return any(replayed_code.is_worker(*change) for change in self.outside_the_core)

    def unreplayed(self, runner: str | None) -> list[str]:
        """What a patch or an edit changes that a replay with this model runner, or with none, doesn't run."""
        return [str(it) for it in self.outside_the_core if runner is None or not replayed_code.is_worker(*it, runner)]

    def run(self, job: Job, doing: str, *, quiet: bool = False) -> Run:
        """`quiet` drops what the engine prints, for a pass that repeats an earlier one."""
        run = functools.partial(self._run, job, f"{doing} on {self.process.label}", quiet)
        is_fixed = isinstance(self.name, str) or self.name.commit is not None
        if self.is_baseline and is_fixed and self.patched is None and job.leaves_only_its_run and not job.code:
            return run_cache.remembered(self.version, job, run)
        return run()

    def do(self, call: RemoteCall) -> Any:
        return self._answer(call, lambda steps: None, None, quiet=True)

    def _run(self, job: Job, doing: str, quiet: bool) -> Run:
        self.progress(doing)
        console = self.console if job.debug_at else None
        run: Run = self._answer(job, lambda steps: self.progress(f"{doing}, step {steps:,}"), console, quiet=quiet)
        return run

    def _answer(
        self, job: Job | RemoteCall, on_steps: Callable[[int], None], console: Console | None, *, quiet: bool
    ) -> Any:
        self.process.send(job)
        try:
            while not isinstance(message := self.process.receive(), Done | TraceError):
                if isinstance(message, Steps):
                    on_steps(message.done)
                elif isinstance(message, Asks):
                    self.process.send(console.ask() if console else "")
                elif isinstance(message, Printed) and (console or not quiet):
                    (console or sys.stderr).write(message.text)
        except BaseException:
            self.process.close()  # its next message would answer the wrong job
            raise
        if isinstance(message, TraceError):
            raise message
        return message.value


class Engines:
    def __init__(self, progress: Progress) -> None:
        self._progress, self.console = progress, Console()
        self._open: dict[Hashable, tuple[Engine, contextlib.ExitStack]] = {}

    def get(self, name: EngineName, patches: Sequence[Patch] = (), code: tuple[str, ...] = ()) -> Engine:
        """It stays usable until several others have been asked for. Its process starts with its first job."""
        key = (name, checkouts.state_of(name), tuple(str(file) for it in patches for file in it.files), code)
        self._open[key] = self._open.pop(key) if key in self._open else self._provide(name, patches)
        if len(self._open) > _MOST_ENGINES:
            self._open.pop(next(iter(self._open)))[1].close()
        return self._open[key][0]

    def _provide(self, name: EngineName, patches: Sequence[Patch]) -> tuple[Engine, contextlib.ExitStack]:
        with contextlib.ExitStack() as stack:
            installed = stack.enter_context(checkouts.provided(name, self._progress))
            outside = checkouts.edits_outside_the_core(name)
            patched = apply_patches(patches, installed.source, str(name)) if patches else None
            if patched is not None:
                outside += changes_outside_the_core(patched, functools.partial(text_in, installed.source))
            process = stack.enter_context(contextlib.closing(EngineProcess(installed, patched, _ENTRY_POINT)))
            return Engine(name, process, installed, patched, outside, self._progress, self.console), stack.pop_all()

    def interrupt(self) -> None:
        for engine, _ in list(self._open.values()):
            engine.process.interrupt()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()
