"""The overview: plots of a run's load over time. Choosing a point goes to its step."""

import bisect
import math
from collections.abc import Callable
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.screen import Screen
from textual.widgets import Footer, Static
from textual_plot import HiResMode, PlotWidget

from vllm_trace.traces.activity.stats import TITLES, Stats
from vllm_trace.tui.activity.words import duration, value_in_words
from vllm_trace.tui.text import joined

_SCALES = {"kv_use": (100, "%"), "cache_hit_rate": (100, "%"), "step_seconds": (1000, "ms")}
_WIDE, _TALL = 100, 32


class Plot(PlotWidget, can_focus=False):
    DEFAULT_CSS = """
    Plot { border-top: solid $foreground 40%; border-title-color: $foreground; }
    Plot.chosen { border-top: double $accent; border-title-style: bold; }
    """

    def __init__(self, series: str) -> None:
        super().__init__(allow_pan_and_zoom=False)
        self.series = series

    def draw(self, stats: Stats, cursor: int | None) -> None:
        scale, unit = _SCALES.get(self.series, (1, ""))
        values = [(it or 0) * scale for it in stats.series[self.series].values]
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, 7
        self.border_title = TITLES[self.series] + f", {unit}" * bool(unit)
        self.clear()
        self.plot(stats.seconds, values, "red" if self.series == "findings" else "cyan", HiResMode.BRAILLE)
        self.set_xlimits(stats.seconds[0], max(stats.seconds[-1], stats.seconds[0] + 1e-3))
        top = math.ceil(max(values)) or (100 if unit == "%" else 1)
        self.set_ylimits(0, top)
        self.set_yticks([0, top])
        if cursor is not None:
            self.add_v_line(stats.seconds[cursor], "yellow")
        self.set_class(cursor is not None, "chosen")


class Overview(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "move(1)", "Time", key_display="←→"),
        Binding("left,h", "move(-1)", "Earlier", show=False),
        Binding("shift+right,L", "move(10)", "Much later", show=False),
        Binding("shift+left,H", "move(-10)", "Much earlier", show=False),
        Binding("down,j,tab", "choose(1)", "Plot", key_display="↑↓"),
        Binding("up,k,shift+tab", "choose(-1)", "Previous plot", show=False),
        Binding("p", "peak", "Peak"),
        Binding("enter", "go", "Go to its step", key_display="⏎"),
        Binding("escape,q,O", "dismiss", "Back"),
    ]
    DEFAULT_CSS = """
    Overview > Static { height: 1; padding: 0 1; }
    Overview > #figures { background: $panel; }
    Overview > Grid { height: 1fr; grid-size: 2; }
    Overview > Grid.alone { grid-size: 1; }
    """

    def __init__(self, stats: Stats, step: int, go: Callable[[int], None]) -> None:
        super().__init__()
        self._stats, self._go, self._plots = stats, go, [Plot(it) for it in TITLES]
        self._chosen = self._plots[0]
        self._cursor = max(bisect.bisect_right(stats.series["running"].steps, step) - 1, 0)
        self._point = Static()

    def compose(self) -> ComposeResult:
        it = self._stats.figures
        latency = f"latency {duration(it.latency_p50)}, p95 {duration(it.latency_p95)}"
        first = f"first token {duration(it.ttft_p50)}, p95 {duration(it.ttft_p95)}"
        yield Static(joined(("Overview", "bold"), f"  {it.requests:,} requests · {latency} · {first}"), id="figures")
        yield Grid(*self._plots)
        yield from (self._point, Footer(compact=True))

    def on_mount(self) -> None:
        self._draw(*self._plots)

    def on_resize(self) -> None:
        self._draw()

    def _draw(self, *plots: Plot) -> None:
        """A small terminal has room for one plot."""
        is_alone = self.app.size.width < _WIDE or self.app.size.height < _TALL
        self.query_one(Grid).set_class(is_alone, "alone")
        for plot in self._plots:
            plot.display = plot is self._chosen or not is_alone
        for plot in plots:
            plot.draw(self._stats, self._cursor if plot is self._chosen else None)
        stats, name = self._stats, self._chosen.series
        when = f"{stats.seconds[self._cursor]:,.1f} s {(stats.times[self._cursor] or '')[11:19]}".rstrip()
        value = value_in_words(name, stats.series[name].values[self._cursor])
        self._point.update(joined((when, "bold"), f"  {TITLES[name]}: {value}, in step {self._step:,}"))

    @property
    def _step(self) -> int:
        return self._stats.series[self._chosen.series].steps[self._cursor]

    def action_move(self, by: int) -> None:
        self._cursor = max(min(self._cursor + by, len(self._stats.seconds) - 1), 0)
        self._draw(self._chosen)

    def action_choose(self, by: int) -> None:
        before, self._chosen = self._chosen, self._plots[(self._plots.index(self._chosen) + by) % len(self._plots)]
        self._draw(before, self._chosen)

    def action_peak(self) -> None:
        values = [it or 0 for it in self._stats.series[self._chosen.series].values]
        self.action_move(values.index(max(values)) - self._cursor)

    def action_go(self) -> None:
        self.dismiss()
        self._go(self._step)

    def on_click(self, event: events.Click) -> None:
        for plot in (it for it in self._plots if it.display):
            if (area := plot.query_one("#plot").region).contains_point(event.screen_offset):
                seconds, _ = plot.get_coordinate_from_pixel(*(event.screen_offset - area.offset))
                distances = [abs(it - seconds) for it in self._stats.seconds]
                self._chosen, self._cursor = plot, distances.index(min(distances))
                self.action_go()
