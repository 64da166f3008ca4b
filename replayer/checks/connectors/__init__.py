"""The rules that only vLLM's own KV connectors can break. Those for any connector are in `features/kv_connector.py`."""

from vllm_trace.replayer.checks.connectors.evictions import Evictions
from vllm_trace.replayer.checks.connectors.metrics import ConnectorMetrics
from vllm_trace.replayer.checks.connectors.offloaded import Offloaded
from vllm_trace.replayer.checks.connectors.offloaded_blocks import OffloadedBlocks
from vllm_trace.replayer.checks.connectors.order import CopyOrder
from vllm_trace.replayer.checks.connectors.request_limits import RequestLimits
from vllm_trace.replayer.checks.connectors.tier import TierLedger
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces.scenario.connectors import OFFLOADING


def connector_checks(state: RunState) -> list[Observer]:
    """`HandOver` is not among them, since it needs the router of two engines."""
    probe = state.probe
    if not probe.is_predictable:
        return []
    has_hits = probe.setting("enable_prefix_caching") and not state.limits.pooling
    is_whole = probe.connector.runs_both_sides
    applies: dict[type[Observer], object] = {
        CopyOrder: is_whole,
        TierLedger: is_whole and probe.connector.tier_use(),
        Offloaded: has_hits and Offloaded.can_follow(state),
        OffloadedBlocks: has_hits and is_whole and OffloadedBlocks.can_follow(state),
        RequestLimits: is_whole and probe.connector.name == OFFLOADING,
        ConnectorMetrics: is_whole and probe.collects_stats,
        Evictions: is_whole and probe.collects_stats and Evictions.can_follow(state),
    }
    return [check(state) for check, is_on in applies.items() if is_on]
