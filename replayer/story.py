"""Tell what led to a failure: the actions, batches and transfers of a few requests, and the fields that changed."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from vllm_trace.replayer.batches import Batch
from vllm_trace.replayer.books import FINISHED, Books, Observer, Situation
from vllm_trace.replayer.results import Change, Finding, Happening
from vllm_trace.replayer.transfers import Direction, Transfer
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.lives import max_tokens_of

_BATCH_LINES, _OTHER_LINES = 5, 9
_UNKNOWN: dict[str, Any] = {"status": "not held", "block_ids": []}
_ROUTINE = ("schedule", "output")


def changed_fields(request_id: str, before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    if before and after:
        names = [name for name in before if name in after and before[name] != after[name]]
    else:  # a request that comes or goes changes in every field
        names = list(_UNKNOWN) if before or after else []
        before, after = before or _UNKNOWN, after or _UNKNOWN
    return [Change(request_id, name, before.get(name), after.get(name)) for name in names]


class Story(Observer):
    """Runs in a second pass, when it is known which requests to watch and which finding comes first."""

    def __init__(self, books: Books, watched: Sequence[str], first: Finding | None) -> None:
        super().__init__(books)
        self._watched, self._first = watched, first
        self._routine: deque[tuple[int, Happening]] = deque(maxlen=_BATCH_LINES)
        self._notable: deque[tuple[int, Happening]] = deque(maxlen=_OTHER_LINES)
        self._told = 0
        self._details = {request_id: books.probe.details(request_id) for request_id in watched}
        self._event: ev.Event = ev.End()
        self._over = self._crashed = False
        self._turns_at_rest = 0
        self._after: deque[Happening] = deque(maxlen=3)
        self.changes: list[Change] = []

    def history(self) -> tuple[Happening, ...]:
        lines = sorted([*self._routine, *self._notable], key=lambda it: it[0])
        # What came after the first finding matters only as the way to a crash.
        return (*(happening for _, happening in lines), *(self._after if self._crashed else ()))

    def _tell(self, source: str, text: str, step: int | None = None, bad: bool = False) -> None:
        happening = Happening(self.books.step if step is None else step, source, text, bad)
        self._told += 1
        if not self._over:
            (self._routine if source in _ROUTINE else self._notable).append((self._told, happening))
        elif source not in _ROUTINE:
            self._after.append(happening)

    def _look(self) -> None:
        """Keeps the last change before the failure, and tells of requests that the scheduler lets go."""
        if self._over:
            return
        changes = []
        for request_id, before in self._details.items():
            after = self._details[request_id] = self.books.probe.details(request_id)
            changes += changed_fields(request_id, before, after)
            if before and not after and before["status"].startswith(FINISHED):
                self._tell("scheduler", f"drops {request_id!r} and frees its blocks {before['block_ids']}")
        if changes:
            self.changes = changes

    def seen(self, event: ev.Event) -> None:
        self._event = event
        if not isinstance(event, ev.Answer | ev.Output | ev.Schedule):
            self._look()
        if isinstance(event, ev.Call) and event.name not in calls.CHORES:
            arguments = ", ".join(map(repr, event.fields.get("args", ())))
            self._tell("frontend", f"call {event.name}({arguments})", self.books.step + 1)

    def met(self, what: str, request_id: str, situation: Situation | None, step: int) -> None:
        event = self._event
        if request_id not in self._watched or not isinstance(event, ev.Submit | ev.Abort):
            return
        text = f"{what} {request_id!r}"
        if isinstance(event, ev.Submit) and what != "close":
            text += " again" * (what == "submit" and situation is not None)
            text += f": {len(event.prompt_token_ids or ())} prompt tokens, max_tokens {max_tokens_of(event)}"
        if situation is not None and what != "submit":
            text += f" ({situation})"
        self._tell("frontend", text + " while the model runs" * event.in_step, step)

    def scheduled(self, batch: Batch) -> None:
        parts = []
        for request_id in self._watched or list(batch.rows)[:3]:
            if request_id in batch.event.preempted_req_ids:
                parts.append(f"{request_id!r} is preempted")
            if row := batch.rows.get(request_id):
                drafts = f", {len(row.drafts)} of them drafts" if row.drafts else ""
                blocks = [block for table in row.new_blocks or () for block in table]
                new = f", {'' if row.fresh else 'new '}blocks {blocks}" if blocks else ""
                parts.append(f"{request_id!r} {row.count} tokens from position {row.start}{drafts}{new}")
        if parts:
            self._tell("schedule", f"batch {batch.step}: {'; '.join(parts)}")
        self._look()

    def landing(self, batch: Batch, event: ev.ModelOutput) -> None:
        for request_id in self._watched:
            if (row := batch.rows.get(request_id)) and row.sampled:
                earlier = "the earlier " * (row.track is not self.books.batches.tracks[request_id])
                self._tell("output", f"batch {batch.step} returns {row.sampled} for {earlier}{request_id!r}")

    def transfer_started(self, transfer: Transfer) -> None:
        request_id = transfer.life.request_id
        if request_id in self._watched:
            blocks = sorted(transfer.blocks)
            text = f"starts to load {len(transfer.span)} tokens of {request_id!r} into blocks {blocks}"
            if transfer.direction == "save":
                text = f"asks to keep the blocks {blocks} of {request_id!r} until it has saved them"
            in_output = transfer.direction == "save" and self.books.turns > self._turns_at_rest
            self._tell("connector", text, transfer.step - in_output)

    def transfer_reported(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        if request_id in self._watched:
            field = "finished_recving" if direction == "load" else "finished_sending"
            held = self.books.probe.state(request_id)
            status = held.status if held else "unknown to the scheduler"
            self._tell("connector", f"reports the {direction} of {request_id!r} ({field}), which is {status}")

    def settled(self, *, crashed: bool) -> None:
        self._look()
        self._turns_at_rest = self.books.turns
        if self._first is not None and not self._over and self._first in self.books.findings:
            self._tell(self._first.kind, self._first.message, self._first.step, bad=True)
            self._over = True
        self._crashed = crashed
