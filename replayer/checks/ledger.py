"""Check that placeholders, reference counts and queues add up, and an idle engine holds nothing."""

from collections import Counter

from vllm_trace.replayer.checks.stall import PATIENCE
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev

PLACEHOLDERS = Rule("ledger", "A running request's placeholders stand for tokens that a batch in flight can bring")
QUEUES = Rule("ledger", "A live request is in one queue, and a finished one in none")
REFERENCES = Rule("ledger", "A block has a reference for each holder, and is free only when it has none")
IDLE = Rule("ledger", "An idle engine holds no request and no block")
_TOO_FEW_REFERENCES = REFERENCES.broken_as("too few references")

AUDITED = (QUEUES.words, REFERENCES.words)
"""Rules that need a walk over all blocks and requests. In a large engine they are not checked at every step."""

_CREDIT_A_STEP, _CREDIT_A_ROW = 16, 1
_ALWAYS_AUDITED = 256


class Ledger(Observer):
    def __init__(self, state: RunState, audit_steps: range) -> None:
        super().__init__(state)
        self._audit_steps = audit_steps
        self._touched: dict[str, Row] = {}
        self._credit, self.last_clean_audit = 0, state.step
        self._free_at_rest, self._reserved = state.probe.free_at_start, state.probe.reserved

    def on_schedule(self, batch: Batch) -> None:
        self._touched.update(batch.rows)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        self._touched.update(batch.rows)

    def on_rest(self, *, crashed: bool) -> None:
        state, touched, self._touched = self.state, self._touched, {}
        if crashed:
            return  # it died in the middle of its bookkeeping
        self._check_placeholders(touched)
        # An audit is paid for by the work since the last one, so its cost stays a fixed share of the replay's.
        self._credit += _CREDIT_A_STEP + _CREDIT_A_ROW * len(touched)
        blocks = state.limits.num_blocks
        if blocks <= _ALWAYS_AUDITED or self._credit >= blocks or state.step in self._audit_steps:
            self._credit = 0
            self.audit()
        at_rest = not state.lives.open and not state.transfers.pending
        if at_rest and (state.quiet_turns >= PATIENCE or not state.probe.has_work):
            self._check_idle()

    def _check_placeholders(self, touched: dict[str, Row]) -> None:
        state = self.state
        counts = state.probe.placeholders(touched)
        if not any(counts):
            return
        # Most requests wait for one token of the latest batch.
        latest = next(reversed(state.batches.in_flight.values()), None)
        rows, tracks = latest.rows if latest else {}, state.batches.tracks
        for request_id, count in zip(touched, counts, strict=True):
            row = rows.get(request_id)
            if not count or (count == 1 and row and row.samples and row.track is tracks[request_id]):
                continue
            due = sum(1 + len(row.drafts) for row in state.batches.rows_in_flight(tracks[request_id]) if row.samples)
            # While a request waits nobody reads its count, and it may yet be put right.
            if not 0 <= count <= due and (request := state.probe.state(request_id)) and request.status == "RUNNING":
                rule = PLACEHOLDERS.broken_as("negative" if count < 0 else "too many")
                state.report(rule, request_id, f"num_output_placeholders is {count}, with {due} tokens in flight")

    def audit(self) -> None:
        self._audit_queues()
        self._audit_blocks()
        if not self.state.findings:
            self.last_clean_audit = self.state.step

    def _audit_queues(self) -> None:
        probe = self.state.probe
        for request_id, count in Counter(it for ids in probe.queues().values() for it in ids).items():
            request = probe.state(request_id)
            if request is None or request.finished:
                self.state.report(QUEUES.broken_as("finished but queued"), request_id, "it is over, but still queued")
            elif count > 1:
                self.state.report(QUEUES.broken_as("queued twice"), request_id, f"it is queued {count} times")

    def _audit_blocks(self) -> None:
        probe = self.state.probe
        counts = probe.ref_counts()
        claims = Counter(probe.pins)
        for request_id in sorted(probe.block_holders()):
            if request_id not in probe.held:
                message = "the scheduler has dropped it, but it still holds blocks"
                self.state.report(REFERENCES.broken_as("leaked"), request_id, message)
            for block in probe.blocks_of(request_id):
                claims[block] += 1
                if claims[block] > (counts[block] or 0) and not self._reserved:
                    message = f"its block {block} has {claims[block]} holders, but a ref_cnt of {counts[block]}"
                    self.state.report(_TOO_FEW_REFERENCES, request_id, message)
        if (lowest := min(filter(None, counts), default=0)) < 0:
            self.state.report(_TOO_FEW_REFERENCES, None, f"block {counts.index(lowest)} has a ref_cnt of {lowest}")
        elif (unused := counts.count(0) - self._reserved) != probe.num_free_blocks:
            rule = REFERENCES.broken_as("leaked") if unused > probe.num_free_blocks else _TOO_FEW_REFERENCES
            self.state.report(rule, None, f"{unused} blocks have no reference, but {probe.num_free_blocks} are free")

    def _check_idle(self) -> None:
        probe = self.state.probe
        for request_id in probe.held:
            message = "it is over and has no transfer pending, but is still held"
            self.state.report(IDLE.broken_as("a request is held"), request_id, message)
        missing = self._free_at_rest - len(probe.pins) - probe.num_free_blocks
        if missing > 0 and not probe.held:
            message = f"{missing} blocks never came back to the pool"
            self.state.report(IDLE.broken_as("blocks are missing"), None, message)
