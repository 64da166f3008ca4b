"""Print messages for a server's operator, without ever failing on a closed or broken standard error."""

import contextlib
import sys

from vllm_trace.traces.text import printable


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"vllm-trace: {printable(message)}\n", end="", file=sys.stderr, flush=True)


class Notices:
    """Prints each kind of message only once."""

    def __init__(self, subject: object) -> None:
        self.subject, self._told = subject, set[object]()

    def once(self, kind: object, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            say(f"{self.subject}: {message}")
