"""Check that the chunks of an offloading connector's CPU tier add up, and that none stays pinned."""

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.run_state import Observer

TIER_ADDS_UP = Rule("ledger", "Each chunk of the CPU tier is free, evictable or pinned by a copy")


class TierLedger(Observer):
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
