"""Check that the chunks of an offloading connector's CPU tier add up, that none stays pinned, and its limits."""

from collections import Counter

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer
from vllm_trace.traces.scenario import connectors

TIER_ADDS_UP = Rule("ledger", "Each chunk of the CPU tier is free, evictable or pinned by a copy")
WITHIN_THE_TIER = Rule("bounds", "A connector saves blocks only into the memory of its CPU tier")
SYNC_BUDGET = Rule("bounds", "A step's synchronous loads take no more than sync_load_budget_bytes")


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
        self._budget: int | None = connector.setting("sync_load_budget_bytes")
        self._spent = Counter[int]()
        """By step."""

    def on_transfer_start(self, transfer: Transfer) -> None:
        if self._budget and self._most_pages and transfer.direction == "load" and not transfer.asynchronous:
            self._spent[transfer.step] += len(transfer.span) * connectors.TOKEN_BYTES
            if (spent := self._spent[transfer.step]) > self._budget:
                message = f"with its load they take at least {spent:,} bytes, of {self._budget:,}"
                self.state.report(SYNC_BUDGET, transfer.life.request_id, message)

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
