"""The lists that the viewer offers: a field's history, a block's holders and the results of a search."""

import itertools
from collections.abc import Callable, Iterator

from rich.text import Text

from vllm_trace.replayer.journal.changes import WORKER
from vllm_trace.replayer.journal.conditions import Condition
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.replayer.journal.store import OPEN
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.requests import LifeKey
from vllm_trace.tui.activity.access import QUESTION, Activity
from vllm_trace.tui.position import Choice, Filter, Position
from vllm_trace.tui.state_text import Column
from vllm_trace.tui.text import joined, name_of

_MOST_EACH_WAY, _MOST_MATCHES = 200, 100_000


def history(position: Position) -> list[Choice]:
    """The selected field's changes. Of a long history, those nearest to the step; its ends lead on."""
    choices: list[Choice] = []
    for journal, step, run in _labelled_runs(position):
        for start, way in ((step + 1, -1), (step, 1)):
            changes = itertools.islice(_changes(position, journal, start, way, run), _MOST_EACH_WAY)
            choices += [(line, (at - step + position.step, None)) for at, line in changes]
    return sorted(choices, key=lambda choice: choice[1][0])


def _labelled_runs(position: Position) -> list[tuple[Journal, int, str]]:
    labels = ("A  ", "B  ") if position.compares else ("",)
    return [(journal, step, label) for (journal, step), label in zip(position.sides(), labels, strict=True)]


def _changes(position: Position, journal: Journal, start: int, way: int, run: str) -> Iterator[tuple[int, Text]]:
    for step, before, after in journal.changes(position.life, start, way) if position.life else ():
        change = Column("", before, after)
        for field in filter(change.changed, position.selected_fields()):
            where = "worker" if field.startswith(WORKER) else "scheduler"
            yield step, joined((f"step {step:<7,} {run}{where:<10}", "dim"), change.cell(field, 80))


def holders(position: Position, block: int) -> list[Choice]:
    choices: list[Choice] = []
    for journal, step, run in _labelled_runs(position):
        for life, first, freed in journal.holdings(block, step, _MOST_EACH_WAY):
            until = "keeps it" if freed is None else f"lets go in step {freed:,}"
            now = "  ◂ holds it now" if first <= step < (freed or OPEN) else ""
            line = joined((f"step {first:<7,} {run}", "dim"), f"{name_of(life)} takes it, and {until}", (now, "bold"))
            choices.append((line, (first - step + position.step, life)))
    if not choices:
        raise InputError(f"No request has held block {block}. The blocks go from 1 to {position.main.num_blocks}.")
    return sorted(choices, key=lambda choice: choice[1][0])


def requests(position: Position, activity: Activity, wanted: str) -> list[Choice]:
    """Words that are no question and no part of an id are looked for as text."""
    if question := QUESTION.fullmatch(wanted):
        return activity.choices(question[1], question[2] or "")
    lanes = {lane.life: lane for journal in position.journals[::-1] for lane in journal.search(wanted, _MOST_EACH_WAY)}
    if not lanes and position.main.trace is not None and activity.tokenizer() is not None:
        return activity.choices("find", wanted)
    if not lanes:
        so_far = "" if position.main.recorded.get("done") else " so far"
        raise InputError(f"No id holds {wanted!r}{so_far}. Give a part of the engine's id, or of the client's.")
    choices: list[Choice] = []
    for lane in lanes.values():
        line = joined((f"step {lane.first:<7,} ", "dim"), name_of(lane.life), (f"  {lane.client_id or ''}", "dim"))
        choices.append((line, (position.step if lane.first <= position.step <= lane.last else lane.first, lane.life)))
    return choices


def condition_for(position: Position, wanted: str) -> Condition:
    fields = [name for journal in position.journals for name in journal.replayed.get("fields", ())]
    if not fields:
        raise InputError("A condition needs the state, and the replay has none yet.")
    return Condition(wanted, fields)


def filtered(position: Position, condition: Condition, goes_on: Callable[[], bool]) -> Filter:
    """Find where the condition becomes true. It reads every state, so call it on a thread of its own."""
    matches: set[tuple[int, LifeKey]] = set()
    for journal in position.journals:
        chunks = itertools.takewhile(lambda chunk: goes_on(), journal.every_chunk())
        matches.update(itertools.islice(condition.beginnings(chunks), _MOST_MATCHES))
    ordered = sorted(matches)
    return Filter(condition.text, ordered, list(dict.fromkeys(life for _, life in ordered)))
