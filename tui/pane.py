"""A titled area of lines that scrolls. The panes make their lines anew at each move; only those in sight are drawn."""

import functools
from collections.abc import Sequence

from rich.console import Console
from rich.style import Style, StyleType
from rich.text import Span, Text
from textual import events
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from vllm_trace.tui.position import Position
from vllm_trace.tui.text import fitted, text

_EMPTY = Text()


class Moved(Message):
    """A pane has changed the position."""

    def __init__(self, *, opens_history: bool = False) -> None:
        super().__init__()
        self.opens_history = opens_history


class Pane(Widget, can_focus=True):
    ALLOW_SELECT = False
    DEFAULT_CSS = """
    Pane { border-top: solid $foreground 40%; border-title-color: $foreground; padding: 0 1; }
    Pane:focus { border-top: double $accent; border-title-style: bold; }
    """
    title = ""
    fixed = 0
    """How many lines at the top don't scroll."""

    def __init__(self, position: Position) -> None:
        super().__init__()
        self.position = position
        self.lines: Sequence[Text] = ()
        self._rows: list[tuple[int, str, StyleType, tuple[Span, ...]]] = []
        self._base_style = Style()
        self.top = 0
        self.cursor: int | None = None
        """The line that is kept in sight."""

    def make_lines(self, width: int) -> Sequence[Text]:
        raise NotImplementedError

    def subject(self) -> str:
        return ""

    def redraw(self) -> None:
        if not self.display or not self.size.width:
            return
        try:
            self.lines = self.make_lines(self.size.width)
        except (TypeError, KeyError, IndexError, AttributeError, ValueError) as error:  # an edited trace holds anything
            self.lines = [text(f"This can't be shown: {type(error).__name__}: {error}", "red")]
        self._scroll_by(0)

    def move(self, by: int) -> None:
        """What the up and down keys do here."""
        self._scroll_by(by)

    def _scroll_by(self, by: int) -> None:
        room, self.top = self.size.height - self.fixed, self.top + by
        if self.cursor is not None:
            self.top = min(max(self.top, self.cursor - self.fixed - room + 1), self.cursor - self.fixed)
        self.top = max(min(self.top, len(self.lines) - self.size.height), 0)
        below = len(self.lines) - self.top - self.size.height
        more = f" ↑{self.top}" * bool(self.top) + f" ↓{below}" * (below > 0)
        title = Content(text(f"{self.title}{self.subject()}{more}").plain)
        if self.border_title != title.markup:
            self.border_title = title
        self._draw()

    def line_at(self, y: int) -> int:
        return y if y < self.fixed else y + self.top

    def _draw(self) -> None:
        """Only the rows that have changed are painted again."""
        width, before = self.size.width, self._rows
        in_sight = (
            self.lines[it] if it < len(self.lines) else _EMPTY for it in map(self.line_at, range(self.size.height))
        )
        self._rows = [(width, line.plain, line.style, tuple(line.spans)) for line in in_sight]
        if changed := [Region(0, y, width, 1) for y, row in enumerate(self._rows) if before[y : y + 1] != [row]]:
            self.refresh(*changed)

    def render_lines(self, crop: Region) -> list[Strip]:
        self._base_style = self.rich_style  # it is slow to look up
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        row = self._rows[y] if y < len(self._rows) else (0, "", "", ())
        return _strip(self.app.console, self._base_style, self.size.width, *row[1:])

    def column_width(self, width: int) -> int:
        return (width - 3) // 2 if self.position.compares else width

    def on_resize(self) -> None:
        self.redraw()

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.move(1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.move(-1)


@functools.lru_cache(1024)
def _strip(console: Console, base: Style, width: int, plain: str, style: StyleType, spans: tuple[Span, ...]) -> Strip:
    line = fitted(Text(plain, spans=[Span(0, len(plain), style), *spans]), width)
    return Strip(line.render(console), width).apply_style(base)
