"""Printing. Ids and messages come from traces, so they are always text, never markup or escape codes."""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LONGEST_LIST = 10


def console(*, stderr: bool = False) -> Console:
    """A pipe or a file has no width, so nothing is wrapped there."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False, width=None if stream.isatty() else 1000)


def text(value: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def line(*parts: str | tuple[object, str], stderr: bool = False) -> None:
    pieces = [text(part) if isinstance(part, str) else text(*part) for part in parts]
    console(stderr=stderr).print(Text.assemble(*pieces), soft_wrap=True)


def error(message: str) -> None:
    line(("error: ", "bold red"), message, stderr=True)


def heading(title: str) -> None:
    line()
    line((title, "bold"))


def table(rows: Iterable[Iterable[object]], header: Iterable[str] = ()) -> None:
    grid = Table.grid(padding=(0, 2))
    for cells in ([[text(name, "dim") for name in header]] if header else []) + list(map(list, rows)):
        grid.add_row("", *(cell if isinstance(cell, Text) else text(cell) for cell in cells))
    for column in grid.columns:
        column.overflow = "fold"
    output = console()
    for rendered in output.render_lines(grid, pad=False):
        joined = Text.assemble(*((segment.text, segment.style or "") for segment in rendered))
        joined.rstrip()
        output.print(joined, soft_wrap=True)


def brief(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"[{', '.join(map(brief, value[:3]))}, ... {', '.join(map(brief, value[-4:]))}] ({len(value)})"
    if isinstance(value, list):
        return f"[{', '.join(map(brief, value))}]"
    return str(value)[:160]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def next_command(*words: object, stderr: bool = False) -> None:
    line(("Next: ", "dim"), shlex.join(["trace", *map(str, words)]), stderr=stderr)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. Elsewhere only the downloads, which take long, get a line."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield lambda doing: line(doing, stderr=True) if doing.endswith("once)") else None
        return
    with errors.status("Starting") as status:
        yield lambda doing: status.update(text(doing))
