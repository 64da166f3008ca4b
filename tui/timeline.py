"""The viewer's timeline pane: one row a request, under the ruler, the KV cache's use and the batches in flight."""

from collections.abc import Sequence
from dataclasses import replace

from rich.text import Text
from textual import events

from vllm_trace.replayer.journal.reading import Journal, Lane
from vllm_trace.tui import lane_text
from vllm_trace.tui.lane_text import CLOSEST, Scale, zoom_to_fit
from vllm_trace.tui.panes import Moved, Pane
from vllm_trace.tui.position import Position
from vllm_trace.tui.text import count, fitted, joined, name_of, side_by_side, text

_ENGINE_ROWS = 3


class Timeline(Pane):
    title = "1 Timeline"
    has_legend = False

    def __init__(self, position: Position) -> None:
        super().__init__(position)
        self.scale = Scale(1, CLOSEST, 4)
        self.shown: list[Lane] = []
        self._has_zoomed = False
        self._label_width = 0

    @property
    def most_height(self) -> int | None:
        """The height that shows every row and the title, once the number of requests is known."""
        facts = [journal.recorded for journal in self.position.journals]
        is_known = all(it.get("done") for it in facts)
        return 1 + _ENGINE_ROWS + self.has_legend + max(it.get("lives", 1) for it in facts) if is_known else None

    def subject(self) -> str:
        position, zoom = self.position, self.scale.zoom
        words = [f"{count(1 << zoom, 'step')} a cell"] if zoom > 0 else []
        through = position.main.recorded.get("through", 0)
        if not position.main.recorded.get("done") and not position.main.is_recording:
            words.append(f"reading {through / max(position.main.last_step, 1):.0%}")
        if position.filter is not None:
            words.append(f"{count(len(position.filter.lives), 'request')} with {position.filter.text}")
        return "".join(f" · {it}" for it in words)

    def make_lines(self, width: int) -> Sequence[Text]:
        position, has_legend = self.position, self.has_legend
        self._label_width = 12 if width < 118 else 24
        cells = max(self.column_width(width - self._label_width), 4)
        zoom = self.scale.zoom if self._has_zoomed else min(zoom_to_fit(position.last_step, cells), 0)
        self.scale = Scale(self.scale.start, zoom, cells).around(position.step, position.last_step)
        room = max(self.size.height - _ENGINE_ROWS - has_legend, 1)
        self.shown = self._visible_lanes(position.lanes(self.scale.steps, room), room)
        columns = [self._column(journal, step) for journal, step in position.sides()]
        rows = zip(self._labels(), side_by_side(columns, cells), strict=True)
        lines = [joined(fitted(label, self._label_width), row) for label, row in rows]
        return lines + [Text()] * (room - len(self.shown)) + ([lane_text.legend()] if has_legend else [])

    def _visible_lanes(self, lanes: list[Lane], room: int) -> list[Lane]:
        """The lanes that fit. It scrolls only to keep the selected one visible."""
        lives = [lane.life for lane in lanes]
        selected = lives.index(self.position.life) if self.position.life in lives else 0
        top = next((lives.index(it.life) for it in self.shown if it.life in lives), selected - room // 2)
        top = max(min(max(top, selected - room + 1), selected, len(lanes) - room), 0)
        return lanes[top : top + room]

    def _labels(self) -> list[Text]:
        position = self.position
        used = position.main.loads([position.step]).get(position.step)
        share = f" {used[0] / max(position.main.num_blocks, 1):.0%}" if used and not position.compares else ""
        labels = [text(it, "dim") for it in ("step", f"KV{share}", "in flight")]
        for lane in self.shown:
            name = name_of(lane.life, self._label_width - 3)
            labels.append(text(f"▸ {name}", "bold reverse") if lane.life == position.life else text(f"  {name}"))
        return labels

    def _column(self, journal: Journal, step: int) -> list[Text]:
        scale = replace(self.scale, start=self.scale.start + step - self.position.step)
        lanes = (journal.lane(it.life) for it in self.shown)
        return [
            lane_text.ruler(scale, step, journal.last_step),
            *lane_text.engine_rows(journal, scale, step),
            *(lane_text.lane_row(journal, lane, scale, step) if lane else Text() for lane in lanes),
        ]

    def zoom(self, by: int | None) -> None:
        """Zoom by so many levels. None goes from the whole trace to single steps, and else to the whole trace."""
        whole, zoom = zoom_to_fit(self.position.last_step, self.scale.width), self.scale.zoom
        zoom = (CLOSEST if zoom >= whole else whole) if by is None else max(min(zoom + by, max(whole, 0)), CLOSEST)
        self.scale, self._has_zoomed = Scale(1, zoom, self.scale.width), True

    def move(self, by: int) -> None:
        position = self.position
        if lives := [lane.life for lane in position.lanes(self.scale.steps, abs(by))]:
            here = lives.index(position.life) + by if position.life in lives else 0
            position.go(position.step, lives[max(min(here, len(lives) - 1), 0)])
            self.post_message(Moved())

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return
        cell, row = (offset.x - self._label_width) % (self.scale.width + 3), offset.y - _ENGINE_ROWS
        step = self.scale.step_at(cell) if offset.x >= self._label_width else self.position.step
        self.position.go(step, self.shown[row].life if 0 <= row < len(self.shown) else None)
        self.post_message(Moved())
