"""The user's terminal, for a debugger that runs in an engine's process."""

import contextlib
import importlib
import sys
from collections.abc import Callable

from vllm_trace.traces.text import printable


class Console:
    def __init__(self) -> None:
        self.on_stop: Callable[[], None] = lambda: None
        """Called before each prompt."""
        self._unfinished = ""

    def write(self, text: str) -> None:
        """What it prints may hold a trace's ids."""
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        sys.stdout.writelines(f"{printable(line.expandtabs())}\n" for line in lines)
        sys.stdout.flush()

    def ask(self) -> str:
        """A line, after the prompt that was written last. Empty at the end of the input."""
        self.on_stop()
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its editing and history
        prompt, self._unfinished = printable(self._unfinished), ""
        while True:
            try:
                return f"{input(prompt)}\n"
            except KeyboardInterrupt:
                print()
            except EOFError:
                print()
                return ""
