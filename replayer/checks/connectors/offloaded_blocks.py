"""Check offloading in every KV cache layout: the CPU tier must serve what a finished request left in the GPU's cache.

A chunk is due until the requests since its save or its last load could have filled the tier. So the order of eviction
is checked too.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_trace.replayer.checks.connectors.offloaded import LOADED_AGAIN, clears_the_tier
from vllm_trace.replayer.checks.waste.hits import Hits
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, reads_the_cache, transfer_params
from vllm_trace.traces.scenario import connectors

if TYPE_CHECKING:
    from vllm_trace.engine.prefix_cache import Hashes


@dataclass
class _Request:
    hashes: "Hashes"
    chunks: int
    """The most that it can save or use, until it is admitted. They push nothing out before its own lookup."""
    has_limits: bool
    """It may limit what is saved or loaded for it."""
    start: int = 0
    """The furthest position from which it was admitted."""
    shared: int = 0
    """How much of its prompt full attention had in the tier, if a window or a Mamba state cut the hit shorter."""
    loaded: set[bytes] = field(default_factory=set)
    """The keys of the chunks that it has loaded."""


class OffloadedBlocks(Observer):
    @staticmethod
    def can_follow(state: RunState) -> bool:
        connector, limits = state.probe.connector, state.limits
        if connector.name not in connectors.OFFLOADERS or not (Hits.can_tell(state) and connector.tier_use()):
            return False
        has_large_chunks = connector.setting("block_size") or connector.setting("blocks_per_chunk")
        # In each step, lazy offloading saves the free blocks that a batch could take. With batches in flight, a
        # request's blocks may be freed only after the last step.
        may_all_be_taken = (limits.num_blocks - 1) * limits.groups[0].block_size <= limits.max_num_batched_tokens
        is_lazy = connector.setting(connectors.LAZY)
        saves_all = (
            may_all_be_taken and limits.most_in_flight == 1
            if is_lazy
            else not any(map(connector.setting, connectors.SELECTIVE))
        )
        return bool(saves_all and not has_large_chunks)

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        connector, use = state.probe.connector, state.probe.connector.tier_use()
        assert use is not None
        self._cache, self._hits, self._capacity = state.probe.prefix_cache, Hits(state), use.capacity
        self._is_lazy = bool(connector.setting(connectors.LAZY))
        self._is_lru = not self._is_lazy and connector.setting("eviction_policy") in (None, "lru")
        self._saves_answers = (
            connector.name != connectors.OFFLOADING or connector.setting("offload_prompt_only") is False
        )
        self._demand = self._demand_when_last_idle = 0
        """The most chunks that the requests so far can have saved or used."""
        self._requests: dict[Life, _Request] = {}
        self._left: set[bytes] = set()
        """The keys of what requests have left since the engine was last idle."""
        self._saved: dict[bytes, int] = {}
        """By key, the demand before it was saved or last loaded."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Turn):
            for request_id, hashes in self._cache.about_to_be_looked_up().items():
                if (life := self.state.lives.open.get(request_id)) and life not in self._requests:
                    self._requests[life] = _Request(hashes, self._chunks_of(life), bool(transfer_params(life.submit)))
                    self._demand += self._requests[life].chunks
                    self._capacity *= not life.resumable
        elif clears_the_tier(event, self.state):
            self._capacity = 0

    def _chunks_of(self, life: Life) -> int:
        limits, (prompt,) = self.state.limits, self.state.probe.lengths([life.request_id])
        answer = (life.submit.fields.get("max_tokens") or 0) + limits.num_speculative_tokens
        has_tails = self._hits.unit < self._hits.block
        return sum(
            ((prompt or 0) + self._saves_answers * answer) // it.block_size + 2 * has_tails for it in limits.groups
        )

    def on_transfer_start(self, transfer: Transfer) -> None:
        request, groups = self._requests.get(transfer.life), self.state.limits.groups
        if request and transfer.direction == "load" and self._is_lru and len(groups) == 1:
            ends = range(transfer.span.start + self._hits.block, transfer.span.stop + 1, self._hits.block)
            request.loaded |= {self._cache.key(request.hashes, 0, it) for it in ends}

    def on_schedule(self, batch: Batch) -> None:
        for row in batch.rows.values():
            if row.fresh and (request := self._requests.get(row.track.life)):
                request.start = max(request.start, row.start)
                if reads_the_cache(row.track.life.submit) and not (row.start % self._hits.block or request.has_limits):
                    self._judge_the_lookup(row, request)
                request.chunks = 0

    def _judge_the_lookup(self, row: Row, request: _Request) -> None:
        demand = self._demand - request.chunks
        kept = {(key, 0) for key, before in self._saved.items() if demand - before <= self._capacity}
        cached, most = self._cache.cached_lengths(request.hashes, kept), len(row.context.tokens) - 1
        is_alone = len(self.state.lives.open) == 1 and self._demand_when_last_idle == demand
        if is_alone and not row.start and self._cache.marks_shared_prefixes(row.track.life.request_id):
            request.shared = self._hits.shared(cached, most)
        if self._capacity and row.start < (due := self._hits.longest(cached, most)):
            message = f"it starts at position {row.start}, though {due} of its tokens should have been saved"
            self.state.report(LOADED_AGAIN, row.track.life.request_id, message)

    def on_retire(self, life: Life) -> None:
        request = self._requests.pop(life, None)
        if request is None or request.has_limits or life.finish_reason not in ("stop", "length"):
            return
        hashes, start = request.hashes, request.start
        self._saved |= dict.fromkeys(request.loaded, self._demand_when_last_idle)
        cached = self._cache.cached_lengths(hashes, self._cache.entries())
        computed = len(life.prompt) + (life.delivered - 1) * self._saves_answers
        repeated = self._hits.longest(cached, len(life.prompt) - (self._cache.lookahead or 1))
        for number, group in enumerate(self.state.limits.groups):
            if group.is_full_attention:
                lengths = {it for it in cached[number] if it <= computed and not it % group.block_size}
                lengths |= {repeated} if start < repeated else set()
            else:  # saved only where the request computes them, at the end of its prompt or of a shared prefix
                lengths = {
                    it for end in (repeated, request.shared) for it in self._hits.needed(number, end) if start < it
                }
            self._left |= {self._cache.key(hashes, number, it) for it in lengths}

    def on_rest(self, *, crashed: bool) -> None:
        state = self.state
        if state.lives.open or state.probe.has_work or state.transfers.copies_in_flight:
            return
        if self._is_lazy and self._left:
            self._left &= {key for key, _ in self._cache.entries()}
        for key in self._left:
            self._saved.setdefault(key, self._demand_when_last_idle * self._is_lru)
        self._left, self._demand_when_last_idle = set(), self._demand
