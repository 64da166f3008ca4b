"""Check prefix caching in every KV cache layout, against the hashes that the pool's blocks carry.

A lookup must find the longest prefix that every group can serve. A finished request must leave behind what the same
prompt, and the next turn of its chat, would hit.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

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

_MOST_BLOCKS = 256
"""Reading the cache takes a walk over the pool."""
_Lengths = list[set[int]]


@dataclass
class _Admitted:
    hashes: "Hashes"
    prompt_length: int
    shared: int
    """How much of its prompt full attention had cached, if a window or a Mamba state cut the hit shorter."""


class CachedBlocks(Observer):
    @staticmethod
    def can_follow(state: RunState) -> bool:
        probe, limits = state.probe, state.limits
        is_known = all(it.positional or number in probe.state_groups for number, it in enumerate(limits.groups))
        drops_a_block = limits.num_speculative_tokens and probe.prefix_cache.lookahead is None
        return is_known and not drops_a_block and limits.num_blocks <= _MOST_BLOCKS and probe.prefix_cache.is_readable

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._cache, self._groups = state.probe.prefix_cache, state.limits.groups
        self._block = math.lcm(*(it.block_size for it in self._groups))
        self._unit: int = (state.probe.state_groups and state.probe.setting("prefix_match_unit")) or self._block
        """A hit's length is a multiple of this."""
        self._waiting: dict[str, Hashes] = {}
        self._before: Entries = set()
        """The cache at the start of this turn."""
        self._admitted: dict[Life, _Admitted | None] = {}
        """None for a request that has been preempted, or has loaded KV."""
        settings = state.probe.connector_settings
        children = (it.get("kv_connector_extra_config", {}) for it in settings.get(connectors.CHILDREN, ()))
        self._has_room = not any(it.get("lazy_offload") for it in (settings, *children))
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
            if row.start < (hit := self._longest_hit(cached, length - 1)):
                message = f"it starts at position {row.start}, though {hit} of its tokens are cached"
                self.state.report(REUSED, life.request_id, message)
            # A request before it in the batch may have cached more.
            if is_first and self._cache.marks_shared_prefixes(life.request_id):
                shared = self._longest_hit(cached, length - 1, full_attention_only=True) // self._block * self._block
        return _Admitted(hashes, length, shared if shared > row.start else 0)

    def _longest_hit(self, cached: _Lengths, most: int, *, full_attention_only: bool = False) -> int:
        groups = [
            n for n, it in enumerate(self._groups) if not full_attention_only or (it.positional and not it.window)
        ]
        lengths = range(most // self._unit * self._unit, 0, -self._unit)
        return next((it for it in lengths if all(self._serves(n, cached[n], it, most) for n in groups)), 0)

    def _serves(self, number: int, cached: set[int], length: int, most: int) -> bool:
        group = self._groups[number]
        if not group.positional:
            return length in cached
        size = group.block_size
        first = max(length - group.window + 1, 0) // size if group.window else 0
        block_end = -(-length // size) * size
        has_the_tail = length in cached or (block_end <= most and block_end in cached)
        return has_the_tail and cached.issuperset(range((first + 1) * size, length, size))

    def on_retire(self, life: Life) -> None:
        probe, admitted = self.state.probe, self._admitted.pop(life, None)
        has_room = self._has_room and not probe.ref_counts()[-1]
        if admitted and has_room and life.finish_reason in ("stop", "length") and life.request_id not in probe.held:
            cached = self._cache.cached_lengths(admitted.hashes, self._cache.entries())
            for what, length in self._due(admitted, admitted.prompt_length + life.delivered - 1).items():
                if (hit := self._longest_hit(cached, length)) < length:
                    message = f"a request with the first {length} tokens of {what} would hit {hit}"
                    self.state.report(LEFT_CACHED.broken_as(what), life.request_id, message)

    def _due(self, admitted: _Admitted, computed: int) -> dict[str, int]:
        """With a retention interval, windows and Mamba states are cached only where a hit is expected."""
        has_states, prompt = bool(self.state.probe.state_groups), admitted.prompt_length
        has_windows = any(it.window for it in self._groups)
        interval = self.state.probe.setting("prefix_cache_retention_interval")
        repeated = max(prompt - (self._cache.lookahead or 1), 0)
        # The hash of a part of a block gives way to that of the whole.
        unit = self._unit if computed < (repeated // self._block + 1) * self._block else self._block
        if has_states and any(it.block_size != self._block for it in self._groups):
            return {}  # chunks end where no hit can
        due = {"a shared prefix": admitted.shared}
        if not has_states or (unit == self._unit and (interval is not None or prompt % self._block)):
            due["its prompt"] = repeated // unit * unit
        if interval is None or not (has_states or has_windows):
            due["its answer"] = computed // self._block * self._block
        elif has_windows and interval:
            due["its answer"] = computed // interval * interval
        elif not has_windows and self._cache.keeps_last_state and computed // self._block > prompt // self._block:
            due["its answer"] = computed // self._block * self._block
        return due
