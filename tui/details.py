"""The panes under the timeline: the step, the selected request and the findings."""

from collections.abc import Iterator, Sequence

from rich.text import Text
from textual import events

from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.tui.finding_text import finding_lines, why_no_state
from vllm_trace.tui.lane_text import doing
from vllm_trace.tui.pane import Moved, Pane
from vllm_trace.tui.state_text import change_lines, changes_of_a_step, fields_of, state_table
from vllm_trace.tui.step_text import StepText
from vllm_trace.tui.text import name_of, side_by_side, text, wrapped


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
        client = f" (the client's {lane.client_id})" * (
            lane.client_id is not None and not lane.id.startswith(lane.client_id)
        )
        return f" {name_of(lane.life)}{client} · {doing(position.main, lane, position.step)}"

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
