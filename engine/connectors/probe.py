"""Read the settings and the state of the real KV connector that an engine runs. Nothing here changes it."""

import functools
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from vllm_trace.traces.scenario import connectors

_METRICS = {
    connectors.OFFLOADING: (
        "vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics",
        "vllm.v1.kv_offload.cpu.common",
    ),
    connectors.SIMPLE_OFFLOADING: ("vllm.v1.simple_kv_offload.metrics",),
}
"""The modules whose classes hold the names of a connector's metrics."""


class TierUse(NamedTuple):
    """How many chunks of a CPU tier are in each state."""

    capacity: int
    free: int
    cached: int
    """They hold KV, or will once their save has landed."""
    being_written: int
    being_read: int
    available: int
    """What the tier itself counts as free or evictable."""

    @property
    def pinned(self) -> int:
        return self.being_written + self.being_read


class ConnectorProbe:
    def __init__(self, core: Any) -> None:
        self._link, self._scheduler_side = core.model_executor.link, core.scheduler.connector
        config = core.vllm_config.kv_transfer_config
        self.num_workers: int = core.vllm_config.parallel_config.world_size
        self.name = str(getattr(config, "kv_connector", ""))
        extra = config.kv_connector_extra_config if self.name in connectors.NAMES else {}
        self.settings = connectors.extra_configs({"kv_connector": self.name, connectors.EXTRA_CONFIG: extra})
        """By name, its extra config and those of the connectors inside it. Each is empty for an unknown one."""

    def setting(self, key: str) -> Any:
        return next((it[key] for it in self.settings.values() if key in it), None)

    @property
    def runs_both_sides(self) -> bool:
        return hasattr(self._link.connector, "workers")

    @property
    def sides(self) -> dict[str, Any]:
        """Those that run, by the name under which a finding tells of their fields."""
        workers = {f"{it.name}.connector": it.real for it in getattr(self._link.connector, "workers", ())}
        return {"connector": self._scheduler_side, **workers} if self._link.machine is not None else {}

    @property
    def tally(self) -> Counter[str]:
        """What the stand-ins for the device and for NIXL have done so far."""
        tally: Counter[str] = self._link.machine.tally
        return tally

    @property
    def seconds(self) -> float:
        """Since the run began, on the connector's clock."""
        return float(self._link.machine.cluster.now)

    @property
    def has_had_trouble(self) -> bool:
        """Something has been made to fail or has been held back, or time has been let pass."""
        cluster = self._link.machine.cluster
        return bool(cluster.has_had_faults or cluster.has_had_delays)

    @property
    def metric_names(self) -> set[str]:
        """Those that this release has for the connectors that run."""
        return {name for it in self.settings for name in _metrics_of(it)}

    @property
    def spent_handles(self) -> dict[str, Collection[int]]:
        """NIXL's handles that are of no more use and have not been released."""
        workers = (it for it in getattr(self._link.connector, "workers", ()) if it.gpu.agent)
        return {f"{it.name}.connector.nixl_wrapper's handles": it.gpu.agent.spent_handles for it in workers}

    @property
    def sends_heartbeats(self) -> bool:
        """Before 0.22, NIXL's prefiller has one long timeout instead of a lease that the decoder renews."""
        return any(hasattr(it, "_heartbeat_interval") for it in self._schedulers())

    @property
    def saved_later(self) -> set[str]:
        """The finished requests that OffloadingConnector will save when it has room, unless their blocks are reused."""
        return {request_id for it in self._schedulers() for request_id in getattr(it, "_draining_req_ids", ())}

    @property
    def request_settings(self) -> Collection[str]:
        """The fields that this release's OffloadingConnector keeps for a request, its limits among them."""
        modules = (sys.modules[type(it).__module__] for it in self._schedulers())
        states = (getattr(it, "RequestOffloadState", None) for it in modules)
        return [name for it in states for name in getattr(it, "__dataclass_fields__", ())]

    @property
    def saves_only_prompts(self) -> bool:
        return any(getattr(getattr(it, "config", None), "offload_prompt_only", False) for it in self._schedulers())

    def tier_use(self) -> TierUse | None:
        """Of an offloading connector's CPU tier. None if there is none, or if this release keeps it otherwise."""
        for scheduler in self._schedulers():
            if pool := getattr(scheduler, "cpu_block_pool", None):
                return _of_a_block_pool(pool)
            manager = getattr(scheduler, "manager", None)
            if hasattr(manager := getattr(manager, "primary_tier", manager), "_policy"):
                return _of_a_manager(manager)
        return None

    def _schedulers(self) -> Iterator[Any]:
        for it in getattr(self._scheduler_side, "_connectors", [self._scheduler_side]):
            yield getattr(it, "connector_scheduler", None) or getattr(it, "scheduler_manager", None)


@functools.cache
def _metrics_of(connector: str) -> set[str]:
    if connector in connectors.BETWEEN_ENGINES:
        return {"bytes_transferred", "num_descriptors", "num_failed_transfers"}
    modules = [sys.modules.get(name) for name in _METRICS.get(connector, ())]
    classes = [it for module in filter(None, modules) for it in vars(module).values() if isinstance(it, type)]
    return {it for owner in classes for it in vars(owner).values() if isinstance(it, str) and it.startswith("vllm:")}


def _of_a_block_pool(pool: Any) -> TierUse:
    blocks = pool.blocks[1:]  # without the null block
    pinned, cached = [it for it in blocks if it.ref_cnt], sum(it.block_hash is not None for it in blocks)
    written = sum(it.block_hash is None for it in pinned)
    free = len(blocks) - cached - written
    return TierUse(len(blocks), free, cached + written, written, len(pinned) - written, pool.get_num_free_blocks())


def _of_a_manager(manager: Any) -> TierUse | None:
    """A chunk's ref_cnt is -1 until it has been written. Older releases call a chunk a block."""
    word = "chunks" if hasattr(manager, "_num_chunks") else "blocks"
    if not hasattr(manager, f"_get_num_free_{word}"):
        return None
    tables = (it for it in vars(manager._policy).values() if isinstance(it, dict))
    counts = {key: it.ref_cnt for table in tables for key, it in table.items() if hasattr(it, "ref_cnt")}.values()
    free, written, read = (
        getattr(manager, f"_get_num_free_{word}")(),
        sum(it < 0 for it in counts),
        sum(it > 0 for it in counts),
    )
    evictable = getattr(manager, f"_num_evictable_cache_{word}", len(counts) - written - read)
    return TierUse(getattr(manager, f"_num_{word}"), free, len(counts), written, read, free + evictable)
