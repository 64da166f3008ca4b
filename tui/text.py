"""Values as text. Ids and messages come from traces, so they are never markup or escape codes."""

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
    return Text.assemble(
        *(it if isinstance(it, Text) else text(it) if isinstance(it, str) else text(*it) for it in parts)
    )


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


def shortened(name: str, width: int | None) -> str:
    """Ids differ at their end."""
    name = printable(name)
    if width is None or len(name) <= width:
        return name
    return f"{name[: (width - 1) // 3]}…{name[len(name) - (width - 1) + (width - 1) // 3 :]}"


def name_of(life: LifeKey, width: int | None = None) -> str:
    """The second request to bear the id `a` is `a#2`."""
    return shortened(life[0] + f"#{life[1] + 1}" * bool(life[1]), width)


def fitted(line: Text, width: int) -> Text:
    line = line.copy()
    line.truncate(width, overflow="ellipsis", pad=True)
    return line


def wrapped(lines: Iterable[Text], width: int, indent: int) -> list[Text]:
    """What doesn't fit goes on below, indented."""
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
    """`width` is that of each column."""
    if len(columns) == 1:
        return list(columns[0])
    rows = range(max(map(len, columns)))
    cells: Iterable[list[Text]] = (
        [fitted(it[row] if row < len(it) else Text(), width) for it in columns] for row in rows
    )
    return [joined(left, (" │ ", "dim"), right) for left, right in cells]
