"""Print lines, tables and progress. Ids and messages come from traces, so they are never markup or escape codes."""

import contextlib
import json
import math
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_trace.tui.text import Part, joined, text


def console(*, stderr: bool = False) -> Console:
    """A console that wraps lines only on a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False, width=None if stream.isatty() else 1000)


def line(*parts: Part, stderr: bool = False) -> None:
    whole = joined(*parts)
    whole.rstrip()
    console(stderr=stderr).print(whole, soft_wrap=True)


def error(message: str) -> None:
    line(("error: ", "bold red"), message, stderr=True)


def warning(message: str, place: str = "") -> None:
    line(("warning", "yellow"), f"{place}: {message}")


def heading(title: str) -> None:
    line()
    line((title, "bold"))


def table(rows: Iterable[Iterable[object]], header: Iterable[str] = ()) -> None:
    grid = Table.grid(padding=(0, 2))
    for cells in ([[text(name, "dim") for name in header]] if header else []) + list(map(list, rows)):
        grid.add_row("", *(cell if isinstance(cell, Text) else text(cell) for cell in cells))
    for column in grid.columns:
        column.overflow = "fold"
    for rendered in console().render_lines(grid, pad=False):
        line(Text.assemble(*((segment.text, segment.style or "") for segment in rendered)))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if os.isatty(1) else None), file=sys.__stdout__)


def next_command(*words: object, stderr: bool = False, program: str = "trace") -> None:
    line(("Next: ", "dim"), shlex.join([program, *map(str, words)]), stderr=stderr)


def flags(flag: str, *values: object) -> list[object]:
    """The flag before each value that is set, as words for `next_command`."""
    return [word for value in values if value for word in (flag, value)]


@contextlib.contextmanager
def progress(every: float = math.inf) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. Elsewhere a line for each download, and one `every` so many seconds."""
    errors, due = console(stderr=True), time.monotonic() + every

    def now_and_then(doing: str) -> None:
        nonlocal due
        if doing.endswith("once)") or time.monotonic() > due:
            line(doing, stderr=True)
            due = time.monotonic() + every

    if not errors.is_terminal:
        yield now_and_then
        return
    with errors.status("Starting") as status:
        yield lambda doing: status.update(text(doing))
