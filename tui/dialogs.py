"""The viewer's dialogs: a list of places to go to, a request's facts, data-parallel ranks, and the help."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.lockstep import side_by_side
from vllm_trace.tui.activity.ranks import rows_of
from vllm_trace.tui.activity.words import excerpt
from vllm_trace.tui.keys import GROUPS
from vllm_trace.tui.lane_text import legend
from vllm_trace.tui.position import Choice, Place, Position
from vllm_trace.tui.text import joined, text

_LONGEST_TEXT = 20_000


class Dialog(ModalScreen[None]):
    DEFAULT_CSS = """
    Dialog { align: center middle; background: transparent; }
    Dialog > Vertical, Dialog > VerticalScroll {
        width: 96%; max-width: 110; height: auto; max-height: 92%; padding: 0 1;
        border: round $accent; background: $surface;
    }
    Dialog OptionList, Dialog OptionList:focus { border: none; padding: 0; text-wrap: nowrap; text-overflow: ellipsis; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "Close")]


class Choices(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("j", "move('down')", "Down"), Binding("k", "move('up')", "Up")]

    def __init__(self, title: str, choices: Sequence[Choice], step: int, chosen: Callable[[Place], None]) -> None:
        """It opens on the last choice that lies at or before `step`."""
        super().__init__()
        self._title, self._choices, self._chosen = title, choices, chosen
        self._first = max(sum(place[0] <= step for _, place in choices) - 1, 0)

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(joined((self._title, "bold"), ("  Enter goes there, Esc goes back.", "dim")))
            yield OptionList(*(line for line, _ in self._choices))

    def on_mount(self) -> None:
        options = self.query_one(OptionList)
        options.styles.max_height = max(self.app.size.height * 9 // 10 - 4, 1)
        options.highlighted = self._first

    async def action_move(self, way: str) -> None:
        await self.query_one(OptionList).run_action(f"cursor_{way}")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss()
        self._chosen(self._choices[event.option_index][1])


class Page(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark,i", "dismiss", "Close"),
        Binding("j", "move(1)", "Down"),
        Binding("k", "move(-1)", "Up"),
    ]

    def action_move(self, by: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=by, animate=False)


class Facts(Page):
    def __init__(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._title, self._rows = title, rows

    def compose(self) -> ComposeResult:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for label, value in self._rows:
            grid.add_row(text(label, "dim"), text(excerpt(value, width=_LONGEST_TEXT)))
        with VerticalScroll():
            yield Static(joined((self._title, "bold"), ("  Esc goes back.", "dim")))
            yield Static(grid)


class Ranks(Page):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("R", "dismiss", "Close")]

    def __init__(self, rows: Sequence[Sequence[str]], current: int | None) -> None:
        super().__init__()
        self._rows, self._current = rows, current

    @classmethod
    def around(cls, position: Position) -> "Ranks":
        if (trace := position.main.trace) is None:
            raise InputError("The run has no step yet.")
        turns, rank = side_by_side(trace, position.step), trace.header["data_parallel_rank"]
        steps = [own and own.step for own in (it.ranks[rank] for it in turns)]
        return cls(rows_of(turns), steps.index(position.step) if position.step in steps else None)

    def compose(self) -> ComposeResult:
        table = Table(*self._rows[0], box=None, header_style="dim")
        for number, row in enumerate(self._rows[1:]):
            table.add_row(*map(text, row), style="reverse" if number == self._current else None)
        with VerticalScroll():
            yield Static(joined(("The ranks, turn by turn", "bold"), ("  Esc goes back.", "dim")))
            yield Static(table)


class Help(Page):
    def compose(self) -> ComposeResult:
        in_flight = "The second sign of a phase says that a batch with the request is in flight."
        marks = "In a request, * marks a field that this step changed, and ≠ one in which two runs differ."
        lines = [text("The timeline", "bold"), legend(), text(in_flight, "dim"), text(marks, "dim")]
        for title, keys in GROUPS.items():
            lines += [Text(), text(title, "bold"), *(joined((f"  {it.shown:<9}", "cyan"), it.words) for it in keys)]
        lines.append(joined((f"  {'^p':<9}", "cyan"), "The command palette"))
        with VerticalScroll():
            yield Static(Text("\n").join(lines))
