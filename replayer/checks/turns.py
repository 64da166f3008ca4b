"""Check that each request gets its turn: running ones in every step that has room, and new ones in their order."""

from itertools import pairwise

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, sampling_fields

ITS_TURN = Rule("stall", "A decoding request is not passed over while there is room for it")
ADMITTED = Rule("stall", "New requests are admitted by priority and arrival, as soon as there is room")
VICTIM = Rule("stall", "The request that is preempted is the last by priority, or else the last that was admitted")

_MOST_FOLLOWED = 32
_USUAL_SETTINGS = {
    **dict.fromkeys(["watermark", "cache_aware_admission_window", "max_num_active_seqs", "enable_prefill_hold"], 0),
    **dict.fromkeys(["enable_chunked_prefill", "prefill_schedule_interval"], 1),
}
"""With another value, a request may rightly have to wait."""


class Turns(Observer):
    """The scheduler walks its running requests in order. It may stop early, but only for want of budget or blocks."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        limits = state.limits
        self._applies = limits.pipeline_stages == 1 and limits.autoregressive and not state.probe.has_own_scheduler
        # Between two steps that may prefill, a resumed request is held back like a prefill.
        self._applies &= state.probe.setting("prefill_schedule_interval") in (None, 1)
        self._running: list[str] = []

    def on_schedule(self, batch: Batch) -> None:
        if not self._applies:
            return
        before, self._running = self._running, self.state.probe.running()
        if len(self._running) > len(batch.rows) > 0:
            left_out = set(self._running).difference(batch.rows)
            for ahead, request_id in pairwise(before):
                row = batch.rows.get(ahead)
                if request_id in left_out and row and row.samples and not row.fresh and self._fits(request_id, batch):
                    spare = self.state.probe.token_budget - sum(batch.event.num_scheduled_tokens)
                    message = f"{ahead!r} before it is scheduled, and {spare} tokens of the budget are left"
                    self.state.report(ITS_TURN, request_id, message, others=(ahead,))

    def _fits(self, request_id: str, batch: Batch) -> bool:
        """Whether it surely has a token to decode, and the step surely has the budget and the blocks for that."""
        state, limits = self.state, self.state.limits
        track, width = state.batches.tracks.get(request_id), 1 + limits.num_speculative_tokens
        if track is None or track.context is None or track.life.resumable or track.life.ended:
            return False
        context, in_flight = track.context, state.batches.rows_in_flight(track)
        is_decoding = len(context.tokens) > context.sent or any(it.samples for it in in_flight)
        goes_on = len(context.tokens) + (len(in_flight) + 1) * width < context.limit
        # A drafter takes a share of the budget for each request, and blocks for its own tokens.
        tokens = sum(batch.event.num_scheduled_tokens) + (len(batch.rows) + 2) * width
        blocks = sum(-(-2 * width // group.block_size) for group in limits.groups)
        return is_decoding and goes_on and tokens <= state.probe.token_budget and blocks <= state.probe.num_free_blocks


class Admission(Observer):
    """Only where nothing else bears on admission: few plain requests, full attention, and no connector or adapter."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        probe = state.probe
        is_delayed = any(probe.setting(name) not in (None, usual) for name, usual in _USUAL_SETTINGS.items())
        self._applies = probe.is_plain and not is_delayed
        self._applies &= state.limits.pipeline_stages == 1 and not probe.max_loras
        self._waiting: list[Life] = []

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        if self._applies and what == "submit":
            life = self.state.lives.latest[request_id]
            has_images = life.submit.fields.get("mm_features")
            is_plain = not (life.resumable or has_images or sampling_fields(life.submit).get("structured_outputs"))
            self._applies = is_plain and len(self.state.lives.open) <= _MOST_FOLLOWED
            self._waiting.append(life)

    def on_schedule(self, batch: Batch) -> None:
        state = self.state
        if not (self._applies and self._waiting):
            return
        queue = [it for it in self._waiting if not it.ended]
        if state.probe.setting("policy") == "priority":
            queue.sort(key=lambda it: it.submit.fields.get("priority", 0))
        self._waiting = [it for it in queue if it.request_id not in batch.rows]
        has_preempted = len(state.lives.open) != len(self._waiting) + len(state.probe.running())
        first = next(iter(self._waiting), None)
        if first is None or has_preempted or state.probe.paused or self._may_wait_for_a_hit(first):
            return
        if later := [it.request_id for it in queue[queue.index(first) :] if it.request_id in batch.rows]:
            message = f"{later[0]!r} is admitted, though it comes later"
            state.report(ADMITTED.broken_as("out of order"), first.request_id, message, others=(later[0],))
        elif self._fits(first, batch):
            message = f"it is first in line, and {state.probe.num_free_blocks} blocks are free"
            state.report(ADMITTED.broken_as("it is left waiting"), first.request_id, message)

    def _may_wait_for_a_hit(self, life: Life) -> bool:
        """Some releases hold a request back until another has computed their common prefix."""
        return sum(it.prompt[:1] == life.prompt[:1] for it in self.state.lives.open.values()) > 1

    def _fits(self, life: Life, batch: Batch) -> bool:
        limits, probe = self.state.limits, self.state.probe
        width, length = 1 + limits.num_speculative_tokens, len(life.prompt)
        tokens = sum(batch.event.num_scheduled_tokens) + length + (len(batch.rows) + 2) * width
        # Prefills that are under way may have blocks reserved.
        unfinished = sum(len(it.context.tokens) for it in batch.rows.values() if not it.samples)
        blocks = (length + unfinished + 2 * width) // limits.groups[0].block_size + 1 + len(batch.rows)
        has_a_seat = len(probe.running()) < limits.max_num_seqs
        return bool(length) and has_a_seat and tokens <= probe.token_budget and blocks <= probe.num_free_blocks


class Victims(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._running: list[str] = []
        self._by_priority = state.probe.setting("policy") == "priority"

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Turn):
            self._running = self.state.probe.running()

    def on_schedule(self, batch: Batch) -> None:
        victims = (
            [it for it in self._running if it in batch.event.preempted_req_ids] if batch.event.preempted_req_ids else []
        )
        if not victims:
            return
        running = set(self.state.probe.running())
        spared = [it for it in self._running if it in running and it not in batch.event.new_req_ids]
        for victim in (it for it in victims if it not in running):
            if later := [it for it in spared if self._rank(it) > self._rank(victim)]:
                self.state.report(VICTIM, victim, f"it is preempted, and {later[-1]!r} is not", others=(later[-1],))

    def _rank(self, request_id: str) -> int:
        if self._by_priority:
            return int(self.state.lives.latest[request_id].submit.fields.get("priority", 0))
        return self._running.index(request_id)
