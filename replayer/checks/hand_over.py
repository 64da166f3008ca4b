"""Check the hand-over of KV between a prefiller and a decoder. What the KV holds is left to the content checks."""

from collections.abc import Callable

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer, failures
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, reads_the_cache
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario import schema as s

KEPT = Rule("lifetime", "An engine keeps the blocks that it has offered until they are read or their lease is over")
AWAITED = Rule("lifetime", "A copy from the other engine writes only blocks that wait for it")
TRANSFERS_END = Rule("stall", "A transfer between engines ends once its copies have landed and its timeouts are over")
TAKEN_OVER = Rule("waste", "While nothing fails, the decoder goes on from the KV that the prefiller computed")
RELEASED = Rule("waste", "While nothing fails, the prefiller frees its blocks as soon as they have been read")
PEER_KEPT = Rule("waste", "While nothing fails, an engine drops only a peer that has been idle for engine_ttl")

_USUAL_LEASE, _USUAL_TIMEOUT, _USUAL_IDLE_LIMIT = 30, 480, 3600


class Conditions:
    """What the router knows, and the checks of both engines need."""

    def __init__(self, scenario: s.Scenario, now: Callable[[], float]) -> None:
        self.now = now
        self.lease: int = connectors.setting(scenario, connectors.LEASE) or _USUAL_LEASE
        self.decoders_lease: int = connectors.setting(scenario, "decoder_kv_blocks_ttl") or _USUAL_TIMEOUT
        registration = connectors.setting(scenario, "push_registration_timeout") or 0
        self.longest_timeout = max(self.lease, self.decoders_lease, registration, _USUAL_TIMEOUT)
        self.idle_limit: int = connectors.setting(scenario, "engine_ttl") or _USUAL_IDLE_LIMIT
        self.backs_off = bool(connectors.setting(scenario, "mamba_checkpoint_backoff"))
        self._is_calm = True
        self.routed: set[str] = set()
        self.taken_over: set[str] = set()
        """The requests that the decoder has loaded and gone on with."""
        self.answers: dict[str, list[int]] = {}
        """The decoder's, by request."""
        self.states: dict[str, RunState] = {}

    @property
    def is_calm(self) -> bool:
        """No copy has failed, no notification was held back, no call was made, and no lease is near its end."""
        return self._is_calm and self.now() < self.lease / 2

    @is_calm.setter
    def is_calm(self, value: bool) -> None:
        self._is_calm = value

    def before_the_clock_runs(self) -> None:
        prefiller = self.states[s.PREFILLER]
        for direction, request_id in prefiller.transfers.pending if self.is_calm else ():
            if direction == "save" and connectors.clients_id(request_id) in self.taken_over:
                prefiller.report(RELEASED, request_id, "the decoder has its KV, and its blocks are still held")
        self._is_calm = False


class HandOver(Observer):
    def __init__(self, state: RunState, engine: str, conditions: Conditions) -> None:
        super().__init__(state)
        self._engine, self._conditions = engine, conditions
        conditions.states[engine] = state
        self._offers: dict[int, tuple[Transfer, float]] = {}
        """By block, the last save that held it, and when that began."""
        self._started: set[Life] = set()
        self._loaded: set[Life] = set()

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction == "save":
            self._offers |= dict.fromkeys(transfer.blocks - {0}, (transfer, self._conditions.now()))
        else:
            self._loaded.add(transfer.life)

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        limit = self._conditions.idle_limit
        for idle in event.fields.get("dropped_a_peer_after", ()):
            if idle < limit - 1 and not event.fields.get("after_faults"):
                message = f"it drops its peer {idle:.0f} s after their last transfer, and engine_ttl is {limit} s"
                self.state.report(PEER_KEPT, None, message)

    def on_copy_from(self, peer: "HandOver", source: int, target: int) -> None:
        peer._check_the_source(source)
        loads = [it for it in self.state.transfers.pending.values() if it.direction == "load"]
        if target and not any(target in table for it in loads for table in it.tables):
            owner = next((it for it in self.state.probe.held if target in self.state.probe.blocks_of(it)), None)
            self.state.report(AWAITED, owner, f"the {peer._engine}'s block {source} lands in block {target}")

    def _check_the_source(self, block: int) -> None:
        conditions, pending = self._conditions, self.state.transfers.pending.values()
        if block not in self._offers or any(it.direction == "save" and block in it.blocks for it in pending):
            return
        save, since = self._offers[block]
        lease = conditions.lease if self._engine == s.PREFILLER else conditions.decoders_lease
        if (age := conditions.now() - since) < lease - 1:
            message = f"block {block} is read {age:.0f} s into a lease of {lease} s, and has already been freed"
            self.state.report(KEPT, save.life.request_id, message)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        blocks, requests = failures(event)
        for (_, request_id), load in self.state.transfers.pending.items() if self._conditions.is_calm else ():
            if request_id in requests or load.blocks & blocks:
                self.state.report(TAKEN_OVER.broken_as("its load fails"), request_id, "its load is reported as failed")

    def on_schedule(self, batch: Batch) -> None:
        conditions, state = self._conditions, self.state
        for request_id, row in batch.rows.items() if self._engine == s.DECODER else ():
            life = row.track.life
            if life in self._started or request_id not in conditions.routed:
                continue
            self._started.add(life)
            conditions.answers[request_id] = life.output
            if life in self._loaded:
                conditions.taken_over.add(request_id)
            # The last token is computed again for its logits, and a drafter may need some before it.
            due = len(life.prompt) - 1 - state.limits.num_speculative_tokens
            is_plain = reads_the_cache(life.submit) and life.prompt and not conditions.backs_off
            if conditions.is_calm and is_plain and row.start < due:
                message = f"it starts at position {row.start} of a prompt of {len(life.prompt)} tokens"
                state.report(TAKEN_OVER.broken_as("it computes it again"), request_id, message)


def check_that_transfers_ended(state: RunState, waited: float) -> None:
    """At the end of a drain. An engine that has stopped stepping breaks another rule."""
    for direction, request_id in state.transfers.pending if state.probe.has_work and not state.probe.paused else ():
        if request_id in state.probe.held:
            message = f"its {direction} is still pending after {waited:.0f} s in which nothing was in flight"
            state.report(TRANSFERS_END.broken_as(f"a {direction}"), request_id, message)
