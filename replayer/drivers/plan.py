"""Rearrange a recording by request and by cause during its exact replay, so that other code can be led through it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vllm_trace.engine.interface import Setup
from vllm_trace.replayer.drivers.model import TokenScript
from vllm_trace.replayer.features import feature_of
from vllm_trace.replayer.features.base import Question
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.replayer.state.transfers import Completion, Direction, Transfer, failures
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import LifeKey

_REPORTS = {"load": "finished_recving", "save": "finished_sending"}


class _Planned(msgspec.Struct, tag=True):
    """One recorded input, with the point at which it came and how it found its request."""

    order: int
    event: int
    """Inputs that came in one event, such as an abort of several ids, share this."""
    turn: int
    in_step: bool
    request_id: str | None
    found: RequestProgress | None


class PlannedSubmit(_Planned):
    action: ev.Submit


class PlannedAbort(_Planned):
    action: ev.Abort


class PlannedCall(_Planned):
    action: ev.Call
    delivered: dict[LifeKey, int]
    """How many tokens each open request had got by then."""


class PlannedReport(_Planned):
    report: Completion
    started: bool
    """The engine had started the transfer. A connector may also report one that it was never asked for."""
    withheld: bool = False
    """The connector took it out of the workers' report before the scheduler saw it."""


PlannedInput = PlannedSubmit | PlannedAbort | PlannedCall | PlannedReport


@dataclass
class Plan:
    turn_via: str = ev.LOOP
    ready: list[bool] = field(default_factory=list)
    """For each turn, whether a batch landed in it that the engine didn't have to wait for."""
    inputs: list[PlannedInput] = field(default_factory=list)
    token_scripts: dict[LifeKey, TokenScript] = field(default_factory=lambda: defaultdict(TokenScript))
    answers: dict[Question, list[ev.Fields]] = field(default_factory=lambda: defaultdict(list))
    failed_blocks: dict[int, ev.Fields] = field(default_factory=dict)
    """By batch, the workers' reports of failed loads. They name blocks, so they fit only the recorded run."""
    turns_with_copies: set[int] = field(default_factory=set)
    """Those in which the workers told an offloading connector that copies had landed."""
    setup: Setup | None = None
    """The engine's config, for a release that can't take the recorded one as it is."""
    why_no_setup: str = ""


def question(state: RunState, name: str, request_id: str | None, args: list[Any]) -> Question:
    life = state.lives.latest.get(request_id or "")
    if life is None:
        return Question(name)
    return Question(name, life.key, feature_of(name).context(name, args, life.request_id, state))


class Planner(Observer):
    """Follows an exact replay, which shows what a trace doesn't hold: how far each input's request had got."""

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
                delivered = {life.key: life.delivered for life in self.state.lives.open.values()}
                self._add(PlannedCall, None, None, event, delivered)
            case ev.Answer():
                self._answered(event)
            case ev.Drafts():
                for request_id, drafts in zip(event.req_ids, event.draft_token_ids, strict=False):
                    track = self.state.batches.tracks.get(request_id)
                    if max(drafts, default=-1) >= 0 and track is not None and track.context is not None:
                        place = track.context.place(len(track.context.tokens))
                        plan.token_scripts[track.life.key].drafts[place] = drafts

    def _answered(self, event: ev.Answer) -> None:
        plan, edits = self.plan, event.fields.get("edits", {})
        asked = question(self.state, event.name, event.request_id, event.fields.get("args", []))
        plan.answers[asked].append(event.fields)
        for it in plan.inputs[self._first_reported :] if event.name == ev.CONNECTOR_OUTPUT else ():
            if isinstance(it, PlannedReport):
                it.withheld = it.request_id not in edits.get(_REPORTS[it.report.direction], [it.request_id])

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        self._progress = progress
        if isinstance(self._event, ev.Submit):
            if not self._event.fields.get(ev.INHERITED_IDLE):  # its next update will start it over
                self._add(PlannedSubmit, request_id, progress, self._event)
        elif isinstance(self._event, ev.Abort):
            self._add(PlannedAbort, request_id, progress, self._event._replace(req_ids=[request_id]))

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        if isinstance(self._event, ev.ModelOutput):
            completion = Completion(direction, request_id, failed=bool(transfer and transfer.invalid))
            self._add(PlannedReport, request_id, self._progress, completion, transfer is not None)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        self._first_reported = len(self.plan.inputs)
        if batch.was_early:
            self.plan.ready[-1] = True
        if "kv_connector_worker_meta" in event.fields.get("kv_connector_output", ()):
            self.plan.turns_with_copies.add(len(self.plan.ready) - 1)
        if any(failures(event)):
            self.plan.failed_blocks[batch.step] = event.fields["kv_connector_output"]
        for row in batch.rows.values():
            script = self.plan.token_scripts[row.track.life.key]
            for position, token in enumerate(row.sampled, row.position):
                script.tokens[row.context.place(position)] = token
            if row.sampled and row.drafts:
                script.accepted[row.context.place(row.position)] = len(row.sampled) - 1

    def _add(self, kind: type[PlannedInput], *values: Any) -> None:
        in_step, inputs = not ev.is_entry(self._event), self.plan.inputs
        inputs.append(kind(len(inputs), self._events, self.state.turns - in_step, in_step, *values))
