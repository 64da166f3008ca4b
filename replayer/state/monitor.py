"""Update a run's state with each event of the tap, and call the observers' hooks."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from vllm_trace.engine.interface import ModelInput
from vllm_trace.replayer.state.batches import Batch, Track
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import failures, reports
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.raised import Raised


class _AllObservers(Observer):
    """Passes each hook's call on to those observers that override the hook, in their order."""

    def __init__(self, state: RunState, observers: Sequence[Observer]) -> None:
        super().__init__(state)
        by_name: defaultdict[str, list[Callable[..., None]]] = defaultdict(list)
        for observer in observers:
            kind: type = type(observer)
            for name in _overridden(kind):
                by_name[name].append(getattr(observer, name))
        for name, hooks in by_name.items():
            setattr(self, name, hooks[0] if len(hooks) == 1 else functools.partial(_call_each, hooks))


@functools.cache
def _overridden(kind: type) -> list[str]:
    return [name for name, it in vars(Observer).items() if name.startswith("on_") and getattr(kind, name) is not it]


def _call_each(hooks: list[Callable[..., None]], *args: Any, **kwargs: Any) -> None:
    if kwargs:
        for hook in hooks:
            hook(*args, **kwargs)
    else:  # much the quicker call
        for hook in hooks:
            hook(*args)


class Monitor:
    def __init__(self, state: RunState, observers: Sequence[Observer]) -> None:
        self._state, self.observers = state, _AllObservers(state, observers)
        self._by_type = {type(it): it for it in observers}
        self._landed: Batch | None = None
        self._ending: list[Track] = []
        self._called = self._before_schedule = self._has_launched = False
        self._has_cache = "kv_cache" not in state.probe.asleep
        self.raised: Raised | None = None
        self.rests = 0
        """How often the engine has come to rest."""
        state.probe.on_blocks_freed(self.observers.on_blocks_freed)

    def on_event(self, step: int, event: ev.Event) -> None:
        state = self._state
        state.step = step
        if not isinstance(event, ev.Answer):
            self._before_schedule = ev.is_entry(event)
        self.observers.on_event(event)
        match event:
            case ev.Turn():
                self._has_launched = False
                state.turns += 1
                state.quiet_turns += 1
            case ev.Schedule():
                self._schedule(event)
            case ev.ModelOutput():
                self._model_output(event)
            case ev.Output():
                self._output(event)
            case ev.Submit():
                self._submit(event)
            case ev.Abort():
                for request_id in dict.fromkeys(event.req_ids):
                    self._input("abort", request_id, event)
                    self._end(request_id)
            case ev.Call() if event.name != calls.POST_STEP:
                self._called, state.quiet_turns = True, 0
                if event.name in calls.SCHEDULING_CALLS:
                    state.unanswered.append(event)
            case ev.Reply():
                if answered := next((it for it in state.unanswered if it.name == event.name), None):
                    state.unanswered.remove(answered)
                had_cache, self._has_cache = self._has_cache, "kv_cache" not in state.probe.asleep
                if had_cache and not self._has_cache:
                    self.observers.on_cache_discarded()
            case ev.Answer():
                self._answer(event)
            case ev.Rewrite():
                state.batches.rewrite(event)
            case ev.Crash():
                self.raised = Raised.of(event)
                state.unanswered.clear()

    def inherit(self, events: Sequence[ev.Stamped]) -> None:
        """Take in the requests and batches of an engine restored from a checkpoint. What came before is not judged."""
        state, told = self._state, [it.event for it in events if not isinstance(it.event, ev.Schedule)]
        for event in told:
            self.on_event(state.step, event)
        state.inherited = set(state.batches.tracks)
        state.batches.inherit(state.step, [(it.step, it.event) for it in events if isinstance(it.event, ev.Schedule)])

    @property
    def step_in_hand(self) -> int:
        """Until a turn has made its SchedulerOutput, it works on the next step."""
        return self._state.step + self._before_schedule

    def at_rest(self) -> None:
        state = self._state
        self.rests += 1
        if self._called:
            # An engine without a busy loop aborts requests on a pause and tells nobody.
            for request_id in list(state.lives.open):
                request = state.probe.state(request_id)
                if request is None or request.finished:
                    self._end(request_id)
        self.observers.on_rest(crashed=self.raised is not None)
        self._landed, self._called = None, False
        done, self._ending = self._ending, []
        for track in done:
            if state.batches.rows_in_flight(track):
                self._ending.append(track)
                continue
            self.observers.on_retire(track.life)
            track.life.forget_tokens()
            track.context, track.in_grammar = None, []

    def copy_from(self, peer: "Monitor", source: int, target: int) -> None:
        for kind, observer in self._by_type.items():
            if kind in peer._by_type:
                observer.on_copy_from(peer._by_type[kind], source, target)

    def on_model_input(self, step: int, given: ModelInput) -> None:
        batch = self._state.batches.in_flight[step]
        batch.given = given
        self.observers.on_model_input(batch)

    def _input(self, what: str, request_id: str, event: ev.Event) -> None:
        self._state.quiet_turns = 0
        progress, step = self._state.progress_of(request_id), ev.step_of(event, self._state.step)
        self.observers.on_input(what, request_id, progress, step)

    def _end(self, request_id: str) -> None:
        if self._state.lives.end(request_id, "abort"):
            self._ending.append(self._state.batches.tracks[request_id])

    def _submit(self, event: ev.Submit) -> None:
        tracks = self._state.batches.tracks
        what, life = self._state.lives.submit(event)
        self._input(what, event.request_id, event)
        if what == "submit":
            tracks[event.request_id] = Track(life)
        if life.ended:
            self._ending.append(tracks[event.request_id])

    def _schedule(self, event: ev.Schedule) -> None:
        batch = self._state.batches.schedule(self._state.step, event)
        self._state.tokens_scheduled += sum(event.num_scheduled_tokens)
        if event.req_ids:
            self._state.quiet_turns, self._has_launched = 0, True
            self._state.transfers.note_a_forward_pass()
        self.observers.on_schedule(batch)

    def _model_output(self, event: ev.ModelOutput) -> None:
        has_room = len(self._state.batches.in_flight) < self._state.limits.most_in_flight
        self._landed = self._state.batches.land(event)
        self._landed.was_early = has_room and self._has_launched
        self._state.transfers.note_failures(*failures(event))
        self.observers.on_model_output(self._landed, event)
        for direction, request_id in reports(event.finished_recving, event.finished_sending):
            self._input(direction, request_id, event)
            transfer = self._state.transfers.pending.pop((direction, request_id), None)
            self.observers.on_transfer_report(direction, request_id, transfer)

    def _output(self, event: ev.Output) -> None:
        deliveries = self._state.lives.output(self._without_routine(event))
        if event.req_ids:
            self._state.quiet_turns = 0
        for delivery in deliveries:
            if delivery.finish_reason and delivery.life.ended:
                self._ending.append(self._state.batches.tracks[delivery.life.request_id])
        self.observers.on_delivery(deliveries, self._landed)

    def _without_routine(self, event: ev.Output) -> ev.Output:
        """Count the deliveries that can break no rule, which are nearly all, and return the others.

        Such a delivery gives a request that goes on the one token that was sampled for it, as its next, within limits.
        """
        rows = self._landed.rows if self._landed else {}
        others = ev.Output([], [], [], event.fields)
        for request_id, tokens, reason in zip(event.req_ids, event.token_ids, event.finish_reasons, strict=False):
            row = rows.get(request_id)
            if row is not None and reason is None and tokens == row.sampled and not row.drafts:
                context, position = row.context, row.start + row.count
                life = context.life
                if (
                    position + 1 < context.limit
                    and position - context.base == life.delivered
                    and life.turn == context.turn
                    and life.finish_reason is None
                    and not (life.idle or life.updates)  # the refusal of an update may come first
                    and len(tokens) == 1
                    and tokens[0] not in life.stop_tokens
                    and not life.may_repeat
                ):
                    life.output += tokens
                    life.delivered += 1
                    continue
            others.req_ids.append(request_id)
            others.token_ids.append(tokens)
            others.finish_reasons.append(reason)
        return others

    def _answer(self, event: ev.Answer) -> None:
        state = self._state
        life, edits = state.lives.latest.get(event.request_id or ""), event.fields.get("edits", {})
        self.observers.on_answer(event, life)
        if event.name == ev.COPIED:
            # What the CPU tier held at a checkpoint is not known, nor is what an engine holds that is not run.
            is_partial = state.probe.is_restored or (
                event.fields.get("has_a_peer") and not state.transfers.sees_the_peer
            )
            state.transfers.are_followed = "value" in event.fields and not is_partial
            state.transfers.writes_in_flight = event.fields.get("writes_in_flight", 0)
            state.transfers.locked = event.fields.get("locked", [])
            state.transfers.copies_in_flight = event.fields.get("in_flight", 0)
            pairs = event.fields["value"] if state.transfers.are_followed else []
            if state.transfers.note_copies(pairs):
                state.quiet_turns = 0
            for source, target in pairs:
                self.observers.on_copy(source, target)
            self.observers.on_saving(event.fields.get("being_saved", ()) if state.transfers.are_followed else ())
        if event.name == ev.CONNECTOR_OUTPUT:
            for key in reports(edits.get("finished_recving", []), edits.get("finished_sending", [])):
                if (transfer := state.transfers.pending.pop(key, None)) is not None:
                    self.observers.on_transfer_report(*key, transfer)
        if life and (transfer := state.transfers.answered(event, life, state.step)) is not None:
            self.observers.on_transfer_start(transfer)
