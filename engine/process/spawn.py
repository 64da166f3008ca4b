"""Start a Python process that replays vLLM with no device. The tool's engines and the recorder's follower both are."""

import contextlib
import gc
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from vllm_trace.engine.cpu import WITHOUT_A_GPU
from vllm_trace.engine.process.installed import remember_packages

NO_DEVICE = {
    **WITHOUT_A_GPU,
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
}
GC_THRESHOLDS = (100_000, 20, 20)
_LOG_TAIL = 4000


class ReplayProcess(subprocess.Popen[bytes]):
    """It is talked to through its standard input and output."""

    def __init__(
        self, python: object, module: str, arguments: Sequence[object], env: Mapping[str, str], **options: Any
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        super().__init__(command_of(python, module, arguments), env={**env, **NO_DEVICE}, **pipes, **options)

    def last_words(self) -> str:
        return last_line(self._log)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError), self._log, self:
            pass


def command_of(python: object, module: str, arguments: Sequence[object]) -> list[str]:
    return [str(it) for it in (python, "-P", "-m", module, *arguments)]


def start_detached(command: Sequence[str], **options: Any) -> None:
    """Through a shell that ends at once, so that it is nobody's child and outlives a kill of our tree or group."""
    shell = ["/bin/sh", "-c", '"$@" &', "sh"]
    subprocess.run([*shell, *command], stdin=subprocess.DEVNULL, start_new_session=True, **options)


def last_line(log: IO[bytes]) -> str:
    """Of a process's standard error."""
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
    return log.read().decode(errors="replace").strip().rpartition("\n")[2][:400]


@contextlib.contextmanager
def importing_vllm() -> Iterator[None]:
    """Inside that process. Importing makes many objects and no garbage; a replay many lists and hardly any cycles."""
    remember_packages()
    gc.disable()
    yield
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    gc.enable()
