"""The viewer's selected step, request and field, and the ways to move them. Nothing here knows of the screen."""

import bisect
import itertools
from typing import Literal, NamedTuple

from rich.text import Text

from vllm_trace.replayer.journal.changes import WORKER
from vllm_trace.replayer.journal.reading import Journal, Lane
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import LifeKey
from vllm_trace.tui.state_text import Column, change_of, fields_of, scheduler_and_worker

Place = tuple[int, LifeKey | None]
"""A step, and a request if there is one to select."""
Choice = tuple[Text, Place]
"""A line of a list, and where it leads."""


class Filter(NamedTuple):
    text: str
    matches: list[tuple[int, LifeKey]]
    """Each step at which the condition becomes true for a request, in order."""
    lives: list[LifeKey]


class Position:
    def __init__(self, journals: list[Journal], step: int | None = None) -> None:
        self.journals, self.main = journals, journals[0]
        self.step = 1
        self.life: LifeKey | None = None
        self.field = "status"
        self.shift = 0
        """How many steps the second run is ahead."""
        self.filter: Filter | None = None
        self.anchor: Literal["home", "end"] | int | None = step or "home"
        """Until the user moves, the place follows what the journals learn."""
        self.difference: int | None = None
        self.counterparts: dict[str, tuple[str, int]] = {}
        """Of a prefiller or a decoder: by request, its id on the other engine and the step of its transfer there."""
        self.update()

    @property
    def compares(self) -> bool:
        return len(self.journals) > 1

    @property
    def last_step(self) -> int:
        return max(journal.last_step - shift for journal, shift in self._shifted())

    def sides(self) -> list[tuple[Journal, int]]:
        """Each run, with the step that it shows."""
        return [(journal, self.step + shift) for journal, shift in self._shifted()]

    def _shifted(self) -> list[tuple[Journal, int]]:
        return list(zip(self.journals, (0, self.shift), strict=False))

    def update(self) -> None:
        """Follow the anchor, after the journals were refreshed."""
        self.difference = self.main.first_difference(self.journals[1]) if self.compares else None
        if anchor := self.anchor:
            failures = self.failures()
            if isinstance(anchor, int):
                failing = next((life for step, life in failures if step == anchor), None)
                self.go(anchor, failing or self._recently_active(min(anchor, self.last_step)))
            elif anchor == "home" and self.difference is not None:
                self.go(*self.first_difference())
            elif anchor == "home" and failures:
                self.go(*failures[0])
            else:
                self.go(self.last_step, self._recently_active(self.last_step) if anchor == "home" else None)
            self.anchor = anchor
        if self.life is None:
            self.life = self._recently_active(self.step)

    def follow(self, other: "Position") -> None:
        """Select here the request that is selected on the other engine."""
        assert other.life is not None
        request_id, step = other.counterparts[other.life[0]]
        self.step, self.life, self.anchor = step, (request_id, 0), None

    def go(self, step: int, life: LifeKey | None = None) -> None:
        self.step = max(min(step, self.last_step), self.main.first_step)
        self.life = life or self.life
        self.anchor = None

    def _recently_active(self, step: int) -> LifeKey | None:
        for at in range(step, max(step - 3, 0), -1):
            for event in reversed(self.main.events(at)):
                if isinstance(event, ev.Schedule | ev.Output) and event.req_ids:
                    return self.main.life_of(event.req_ids[0], at)
        return None

    # The selected request.

    def lane(self, life: LifeKey | None) -> Lane | None:
        return next(filter(None, (it.lane(life) for it in self.journals)), None) if life else None

    def lanes(self, steps: range, most: int) -> list[Lane]:
        """The selected request, and at most `most` on each side that exist in these steps or pass the filter."""
        own = self.lane(self.life)
        if self.filter is not None:
            lives = self.filter.lives
            middle = lives.index(self.life) if self.life in lives else 0
            return list(filter(None, map(self.lane, lives[max(middle - most, 0) : middle + most + 1])))
        lanes = {own.life: own} if own else {}
        for journal, shift in self._shifted():
            near = journal.lane(own.life) if own else None
            shifted = range(steps.start + shift, steps.stop + shift)
            for lane in journal.lanes_in(shifted, near.serial if near else 0, most):
                lanes.setdefault(lane.life, lane)
        return sorted(lanes.values(), key=lambda lane: (lane.serial, lane.first))

    def columns(self) -> list[Column]:
        if self.life is None:
            return []
        runs = zip(self.sides(), "AB", strict=False)
        changes = [change_of(journal, self.life, step, name) for (journal, step), name in runs]
        return changes if self.compares else scheduler_and_worker(changes[0])

    def move_field(self, by: int) -> None:
        if fields := fields_of(self.columns()):
            here = fields.index(self.field) if self.field in fields else 0
            self.field = fields[max(min(here + by, len(fields) - 1), 0)]

    def selected_fields(self) -> list[str]:
        return [self.field] if self.compares else [self.field, WORKER + self.field]

    # Places to go to. `way` is 1 or -1.

    def failures(self) -> list[Place]:
        places = [
            (it.step - shift, journal.life_of(it.request, it.step) if it.request else None)
            for journal, shift in self._shifted()
            for it in journal.failures
        ]
        return sorted(dict.fromkeys(places), key=lambda place: place[0])

    def first_difference(self) -> Place:
        assert self.difference is not None
        step, other = self.difference, self.journals[1]
        failing = [life for at, life in self.failures() if life and at >= step][:1]
        lives = [*failing, *(lane.life for lane in self.main.lanes_in(range(step - 1, step + 1)))]
        differing = (it for it in lives if self.main.state(it, step) != other.state(it, step))
        return step, next(differing, None) or next(iter(lives), None)

    def next_failure(self, way: int) -> Place | None:
        places = self.failures()[::way]
        if (self.step, self.life) in places:
            return next(iter(places[places.index((self.step, self.life)) + 1 :]), None)
        return next((it for it in places if (it[0] - self.step) * way >= (it[1] is None)), None)

    def next_match(self, way: int) -> Place | None:
        matches, here = self.filter.matches if self.filter else [], (self.step, self.life or ("", 0))
        index = bisect.bisect_right(matches, here) if way > 0 else bisect.bisect_left(matches, here) - 1
        return matches[index] if 0 <= index < len(matches) else None

    def next_change(self, way: int, fields: list[str] | None) -> Place | None:
        """The nearest step that changes the selected request, in these fields or else in any."""
        if self.life is None:
            return None
        steps: list[int] = []
        for journal, shift in self._shifted():
            changes = journal.changes(self.life, self.step + shift, way)
            fitting = (at for at, *both in changes if fields is None or any(map(Column("", *both).changed, fields)))
            steps += [at - shift for at in itertools.islice(fitting, 1)]
        return (min(steps) if way > 0 else max(steps), None) if steps else None

    def align(self) -> bool:
        """Shift the second run to where the selected request first has as many tokens as it has in the first."""
        if self.life is None:
            return False
        wanted = self.main.state(self.life, self.step).get("num_tokens")
        reached = [
            next((at for at, _, state in it.changes(self.life) if wanted and state.get("num_tokens", 0) >= wanted), 0)
            for it in self.journals
        ]
        if all(reached):
            self.shift, self.anchor = reached[1] - reached[0], None
        return all(reached)
