"""Look ahead in a recording. The replayed worker samples a batch at its launch, before its output was recorded."""

from collections import deque
from collections.abc import Iterable, Iterator

from vllm_trace.traces import events as ev

_MOST_STEPS = 8
"""No batch stays in flight for longer."""


class ReadAhead:
    def __init__(self, events: Iterable[ev.Stamped]) -> None:
        self._source = iter(events)
        self._read: deque[ev.Stamped] = deque()
        self._step = self._landed = 0
        self._outputs: dict[int, ev.ModelOutput] = {}
        self._drafts: dict[int, ev.Drafts] = {}

    def __iter__(self) -> Iterator[ev.Stamped]:
        while self._read or self._pull():
            yield self._read.popleft()

    def _pull(self) -> bool:
        stamped = next(self._source, None)
        if stamped is None:
            return False
        self._read.append(stamped)
        self._step, event = stamped.step, stamped.event
        if isinstance(event, ev.ModelOutput):
            self._landed, self._outputs[event.batch] = event.batch, event
            for kept in (self._outputs, self._drafts):
                kept.pop(event.batch - 4 * _MOST_STEPS, None)
        elif isinstance(event, ev.Drafts):
            self._drafts[self._landed] = event
        return True

    def sampled(self, batch: int) -> dict[str, list[int]]:
        """Empty if the batch never landed."""
        while batch not in self._outputs and self._step <= batch + _MOST_STEPS and self._pull():
            pass
        return self._outputs[batch].sampled() if batch in self._outputs else {}

    def drafts(self, batch: int) -> dict[str, list[int]]:
        """Those proposed after this batch. Drafts that never left the device are known only if they were accepted."""
        accepted = {request_id: tokens[:-1] for request_id, tokens in self.sampled(batch + 1).items()}
        taken = self._drafts.get(batch, ev.Drafts([], []))
        rows = zip(taken.req_ids, taken.draft_token_ids, strict=False)
        return accepted | {request_id: drafts for request_id, drafts in rows if max(drafts, default=0) >= 0}
