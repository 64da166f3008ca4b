"""Tell what led to a failure: the actions, batches and transfers of a few requests, and the fields that changed."""

import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_trace.engine.interface import GARBLED
from vllm_trace.replayer.failure import Failure, Finding
from vllm_trace.replayer.results import Change, HistoryLine
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import FINISHED, Observer, RequestProgress, RunState
from vllm_trace.replayer.state.transfers import Direction, Transfer
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, max_tokens_of
from vllm_trace.traces.scenario.connectors import id_on

_ROUTINE_LINES, _NOTABLE_LINES, _LATER_LINES = 4, 8, 3
_ROUTINE = ("schedule", "output")
_NOT_HELD: dict[str, Any] = {"status": "not held", "block_ids": []}


def changed_fields(request_id: str, before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    """A request that comes or goes would change in every field, so for it only two are told."""
    before, after = before or _NOT_HELD, after or _NOT_HELD
    names = [name for name in before if name in after and before[name] != after[name]]
    return [Change(request_id, name, before[name], after[name]) for name in names]


def _blocks(ids: Sequence[int]) -> str:
    return str(list(ids)) if len(ids) <= 8 else f"[{ids[0]}, {ids[1]}, ... {ids[-1]}] ({len(ids)})"


class History(NamedTuple):
    lines: tuple[HistoryLine, ...]
    changes: tuple[Change, ...]
    """What the first bad step did to the requests, the latest change first."""
    worker_view: dict[str, dict[str, Any]]


class HistoryObserver(Observer):
    """Runs in a second pass, when it is known which requests to watch and where things first go wrong."""

    def __init__(self, state: RunState, watched: Sequence[str], first_bad: Failure) -> None:
        super().__init__(state)
        self._watched, self._first_bad = watched, first_bad
        self.engine = first_bad.engine
        self.failing = self
        """Of several engines, the observer of the one that fails. The others' lines are told among its own."""
        self._routine: deque[tuple[int, HistoryLine]] = deque(maxlen=_ROUTINE_LINES)
        self._notable: deque[tuple[int, HistoryLine]] = deque(maxlen=_NOTABLE_LINES * (2 if self.engine else 1))
        self._later: deque[HistoryLine] = deque(maxlen=_LATER_LINES)
        self._last = self._told = self._turns_at_rest = 0
        self._saved: dict[int, str] = {}
        """Where and when each page of a connector's host memory was copied from."""
        self._details: dict[str, dict[str, Any]] = {request_id: {} for request_id in watched}
        self._changes: dict[tuple[str | None, str], Change] = {}
        self._event: ev.Event = ev.End()
        self._over = self._crashed = False
        self.worker_view: dict[str, dict[str, Any]] = {}

    def history(self) -> History:
        lines = [line for _, line in sorted([*self._routine, *self._notable], key=lambda it: it[0])]
        if isinstance(first := self._first_bad, Finding):
            lines.append(HistoryLine(first.step, first.kind, first.message, bad=True))
        if self._crashed:  # what came after the first finding matters only as the way to a crash
            lines += self._later
        changes = tuple(it for it in self._changes.values() if it.before != it.after)
        return History(tuple(lines), changes, self.worker_view)

    def _tell(self, source: str, text: str, step: int | None = None) -> None:
        step = self.state.step if step is None else step
        if self.failing is not self:
            self.failing._tell(
                source, f"({self.engine}, step {step}) {text}", max(self.failing.state.step, self.failing._last, 1)
            )
            return
        line, self._last = HistoryLine(step, source, text), step
        self._told += 1
        if not self._over:
            (self._routine if source in _ROUTINE else self._notable).append((self._told, line))
        elif source not in _ROUTINE:
            self._later.append(line)

    def _look(self) -> None:
        if self._over:
            return
        self._look_at_the_worker()
        for request_id, before in self._details.items():
            after = self._details[request_id] = self.state.probe.details(request_id)
            if before and not after and before["status"].startswith(FINISHED):
                self._tell("scheduler", f"drops {request_id!r} and frees its blocks {_blocks(before['block_ids'])}")
            latest = {(it.request, it.field): it for it in changed_fields(request_id, before, after)}
            for key in latest.keys() & self._changes.keys():
                latest[key] = Change(*key, self._changes.pop(key).before, latest[key].after)
            self._changes = {**latest, **self._changes}

    def _look_at_the_worker(self) -> None:
        views = {request_id: self.state.probe.worker_view(request_id) for request_id in self._watched}
        self.worker_view = {request_id: view for request_id, view in views.items() if view}

    def on_event(self, event: ev.Event) -> None:
        self._event = event
        self._over |= self.state.step > self._first_bad.step
        if isinstance(event, ev.Crash) and not self.state.probe.worker_lives:
            self._look_at_the_worker()
        if not isinstance(event, ev.Answer | ev.Output | ev.Schedule):
            self._look()
        if isinstance(event, ev.Turn) and self.state.step < self._first_bad.step:
            self._changes = {}
        if isinstance(event, ev.Call) and event.name not in calls.CHORES:
            arguments = ", ".join(map(repr, event.fields.get("args", ())))
            self._tell("frontend", f"call {event.name}({arguments})", self.state.step + 1)
        elif isinstance(event, ev.Note) and event.name == ev.START_DP_WAVE:
            self._tell("ranks", "the coordinator's START_DP_WAVE arrives", self.state.step + 1)
        elif isinstance(event, ev.Note) and event.name == ev.ENGINES_RUNNING:
            self._tell("ranks", f"the ranks agree that the wave {'goes on' if event.fields['value'] else 'is over'}")

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        event = self._event
        if request_id not in self._watched or not isinstance(event, ev.Submit | ev.Abort):
            return
        text = f"{what} {request_id!r}"
        if isinstance(event, ev.Submit) and what != "close":
            text += " again" * (what == "submit" and progress is not None)
            length = len(event.prompt_token_ids or ())
            text += " (from before the checkpoint)" * (ev.INHERITED in event.fields)
            text += f": {length} prompt token{'s' * (length != 1)}, max_tokens {max_tokens_of(event)}"
        if progress is not None and what != "submit":
            text += f" ({progress})"
        self._tell("frontend", text + ", while the model runs" * event.in_step, step)

    def on_schedule(self, batch: Batch) -> None:
        parts = []
        for request_id in self._watched or list(batch.rows)[:3]:
            if request_id in batch.event.preempted_req_ids:
                self._tell("scheduler", f"preempts {request_id!r}")
            if row := batch.rows.get(request_id):
                part = f"{request_id!r} {row.count} token{'s' * (row.count != 1)} from position {row.start}"
                blocks = [block for table in row.new_blocks or () for block in table]
                part += f", {len(row.drafts)} drafted" * bool(row.drafts)
                parts.append(part + f", {'new ' * (not row.fresh)}blocks {_blocks(blocks)}" * bool(blocks))
        if parts:
            self._tell("schedule", f"batch {batch.step}: {'; '.join(parts)}")
        self._look()

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        for request_id in self._watched:
            if (row := batch.rows.get(request_id)) and row.sampled:
                earlier = "the earlier " * (row.track is not self.state.batches.tracks[request_id])
                self._tell("output", f"batch {batch.step} returns {row.sampled} for {earlier}{request_id!r}")

    def on_transfer_start(self, transfer: Transfer) -> None:
        request_id, blocks = transfer.life.request_id, _blocks(sorted(transfer.blocks))
        if request_id not in self._watched:
            return
        if transfer.direction == "load":
            text = f"starts to load {len(transfer.span)} tokens of {request_id!r} into blocks {blocks}"
            self._tell("connector", text, transfer.step)
        else:
            in_step = self.state.turns > self._turns_at_rest
            text = f"asks to keep the blocks {blocks} of {request_id!r} until it has saved them"
            self._tell("connector", text, transfer.step - in_step)

    def on_copy(self, source: int, target: int) -> None:
        if target < 0:
            own = f"block {source} at step {self.state.step}"
            self._saved[target] = own if source >= 0 else self._saved.get(source, "a page that held nothing")
        for request_id in (it for it in self._watched if target in self.state.probe.blocks_of(it)):
            origin = f"was saved from {self._saved[source]}" if source in self._saved else "nothing was saved to"
            self._tell("connector", f"fills block {target} of {request_id!r} from a host page that {origin}")

    def on_copy_from(self, peer: "HistoryObserver", source: int, target: int) -> None:
        for request_id in (it for it in self._watched if target in self.state.probe.blocks_of(it)):
            probe = peer.state.probe
            holder = next((repr(it) for it in probe.held if source in probe.blocks_of(it)), "no request")
            origin = f"the {peer.engine}'s block {source}, which {holder} holds"
            origin = f"parts of a block of the {peer.engine}'s" if source == GARBLED else origin
            self._tell("connector", f"fills block {target} of {request_id!r} from {origin}")

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        for error in event.fields.get("errors", ()) if event.name == ev.COPIED else ():
            self._tell("connector", f"meets {error}")

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        if request_id in self._watched:
            field = "finished_recving" if direction == "load" else "finished_sending"
            held = self.state.probe.state(request_id)
            status = held.status if held else "unknown to the scheduler"
            self._tell("connector", f"reports the {direction} of {request_id!r} ({field}), which is {status}")

    def on_rest(self, *, crashed: bool) -> None:
        self._look()
        self._turns_at_rest, self._crashed = self.state.turns, crashed
        self._over |= any(it.rule == getattr(self._first_bad, "rule", None) for it in self.state.findings)


def histories(
    states: Sequence[RunState], names: Sequence[str], watched: Sequence[str], first_bad: Failure
) -> dict[RunState, HistoryObserver]:
    """For one engine, or for several with these names. That of the engine which fails comes first."""
    if len(states) == 1:
        return {states[0]: HistoryObserver(states[0], watched, first_bad)}
    observers: dict[RunState, HistoryObserver] = {}
    for name, state in sorted(zip(names, states, strict=True), key=lambda it: it[0] != first_bad.engine):
        until = replace(first_bad, engine=name, step=sys.maxsize) if observers else first_bad
        observers[state] = HistoryObserver(state, [id_on(name, it) for it in watched], until)
        observers[state].failing = next(iter(observers.values()))
    return observers
