"""Check from the tokens alone that a real offloading connector saves what is computed, and loads it again."""

from collections import deque

from vllm_trace.replayer.checks.waste.reuse import REMEMBERED, Prefix, longest_shared
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Context, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, reads_the_cache, transfer_params
from vllm_trace.traces.scenario import connectors

LOADED_AGAIN = Rule("waste", "What an idle engine had computed is loaded from the CPU tier, while that has room")
SAVED_ONCE = Rule("waste", "A block is saved to the CPU tier once, while that has room")


def clears_the_tier(event: ev.Event, state: RunState) -> bool:
    """Any utility call may, except one that resets only the GPU's cache of an engine with no request."""
    if not isinstance(event, ev.Call) or event.name in calls.CHORES:
        return False
    resets_the_connector = any(event.fields.get("args", [])[1:])
    return event.name != "reset_prefix_cache" or resets_the_connector or bool(state.lives.open)


class Offloaded(Observer):
    @staticmethod
    def can_follow(state: RunState) -> bool:
        """Only with full attention alone, and a connector that saves each block the first time that it is computed."""
        connector, (first, *others) = state.probe.connector, state.limits.groups
        is_eager = connector.name in connectors.OFFLOADERS and not any(map(connector.setting, connectors.SELECTIVE))
        return is_eager and not (others or first.window)

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        settings = state.probe.connector.settings[state.probe.connector.name]
        size = state.limits.groups[0].block_size
        self._chunk: int = settings.get("block_size") or size * settings.get("blocks_per_chunk", 1)
        self._saves_answers = settings.get("offload_prompt_only") is False
        # Twice the stand-in's keys and values, since the tier is aligned to pages.
        self._room: int = settings.get(connectors.CAPACITY, 0) // (2 * connectors.TOKEN_BYTES)
        self._room //= state.probe.connector.num_workers
        self._contexts: dict[Life, Context | None] = {}
        """None for a request that has been preempted, or that limits what is saved or loaded for it."""
        self._size, self._copied = size, set[int]()
        """The blocks that have been saved since they were last written."""
        self._ended: list[Prefix] = []
        self._saved: deque[Prefix] = deque(maxlen=REMEMBERED)

    def on_event(self, event: ev.Event) -> None:
        self._room *= not clears_the_tier(event, self.state)

    def on_schedule(self, batch: Batch) -> None:
        for request_id, row in batch.rows.items():
            if not row.fresh:
                continue
            life, is_new = row.track.life, row.track.life not in self._contexts
            self._contexts[life] = (
                row.context if is_new and not (life.resumable or transfer_params(life.submit)) else None
            )
            self._room -= row.context.limit + self._chunk
            # Less than a whole chunk beyond the local hit is not loaded.
            if (
                self._room > 0
                and self._contexts[life]
                and row.start + self._chunk <= (saved := self._surely_saved(row))
            ):
                message = f"it starts at position {row.start}, though {saved} of its tokens should have been saved"
                self.state.report(LOADED_AGAIN, request_id, message)

    def _surely_saved(self, row: Row) -> int:
        context, state = row.context, self.state
        if not (reads_the_cache(context.life.submit) and state.transfers.are_followed):
            return 0
        common = longest_shared(self._saved, context)
        # A drafter's KV depends on the token after it. So the last chunk is not saved, nor the last of a hit loaded.
        return (common // self._chunk - 2 * bool(state.limits.num_speculative_tokens)) * self._chunk

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        for row in batch.rows.values() if self._copied else ():
            self._copied.difference_update(row.context.tables[0][max(row.start, 0) // self._size :])

    def on_copy(self, source: int, target: int) -> None:
        if source < 0 and target < 0:  # between two tiers
            return
        if target >= 0:
            self._copied.discard(target)
            return
        # Two larger chunks may begin with the same block.
        if source in self._copied and self._room > 0 and self._chunk == self._size:
            self.state.report(SAVED_ONCE, None, f"block {source} is saved again")
        self._copied.add(source)

    def on_retire(self, life: Life) -> None:
        if (context := self._contexts.pop(life, None)) and life.finish_reason in ("stop", "length"):
            length = context.sent + (life.delivered - 1) * self._saves_answers
            self._ended.append((context.tokens[:length], context.inputs))

    def on_rest(self, *, crashed: bool) -> None:
        if self._ended and not (self.state.probe.has_work or self.state.transfers.copies_in_flight):
            self._saved += self._ended
            self._ended = []
