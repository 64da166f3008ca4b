"""Check that a sliding window gives its blocks back as it moves on."""

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer

WINDOW_MOVES = Rule("waste", "A request frees the blocks that its sliding window has left behind")


class Windows(Observer):
    def on_schedule(self, batch: Batch) -> None:
        state, limits = self.state, self.state.limits
        for request_id, row in batch.rows.items():
            # Drafts may be rejected, and a drafter looks further back than the model.
            settled = min(it.start for it in state.batches.rows_in_flight(row.track))
            settled -= limits.num_speculative_tokens * (limits.most_in_flight + 1)
            for number, group in enumerate(limits.groups) if not row.fresh else ():
                place = (settled - group.window) // group.block_size - 1 if group.window and group.positional else -1
                if place >= 0 and (block := state.probe.block_at(request_id, number, place)):
                    end = (place + 1) * group.block_size - 1
                    message = f"at position {row.start} it still holds block {block}, which ends at position {end}"
                    state.report(WINDOW_MOVES, request_id, message)
