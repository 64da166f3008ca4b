"""The viewer's scrolling panes: the step, the selected request and the findings. Only visible lines are drawn."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.style import Style, StyleType
from rich.text import Span, Text
from textual import events
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.tui.finding_text import finding_lines, why_no_state
from vllm_trace.tui.lane_text import phase_in_words
from vllm_trace.tui.position import Position
from vllm_trace.tui.state_text import change_lines, changes_of_a_step, fields_of, state_table
from vllm_trace.tui.step_text import StepText
from vllm_trace.tui.text import fitted, name_of, side_by_side, text, wrapped

_EMPTY = Text()


@dataclass
class Moved(Message):
    """Posted by a pane that has changed the selected step, request or field."""

    opens_history: bool = False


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
        more = (f" ↑{self.top}" if self.top else "") + (f" ↓{below}" if below > 0 else "")
        title = Content(text(f"{self.title}{self.subject()}{more}").plain)
        if self.border_title != title.markup:
            self.border_title = title
        self._draw()

    def line_at(self, y: int) -> int:
        return y if y < self.fixed else y + self.top

    def _draw(self) -> None:
        """Only the rows that have changed are painted again."""
        width, before = self.size.width, self._rows
        numbers = map(self.line_at, range(self.size.height))
        visible = (self.lines[it] if it < len(self.lines) else _EMPTY for it in numbers)
        self._rows = [(width, line.plain, line.style, tuple(line.spans)) for line in visible]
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


class StepPane(Pane):
    title = "2 Step"
    shows_all = False

    def subject(self) -> str:
        return " " + " and ".join(dict.fromkeys(f"{step:,}" for _, step in self.position.sides()))

    def make_lines(self, width: int) -> Sequence[Text]:
        width = self.column_width(width)
        return side_by_side([wrapped(self._lines(*side, width), width, 6) for side in self.position.sides()], width)

    def _lines(self, journal: Journal, step: int, width: int) -> Iterator[Text]:
        life, id_width = self.position.life, 12 if width < 60 else 22
        most = None if self.shows_all else max(self.size.height // 6, 1)
        if not 0 < step <= journal.last_step:
            yield text("This run has no such step." if journal.trace else why_no_state(journal), "dim")
            return
        yield from StepText(step, life and life[0], most, id_width, journal.reused_ids).lines(journal.events(step))
        if journal.has_state(step) and (changes := list(changes_of_a_step(journal, step, life, most))):
            yield text("What changed", "bold")
            yield from change_lines(changes, width, id_width)


class RequestPane(Pane):
    title = "3 Request"
    fixed = 1

    def subject(self) -> str:
        position = self.position
        lane = position.main.lane(position.life) if position.life else None
        if lane is None:
            return f" {name_of(position.life)}" if position.life else ""
        client = "" if lane.id.startswith(lane.client_id or "") else f" (the client's {lane.client_id})"
        return f" {name_of(lane.life)}{client} · {phase_in_words(position.main, lane, position.step)}"

    def make_lines(self, width: int) -> Sequence[Text]:
        position, columns = self.position, self.position.columns()
        fields, self.cursor = fields_of(columns), None
        if not fields:
            has_state = position.main.has_state(position.step)
            nothing = "Neither the scheduler nor the worker holds it in this step. [ and ] go to its changes."
            return wrapped([text(nothing if has_state else why_no_state(position.main), "dim")], width, 0)
        lines = state_table(columns, width, compares=position.compares)
        if position.field in fields:
            self.cursor = fields.index(position.field) + 1
            line = lines[self.cursor]
            lines[self.cursor] = line[:2] + Text("▸") + line[3:]
            lines[self.cursor].stylize("reverse", 2, min(3 + len(position.field), width // 2))
        return lines

    def move(self, by: int) -> None:
        self.position.move_field(by)
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        offset, fields = event.get_content_offset(self), fields_of(self.position.columns())
        if offset is not None and 0 < (line := self.line_at(offset.y)) <= len(fields):
            self.position.field = fields[line - 1]
            self.post_message(Moved(opens_history=event.chain > 1))


class FindingsPane(Pane):
    title = "4 Findings"
    _made_from: object = None

    def subject(self) -> str:
        return f" ({' and '.join(str(len(it.failures)) for it in self.position.journals)})"

    def make_lines(self, width: int) -> Sequence[Text]:
        journals, width = self.position.journals, self.column_width(width)
        if self._made_from == (made_from := (width, [(it.recorded, it.replayed) for it in journals])):
            return self.lines
        self._made_from = made_from
        return side_by_side([wrapped(finding_lines(it), width, 14 if width > 60 else 4) for it in journals], width)
