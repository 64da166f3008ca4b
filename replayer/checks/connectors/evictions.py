"""Check what OffloadingConnector reports of its CPU tier's chunks against the pages that its copies read and write."""

from collections import Counter
from typing import TYPE_CHECKING

from vllm_trace.replayer.checks.connectors.offloaded import clears_the_tier
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import connectors

if TYPE_CHECKING:
    from vllm_trace.engine.statistics import Statistics

CHUNKS_ARE_COUNTED = Rule("metrics", "A connector counts each chunk that it saves, loads for the first time or evicts")

_SAVED, _EVICTED = "vllm:kv_offload_cpu_allocation_size", "vllm:kv_offload_cpu_chunk_evictions"
_FIRST_LOADS = "vllm:kv_offload_cpu_chunk_time_to_first_demand_seconds"
_LIFETIMES = "vllm:kv_offload_cpu_chunk_lifetime_seconds"
_IDLE_TIMES = "vllm:kv_offload_cpu_chunk_idle_before_evict_seconds"
_EVICTED_AFTER_A_LOAD = f"{_EVICTED} of used chunks"


class Evictions(Observer):
    @staticmethod
    def can_follow(state: RunState) -> bool:
        """Only where a chunk is one page, and nothing but the GPU's copies reads or writes it."""
        connector = state.probe.connector
        others = map(connector.setting, ("block_size", "blocks_per_chunk", connectors.TIERS))
        return connector.name == connectors.OFFLOADING and _EVICTED in connector.metric_names and not any(others)

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        state.probe.on_statistics(self._on_statistics)
        self._was_loaded: dict[int, bool] = {}
        """For each page that holds a chunk."""
        self._true, self._reported = Counter[str](), Counter[str]()
        self._was_cleared = False

    def on_event(self, event: ev.Event) -> None:
        self._was_cleared |= clears_the_tier(event, self.state)

    def on_copy(self, source: int, target: int) -> None:
        if target >= 0:
            self._true[_FIRST_LOADS] += self._was_loaded.get(source) is False
            self._was_loaded[source] = True
            return
        if (was_loaded := self._was_loaded.get(target)) is not None:
            self._true.update([_EVICTED, _LIFETIMES, *[_EVICTED_AFTER_A_LOAD, _IDLE_TIMES] * was_loaded])
        self._true[_SAVED] += 1
        self._was_loaded[target] = False

    def _on_statistics(self, stats: "Statistics | None") -> None:
        for name, labels, value in stats.of_the_connector if stats else ():
            self._reported[name] += 1 if name.endswith("_seconds") else int(value)
            self._reported[_EVICTED_AFTER_A_LOAD] += int(value) * ((name, labels) == (_EVICTED, ("true",)))

    def on_rest(self, *, crashed: bool) -> None:
        state = self.state
        if crashed or self._was_cleared or state.lives.open or state.probe.has_work or state.transfers.copies_in_flight:
            return
        for name in (_SAVED, _FIRST_LOADS, _EVICTED, _EVICTED_AFTER_A_LOAD, _LIFETIMES, _IDLE_TIMES):
            if self._reported[name] != self._true[name]:
                message = f"{name} counts {self._reported[name]:,} chunks, and there were {self._true[name]:,}"
                state.report(CHUNKS_ARE_COUNTED.broken_as(name), None, message)
                return
