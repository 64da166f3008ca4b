"""Check from the tokens alone that full attention reuses a prefix that was computed before, unless it was reset."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from operator import eq

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Context, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import reads_the_cache

REUSED = Rule("waste", "A prefix that is in the cache is not computed again")
FORGOTTEN = Rule("content", "Once an idle engine's prefix cache is reset, no request reuses what it held")

REMEMBERED = 16
Prefix = tuple[list[int], list[tuple[int, object]]]
"""Tokens, and what else their KV depends on."""


class PrefixHits(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._size = state.limits.groups[0].block_size
        self._computed: deque[Prefix] = deque(maxlen=REMEMBERED)
        self._lengths: dict[Context, int] = {}
        self._untouched = state.limits.num_blocks - 1
        """Nothing is evicted while the pool has blocks that were never handed out."""
        self._is_empty = False

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call) and event.name not in calls.CHORES:
            self._computed.clear()
            self._untouched *= not self.state.lives.open
            is_idle = not (self.state.probe.held or self.state.batches.in_flight)
            self._is_empty |= is_idle and event.name == "reset_prefix_cache"

    def on_schedule(self, batch: Batch) -> None:
        if self._is_empty and batch.rows:
            self._is_empty, (request_id, first) = False, next(iter(batch.rows.items()))
            if first.start > 0:
                self.state.report(FORGOTTEN, request_id, f"it starts at position {first.start}")
        if self._untouched <= 0:
            return
        self._untouched -= sum(len(it[0]) for it in batch.event.block_ids if it)
        for request_id in batch.event.new_req_ids if self._untouched > 0 else ():
            if (row := batch.rows.get(request_id)) and row.start < (cached := self._surely_cached(row)):
                message = f"it starts at position {row.start}, though {cached} of its tokens are cached"
                self.state.report(REUSED, request_id, message)

    def _surely_cached(self, row: Row) -> int:
        context, life = row.context, row.track.life
        if life.resumable or not reads_the_cache(life.submit):
            return 0
        common = longest_shared(self._computed, context)
        # A drafter's KV depends on the token after it, so the last block of a hit is computed again.
        return (common // self._size - bool(self.state.limits.num_speculative_tokens)) * self._size

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        for row in batch.rows.values() if self._untouched > 0 else ():
            context = row.context
            if row.is_wanted and row.sampled and not context.life.resumable:
                # A generated token's block is cached with the step after it, at the latest.
                length = max(row.start, context.sent) // self._size * self._size
                if length > self._lengths.get(context, 0):
                    self._lengths[context] = length
                    self._computed.append((context.tokens[:length], context.inputs))


def longest_shared(prefixes: Iterable[Prefix], context: Context) -> int:
    """How many of a request's tokens one of these holds. Its last token is always computed."""
    own, alike = context.tokens[:-1], (tokens for tokens, inputs in prefixes if inputs == context.inputs)
    return max((sum(takewhile(bool, map(eq, it, own))) for it in alike), default=0)
