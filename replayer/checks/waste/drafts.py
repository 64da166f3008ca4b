"""Check that speculative decoding takes place: drafts are made for a request that goes on, and are then verified."""

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, sampling_fields

SPECULATES = Rule("waste", "A request that goes on is given drafts, and they are scheduled if there is room")

_WIDTH, _SKIP = "num_spec_tokens_to_schedule", "skip_drafts"


class DraftsAreUsed(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._most = state.limits.num_speculative_tokens
        self._due: dict[Life, int] = {}
        """How many drafts each request has for its next step, if that is known."""
        self._in_the_worker: set[str] = set()
        """The requests that the worker drafted for in its last batch."""
        self._last_pass = 0

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Drafts):
            for request_id, drafts in zip(event.req_ids, event.draft_token_ids, strict=False):
                if (life := self.state.lives.latest.get(request_id)) in self._due:
                    self._due[life] = min(self._due[life], len(drafts))

    def on_schedule(self, batch: Batch) -> None:
        probe, fields = self.state.probe, batch.event.fields
        width = fields.get(_WIDTH, 0) if _WIDTH in probe.output_fields else self._most
        # Near max_model_len a drafter leaves out the whole batch.
        longest = max((it.start + it.count for it in batch.rows.values()), default=0)
        is_drafted = longest + 2 * self._most + 2 < self.state.limits.max_model_len
        for request_id, row in batch.rows.items():
            life = row.track.life
            due = self._due.pop(life, 0)
            if not row.fresh and len(row.drafts) < due and is_drafted and self._has_room(batch):
                message = f"it is scheduled with {len(row.drafts)} of its {due} drafts"
                self.state.report(SPECULATES.broken_as("they are not scheduled"), request_id, message)
            if row.samples and self._goes_on(row):
                if fields.get(_SKIP):
                    message = f"batch {batch.step} tells the worker to make none"
                    self.state.report(SPECULATES.broken_as("none are made"), request_id, message)
                if is_drafted and not sampling_fields(life.submit).get("structured_outputs"):
                    self._due[life] = width

    def on_model_input(self, batch: Batch) -> None:
        """A runner may forget the drafts of a request that sat out a batch, even an empty one."""
        if self.state.probe.is_a_saved_run:
            return  # a trace lacks the drafts that never left the device
        given, due = batch.given, self._in_the_worker if batch.step == self._last_pass + 1 else set()
        self._in_the_worker, self._last_pass = set(), batch.step
        assert given is not None
        self._in_the_worker.update(name for name, row in batch.rows.items() if row.track.life in self._due)
        for request_id, end in zip(given.req_ids, given.starts[1:], strict=False):
            row, proposed = batch.rows.get(request_id), given.proposed.get(request_id, [])
            is_owed = request_id in due and any(proposed[:1])
            if is_owed and row and row.drafts and not row.fresh and not any(given.ids[end - len(row.drafts) : end]):
                message = f"in batch {batch.step} the model gets zeros in their place"
                self.state.report(SPECULATES.broken_as("they are lost"), request_id, message, step=batch.step)

    def _goes_on(self, row: Row) -> bool:
        """Unless drafts that are still in flight are accepted."""
        coming = sum(it.samples for it in self.state.batches.rows_in_flight(row.track) if it.context is row.context)
        return len(row.context.tokens) + coming < row.context.limit

    def _has_room(self, batch: Batch) -> bool:
        """A drafter takes a share of the budget for each request."""
        probe = self.state.probe
        tokens = sum(batch.event.num_scheduled_tokens) + (len(batch.rows) + 1) * self._most
        return tokens < probe.token_budget and not 0 < probe.setting("long_prefill_token_threshold") <= self._most

    def on_retire(self, life: Life) -> None:
        self._due.pop(life, None)
