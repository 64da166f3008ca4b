"""The application behind `trace view`."""

import functools
import gc
import os
from collections.abc import Callable, Iterable
from typing import Any

from rich.terminal_theme import TerminalTheme
from textual import events
from textual.app import App, SystemCommand
from textual.screen import Screen

from vllm_trace.tui.keys import KEYS
from vllm_trace.tui.position import Position
from vllm_trace.tui.screen import Viewer

# Black, red, green, yellow, blue, magenta, cyan and white.
_DARK_INKS = [
    (0, 0, 0),
    (170, 20, 20),
    (20, 110, 20),
    (150, 75, 0),
    (30, 70, 190),
    (130, 40, 150),
    (0, 100, 130),
    (90, 90, 90),
]
_LEGIBLE_ON_WHITE = TerminalTheme((247, 247, 247), (0, 0, 0), _DARK_INKS)


class TraceApp(App[int]):
    """It ends with the number of a run if the user wants the debugger there. The position outlives it."""

    TITLE = "vllm-trace"

    def __init__(self, position: Position, once_shown: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.viewer, self._once_shown = Viewer(position), once_shown
        self.ansi_theme_light = _LEGIBLE_ON_WHITE
        if "TEXTUAL_THEME" not in os.environ and os.environ.get("COLORFGBG", "").endswith((";7", ";15")):
            self.theme = "textual-light"

    def get_default_screen(self) -> Viewer:
        return self.viewer

    def show(self) -> int | None:
        """Run it. A fault of ours is raised, to be told in one line like any other."""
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
        gc.set_threshold(50_000, 20, 20)
        self._once_shown()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in KEYS if screen is self.viewer else ():
            yield SystemCommand(key.words, f"Key: {key.shown}", functools.partial(self.viewer.run_action, key.action))
        yield SystemCommand("Theme", "Choose the colours", self.action_change_theme)
