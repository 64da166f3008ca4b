"""A recording, rearranged by request and by cause, so that other code can be led through the same run."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_trace.replayer.drivers.model import TokenScript
from vllm_trace.replayer.drivers.simulated import Completion
from vllm_trace.replayer.grammars import Grammar, state_of
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.replayer.state.transfers import Direction, Transfer, failures
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import LifeKey

Question = tuple[str, LifeKey | None, str]
"""An answer's name, the request that it is about, and what a grammar was asked in which state."""

_REPORTS = {"load": "finished_recving", "save": "finished_sending"}


@dataclass(frozen=True)
class PlannedInput:
    """One input, with the point at which it came and how it found its request."""

    order: int
    event: int
    """Cues that came in one event, such as an abort of several ids, share this."""
    turn: int
    in_step: bool
    input: ev.Action | Completion
    request_id: str | None = None
    meets: RequestProgress | None = None
    started: bool = False
    """For a completion: the engine had started the transfer. A connector may also report what it wasn't asked."""
    withheld: bool = False
    """For a completion: the connector took it out of the workers' report before the scheduler saw it."""
    progress: dict[LifeKey, int] = field(default_factory=dict)
    """For a utility call, which meets all requests: how many tokens each open one had got."""


@dataclass
class Plan:
    turn_via: str = ev.LOOP
    ready: list[bool] = field(default_factory=list)
    """For each turn, whether a batch landed in it that the engine didn't have to wait for."""
    inputs: list[PlannedInput] = field(default_factory=list)
    token_scripts: dict[LifeKey, TokenScript] = field(default_factory=lambda: defaultdict(TokenScript))
    answers: dict[Question, list[ev.Fields]] = field(default_factory=lambda: defaultdict(list))
    grammars: dict[LifeKey, Grammar] = field(default_factory=dict)
    failed_blocks: dict[int, ev.Fields] = field(default_factory=dict)
    """By batch, the workers' reports of failed loads. They name blocks, so they fit only the recorded run."""


def question(state: RunState, name: str, request_id: str | None, args: list[Any]) -> Question:
    track = state.batches.tracks.get(request_id or "")
    if track is None:
        return name, None, ""
    # A grammar's verdict depends on what it has accepted so far, and on nothing else.
    return name, track.life.key, repr((state_of(track.in_grammar), args)) if name.startswith("grammar.") else ""


class Planner(Observer):
    """Follows an exact replay, which knows what a trace doesn't hold: the state that each input met."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self.plan = Plan()
        self._event: ev.Event = ev.End()
        self._events = self._first_reported = 0
        self._progress: RequestProgress | None = None

    def on_event(self, event: ev.Event) -> None:
        plan = self.plan
        self._event, self._events = event, self._events + 1
        match event:
            case ev.Turn():
                plan.turn_via = event.via
                plan.ready.append(False)
            case ev.Call() if event.name not in (calls.POST_STEP, calls.IDLE_CALLBACKS):
                self._add(event, None, None)
                plan.inputs[-1].progress.update({life.key: life.delivered for life in self.state.lives.open.values()})
            case ev.Answer():
                self._answered(event)
            case ev.Drafts():
                for request_id, drafts in zip(event.req_ids, event.draft_token_ids, strict=False):
                    track = self.state.batches.tracks.get(request_id)
                    if max(drafts, default=-1) >= 0 and track is not None and track.context is not None:
                        plan.token_scripts[track.life.key].drafts[track.context.place(len(track.context.tokens))] = (
                            drafts
                        )

    def _answered(self, event: ev.Answer) -> None:
        plan, edits = self.plan, event.fields.get("edits", {})
        asked = question(self.state, event.name, event.request_id, event.fields.get("args", []))
        plan.answers[asked].append(event.fields)
        if event.name.startswith("grammar.") and (track := self.state.batches.tracks.get(event.request_id or "")):
            plan.grammars.setdefault(track.life.key, Grammar()).learn(event, track.in_grammar)
        for planned in plan.inputs[self._first_reported :] if event.name == ev.CONNECTOR_OUTPUT else ():
            if isinstance(report := planned.input, Completion):
                kept = edits.get(_REPORTS[report.direction], [report.request_id])
                plan.inputs[planned.order] = replace(planned, withheld=report.request_id not in kept)

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        self._progress = progress
        if isinstance(self._event, ev.Submit):
            if not self._event.fields.get(ev.INHERITED_IDLE):  # its next update will start it over
                self._add(self._event, request_id, progress)
        elif isinstance(self._event, ev.Abort):
            self._add(self._event._replace(req_ids=[request_id]), request_id, progress)

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        if isinstance(self._event, ev.ModelOutput):
            completion = Completion(direction, request_id, failed=bool(transfer and transfer.invalid))
            self._add(completion, request_id, self._progress, started=transfer is not None)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        self._first_reported = len(self.plan.inputs)
        if batch.was_early:
            self.plan.ready[-1] = True
        if any(failures(event)):
            self.plan.failed_blocks[batch.step] = event.fields["kv_connector_output"]
        for row in batch.rows.values():
            script = self.plan.token_scripts[row.track.life.key]
            for position, token in enumerate(row.sampled, row.position):
                script.tokens[row.context.place(position)] = token
            if row.sampled and row.drafts:
                script.accepted[row.context.place(row.position)] = len(row.sampled) - 1

    def _add(
        self,
        what: ev.Action | Completion,
        request_id: str | None,
        meets: RequestProgress | None,
        started: bool = False,
    ) -> None:
        in_step = not ev.is_entry(self._event)
        self.plan.inputs.append(
            PlannedInput(
                len(self.plan.inputs),
                self._events,
                self.state.turns - in_step,
                in_step,
                what,
                request_id,
                meets,
                started,
            )
        )
