"""Check that a step computes as much of a prompt as its budget allows."""

import math

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer

FULL_CHUNKS = Rule("waste", "A prompt is cut only by a budget, an image, or a place where a Mamba state is cached")


class FullChunks(Observer):
    def on_schedule(self, batch: Batch) -> None:
        probe, limits = self.state.probe, self.state.limits
        # A drafter takes a share of the budget for each request, and may keep the prompt's last tokens together.
        drafted = (len(batch.rows) + 1) * limits.num_speculative_tokens
        spare = probe.token_budget - sum(batch.event.num_scheduled_tokens) - drafted
        threshold = probe.setting("long_prefill_token_threshold") or math.inf
        # A request that is preempted by priority gives its tokens back, after another's chunk was cut for them.
        for request_id, row in batch.rows.items() if spare > 0 and not batch.event.preempted_req_ids else ():
            end, life = row.start + row.count, row.track.life
            if row.samples or life.resumable or life.submit.fields.get("mm_features"):
                continue
            if row.count + limits.num_speculative_tokens >= threshold:
                continue
            unit = probe.state_groups and (probe.setting("prefix_match_unit") or probe.setting("block_size"))
            if not (unit and end % unit == 0) and len(row.context.tokens) - end > limits.num_speculative_tokens:
                message = f"its chunk ends at position {end}, and {spare} tokens of the budget are left"
                self.state.report(FULL_CHUNKS, request_id, message)
