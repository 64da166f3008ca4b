"""The engine processes of a session. Each imports vLLM once and is kept for further jobs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_trace.engine.channel import Printed
from vllm_trace.engine.parts import fingerprint
from vllm_trace.engine.process import EngineProcess
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.patch import Patch, apply_patches
from vllm_trace.engine.provision.patch_scope import unreplayed_changes
from vllm_trace.engine.provision.releases import provision
from vllm_trace.replayer.jobs import Job, Run, Steps
from vllm_trace.traces.errors import TraceError

_ENTRY_POINT = "vllm_trace.replayer.child"
_MOST_PROCESSES = 6


@dataclass(frozen=True)
class Engine:
    version: str
    process: EngineProcess
    unpatched: Path
    unreplayed: Sequence[str]
    progress: Progress

    def has_the_recorded_patch(self, recorded: object) -> bool:
        """Whether a trace with this fingerprint was recorded on this very patched code."""
        return recorded == self.process.fingerprint != fingerprint(self.unpatched)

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
        unreplayed = unreplayed_changes(patched, installed.source) if patched else []
        key = (version, patched and tuple(patched.texts.items()), code)
        process = self._processes.pop(key, None)
        if process is None or not process.alive:
            process = EngineProcess(installed, patched, _ENTRY_POINT)
        self._processes[key] = process
        if len(self._processes) > _MOST_PROCESSES:
            self._processes.pop(next(iter(self._processes))).close()
        return Engine(version, process, installed.source, unreplayed, self._progress)

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()
