"""A titled area of lines that scrolls. The panes make their lines anew at each move; only those in sight are drawn."""

from collections.abc import Iterable, Sequence

from rich.text import Text
from textual import events
from textual.content import Content
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from vllm_trace.tui.position import Position
from vllm_trace.tui.text import fitted, joined, text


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
        self.refresh()

    def line_at(self, y: int) -> int:
        return y if y < self.fixed else y + self.top

    def render_line(self, y: int) -> Strip:
        number, width = self.line_at(y), self.size.width
        line = fitted(self.lines[number] if number < len(self.lines) else Text(), width)
        line.stylize_before(line.style)
        return Strip(line.render(self.app.console), width).apply_style(self.rich_style)

    def column_width(self, width: int) -> int:
        return (width - 3) // 2 if self.position.compares else width

    def wrapped(self, lines: Iterable[Text], width: int, indent: int) -> list[Text]:
        """What doesn't fit goes on below, indented."""
        rows = []
        for line in lines:
            first = line if line.cell_len <= width else line.wrap(self.app.console, width)[0]
            rest = line[len(first) :]
            rest = rest[len(rest) - len(rest.plain.lstrip()) :]
            more = rest.wrap(self.app.console, max(width - indent, 8)) if rest else ()
            rows += [first, *(joined(" " * indent, it) for it in more)]
        return rows

    def on_resize(self) -> None:
        self.redraw()

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.move(1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.move(-1)
