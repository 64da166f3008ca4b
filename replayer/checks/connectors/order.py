"""Check that a connector's copy on a CUDA stream waits for the batches that still write its block."""

from collections import deque

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life

WAITS_FOR_THE_MODEL = Rule("order", "A connector's copy of a block waits for the batch that writes that block")


class CopyOrder(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._batches: deque[Batch] = deque(maxlen=2 * state.limits.most_in_flight + 1)

    def on_schedule(self, batch: Batch) -> None:
        if batch.rows:
            self._batches.append(batch)

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        for source, target, after, launched in event.fields.get("unordered", ()) if event.name == ev.COPIED else ():
            block, is_a_save = max(source, target), source >= 0
            for batch in (it for it in self._batches if after < it.step <= launched):
                if writer := self._writer(batch, block, to_its_end=is_a_save):
                    form = "a save" if is_a_save else "a load"
                    message = f"{form} copies block {block} with no wait for batch {batch.step}, which writes it"
                    self.state.report(WAITS_FOR_THE_MODEL.broken_as(form), writer, message)

    def _writer(self, batch: Batch, block: int, *, to_its_end: bool) -> str | None:
        """A block may be saved in part while its later slots are written, so a save is held only to one that fills."""
        for request_id, row in batch.rows.items():
            for group, table in zip(self.state.limits.groups, row.context.tables, strict=True):
                size = group.block_size
                last = row.position // size if to_its_end else -(-(row.start + row.count) // size)
                if group.positional and block in table[max(row.start, 0) // size : last]:
                    return request_id
        return None
