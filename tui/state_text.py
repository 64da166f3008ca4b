"""A request's state before and after a step, as lines. A change has a star and an arrow, and not only a colour."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from vllm_trace.replayer.journal.changes import WORKER, State
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.traces.requests import LifeKey
from vllm_trace.tui.text import brief, fitted, joined, name_of, shortened, text

CHANGED = "bold yellow"
ABSENT = "-"
_FIRST = (
    *("status", "num_computed_tokens", "num_output_placeholders", "num_tokens", "output_token_ids", "block_ids"),
    *("spec_token_ids", "draft_token_ids", "row", "previous_row", "prev_num_draft_len", "state_slots"),
    *("queue", "queue_position"),
)
_WIDE_ENOUGH = 200


class Column(NamedTuple):
    title: str
    before: State
    after: State

    def changed(self, field: str) -> bool:
        return bool(self.before.get(field, ABSENT) != self.after.get(field, ABSENT))

    def cell(self, field: str, width: int = _WIDE_ENOUGH) -> Text:
        if field not in self.before and field not in self.after:
            return Text()
        values = [it.get(field, ABSENT) for it in ((self.before, self.after) if self.changed(field) else [self.after])]
        forms = ([_value(field, it, items) for it in values] for items in (8, 5, 3, 2, 1))
        fitting = next((it for it in forms if len(" → ".join(it)) <= width), None) or _squeezed(field, values, width)
        return joined((f"{fitting[0]} → ", "dim"), (fitting[1], CHANGED)) if self.changed(field) else text(fitting[0])


def _squeezed(field: str, values: list[Any], width: int) -> list[str]:
    """Shorten a field's old and new values to fit. The new one has the first claim to the room."""
    *earlier, latest = (_value(field, it, 1) for it in values)
    latest = shortened(latest, max(width - 3 - min(len(earlier[0]), 4), 3) if earlier else width)
    return [*(shortened(it, max(width - 3 - len(latest), 2)) for it in earlier), latest]


def _value(field: str, value: Any, items: int) -> str:
    """A value as text. Of a long list only the end is shown, since that is where lists change."""
    if not isinstance(value, list) or len(value) <= items:
        return brief(value)
    return f"[… {brief(value[-items:])[1:]}" + (f" ({len(value)})" if field == "block_ids" else "")


def change_of(journal: Journal, life: LifeKey, step: int, title: str = "") -> Column:
    states = (journal.state(life, it) if journal.has_state(step) else {} for it in (step - 1, step))
    return Column(title, *states)


def scheduler_and_worker(whole: Column) -> list[Column]:
    """Split a request's fields into the scheduler's column and the worker's, or one for each pipeline stage."""
    columns = {"": Column("scheduler", {}, {})}
    for side in ("before", "after"):
        for name, value in getattr(whole, side).items():
            owner, _, field = name.rpartition(".") if name.startswith(WORKER) else ("", "", name)
            title = owner.removeprefix(WORKER).replace("stage", "stage ")
            getattr(columns.setdefault(owner, Column(title, {}, {})), side)[field] = value
    scheduler, *workers = columns.values()
    if len(workers) > 1:
        workers = [*workers[1:], workers[0]._replace(title="last stage")]
    return [scheduler, *workers]


def fields_of(columns: Iterable[Column]) -> list[str]:
    names = dict.fromkeys(name for column in columns for name in (*column.after, *column.before))
    rank = {name: number for number, name in enumerate(_FIRST)}
    return sorted(names, key=lambda name: rank.get(name.removeprefix(WORKER), len(rank)))


def state_table(columns: Sequence[Column], width: int, *, compares: bool = False) -> list[Text]:
    """A heading, then a line for each of `fields_of(columns)`. With `compares`, ≠ marks where the columns differ."""
    fields = fields_of(columns)
    names = min(max(map(len, fields), default=0), 26 if width < 100 else 34)
    each = max((width - names - 3) // len(columns) - 2, 4)

    def line(marks: Text, name: Text, cells: Iterable[Text]) -> Text:
        return joined(marks, fitted(name, names), *(joined("  ", fitted(cell, each)) for cell in cells))

    lines = [line(text("   "), Text(), (text(it.title, "underline") for it in columns))]
    for field in fields:
        changed = any(it.changed(field) for it in columns)
        differs = compares and len({repr(it.after.get(field, ABSENT)) for it in columns}) > 1
        marks = joined(("≠" if differs else " ", "bold red"), ("* " if changed else "  ", CHANGED))
        lines.append(line(marks, text(field, "bold" if changed else ""), (it.cell(field, each) for it in columns)))
    return lines


def changes_in_words(change: Column) -> Iterator[Text]:
    """A phrase for each changed field. A request that comes or goes changes in all, so then only a few are told."""
    for field in filter(change.changed, fields_of([change])):
        in_both = field in change.before and field in change.after
        is_key_field = field.removeprefix(WORKER) in _FIRST[:5] and change.after.get(field)
        if in_both or is_key_field or field in ("status", "block_ids", f"{WORKER}row"):
            yield joined(f"{field} ", change.cell(field, 40))


def changes_of_a_step(
    journal: Journal, step: int, selected: LifeKey | None, most: int | None
) -> Iterator[tuple[LifeKey, list[Text]]]:
    """The requests that a step changed, the selected one first. The worker frees a request a step after its end."""
    lives = [it.life for it in journal.lanes_in(range(max(step - 2, 0), step + 1))]
    told = 0
    for life in dict.fromkeys([*filter(None, [selected]), *lives]):
        if told != most and (changes := list(changes_in_words(change_of(journal, life, step)))):
            told += 1
            yield life, changes


def change_lines(changes: Iterable[tuple[LifeKey, list[Text]]], width: int, id_width: int | None) -> Iterator[Text]:
    """Each request's changes, with as many fields a line as fit."""
    for life, fields in changes:
        name = f"  {name_of(life, id_width)}  "
        line = text(name, "bold")
        for number, field in enumerate(fields):
            if number and line.cell_len + field.cell_len + 2 > width:
                yield line
                line = text(" " * min(len(name), 6))
            elif number:
                line = joined(line, "; ")
            line = joined(line, field)
        yield line
