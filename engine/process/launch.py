"""An engine's process, seen from the tool. vLLM is imported there once and then runs any number of jobs.

Messages are pickled over a private pair of pipes. Both ends are ours, and no file is ever unpickled.
"""

import contextlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_trace.engine.process import warm
from vllm_trace.engine.process.package_copy import copy_package, declare_platform, package_copy, package_digest
from vllm_trace.engine.process.spawn import NO_DEVICE, ReplayProcess, command_of
from vllm_trace.engine.provision import cache
from vllm_trace.engine.provision.dependencies import bytecode_store
from vllm_trace.engine.provision.patch import Patched
from vllm_trace.engine.provision.releases import Installed
from vllm_trace.traces.errors import CannotJudge

# The user's own vLLM switches, and Python's (one of them removes assertions), must not change a verdict.
_DROPPED = ("VLLM", "PYTHON", "PYTEST")
_KEPT = ("PYTHONHASHSEED", "PYTHONUNBUFFERED", "VLLMTRACE_STEP_SECONDS")
_PLATFORM = "vllm_trace.engine.standins:platform_plugin"
Process = ReplayProcess | warm.ForkedProcess


class ProcessDied(CannotJudge):
    """It was killed, ran out of memory, or crashed outside Python."""


def without_switches() -> dict[str, str]:
    return {it: os.environ[it] for it in os.environ if it in _KEPT or not it.startswith(_DROPPED)}


def replay_environment(folder: Path, source: Path, installed: Installed) -> dict[str, str]:
    """For a Python that imports the vLLM at `source` with no device. `folder` is a `package_copy`."""
    declare_platform(folder, _PLATFORM)
    return _environment(folder, source, installed)


def _environment(folder: Path, source: Path, installed: Installed) -> dict[str, str]:
    path = os.pathsep.join(map(str, (folder, source, installed.torch)))
    return {**without_switches(), **NO_DEVICE, "PYTHONPATH": path, "VLLM_CACHE_ROOT": str(folder)}


def _lasting_copy() -> Path | None:
    """Of this package, for a process that outlives the command."""

    def build(entry: Path) -> None:
        cache.prune(cache.OWN_CODE)
        copy_package(entry)
        declare_platform(entry, _PLATFORM)

    return cache.derived(cache.OWN_CODE, package_digest().encode(), build)


class EngineProcess:
    def __init__(self, installed: Installed, patched: Patched | None, entry_point: str, *, is_a_release: bool) -> None:
        """`entry_point` is a module that talks to us through a `Channel`. Nothing runs before `start` or a call."""
        self.label = f"{'patched ' * bool(patched)}vLLM {installed.version}"
        self._installed, self._patched, self._entry_point = installed, patched, entry_point
        self._may_be_warm = is_a_release and patched is None
        self._process: Process | None = None
        self._cleanup = contextlib.ExitStack()
        self._measured: set[str] = set()
        self._is_in_a_call = self._is_interrupted = False

    def measure(self, files: Iterable[str]) -> None:
        """Have each run say which lines of these files it ran. A process that has imported them plainly is ended."""
        if more := set(files) - self._measured:
            self._measured |= more
            self.close()

    def start(self) -> Process:
        """Returns at once, while the process imports vLLM."""
        if self._process is not None and self._process.poll() is None:
            return self._process
        self.close()
        self._process = self._forked() or self._spawned()
        self._cleanup.callback(self._process.close)
        return self._process

    def _forked(self) -> warm.ForkedProcess | None:
        """Only a release's own code is kept imported, since any other may be edited between commands."""
        if self._measured or not (self._may_be_warm and warm.idle_seconds() and (folder := _lasting_copy())):
            return None
        installed = self._installed
        command = command_of(installed.python, self._entry_point, [installed.source, bytecode_store()])
        with contextlib.suppress(OSError):
            own = {"VLLM_CACHE_ROOT": self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="vllm-trace-"))}
            return warm.ForkedProcess(command, _environment(folder, installed.source, installed), own)
        return None

    def _spawned(self) -> ReplayProcess:
        installed, stack = self._installed, self._cleanup
        folder, source = stack.enter_context(package_copy()), installed.source
        if self._patched is not None:
            source = stack.enter_context(cache.scratch_folder()) / "patched"
            copy_with_changes(installed.source, source, self._patched)
        environment = replay_environment(folder, source, installed)
        arguments = [source, bytecode_store(), *self._measured]
        return ReplayProcess(installed.python, self._entry_point, arguments, environment, process_group=0)

    @contextlib.contextmanager
    def in_a_call(self) -> Iterator[None]:
        """Around the messages of one call. A process that has died since the last one is replaced."""
        self._is_in_a_call = True
        try:
            if self._is_interrupted:
                raise ProcessDied(f"the work of {self.label} was broken off")
            with contextlib.ExitStack() as on_an_error:
                on_an_error.callback(self.close)  # its next message would answer the wrong call
                self.start()
                yield
                on_an_error.pop_all()
        finally:
            self._is_in_a_call = False

    def send(self, message: object) -> None:
        assert self._process is not None and self._process.stdin is not None
        pipe = self._process.stdin
        with contextlib.suppress(ConnectionError):  # `receive` says why
            pickle.dump(message, pipe)
            pipe.flush()

    def receive(self) -> Any:
        assert self._process is not None and self._process.stdout is not None
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            status = self._process.wait()
            last_words = self._process.last_words() or "it said nothing"
            raise ProcessDied(f"the process of {self.label} ended with status {status}: {last_words}") from None

    def interrupt(self) -> None:
        """From another thread. The call that is under way gets `ProcessDied`, and so does each one until `resume`."""
        self._is_interrupted = True
        if self._is_in_a_call and (process := self._process) is not None:
            process.kill()
            process.wait()

    def resume(self) -> None:
        self._is_interrupted = False

    def close(self) -> None:
        """End the process. It can be started again."""
        self._process = None
        self._cleanup.close()


def copy_with_changes(source: Path, target: Path, patched: Patched) -> None:
    def link(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    shutil.copytree(source, target, copy_function=link, ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in patched.texts.items():
        path = target / name
        path.unlink(missing_ok=True)  # it is the cached release's own file
        if text is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", "surrogateescape")
