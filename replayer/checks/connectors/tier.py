"""Check that the chunks of an offloading connector's CPU tier add up, and that none stays pinned."""

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces.scenario import connectors

TIER_ADDS_UP = Rule("ledger", "Each chunk of the CPU tier is free, evictable or pinned by a copy")
WITHIN_THE_TIER = Rule("bounds", "A connector saves blocks only into the memory of its CPU tier")


class TierLedger(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        connector, use = state.probe.connector, state.probe.connector.tier_use()
        smallest = min(it.block_size for it in state.limits.groups)
        blocks_per_chunk = connector.setting("blocks_per_chunk") or max(
            (connector.setting("block_size") or 0) // smallest, 1
        )
        self._most_pages = use.capacity * blocks_per_chunk if use and connector.name in connectors.OFFLOADERS else None
        self._pages: set[int] = set()

    def on_copy(self, source: int, target: int) -> None:
        if target < 0 <= source and self._most_pages is not None:
            self._pages.add(target)
            if len(self._pages) > self._most_pages:
                message = f"it has saved to {len(self._pages)} addresses, and the tier holds {self._most_pages} blocks"
                self.state.report(WITHIN_THE_TIER, None, message)

    def on_rest(self, *, crashed: bool) -> None:
        state = self.state
        if crashed or state.lives.open or state.probe.has_work or not (use := state.probe.connector.tier_use()):
            return
        if use.free + use.cached != use.capacity:
            message = f"{use.free} are free and {use.cached} hold KV, of {use.capacity}"
            state.report(TIER_ADDS_UP.broken_as("chunks are lost"), None, message)
        elif use.available != use.capacity - use.pinned:
            message = f"{use.pinned} of {use.capacity} are pinned, and it counts {use.available} as available"
            state.report(TIER_ADDS_UP.broken_as("it miscounts"), None, message)
        elif use.pinned and not (state.transfers.copies_in_flight or state.transfers.writes_in_flight):
            message = f"the engine is idle, no copy is in flight, and {use.pinned} are still pinned"
            state.report(TIER_ADDS_UP.broken_as("chunks stay pinned"), None, message)
