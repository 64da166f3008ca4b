"""Draw the viewer's timeline as text, one row a request. Each phase and mark has a character, not only a colour."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.text import Text

from vllm_trace.replayer.failure import Failure, Finding
from vllm_trace.replayer.journal.reading import Journal, Lane
from vllm_trace.replayer.journal.store import ENGINE, Phase
from vllm_trace.tui.text import joined

CLOSEST = -2
"""At this zoom a step has four cells."""

# With no batch in flight for the request, with one, the style, and the name.
PHASES = {
    Phase.WAITING: ("·", "≈", "dim", "waiting"),
    Phase.PREFILL: ("░", "▓", "blue", "prefill"),
    Phase.DECODE: ("─", "═", "green", "decode"),
    Phase.PREEMPTED: ("p", "P", "magenta", "preempted"),
    Phase.WAITING_FOR_KV: ("k", "K", "cyan", "waiting for KV"),
    Phase.WAITING_FOR_INPUT: ("i", "I", "dim", "waiting for input"),
    Phase.ENDED: (" ", "≈", "yellow", "ended"),
}
# Marks come in the order of their events. Where there is no room for all, the later in this table win.
MARKS = {
    "finish": ("|", "bold"),
    "submit": ("+", "bold"),
    "transfer": ("t", "bold cyan"),
    "update": ("u", "bold cyan"),
    "close": ("c", "bold cyan"),
    "call": ("@", "bold cyan"),
    "duplicate": ("&", "bold yellow"),
    "abort": ("x", "bold yellow"),
    "finding": ("!", "bold red"),
    "crash": ("X", "bold red"),
}
_RANK = {mark: number for number, mark in enumerate(MARKS)}
_BARS = " ▁▂▃▄▅▆▇█"

Cell = tuple[str, str]


@dataclass(frozen=True)
class Scale:
    start: int
    zoom: int
    """A cell is 2 ** zoom steps."""
    width: int

    @property
    def steps(self) -> range:
        return range(self.start, self.step_at(self.width))

    def step_at(self, cell: int) -> int:
        """The first step in this cell."""
        return self.start + (cell << self.zoom if self.zoom > 0 else cell >> -self.zoom)

    def cell_of(self, step: int) -> int:
        offset = step - self.start
        return offset >> self.zoom if self.zoom > 0 else offset << -self.zoom

    def cells_of(self, step: int) -> range:
        return range(self.cell_of(step), max(self.cell_of(step + 1), self.cell_of(step) + 1))

    def around(self, step: int, last: int) -> "Scale":
        """A scale that shows this step. It scrolls only if it has to."""
        if step in self.steps and self.start <= max(last - len(self.steps) // 2, 1):
            return self
        span, unit = len(self.steps), 1 << max(self.zoom, 0)
        start = max(min(step - span // 2, last + unit - span), 1)
        return Scale(start - (start - 1) % unit, self.zoom, self.width)


def zoom_to_fit(steps: int, width: int) -> int:
    return next(it for it in itertools.count(CLOSEST) if len(Scale(1, it, max(width, 4)).steps) >= steps)


def legend() -> Text:
    phases = [(f"{a}{b}".strip(), style, name) for a, b, style, name in PHASES.values()]
    marks = [(sign, style, name) for name, (sign, style) in MARKS.items() if name != "duplicate"]
    return joined(*(joined((sign, style), (f" {name}  ", "dim")) for sign, style, name in phases + marks))


def ruler(scale: Scale, step: int, last: int) -> Text:
    """The current step, and round numbers where there is room."""
    line, room = [" "] * scale.width, len(f"{last:,}") + 2
    round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    apart = next(it for it in round_numbers if scale.cell_of(scale.start + it) >= room)
    label = f"▼{step:,}"
    here = scale.cell_of(step)
    if here + len(label) > scale.width:
        label, here = f"{step:,}▼", here - len(label) + 1
    for number in range(scale.start + -scale.start % apart, min(scale.steps.stop, last + 1), apart):
        cell, word = scale.cell_of(number), f"╷{number:,}"
        if cell + len(word) <= scale.width and not here - len(word) <= cell <= here + len(label):
            line[cell : cell + len(word)] = word
    return joined(("".join(line[: max(here, 0)]), "dim"), (label, "bold"), ("".join(line[here + len(label) :]), "dim"))


def engine_rows(journal: Journal, scale: Scale, step: int) -> tuple[Text, Text]:
    """KV cache use, and the batches in flight with the engine's marks. Each cell shows its last step."""
    shown = [min(max(scale.step_at(it + 1) - 1, scale.step_at(it)), journal.last_step) for it in range(scale.width)]
    loads, blocks = journal.loads(set(shown)), max(journal.num_blocks, 1)
    bars, flights = [(" ", "")] * scale.width, [(" ", "")] * scale.width
    for cell, at in enumerate(shown):
        if at in loads and scale.step_at(cell) <= journal.last_step:
            bars[cell] = (_BARS[min(max(-(-loads[at][0] * 8 // blocks), 0), 8)], "blue")
            if cell == scale.cells_of(scale.step_at(cell))[0]:
                flights[cell] = (str(min(loads[at][1], 9)) if loads[at][1] else "·", "dim")
    _mark(flights, scale, [*journal.marks(ENGINE, scale.steps), *map(_mark_of, journal.failures)], keep=1)
    return _row(bars, scale, step), _row(flights, scale, step)


def lane_row(journal: Journal, lane: Lane, scale: Scale, step: int) -> Text:
    cells, steps = [(" ", "")] * scale.width, scale.steps
    end = min(steps.stop, journal.recorded.get("through", 0) + 1, journal.last_step + 1)
    phases = journal.phases(lane.serial, steps)
    for (first, phase, in_flight), (stop, *_) in itertools.pairwise([*phases, (end, 0, False)]):
        low, high = max(scale.cell_of(first), 0), min(scale.cells_of(stop - 1).stop, scale.width)
        if (sign := PHASES[Phase(phase)][in_flight]) != " " and stop > first:
            cells[low:high] = [(sign, PHASES[Phase(phase)][2])] * (high - low)
    own = (it for it in journal.failures if it.request == lane.id and journal.life_of(lane.id, it.step) == lane.life)
    _mark(cells, scale, [*journal.marks(lane.serial, steps), *map(_mark_of, own)], keep=0)
    return _row(cells, scale, step)


def phase_in_words(journal: Journal, lane: Lane, step: int) -> str:
    phases = journal.phases(lane.serial, range(step, step + 1))
    if not phases:
        return "not yet submitted"
    _, phase, in_flight = phases[-1]
    return PHASES[Phase(phase)][3] + (", in a batch in flight" if in_flight else "")


def _mark_of(failure: Failure) -> tuple[int, str]:
    return failure.step, "finding" if isinstance(failure, Finding) else "crash"


def _mark(cells: list[Cell], scale: Scale, marks: Iterable[tuple[int, str]], keep: int) -> None:
    """`keep` cells of a step stay as they are, if it has more."""
    by_place: dict[range, dict[str, None]] = {}
    for step, mark in marks:
        if step in scale.steps:
            by_place.setdefault(scale.cells_of(step), {})[mark] = None
    for place, names in by_place.items():
        place = place[keep:] or place
        most_important = sorted(names, key=_RANK.__getitem__)[-len(place) :]
        for cell, name in zip(place, (it for it in names if it in most_important), strict=False):
            if cell < len(cells):
                cells[cell] = MARKS[name]


def _row(cells: Sequence[Cell], scale: Scale, step: int) -> Text:
    row = Text()
    for style, run in itertools.groupby(cells, key=lambda cell: cell[1]):
        row.append("".join(sign for sign, _ in run), style)
    here = scale.cells_of(step)
    row.stylize("underline", max(here.start, 0), max(here.stop, 0))
    return row
