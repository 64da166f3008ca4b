"""Check the hand-over of KV between a prefiller and a decoder. What the KV holds is left to the content checks."""

from collections import defaultdict

from vllm_trace.replayer.checks.connectors.conditions import Conditions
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
NEXT_TURN = Rule("waste", "While nothing fails, a conversation's next turn loads the KV that the decoder has kept")
RELEASED = Rule("waste", "While nothing fails, the prefiller frees its blocks as soon as they have been read")
LAPSES = Rule("waste", "The prefiller frees the blocks that nobody wants when their lease is over")
READ_ONCE = Rule("waste", "An engine is sent only the blocks that it lacks")
PEER_KEPT = Rule("waste", "While nothing fails, an engine drops only a peer that has been idle for engine_ttl")


class HandOver(Observer):
    def __init__(self, state: RunState, engine: str, conditions: Conditions) -> None:
        super().__init__(state)
        self._engine, self._conditions = engine, conditions
        self._offers: defaultdict[int, dict[str, tuple[Transfer, float]]] = defaultdict(dict)
        """By block and by the client's id, each save that has held it, and when that began."""
        self._started: set[Life] = set()
        self._loaded: set[Life] = set()

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction == "save":
            for block in transfer.blocks - {0}:
                self._offers[block][connectors.clients_id(transfer.life.request_id)] = transfer, self._conditions.now()
        else:
            self._loaded.add(transfer.life)

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        limit = self._conditions.idle_limit
        for idle in event.fields.get("dropped_a_peer_after", ()):
            if idle < limit - 1 and not event.fields.get("after_faults"):
                message = f"it drops its peer {idle:.0f} s after their last transfer, and engine_ttl is {limit} s"
                self.state.report(PEER_KEPT, None, message)

    def on_copy_from(self, peer: "HandOver", source: int, target: int) -> None:
        loads = [it for it in self.state.transfers.pending.values() if it.direction == "load"]
        peer._check_the_source(source, next((it.life.request_id for it in loads if target in it.blocks), ""))
        if target and not any(target in table for it in loads for table in it.tables):
            owner = next((it for it in self.state.probe.held if target in self.state.probe.blocks_of(it)), None)
            self.state.report(AWAITED, owner, f"the {peer._engine}'s block {source} lands in block {target}")
        elif not any(target in it.blocks for it in loads):
            # A hit is measured by full attention. A window or a Mamba state may lack blocks before its end.
            whole = [number for number, it in enumerate(self.state.limits.groups) if it.is_full_attention]
            for load in (it for it in loads if any(target in it.tables[number] for number in whole)):
                message = f"its block {target} is filled, which it had found in its own cache"
                self.state.report(READ_ONCE, load.life.request_id, message)

    def _check_the_source(self, block: int, reader: str) -> None:
        """A next turn reads what an earlier request has offered. Any other request reads its own offer."""
        conditions, pending = self._conditions, self.state.transfers.pending.values()
        if block not in self._offers or any(it.direction == "save" and block in it.blocks for it in pending):
            return
        save, since = self._offers[block].get(reader) or [*self._offers[block].values()][-1]
        lease = conditions.lease if self._engine == s.PREFILLER else conditions.decoders_lease
        if (age := conditions.now() - since) < lease - 1:
            message = f"block {block} is read {age:.0f} s into a lease of {lease} s, and has already been freed"
            self.state.report(KEPT, save.life.request_id, message)
        elif conditions.is_calm and self._engine == s.PREFILLER:
            message = f"block {block} is read after {age:.0f} s and has been freed, though both engines kept stepping"
            self.state.report(KEPT.broken_as("its lease is not renewed"), save.life.request_id, message)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        blocks, requests = failures(event)
        for (_, request_id), load in self.state.transfers.pending.items() if self._conditions.is_calm else ():
            if not load.life.ended and (request_id in requests or load.blocks & blocks):
                self.state.report(TAKEN_OVER.broken_as("its load fails"), request_id, "its load is reported as failed")

    def on_schedule(self, batch: Batch) -> None:
        for request_id, row in batch.rows.items():
            if row.track.life not in self._started and connectors.clients_id(request_id) in self._conditions.routed:
                self._started.add(row.track.life)
                self._judge_the_start(row.track.life, row.start)

    def _judge_the_start(self, life: Life, start: int) -> None:
        conditions, request_id = self._conditions, connectors.clients_id(life.request_id)
        # The last token is computed again for its logits, and a drafter may need some before it.
        due = len(life.prompt) - 1 - self.state.limits.num_speculative_tokens
        is_due = conditions.is_calm and reads_the_cache(life.submit) and life.prompt and not conditions.backs_off
        message = f"it starts at position {start} of a prompt of {len(life.prompt)} tokens"
        if self._engine == s.DECODER:
            conditions.answers[request_id] = life.output
            if life in self._loaded:
                conditions.taken_over.add(request_id)
            if is_due and start < due:
                self.state.report(TAKEN_OVER.broken_as("it computes it again"), request_id, message)
        elif is_due and min(kept := conditions.kept_for.get(request_id, 0), due) - start >= conditions.fewest_to_load:
            self.state.report(NEXT_TURN, life.request_id, f"{message}, of which the decoder keeps {kept}")


class Leases:
    """Judges the blocks that the prefiller still holds, each time that a drain lets the clock run."""

    def __init__(self, prefiller: RunState, decoder: RunState, conditions: Conditions) -> None:
        self._prefiller, self._decoder, self._conditions = prefiller, decoder, conditions
        self._unwanted_since: dict[Transfer, float] = {}

    def before_the_clock_runs(self) -> None:
        """Call it only while the prefiller lives."""
        conditions, prefiller = self._conditions, self._prefiller
        saves = [it for it in prefiller.transfers.pending.values() if it.direction == "save"]
        for save in saves if prefiller.probe.has_work and not prefiller.probe.paused else ():
            own_id = save.life.request_id
            on_the_decoder = self._decoder.lives.latest.get(request_id := connectors.clients_id(own_id))
            if conditions.is_calm and request_id in conditions.taken_over:
                prefiller.report(RELEASED, own_id, "the decoder has its KV, and its blocks are still held")
            elif conditions.is_calm and on_the_decoder and on_the_decoder.ended and not conditions.pushes:
                message = "it has ended on the decoder, and its blocks are still held"
                prefiller.report(RELEASED.broken_as("nobody will read them"), own_id, message)
            if conditions.has_heartbeats and request_id not in self._decoder.lives.open:
                held = conditions.now() - self._unwanted_since.setdefault(save, conditions.now())
                if held > 2 * conditions.lease:
                    message = f"its blocks have been held for {held:.0f} s, and the lease is {conditions.lease} s"
                    prefiller.report(LAPSES, own_id, message)


def check_that_transfers_ended(state: RunState, waited: float) -> None:
    """At the end of a drain. An engine that has stopped stepping breaks another rule."""
    for direction, request_id in state.transfers.pending if state.probe.has_work and not state.probe.paused else ():
        if request_id in state.probe.held:
            message = f"its {direction} is still pending after {waited:.0f} s in which nothing was in flight"
            state.report(TRANSFERS_END.broken_as(f"a {direction}"), request_id, message)
