"""Check prefix caching in every KV cache layout, against the hashes that the pool's blocks carry.

A lookup must find the longest prefix that every group can serve. A finished request must leave behind what the same
prompt, and the next turn of its chat, would hit.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_trace.replayer.checks.waste.hits import Hits
from vllm_trace.replayer.checks.waste.reuse import REUSED
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, reads_the_cache
from vllm_trace.traces.scenario import connectors

if TYPE_CHECKING:
    from vllm_trace.engine.prefix_cache import Entries, Hashes

LEFT_CACHED = Rule("waste", "A finished request leaves its prompt and its answer in the cache, while the pool has room")
EVICTED = Rule("ledger", "A block that is evicted can no longer be found in the prefix cache")


@dataclass
class _Admitted:
    hashes: "Hashes"
    prompt_length: int
    shared: int
    """How much of its prompt full attention had cached, if a window or a Mamba state cut the hit shorter."""


class CachedBlocks(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._cache, self._groups = state.probe.prefix_cache, state.limits.groups
        self._hits = Hits(state)
        self._waiting: dict[str, Hashes] = {}
        self._before: Entries = set()
        """The cache at the start of this turn."""
        self._admitted: dict[Life, _Admitted | None] = {}
        """None for a request that has been preempted, or has loaded KV."""
        self._has_room = not state.probe.connector.setting(connectors.LAZY)
        """Blocks are first handed out in the order of their ids, and nothing is evicted before the last one is.
        But lazy offloading puts the blocks that it has saved at the head of the free queue."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Turn):
            self._waiting = self._cache.about_to_be_looked_up()
            earlier, self._before = self._before, self._cache.entries()
            if stale := self._cache.stale(earlier - self._before):
                self.state.report(EVICTED, None, f"a lookup still finds the blocks {stale[:8]} under their old hashes")
        elif isinstance(event, ev.Call | ev.Reply) and event.name not in calls.CHORES:
            self._admitted = dict.fromkeys(self._admitted)

    def on_blocks_freed(self, blocks: list[int]) -> None:
        self._has_room &= self.state.limits.num_blocks - 1 not in blocks

    def on_transfer_start(self, transfer: Transfer) -> None:
        self._admitted[transfer.life] = None

    def on_schedule(self, batch: Batch) -> None:
        for number, (request_id, row) in enumerate(batch.rows.items()):
            life = row.track.life
            if row.fresh and request_id in self._waiting and not life.resumable:
                admitted = self._judge_the_lookup(row, self._waiting[request_id], is_first=not number)
                self._admitted[life] = None if life in self._admitted else admitted
            elif row.fresh:
                self._admitted[life] = None

    def _judge_the_lookup(self, row: Row, hashes: "Hashes", *, is_first: bool) -> _Admitted:
        """Only what was cached both before and after the step was surely there for the lookup."""
        life, length, shared = row.track.life, len(row.context.tokens), 0
        if reads_the_cache(life.submit):
            cached = self._cache.cached_lengths(hashes, self._before & self._cache.entries())
            if row.start < (hit := self._hits.longest(cached, length - 1)):
                message = f"it starts at position {row.start}, though {hit} of its tokens are cached"
                self.state.report(REUSED, life.request_id, message)
            # A request before it in the batch may have cached more.
            if is_first and self._cache.marks_shared_prefixes(life.request_id):
                shared = self._hits.shared(cached, length - 1)
        return _Admitted(hashes, length, shared if shared > row.start else 0)

    def on_retire(self, life: Life) -> None:
        probe, admitted = self.state.probe, self._admitted.pop(life, None)
        has_room = self._has_room and not probe.ref_counts()[-1]
        if admitted and has_room and life.finish_reason in ("stop", "length") and life.request_id not in probe.held:
            cached = self._cache.cached_lengths(admitted.hashes, self._cache.entries())
            for what, length in self._due(admitted, admitted.prompt_length + life.delivered - 1).items():
                if (hit := self._hits.longest(cached, length)) < length:
                    message = f"a request with the first {length} tokens of {what} would hit {hit}"
                    self.state.report(LEFT_CACHED.broken_as(what), life.request_id, message)

    def _due(self, admitted: _Admitted, computed: int) -> dict[str, int]:
        """With a retention interval, windows and Mamba states are cached only where a hit is expected."""
        has_states, prompt = bool(self.state.probe.state_groups), admitted.prompt_length
        has_windows = any(it.window for it in self._groups)
        interval = self.state.probe.setting("prefix_cache_retention_interval")
        repeated = max(prompt - (self._cache.lookahead or 1), 0)
        # The hash of a part of a block gives way to that of the whole.
        unit = self._hits.unit if computed < (repeated // self._hits.block + 1) * self._hits.block else self._hits.block
        if has_states and any(it.block_size != self._hits.block for it in self._groups):
            return {}  # chunks end where no hit can
        due = {"a shared prefix": admitted.shared}
        if not has_states or (unit == self._hits.unit and (interval is not None or prompt % self._hits.block)):
            due["its prompt"] = repeated // unit * unit
        if interval is None or not (has_states or has_windows):
            due["its answer"] = computed // self._hits.block * self._hits.block
        elif has_windows and interval:
            due["its answer"] = computed // interval * interval
        elif (
            not has_windows
            and self._cache.keeps_last_state
            and computed // self._hits.block > prompt // self._hits.block
        ):
            due["its answer"] = computed // self._hits.block * self._hits.block
        return due
