"""Check that live requests make progress, unless they wait for something outside the engine."""

from collections import Counter

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Track
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Delivery, Life

LOST = Rule("stall", "The engine does not go idle while a request is unanswered")
STUCK = Rule("stall", "An engine with live requests and nothing to wait for schedules one of them")
LIVELOCK = Rule("stall", "Work that is done again and again leads somewhere")
RESTS = Rule("stall", "An engine with no request and no transfer goes idle")
ANSWERED = Rule("stall", "A utility call is answered once the engine has nothing left to do")
RETURNS = Rule("stall", "A step comes to an end")

PATIENCE = 16
"""Empty turns in a row that make a stall. Nothing comes in, so the next would be no different."""
_REPEATS = 8


class Stall(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._furthest: dict[Life, int] = {}
        self._in_vain: Counter[Track] = Counter()
        """Tokens scheduled since any request last got further."""
        self._flowing = False
        """Tokens went out since the last SchedulerOutput."""

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        if what != "load":  # loading the same KV again can be a part of the circle
            self._in_vain.clear()
        elif (track := self.state.batches.tracks.get(request_id)) and not track.life.ended:
            self._spend(track, len(track.life.prompt), len(track.life.prompt), "loaded")

    def _spend(self, track: Track, tokens: int, length: int, how: str) -> None:
        self._in_vain[track] += max(tokens, 1)
        if (spent := self._in_vain[track]) > _REPEATS * (length + PATIENCE):
            if self.state.waits_for_the_peer:
                self.state.spins_until_a_transfer_ends = True
                self._in_vain.clear()
                return
            message = f"{spent} tokens were {how} for it, and no request got further"
            self.state.report(LIVELOCK, track.life.request_id, message)

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call) and event.name != calls.POST_STEP:
            self._in_vain.clear()

    def on_end(self) -> None:
        state = self.state
        is_done = len(state.lives.open) == state.lives.num_idle and not (state.transfers.pending or state.probe.pins)
        for call in state.unanswered if is_done and state.probe.is_made_up and not state.findings else ():
            state.report(ANSWERED, None, f"{call.name} has no answer")

    def on_delivery(self, deliveries: list[Delivery], batch: Batch | None) -> None:
        self._in_vain.clear()
        self._flowing, self.state.spins_until_a_transfer_ends = True, False

    def on_schedule(self, batch: Batch) -> None:
        flowing, self._flowing = self._flowing, False
        for row in batch.rows.values():
            if flowing and row.samples:
                continue
            life, end = row.track.life, row.start + row.count
            if not row.samples and end > self._furthest.get(life, 0):
                self._furthest[life] = end
                self._in_vain.clear()
                continue
            self._spend(row.track, row.count, len(row.context.tokens) + len(row.drafts), "computed")

    def on_retire(self, life: Life) -> None:
        self._furthest.pop(life, None)

    def on_rest(self, *, crashed: bool) -> None:
        state, probe = self.state, self.state.probe
        if crashed or probe.paused:
            return
        # A transfer or an idle streaming session may rightly hold the blocks that the others wait for.
        transfers = state.transfers
        is_transferring = transfers.waits_for_a_copy if transfers.are_followed else transfers.pending or probe.pins
        excused = is_transferring or state.waits_for_the_peer or state.lives.num_idle
        if len(state.lives.open) == state.lives.num_idle:
            if state.quiet_turns == PATIENCE and not excused and probe.has_work:
                state.report(RESTS, None, f"after {PATIENCE} empty steps the scheduler still says that it has work")
        elif not probe.has_work:
            self._report(LOST, "the engine has no work left, but this request has not ended")
        elif state.quiet_turns == PATIENCE and not excused:
            free = f"{probe.num_free_blocks} of {state.limits.num_blocks - 1} blocks are free"
            self._report(STUCK, f"nothing was scheduled for {PATIENCE} steps; {free}", state.step - PATIENCE + 1)

    def _report(self, rule: Rule, message: str, step: int = 0) -> None:
        first, *others = [life.request_id for life in self.state.lives.open.values() if not life.idle]
        request = self.state.probe.state(first)
        message = f"{message}; it is {request.status if request else 'unknown to the scheduler'}"
        self.state.report(rule, first, message, step=max(step, 0), others=tuple(others[:4]))
