"""The driver of an exact replay: it supplies every input at its recorded point, and compares every output.

The recording is taken one episode at a time: an entry into the engine, and all that happened until it was at rest
again. The replayed engine is tapped as the live one was, so it must emit each episode's events again, in order.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NoReturn

from vllm_trace.engine.interface import Allowed, Halt, Moment, Move, Sampling
from vllm_trace.engine.replayed_code import is_worker
from vllm_trace.replayer.differences import difference, with_fields_of, worker_difference
from vllm_trace.replayer.drivers.base import Driver
from vllm_trace.replayer.drivers.read_ahead import ReadAhead
from vllm_trace.replayer.results import Change, Divergence
from vllm_trace.traces import events as ev
from vllm_trace.traces.raised import Raised


class ExactDriver(Driver):
    def __init__(self, events: Iterable[ev.Stamped], header: ev.Fields, *, knows_rows: bool) -> None:
        """`knows_rows` is False for a worker that is rebuilt at a checkpoint, which loses the order of its rows."""
        super().__init__()
        self._events, self._had_worker = ReadAhead(events), knows_rows and bool(header.get("worker"))
        self._is_redacted = bool(header.get("redacted"))
        self._expected: deque[ev.Stamped] = deque()
        self._handed_over: set[int] = set()
        self._hashes: dict[str | None, dict[int, str]] = {}
        """By request and number, the server's hashes of the blocks that fill in this episode."""
        self._next_hashes: dict[str | None, dict[int, str]] = {}
        self._is_last = self._ended = self._executor_failed = False
        self._step = 0

    def moves(self) -> Iterator[Move]:
        for episode in self._episodes():
            self._expected = deque(episode)
            self._hashes, self._next_hashes = self._next_hashes, {}
            self._handed_over.clear()
            entry = episode[0].event
            if not isinstance(entry, ev.Action | ev.Turn):
                self._mismatch(None)
            yield entry

    def after_move(self) -> None:
        if self._expected:
            self._mismatch(None)

    @property
    def knows_that_the_step_ends(self) -> bool:
        return bool(self._expected) or not self._is_last

    def _episodes(self) -> Iterator[list[ev.Stamped]]:
        episode: list[ev.Stamped] = []
        for stamped in self._events:
            event = stamped.event
            if isinstance(event, ev.Note):
                self._executor_failed |= event.name == "executor_failed"
                if event.name == ev.BLOCK_HASHES:
                    hashes = enumerate(event.fields.get("hashes", ()), event.fields.get("first", 0))
                    self._next_hashes.setdefault(event.request_id, {}).update(hashes)
            elif isinstance(event, ev.Gap):
                self.fidelity.gap = f"The recording has a gap after step {stamped.step}: {event.message}."
                break
            elif isinstance(event, ev.Resume):  # the follower says that the engine is at rest
                if episode:
                    yield episode
                episode = []
            elif isinstance(event, ev.End):
                self._ended = True
                break
            elif not isinstance(event, ev.Start):
                if episode and ev.is_entry(event):
                    yield episode
                    episode = []
                episode.append(stamped)
                if isinstance(event, ev.Crash):
                    self.fidelity.crash = Raised.of(event)
                    break
        self._is_last = True
        if episode:
            yield episode

    def before_event(self, step: int, event: ev.Event) -> None:
        """Raises `Halt` unless the event is the next one in the recording."""
        self._step = step
        if isinstance(event, ev.Note | ev.Start):
            return
        if self._is_redacted and self._expected and isinstance(event, ev.Schedule | ev.Output):
            event = with_fields_of(self._expected[0].event, event)
        if not self._expected:
            if not (self._is_last and isinstance(event, ev.Crash) and not self._ended):
                self._mismatch(event)
        elif difference(self._expected[0].event, event) is None:
            self._expected.popleft()
        else:
            self._mismatch(event)

    def _mismatch(self, event: ev.Event | None) -> NoReturn:
        """The replay wants, or did, something else than what comes next in the recording."""
        upcoming = self._expected[0] if self._expected else None
        recorded = upcoming.event if upcoming else None
        if recorded is None and self._is_last and not isinstance(event, ev.Crash):
            raise Halt  # the process was stopped in the middle of this step
        if isinstance(recorded, ev.Crash) and not isinstance(event, ev.Crash) and self._came_from_outside():
            self._stop_outside("the executor or a worker")
        change = difference(recorded, event)
        assert change is not None
        self._diverge(change)

    def _diverge(self, change: Change) -> NoReturn:
        step = max(self._expected[0].step if self._expected else 0, self._step, 1)
        self.fidelity.divergence = Divergence(step, change)
        raise Halt

    def _came_from_outside(self) -> bool:
        crash = self.fidelity.crash
        assert crash is not None
        is_innermost = any((it.file, it.line) == (crash.file, crash.line) for it in crash.traceback[-1:])
        return self._executor_failed or is_worker(crash.file or "") or not is_innermost

    def _stop_outside(self, where: str) -> NoReturn:
        crash = self.fidelity.crash
        place = f" ({crash.traceback[-1].file}, {crash.traceback[-1].function})" if crash and crash.traceback else ""
        what = f"The recorded {crash.type}" if crash else "An exception"
        self.fidelity.outside = f"{what} came from {where}{place}, and no part that was replayed raises it."
        raise Halt

    def _next_model_output(self) -> ev.ModelOutput | None:
        return next((it.event for it in self._expected if isinstance(it.event, ev.ModelOutput)), None)

    def batch_is_ready(self) -> bool:
        return any(isinstance(it.event, ev.ModelOutput | ev.Crash) for it in self._expected)

    def worker_fails_now(self) -> bool:
        return bool(self._expected) and isinstance(self._expected[0].event, ev.Crash)

    def sample(self, batch: int, rows: list[Sampling], allowed: Allowed) -> list[list[int]]:
        """A token that vLLM threw away, or that never came back, was not recorded. Any will do for it."""
        sampled = self._events.sampled(batch)
        return [sampled.get(request_id, [])[: len(drafts) + 1] or [0] for request_id, _, drafts in rows]

    def inherited_tokens(self, batch: int) -> dict[str, list[int]]:
        return self._events.sampled(batch)

    def propose(self, batch: int, positions: dict[str, int]) -> list[list[int]]:
        drafts = self._events.drafts(batch)
        return [drafts.get(request_id, []) for request_id in positions]

    def arrivals(self, moment: Moment) -> list[ev.Action]:
        due: list[ev.Action] = []
        for number, (_, _, event) in enumerate(self._expected):
            if isinstance(event, ev.ModelOutput) or (number and moment != "wait"):
                break
            if isinstance(event, ev.Submit | ev.Abort) and id(event) not in self._handed_over:
                # The engine empties its abort queue only after the wait, so that is filled in advance.
                next_up = number == 0 and event.via in (ev.DIRECT, ev.QUEUE if moment == "poll" else None)
                if next_up or (moment == "wait" and event.via == ev.ABORTS):
                    self._handed_over.add(id(event))
                    due.append(event)
        return due

    def model_output(self, batch: int, allowed: Allowed, produced: ev.ModelOutput | None) -> ev.ModelOutput:
        recorded = self._next_model_output() or self._mismatch(ev.ModelOutput(batch, [], [], [], [], {}))
        if produced is not None and (change := worker_difference(recorded, produced, ordered=self._had_worker)):
            self._diverge(change)
        return recorded

    def drafts(self, produced: ev.Drafts | None) -> ev.Drafts | None:
        upcoming = self._expected[0].event if self._expected else None
        return upcoming if isinstance(upcoming, ev.Drafts) else None

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> ev.Fields:
        if name == ev.BLOCK_HASHES:
            first, count = args
            known = self._hashes.get(request_id, {})
            return {"value": [known[it] for it in takewhile(known.__contains__, range(first, first + count))]}
        upcoming = self._expected[0].event if self._expected else None
        if not isinstance(upcoming, ev.Answer) or (upcoming.name, upcoming.request_id) != (name, request_id):
            self._mismatch(ev.Answer(name, request_id, {}))
        if "raised" in upcoming.fields and name != ev.GRAMMAR_READY:
            self._stop_outside(f"the {name.partition('.')[0]}")
        return upcoming.fields
