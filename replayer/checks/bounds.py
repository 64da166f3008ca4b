"""Check that each step keeps to the engine's limits, and each request to its max_tokens and to max_model_len."""

import math
from operator import add

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces.requests import Delivery, max_tokens_of

POSITIVE = Rule("bounds", "A scheduled request gets a positive number of tokens, from a position that exists")
TOKEN_BUDGET = Rule("bounds", "A step schedules no more tokens than max_num_batched_tokens")
SEQUENCES = Rule("bounds", "A step schedules no more requests than max_num_seqs")
MODEL_LENGTH = Rule("bounds", "No request grows past max_model_len")
LOOKAHEAD = Rule("bounds", "A request that goes on has slots for the tokens that its drafter computes")
CHUNKS = Rule("bounds", "Prompts are split only if chunked prefill is on, and at long_prefill_token_threshold")
WATERMARK = Rule("bounds", "A request is admitted beside others only if the watermark's blocks stay free")
MAX_TOKENS = Rule("bounds", "A request gets no more tokens than its max_tokens")


class Bounds(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        limits, setting = state.limits, state.probe.setting
        self._most_tokens = min(limits.max_num_batched_tokens, setting("max_num_scheduled_tokens") or math.inf)
        self._most_requests = setting("max_num_active_seqs") or limits.max_num_seqs
        # A real server may draft fewer tokens than it is configured for.
        self._lookahead = state.probe.lookahead if state.probe.is_made_up and not state.probe.is_restored else 0

    def on_schedule(self, batch: Batch) -> None:
        report, limits, event = self.state.report, self.state.limits, batch.event
        counts, starts = event.num_scheduled_tokens, event.num_computed_tokens
        within = min(counts, default=1) > 0 <= min(starts, default=0) and not event.draft_token_ids
        within = within and max(map(add, starts, counts), default=0) <= limits.max_model_len
        for request_id, row in () if within else batch.rows.items():
            if row.count <= len(row.drafts) or row.start < 0:
                drafts = f", {len(row.drafts)} of them drafts," if row.drafts else ""
                rule = POSITIVE.broken_as("a negative position" if row.start < 0 else "too few tokens")
                report(rule, request_id, f"it is scheduled {row.count} tokens{drafts} from position {row.start}")
            if (end := row.start + row.count) > limits.max_model_len:
                report(MODEL_LENGTH, request_id, f"it is scheduled up to {end} tokens, limit {limits.max_model_len}")
        if (total := sum(event.num_scheduled_tokens)) > self._most_tokens:
            report(TOKEN_BUDGET, None, f"{total} tokens are scheduled, limit {self._most_tokens}")
        if len(event.req_ids) > self._most_requests:
            report(SEQUENCES, None, f"{len(event.req_ids)} requests are scheduled, limit {self._most_requests}")
        for request_id, row in batch.rows.items() if self._lookahead else ():
            self._check_lookahead(request_id, row)

    def _check_lookahead(self, request_id: str, row: Row) -> None:
        """The first draft is sampled from a slot that the row has anyway. Some releases give a prefill no lookahead."""
        limits, last = self.state.limits, row.start + row.count + self._lookahead - 1
        if row.samples and not row.fresh and row.start + row.count + 1 < row.context.limit:
            for group, table in zip(limits.groups, row.context.tables, strict=True):
                if group.positional and (slots := len(table) * group.block_size) < min(last, limits.max_model_len):
                    self.state.report(LOOKAHEAD, request_id, f"it has {slots} slots, and its drafter needs {last}")

    def on_delivery(self, deliveries: list[Delivery], batch: Batch | None) -> None:
        longest = self.state.limits.max_model_len
        for delivery in deliveries:
            life, total = delivery.life, delivery.offset + len(delivery.token_ids)
            if (most := max_tokens_of(delivery.submit)) is not None and total > most:
                self.state.report(MAX_TOKENS, life.request_id, f"it got {total} tokens, limit {most}")
            length = len(life.prompt) + life.delivered
            if not life.resumable and len(life.prompt) < longest < length:
                self.state.report(MODEL_LENGTH, life.request_id, f"it has {length} tokens, limit {longest}")


class Settings(Observer):
    """The settings that shape a step. A model runner or a platform may overrule them, so only a scenario's hold."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        setting = state.probe.setting
        self._splits = setting("enable_chunked_prefill") or state.probe.state_groups
        self._longest_chunk = setting("long_prefill_token_threshold")
        self._is_adaptive = setting("long_prefill_token_threshold_adaptive")
        self._kept_free = int((setting("watermark") or 0) * state.limits.num_blocks)

    def on_schedule(self, batch: Batch) -> None:
        state, rows = self.state, batch.rows
        # Newer releases lift the threshold for a request that is alone, and may widen it to a fair share.
        longest = max(
            self._longest_chunk, state.limits.max_num_batched_tokens // max(len(rows), 1) * bool(self._is_adaptive)
        )
        for request_id, row in rows.items() if self._longest_chunk or not self._splits else ():
            if not (self._splits or row.samples or row.track.life.submit.fields.get("mm_features")):
                message = f"it is scheduled only {row.count} tokens, with chunked prefill off"
                state.report(CHUNKS.broken_as("a prompt is split"), request_id, message)
            elif self._splits and self._longest_chunk and len(rows) > 1 and row.count > longest:
                message = f"it is scheduled {row.count} tokens, limit {longest}"
                state.report(CHUNKS.broken_as("a chunk is too long"), request_id, message)
        if self._kept_free and len(rows) > 1:
            request_id, last = next(reversed(rows.items()))
            free = state.probe.num_free_blocks
            if last.fresh and free < self._kept_free and not state.probe.has_connector:
                state.report(WATERMARK, request_id, f"{free} blocks are left, limit {self._kept_free}")
