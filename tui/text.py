"""Format values and lines for the terminal. Ids and messages come from traces, so they are never markup or escapes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import chop_cells
from rich.text import Text

from vllm_trace.traces.requests import LifeKey
from vllm_trace.traces.text import printable

COLOURS = {"clean": "bold green", "failed": "bold red", "unknown": "bold yellow"}
_LONGEST_LIST = 10

Part = str | Text | tuple[object, str]


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def joined(*parts: Part) -> Text:
    texts = (it if isinstance(it, Text) else text(it) if isinstance(it, str) else text(*it) for it in parts)
    return Text.assemble(*texts)


def brief(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"[{', '.join(map(brief, value[:3]))}, ... {', '.join(map(brief, value[-4:]))}] ({len(value)})"
    if isinstance(value, list):
        return f"[{', '.join(map(brief, value))}]"
    return str(value)[:160]


def pairs(fields: dict[str, Any]) -> str:
    return "  ".join(f"{name}={brief(value)}" for name, value in fields.items())


def request_suffix(request_id: str | None) -> str:
    return f", request {request_id!r}" if request_id else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(name: str, width: int | None) -> str:
    """Cut the middle out of a long name. Most of the end is kept, since that is where ids differ."""
    name = printable(name)
    if width is None or len(name) <= width:
        return name
    return f"{name[: (width - 1) // 3]}…{name[len(name) - (width - 1) + (width - 1) // 3 :]}"


def name_of(life: LifeKey, width: int | None = None) -> str:
    """The second request to bear the id `a` is `a#2`."""
    return shortened(f"{life[0]}#{life[1] + 1}" if life[1] else life[0], width)


def fitted(line: Text, width: int) -> Text:
    line = line.copy()
    line.truncate(width, overflow="ellipsis", pad=True)
    return line


def wrapped(lines: Iterable[Text], width: int, indent: int) -> list[Text]:
    """Wrap lines at spaces, with a hanging indent."""
    rows = []
    for line in lines:
        while line.cell_len > width > indent + 4:
            fitting = len(chop_cells(line.plain[: width + 1], width)[0])
            space = line.plain.rfind(" ", indent + 1, fitting + 1)
            rows.append(line[: fitting if space < 0 else space])
            line = joined(" " * indent, line[fitting if space < 0 else space + 1 :])
        rows.append(line)
    return rows


def side_by_side(columns: Sequence[Sequence[Text]], width: int) -> list[Text]:
    """Join one or two columns, each of this width."""
    if len(columns) == 1:
        return list(columns[0])
    rows = itertools.zip_longest(*columns, fillvalue=Text())
    return [joined(fitted(left, width), (" │ ", "dim"), fitted(right, width)) for left, right in rows]
