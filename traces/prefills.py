"""Tell prefill from decode in a SchedulerOutput. A preempted request prefills its own output again."""

from dataclasses import dataclass, field

from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life


@dataclass(slots=True)
class _Request:
    life: Life
    prompt_length: int
    prefill_end: int
    update_lengths: list[int] = field(default_factory=list)

    def num_tokens(self) -> int:
        """A streaming update replaces the last token of the turn before it."""
        updates = sum(length - 1 for length in self.update_lengths[: self.life.turn])
        return self.prompt_length + self.life.delivered + updates


class Prefills:
    def __init__(self) -> None:
        self._requests: dict[str, _Request] = {}

    def submit(self, event: ev.Submit, what: str, life: Life) -> None:
        """`what` and `life` are what `Lives.submit` returned for the event."""
        length = len(event.prompt_token_ids or ())
        if what == "submit":
            earlier_output = event.fields.get(ev.INHERITED) or 0
            self._requests[event.request_id] = _Request(life, length, length - earlier_output)
        elif what == "update":
            self._requests[event.request_id].update_lengths.append(length)

    def in_batch(self, event: ev.Schedule) -> set[str]:
        """The ids that prefill in this step. All others in it decode."""
        for request_id in (*event.new_req_ids, *event.resumed_req_ids):
            if admitted := self._requests.get(request_id):
                admitted.prefill_end = admitted.num_tokens()
        prefilling = set()
        for row, request_id in enumerate(event.req_ids):
            request = self._requests.get(request_id)
            drafts = len(event.draft_token_ids[row]) if event.draft_token_ids else 0
            is_chunk = event.num_scheduled_tokens[row] - drafts > 1
            is_last_token = request and not drafts and event.num_computed_tokens[row] < request.prefill_end
            if is_chunk or is_last_token:
                prefilling.add(request_id)
        return prefilling
