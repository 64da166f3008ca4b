"""The rules on work and memory that the configuration says are saved.

A real server has more reasons to recompute or to keep a block than we can list, so they hold only in scenarios.
"""

from vllm_trace.replayer.checks.waste.cached_blocks import CachedBlocks
from vllm_trace.replayer.checks.waste.chunks import FullChunks
from vllm_trace.replayer.checks.waste.drafts import DraftsAreUsed
from vllm_trace.replayer.checks.waste.hits import Hits
from vllm_trace.replayer.checks.waste.reuse import PrefixHits
from vllm_trace.replayer.checks.waste.windows import Windows
from vllm_trace.replayer.state.run_state import Observer, RunState


def waste_checks(state: RunState) -> list[Observer]:
    probe, limits = state.probe, state.limits
    has_hits = probe.is_predictable and probe.setting("enable_prefix_caching") and not limits.pooling
    is_one_stage = probe.is_predictable and limits.pipeline_stages == 1
    applies: dict[type[Observer], object] = {
        PrefixHits: has_hits and probe.is_plain,
        CachedBlocks: has_hits and Hits.can_tell(state),
        Windows: probe.is_made_up and any(it.window for it in limits.groups),
        DraftsAreUsed: is_one_stage and limits.num_speculative_tokens,
        FullChunks: is_one_stage,
    }
    return [check(state) for check, is_on in applies.items() if is_on]
