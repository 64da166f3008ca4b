"""Check a real connector's statistics against what the stand-ins for the device and the network saw it do."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_trace.engine.interface import Tally
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import connectors

if TYPE_CHECKING:
    from vllm_trace.engine.connectors.probe import TierUse
    from vllm_trace.engine.statistics import Statistics

TRAFFIC = Rule("metrics", "A connector's counters of copies add up to what it has copied")
TIER_GAUGES = Rule("metrics", "A connector's gauges are those of its CPU tier")
NO_FAILURES = Rule("metrics", "A connector counts no failure and no lapsed lease while nothing fails")
DURATIONS = Rule("metrics", "No time that a connector reports is negative, or longer than the run")
SOURCES = Rule("metrics", "A hit in the CPU tier is counted as one in host memory")

_SUMS = {
    "vllm:kv_offload_load_bytes": Tally.BYTES_LOADED,
    "vllm:kv_offload_load_size": Tally.BYTES_LOADED,
    "vllm:kv_offload_store_bytes": Tally.BYTES_SAVED,
    "vllm:kv_offload_store_size": Tally.BYTES_SAVED,
    "vllm:simple_kv_offload_load_blocks_total": Tally.BLOCKS_LOADED,
    "bytes_transferred": Tally.BYTES_TRANSFERRED,
    "num_descriptors": Tally.DESCRIPTORS,
    "num_failed_transfers": Tally.FAILED_TRANSFERS,
}
"""By their names in `kv_connector_stats`. Those that a release lacks are left out."""
_OF_TROUBLE = ("num_failed_", "num_kv_expired_", "num_notifications_after_expiry", "num_declined_")
"""How the names of NIXL's counters of failures begin. They also count what never became a transfer."""
_GAUGES: dict[str, Callable[["TierUse"], float]] = {
    "vllm:kv_offload_cpu_cache_usage_perc": lambda it: it.pinned / it.capacity,
    "vllm:kv_offload_cpu_cache_write_usage_perc": lambda it: it.being_written / it.capacity,
    "vllm:kv_offload_cpu_cache_read_usage_perc": lambda it: it.being_read / it.capacity,
    "vllm:kv_offload_cpu_cache_resident_perc": lambda it: it.cached / it.capacity,
    "vllm:kv_offload_cpu_cache_retained_perc": lambda it: 0,
    "vllm:simple_kv_offload_used_blocks": lambda it: it.pinned + 1,  # with the pool's null block
    "vllm:simple_kv_offload_pending_store_blocks": lambda it: it.being_written,
}
_LAG = 4
"""A gauge may show the tier as it was up to so many SchedulerOutputs and model outputs ago."""


class ConnectorMetrics(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        state.probe.on_statistics(self._on_statistics)
        self._connector = connector = state.probe.connector
        known = connector.metric_names
        self._sums = {name: it for name, it in _SUMS.items() if name in known}
        self._gauges = known.intersection(_GAUGES)
        self._reported, self._when_last_idle = Counter[str](), Counter[str]()
        self._uses: deque[TierUse] = deque(maxlen=_LAG)
        self._has_one_tier = connector.name in connectors.OFFLOADERS and not connector.setting(connectors.TIERS)
        self._has_worked = False
        self._rests_until_calm, self._forgiven = 0, Counter[str]()
        self._note_the_tier()

    def _note_the_tier(self) -> None:
        if self._gauges and (use := self._connector.tier_use()) and use.capacity:
            self._uses.append(use)

    def on_event(self, event: ev.Event) -> None:
        """The copies of a cache that is reset may go uncounted, or fail."""
        if isinstance(event, ev.Call) and event.name not in calls.CHORES and self.state.probe.has_work:
            self._rests_until_calm = 2  # what fails before the first may be counted only when it steps again

    def on_schedule(self, batch: Batch) -> None:
        self._has_worked = True
        self._note_the_tier()

    def _on_statistics(self, stats: "Statistics | None") -> None:
        if stats is None:
            return
        self._note_the_tier()
        is_calm = not (self._rests_until_calm or self._connector.has_had_trouble)
        for name, _, value in stats.of_the_connector:
            if name.startswith(_OF_TROUBLE) and value and is_calm:
                self.state.report(NO_FAILURES.broken_as(name), None, f"it counts {value:g} in {name}")
            elif name.endswith("_seconds") and not 0 <= value <= self._connector.seconds + 1e-6:
                message = f"{name} is reported as {value:g}, {self._connector.seconds:g} s into the run"
                self.state.report(DURATIONS.broken_as(name), None, message)
            elif name in self._sums:
                self._reported[name] += int(value)
            elif name in self._gauges and self._uses:
                true = sorted(map(_GAUGES[name], self._uses))
                if not true[0] - 1e-9 <= value <= true[-1] + 1e-9:
                    message = f"{name} is reported as {value:g}, and is {_GAUGES[name](self._uses[-1]):g}"
                    self.state.report(TIER_GAUGES.broken_as(name), None, message)
        for source in stats.hits_by_source.keys() - {"HOST"} if self._has_one_tier else ():
            self.state.report(SOURCES, None, f"{stats.hits_by_source[source]} tokens are counted as {source}")

    def on_rest(self, *, crashed: bool) -> None:
        """The last copies before the engine goes idle may be counted only when it steps again."""
        state = self.state
        if crashed or not self._has_worked or state.lives.open or state.probe.has_work:
            return
        tally, before, self._has_worked = self._connector.tally, self._when_last_idle, False
        if self._rests_until_calm:
            self._rests_until_calm -= not state.transfers.copies_in_flight
            self._forgiven = tally.copy()
        for name, what in self._sums.items():
            most = math.inf if name.startswith(_OF_TROUBLE) else tally[what]
            if not before[what] - self._forgiven[what] <= self._reported[name] <= most:
                message = f"{name} adds up to {self._reported[name]:,}, and is {tally[what]:,}"
                state.report(TRAFFIC.broken_as(name), None, message)
        self._when_last_idle = Counter() if state.transfers.copies_in_flight else tally.copy()
