"""The engine processes of a session. Each imports vLLM once and is kept for further jobs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm_trace.engine.channel import Printed
from vllm_trace.engine.parts import fingerprint, is_worker
from vllm_trace.engine.process import EngineProcess
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.patch import Patch, apply_patches
from vllm_trace.engine.provision.patch_scope import Changed, changes_outside_the_core
from vllm_trace.engine.provision.releases import Installed, provision
from vllm_trace.replayer.jobs import Job, Run, Steps
from vllm_trace.traces.errors import TraceError

_ENTRY_POINT = "vllm_trace.replayer.child"
_MOST_PROCESSES = 6


@dataclass(frozen=True)
class Engine:
    version: str
    process: EngineProcess
    installed: Installed
    outside_the_core: Sequence[Changed]
    progress: Progress

    def has_the_recorded_patch(self, recorded: object) -> bool:
        """Whether a trace with this fingerprint was recorded on this very patched code."""
        return recorded == self.process.fingerprint != fingerprint(self.installed.source)

    @property
    def patches_the_worker(self) -> bool:
        return any(is_worker(*change) for change in self.outside_the_core)

    def unreplayed(self, runner: str | None) -> list[str]:
        """What the patch changes that a replay with this model runner, or with none, doesn't run."""
        return [str(it) for it in self.outside_the_core if runner is None or not is_worker(*it, runner)]

    def run(self, job: Job, doing: str, *, quiet: bool = False) -> Run:
        """`quiet` drops what the engine prints, for a pass that repeats an earlier one."""
        doing = f"{doing} on {self.process.label}"
        self.progress(doing)
        self.process.send(job)
        try:
            while not isinstance(message := self.process.receive(), Run | TraceError):
                if isinstance(message, Steps):
                    self.progress(f"{doing}, step {message.done:,}")
                elif isinstance(message, Printed) and not quiet:
                    sys.stderr.write(message.text)
        except BaseException:
            self.process.close()  # its next message would answer the wrong job
            raise
        if isinstance(message, TraceError):
            raise message
        return message


class Engines:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._processes: dict[Any, EngineProcess] = {}

    def start(self, version: str, patches: Sequence[Patch], code: tuple[str, ...]) -> Engine:
        """Returns at once, while the process imports vLLM."""
        installed = provision(version, self._progress)
        patched = apply_patches(patches, installed.source, version) if patches else None
        outside = changes_outside_the_core(patched, installed.source) if patched else []
        key = (version, patched and tuple(patched.texts.items()), code)
        process = self._processes.pop(key, None)
        if process is None or not process.alive:
            process = EngineProcess(installed, patched, _ENTRY_POINT)
        self._processes[key] = process
        if len(self._processes) > _MOST_PROCESSES:
            self._processes.pop(next(iter(self._processes))).close()
        return Engine(version, process, installed, outside, self._progress)

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()
