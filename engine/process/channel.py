"""The other end of `process.py`: the pipes to the tool, inside an engine's process."""

import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Printed:
    """What vLLM's code printed. People add print() to a patch to see what happens."""

    text: str


class Asks:
    """It reads a line of standard input, as a debugger does. The tool sends the line."""


class Channel(io.TextIOBase):
    """Takes over the standard streams, so create it before vLLM is imported."""

    def __init__(self) -> None:
        self._to_tool = os.fdopen(os.dup(1), "wb")
        self._from_tool = os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._mutex = threading.Lock()
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def jobs(self) -> Iterator[Any]:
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
        self.send(Asks())
        return str(pickle.load(self._from_tool))


def _end_with_parent(parent: int) -> None:
    """A patch may loop for ever, and the tool may be killed before it can stop us."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
