"""The viewer's one screen: its layout, and what each key does."""

from collections.abc import Callable
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.widgets import Footer, Static
from textual.worker import get_current_worker

from vllm_trace.replayer.journal.conditions import Condition
from vllm_trace.traces.errors import InputError
from vllm_trace.tui import keys, lookups
from vllm_trace.tui.activity.access import Activity
from vllm_trace.tui.banner import Prompt, banner, top_line
from vllm_trace.tui.panes import FindingsPane, Moved, Pane, RequestPane, StepPane
from vllm_trace.tui.position import Choice, Filter, Place, Position
from vllm_trace.tui.text import name_of, text
from vllm_trace.tui.timeline import Timeline

_WIDE, _TALL = 130, 32
_POLL_SECONDS = 0.25
OTHER_ENGINE = -1
_NEEDS_TWO_RUNS = "This needs two runs: trace view A B, or --patch, or --vllm."


class Viewer(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = list(keys.BINDINGS)
    AUTO_FOCUS = "RequestPane"
    DEFAULT_CSS = """
    #top { height: 1; padding: 0 1; background: $panel; }
    #banner { height: 2; padding: 0 1; }
    Timeline { height: 30%; min-height: 5; }
    #details, #left, StepPane, RequestPane, FindingsPane, Timeline.alone { width: 1fr; height: 1fr; }
    """

    def __init__(self, position: Position, activity: Activity, *, overview: bool = False) -> None:
        """With `overview`, that opens as soon as the run is there."""
        super().__init__()
        self.position, self._activity, self._wants_the_overview = position, activity, overview
        self.timeline, self.step_pane = Timeline(position), StepPane(position)
        self.panes: list[Pane] = [self.timeline, self.step_pane, RequestPane(position), FindingsPane(position)]
        self._top, self._banner = Static(id="top"), Static(id="banner")
        self._current = self._detail = self.panes[2]
        self._alone, self._notice = False, ""
        self.prompt: Prompt | None = None
        self._condition: Condition | None = None

    def compose(self) -> ComposeResult:
        yield from (self._top, self.timeline, self._banner)
        yield Horizontal(Vertical(self.panes[1], self.panes[3], id="left"), self.panes[2], id="details")
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._arrange()
        self.set_interval(_POLL_SECONDS, self._poll_journals)
        self._open_the_overview_if_wanted()
        if self._activity.has_a_wall_clock:
            self.set_timer(_POLL_SECONDS, lambda: self.run_worker(self._read_the_times, thread=True, group="times"))

    def _read_the_times(self) -> None:
        self._activity.run()
        if not get_current_worker().is_cancelled:
            self.app.call_from_thread(lambda: self.redraw(self._notice))

    def _open_the_overview_if_wanted(self) -> None:
        if self._wants_the_overview and self.position.main.trace is not None:
            self._wants_the_overview = False
            self.action_overview()

    def on_resize(self) -> None:
        self._arrange()

    def _arrange(self) -> None:
        """A small terminal has room for one pane under the timeline."""
        is_roomy = self.app.size.width >= _WIDE and self.app.size.height >= _TALL
        shown = [self._current] if self._alone else self.panes if is_roomy else [self.timeline, self._detail]
        for pane in self.panes:
            pane.display = pane in shown
        self.timeline.set_class(self._alone, "alone")
        self.timeline.has_legend = is_roomy
        self.timeline.styles.max_height = None if self._alone else self.timeline.most_height
        has_little = is_roomy and not self._alone and not any(it.failures for it in self.position.journals)
        self.panes[3].styles.max_height = 4 if has_little else None
        self.query_one("#left").styles.width = "1.4fr" if self.position.compares else "1fr"
        self.query_one("#left").display = self.panes[1].display or self.panes[3].display
        self.query_one("#details").display = shown != [self.timeline]
        self.redraw()

    def redraw(self, notice: str = "") -> None:
        time = self._activity.time_of(self.position.step)
        self._top.update(top_line(self.position, self.app.size.width - 2, time), layout=False)
        self._notice = notice
        self._draw_the_banner()
        for pane in self.panes:
            pane.redraw()

    def _draw_the_banner(self) -> None:
        line = text(self._notice, "bold yellow") if self._notice else banner(self.position)
        self._banner.update(self.prompt.lines(self.app.size.width - 2) if self.prompt else line, layout=False)

    def _poll_journals(self) -> None:
        for journal, step in self.position.sides():
            journal.reach(step)
        journals = [it for it in self.position.journals if not it.is_whole or it.is_replaying_a_part]
        if sum(journal.refresh() for journal in journals):
            self.position.update()
            self._arrange()
            self._open_the_overview_if_wanted()
            if self._condition is not None and all(it.is_whole for it in journals):
                self._filter(self._condition)

    def on_moved(self, event: Moved) -> None:
        self.redraw()
        if event.opens_history:
            self.action_history()

    def on_descendant_focus(self) -> None:
        if isinstance(self.focused, Pane):
            self._current = self.focused

    def _go(self, place: Place | None, otherwise: str = "") -> None:
        if place is not None:
            self.position.go(*place)
        self.redraw("" if place else otherwise)

    def _ask(self, question: str, advice: str, answered: Callable[[str], None], suggestion: str = "") -> None:
        self.prompt = Prompt(question, f"{advice} Esc goes back.", answered, suggestion)
        self._draw_the_banner()

    def answer(self, event: events.Key | events.Paste) -> None:
        assert self.prompt is not None
        if isinstance(event, events.Paste):
            self.prompt.insert(event.text)
        elif self.prompt.take(event.key, event.character):
            self.prompt = None
        self._draw_the_banner()

    def _show_choices(self, title: str, choices: list[Choice], *, is_ranked: bool = False) -> None:
        from vllm_trace.tui.dialogs import Choices  # its widgets would delay the first screen

        self.app.push_screen(Choices(title, choices, 0 if is_ranked else self.position.step, self._go))

    # Move.

    def action_step(self, by: int) -> None:
        self._go((self.position.step + by, None))

    def action_leap(self, way: int) -> None:
        self.action_step(way * max(len(self.timeline.scale.steps) // 4, 1))

    def action_first(self) -> None:
        self._go((1, None))

    def action_last(self) -> None:
        self.position.anchor = "end"
        self.position.update()
        self.redraw()

    def action_go_to(self) -> None:
        def answered(words: str) -> None:
            if not first <= (step := _number(words, "step")) <= self.position.last_step:
                raise InputError(f"The steps go from {first:,} to {self.position.last_step:,}.")
            self._go((step, None))

        first = self.position.main.first_step
        self._ask("Go to step:", f"From {first:,} to {self.position.last_step:,}.", answered)

    def action_move(self, by: int) -> None:
        self._current.move(by)

    def action_page(self, way: int) -> None:
        self._current.move(way * max(self._current.size.height - 2, 1))

    def action_request(self, by: int) -> None:
        self.timeline.move(by)

    # Find.

    def action_finding(self, way: int) -> None:
        self._go(self.position.next_failure(way), f"No {_later(way)} finding.")

    def action_change(self, way: int) -> None:
        self._go(self.position.next_change(way, None), f"No {_later(way)} change of this request.")

    def action_field_change(self, way: int) -> None:
        place = self.position.next_change(way, self.position.selected_fields())
        self._go(place, f"No {_later(way)} change of {self.position.field}.")

    def action_history(self) -> None:
        position = self.position
        if position.life and (choices := lookups.history(position)):
            self._show_choices(f"{position.field} of {name_of(position.life)}", choices)
        else:
            self.redraw("The replay has no state of this request.")

    def action_block(self) -> None:
        def answered(words: str) -> None:
            block = _number(words, "block")
            self._show_choices(f"Block {block}", lookups.holders(self.position, block))

        states = [state for column in self.position.columns() for state in (column.after, column.before)]
        last = next((str(it["block_ids"][-1]) for it in states if it.get("block_ids")), "")
        self._ask("Who held KV block:", "Enter lists them.", answered, last)

    def action_search(self) -> None:
        def answered(words: str) -> None:
            found = lookups.requests(self.position, self._activity, words)
            if len(found) == 1:
                self._go(found[0][1])
            else:
                self._show_choices("Requests", found, is_ranked=words.lstrip("-").startswith("slowest"))

        self._ask("Request:", "A part of an id, a text, at 14:03, or slowest 5.", answered)

    def action_filter(self) -> None:
        def answered(words: str) -> None:
            self._filter(lookups.condition_for(self.position, words))

        advice = "As in num_output_placeholders < 0, or status == PREEMPTED."
        self._ask("Condition:", advice, answered, self._condition.text if self._condition else "")

    def _filter(self, condition: Condition) -> None:
        def search() -> None:
            worker = get_current_worker()
            found = lookups.filtered(self.position, condition, lambda: not worker.is_cancelled)
            if not worker.is_cancelled:
                self.app.call_from_thread(self._filtered, condition, found)

        self._condition = condition
        self.redraw(f"Looking for {condition.text}… Esc stops.")
        self.run_worker(search, thread=True, exclusive=True)

    def _filtered(self, condition: Condition, found: Filter) -> None:
        position = self.position
        position.filter = found if found.matches else None
        if found.matches and condition.fields:
            position.field = condition.fields[0] if position.compares else condition.fields[0].rpartition(".")[2]
        place = next((it for it in found.matches if it[0] >= position.step), None) or position.next_match(-1)
        self._go(place, f"No request has {found.text}{'' if position.main.is_whole else ' so far'}.")

    def action_match(self, way: int) -> None:
        otherwise = f"No {_later(way)} match." if self.position.filter else "& sets a filter."
        self._go(self.position.next_match(way), otherwise)

    def action_clear(self) -> None:
        self.workers.cancel_group(self, "default")
        self.position.filter = self._condition = None
        self.redraw()

    # Look.

    def action_pane(self, number: int) -> None:
        self._current = self.panes[number]
        self._detail = self._current if number else self._detail
        self._arrange()
        self._current.focus()

    def action_next_pane(self, by: int) -> None:
        self.action_pane((self.panes.index(self._current) + by) % len(self.panes))

    def action_info(self) -> None:
        from vllm_trace.tui.activity.words import facts_of
        from vllm_trace.tui.dialogs import Facts

        try:
            if (life := self.position.life) is None:
                raise InputError("No request is selected.")
            self.app.push_screen(Facts(name_of(life), facts_of(self._activity.request(life))))
        except InputError as error:
            self.redraw(str(error))

    def action_ranks(self) -> None:
        from vllm_trace.tui.dialogs import Ranks

        try:
            self.app.push_screen(Ranks.around(self.position))
        except InputError as error:
            self.redraw(str(error))

    def action_overview(self) -> None:
        from vllm_trace.tui.activity.overview import Overview

        position = self.position
        try:
            stats = self._activity.stats(self.app.size.width, [step for step, _ in position.failures()])
            if not stats.seconds:
                raise InputError("The run has no step yet.")
            self.app.push_screen(Overview(stats, position.step, lambda step: self._go((step, None))))
        except InputError as error:
            self.redraw(str(error))

    def action_enlarge(self) -> None:
        self._alone = not self._alone
        self._arrange()

    def action_zoom(self, by: int | None) -> None:
        self.timeline.zoom(by)
        self.redraw()

    def action_all_rows(self) -> None:
        self.step_pane.shows_all = not self.step_pane.shows_all
        self.action_pane(1)

    def action_toggle_dark(self) -> None:
        self.app.action_toggle_dark()

    # Two runs.

    def action_difference(self) -> None:
        position = self.position
        position.shift = 0
        place = position.first_difference() if position.difference else None
        self._go(place, "The runs have not parted." if position.compares else _NEEDS_TWO_RUNS)

    def action_shift(self, by: int) -> None:
        self.position.shift += by if self.position.compares else 0
        self._go((self.position.step, None) if self.position.compares else None, _NEEDS_TWO_RUNS)

    def action_align(self) -> None:
        lacking = "The request never has so many tokens in both runs."
        self.redraw(_NEEDS_TWO_RUNS if not self.position.compares else "" if self.position.align() else lacking)

    def action_other_engine(self) -> None:
        position = self.position
        if position.life and position.life[0] in position.counterparts:
            self.app.exit(OTHER_ENGINE)
        else:
            lacking = "This request was not handed over." if position.counterparts else ""
            self.redraw(lacking or "That needs the recordings of a prefiller and its decoder: trace view A B")

    # More.

    def action_debug(self, side: int) -> None:
        if side < len(self.position.journals):
            self.app.exit(side)
        else:
            self.redraw(_NEEDS_TWO_RUNS)

    def action_help(self) -> None:
        from vllm_trace.tui.dialogs import Help

        self.app.push_screen(Help())

    def action_quit(self) -> None:
        self.app.exit()


def _later(way: int) -> str:
    return "later" if way > 0 else "earlier"


def _number(words: str, what: str) -> int:
    digits = words.replace(",", "").replace("_", "")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 18):
        raise InputError(f"{words!r} is no {what}. Give its number.")
    return int(digits)
