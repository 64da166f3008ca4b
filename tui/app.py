"""The Textual application behind `trace view`: its theme, its command palette and its handling of errors."""

import functools
import gc
import os
from collections.abc import Callable, Iterable
from typing import Any

from rich.color import parse_rgb_hex
from rich.terminal_theme import TerminalTheme
from textual import events
from textual.app import App, SystemCommand
from textual.screen import Screen

from vllm_trace.tui.activity.access import Activity
from vllm_trace.tui.keys import KEYS
from vllm_trace.tui.position import Position
from vllm_trace.tui.screen import Viewer

# Black, red, green, yellow, blue, magenta, cyan and white.
_DARK_COLOURS = ("000000", "aa1414", "146e14", "964b00", "1e46be", "822896", "006482", "5a5a5a")
_LEGIBLE_ON_WHITE = TerminalTheme((247, 247, 247), (0, 0, 0), [parse_rgb_hex(it) for it in _DARK_COLOURS])


class TraceApp(App[int]):
    """Its result is the index of the run to debug, `OTHER_ENGINE`, or None if the user quits."""

    TITLE = "vllm-trace"

    def __init__(
        self,
        position: Position,
        once_shown: Callable[[], None] = lambda: None,
        activity: Activity | None = None,
        *,
        overview: bool = False,
    ) -> None:
        super().__init__()
        self.viewer, self._once_shown = (
            Viewer(position, activity or Activity(position.main), overview=overview),
            once_shown,
        )
        self.ansi_theme_light = _LEGIBLE_ON_WHITE
        if "TEXTUAL_THEME" not in os.environ and os.environ.get("COLORFGBG", "").endswith((";7", ";15")):
            self.theme = "textual-light"

    def get_default_screen(self) -> Viewer:
        return self.viewer

    def show(self) -> int | None:
        """Run the viewer. An error of ours is raised, so that the command line reports it in one line."""
        side = self.run()
        if self._exception is not None:
            raise self._exception
        return side

    def _fatal_error(self) -> None:
        self.exit()

    async def on_event(self, event: events.Event) -> None:
        """An open prompt gets the keys here, before any binding."""
        if self.viewer.prompt is not None and isinstance(event, events.Key | events.Paste):
            self.viewer.answer(event)
        else:
            await super().on_event(event)

    def on_ready(self) -> None:
        gc.freeze()  # else a collection stalls one move in twenty
        self._once_shown()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in KEYS if screen is self.viewer else ():
            yield SystemCommand(key.words, f"Key: {key.shown}", functools.partial(self.viewer.run_action, key.action))
        yield SystemCommand("Theme", "Choose the colours", self.action_change_theme)
