"""The pipes to the tool, inside an engine's process, and the messages that go through them. See `launch.py`."""

import enum
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple


class RemoteCall(NamedTuple):
    """The tool's only request. The function is named, since the tool can't import a module that imports vLLM."""

    function: str
    """As in `replayer.run.job:run_jobs`."""
    arguments: tuple[Any, ...]
    code: tuple[str, ...]
    """The files of `--code`."""


class Returned(NamedTuple):
    value: Any


class Steps(NamedTuple):
    """How far the run has got."""

    done: int


class Printed(NamedTuple):
    """What vLLM's code printed. People add print() to a patch to see what happens."""

    text: str


class Need(enum.Enum):
    """What the process can ask the tool for in the middle of a call."""

    LINE = "a line of standard input, for a debugger"
    TRITON = "the folder that holds Triton, or the error that kept it from being fetched"


def tell_tool(message: Steps | Need) -> Any:
    """Returns the tool's answer to a `Need`. In a process that has no channel it does nothing."""
    return sys.stdin.exchange(message) if isinstance(sys.stdin, Channel) else None


class Channel(io.TextIOBase):
    """Takes over the standard streams, so create it before vLLM is imported."""

    def __init__(self) -> None:
        self._to_tool = os.fdopen(os.dup(1), "wb")
        self._from_tool = os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._mutex = threading.Lock()
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def calls(self) -> Iterator[RemoteCall]:
        sys.stdout = sys.stdin = self
        while self._from_tool.peek(1):
            yield pickle.load(self._from_tool)

    def send(self, message: object) -> None:
        with self._mutex:
            self._to_tool.write(pickle.dumps(message))
            self._to_tool.flush()

    def write(self, text: str) -> int:
        self.send(Printed(text))
        return len(text)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return str(self.exchange(Need.LINE))

    def exchange(self, message: object) -> Any:
        self.send(message)
        return pickle.load(self._from_tool) if isinstance(message, Need) else None


def _end_with_parent(parent: int) -> None:
    """A patch may loop for ever, and the tool may be killed before it can stop us."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
