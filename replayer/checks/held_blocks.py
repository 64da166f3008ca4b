"""Check that a request still holds the blocks that its batch reads, whether or not anyone has overwritten them.

A block may be freed once the batch is launched, since the device runs batches in order. What the batch reads is known
only when it lands: if drafts before it are rejected, its window reaches further back than the scheduler assumed.
"""

from collections.abc import Iterator
from typing import NamedTuple

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev

HELD = Rule("lifetime", "No batch reads a block that its request has freed")

_FEW_ROWS, _FIRST_BLOCKS = 8, 3


class _Freed(NamedTuple):
    """A block in the worker's table that the scheduler no longer has there."""

    row: Row
    group: int
    place: int
    block: int


class HeldBlocks(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        limits, self._of_states = state.limits, state.probe.state_groups
        self._windows = {number: it.window for number, it in enumerate(limits.groups) if it.positional}
        # A Mamba state stands for all before it, so a token needs only the position before its own.
        self._windows |= dict.fromkeys(self._of_states, 2)
        self._slides = any(self._windows.values())
        self._slack = limits.num_speculative_tokens * (limits.most_in_flight - 1)
        self._freed: dict[int, list[_Freed]] = {}

    def on_schedule(self, batch: Batch) -> None:
        rows = batch.rows.items()
        every_row = self._slides or len(rows) <= _FEW_ROWS
        if freed := [it for name, row in rows if every_row or row.new_blocks for it in self._lost(name, row)]:
            self._freed[batch.step] = freed

    def _lost(self, request_id: str, row: Row) -> Iterator[_Freed]:
        """Blocks are freed from the front or all at once, so the first that it may read and the last tell enough."""
        for group, window in self._windows.items():
            table, size = row.context.tables[group], self.state.limits.groups[group].block_size
            first = max(row.start - self._slack - window + 1, 0) // size if window else 0
            last = min((row.start + row.count - 1) // size, len(table) - 1)
            for place in (*range(first, min(first + _FIRST_BLOCKS, last)), last) if last >= first else ():
                if table[place] and self.state.probe.block_at(request_id, group, place) != table[place]:
                    yield _Freed(row, group, place, table[place])

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        for row, group, place, block in self._freed.pop(batch.step, ()):
            size, window = self.state.limits.groups[group].block_size, self._windows[group]
            first, last = row.start - window + 1 if window else 0, row.start + row.count - 1
            ends = first // size, last // size
            is_read = place in ends if group in self._of_states else ends[0] <= place <= ends[1]
            if is_read and not row.track.life.ended:
                where = f"position {max(first, place * size)} from block {block}"
                message = f"in batch {batch.step} it reads {where}, which it had freed before that was launched"
                self.state.report(HELD, row.track.life.request_id, message, step=batch.step)
