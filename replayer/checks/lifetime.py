"""Check that a batch's output affects only the request that it was made for, and that an ended one gets no more."""

import operator

from vllm_trace.engine.interface import RequestState
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Delivery

OWN_OUTPUT = Rule("lifetime", "A batch's output reaches only the request that the batch was made for")
OWN_TURN = Rule("lifetime", "Tokens sampled for a streaming turn that has stopped are not delivered")
OVER = Rule("lifetime", "A request that is over is not scheduled and gets no more tokens")
_COUNTS = operator.attrgetter("num_tokens", "num_output_placeholders")
_STILL_SCHEDULED = OVER.broken_as("it is scheduled")


class Lifetime(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._successors: list[tuple[Row, int, RequestState]] = []
        """Requests that bear the id of an older one in the batch being applied, as they were before."""

    def on_schedule(self, batch: Batch) -> None:
        for request_id in batch.strangers:
            message = "it is scheduled, but is over or was never sent to the worker"
            self.state.report(_STILL_SCHEDULED, request_id, message)
        for request_id in sorted(batch.rows.keys() - self.state.lives.open.keys()):
            reason = batch.rows[request_id].track.life.finish_reason
            self.state.report(_STILL_SCHEDULED, request_id, f"it is scheduled after its {reason}")

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        tracks = self.state.batches.tracks
        for request_id, row in batch.rows.items():
            if row.track is not tracks[request_id] and (request := self.state.probe.state(request_id)):
                self._successors.append((row, batch.step, request))

    def on_delivery(self, deliveries: list[Delivery], batch: Batch | None) -> None:
        for delivery in deliveries:
            request_id = delivery.life.request_id
            row = batch.rows.get(request_id) if batch else None
            if batch is None or row is None or not delivery.token_ids:
                continue
            if row.track.life is not delivery.life:
                self._report_stale(row, batch.step)
            elif row.turn != delivery.turn:
                made = f"batch {batch.step} was made for a turn that has since stopped"
                self.state.report(OWN_TURN, request_id, f"{made}, but its {delivery.token_ids} went to the client")
            elif delivery.late:
                message = f"it got {delivery.token_ids} after its end"
                self.state.report(OVER.broken_as("it gets tokens"), request_id, message)

    def on_event(self, event: ev.Event) -> None:
        if self._successors and isinstance(event, ev.Schedule | ev.ModelOutput | ev.Output):
            self.on_rest(crashed=False)

    def on_rest(self, *, crashed: bool) -> None:
        for row, step, before in self._successors:
            after = self.state.probe.state(row.track.life.request_id) or before
            if _COUNTS(after) != _COUNTS(before):
                self._report_stale(row, step)
        self._successors.clear()

    def _report_stale(self, row: Row, step: int) -> None:
        message = f"it was given {row.sampled} from batch {step}, made for the earlier request with its id"
        self.state.report(OWN_OUTPUT, row.track.life.request_id, message)
