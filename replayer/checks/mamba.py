"""Check that a request goes on from a Mamba state that has absorbed exactly its own prefix.

With prefix caching, a batch reads a request's state from the block where its last batch left it, or from the block of
its last computed token if it is new. It leaves the state in the block of its last scheduled token. If accepted drafts
reach the end of a block, the state at that point is saved there. All of this follows from the SchedulerOutputs,
and `worker/states.py` holds the model runner to it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from vllm_trace.engine.interface import StateMark
from vllm_trace.replayer.checks.worker.states import check_the_states_read, load_into_the_worker, mark_of
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Context, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Direction, Transfer, failures
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life

OWN_STATE = Rule("content", "A Mamba state that a request goes on from has absorbed exactly its prefix")
NOT_WIPED = Rule("order", "No block is zeroed while a load that no stream orders writes to it")
CLEARED = Rule("content", "A block that may have held a Mamba state is zeroed before attention uses it")
UNFOLLOWED = Rule("warning", "The Mamba state that a prefix hit starts from is checked")

_TO_ZERO = "new_block_ids_to_zero"


class _State(NamedTuple):
    writer: Life
    length: int
    tokens: list[int]
    """Of these it has absorbed the first `length`."""
    inputs: list[tuple[int, object]]
    mark: StateMark | None = None
    """What it holds in the replayed worker. None if that is not known."""

    def prefix(self) -> tuple[list[int], list[tuple[int, object]]]:
        return self.tokens[: self.length], [it for it in self.inputs if it[0] < self.length]


class MambaStates(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._sizes = {group: state.limits.groups[group].block_size for group in state.probe.state_groups}
        self._blocks: dict[int, _State] = {}
        self._left_in: defaultdict[Life, dict[int, tuple[Context, int]]] = defaultdict(dict)
        """By group, the block in which a request's last batch left its state."""
        self._loading: dict[Transfer, _State] = {}
        self._being_saved: dict[tuple[int, int], _State | None] = {}
        self._on = True
        if state.probe.hides_states:
            state.report(UNFOLLOWED, None, "this release does not say where a state from inside a chunk is saved")

    def on_cache_discarded(self) -> None:
        self._blocks = {page: it for page, it in self._blocks.items() if page < 0}  # those in host memory

    def on_copy(self, source: int, target: int) -> None:
        self.on_copy_from(self, source, target)
        before, now = self._being_saved.pop((source, target), self._blocks.get(source)), self._blocks.get(source)
        if now and now is not before and (before is None or before.writer is now.writer):
            del self._blocks[target]  # the copy may have read it before it was computed

    def on_saving(self, pairs: Sequence[Sequence[int]]) -> None:
        known = self._being_saved
        self._being_saved = {(block, page): known.get((block, page), self._blocks.get(block)) for block, page in pairs}

    def on_copy_from(self, peer: "MambaStates", source: int, target: int) -> None:
        self._blocks.pop(target, None)
        if (found := peer._blocks.get(source)) is not None:
            is_loaded = target > 0 and (peer is not self or source < 0)
            mark = load_into_the_worker(self.state, target, found.length) if is_loaded else found.mark
            self._blocks[target] = found._replace(mark=mark)

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction == "load" and transfer.span:
            probe, request_id = self.state.probe, transfer.life.request_id
            inputs = probe.inputs_besides_tokens(request_id)
            self._loading[transfer] = _State(transfer.life, transfer.span.stop, probe.tokens(request_id), inputs)

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        if transfer is not None and transfer in self._loading:
            self._load(transfer)

    def _load(self, transfer: Transfer) -> None:
        loaded = self._loading.pop(transfer)
        for group, size in () if self.state.transfers.are_followed else self._sizes.items():
            block = _block(transfer.tables[group], loaded.length, size)
            # The worker has already run the batch that a synchronous load belongs to.
            mark = load_into_the_worker(self.state, block, loaded.length) if transfer.asynchronous and block else None
            self._blocks[block] = loaded._replace(mark=mark)
        for block in (0, *transfer.invalid):
            self._blocks.pop(block, None)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        self._on &= ev.REWRITTEN not in event.fields
        for copy in batch.event.fields.get("kv_cache_block_copies", ()):
            self.on_copy(copy["fields"]["src_block_id"], copy["fields"]["dst_block_id"])
        for transfer in [it for it in self._loading if not it.asynchronous and it.step <= batch.step]:
            self._load(transfer)
        # Unlike attention, every request reads its state before any is written.
        rows = [row for row in batch.rows.values() if row.count > 0 and row.context.inherited_tables != []]
        for row in rows:
            is_known = not (row.fresh and self.state.probe.hides_states)
            if self._on and is_known and row.start > 0 and not row.track.life.ended:
                self._read(batch, row)
            if self._on and batch.given and row.is_wanted:
                due = {group: self._source(row, group)[1] for group in self._sizes if is_known}
                marks = {group: it.mark for group, it in due.items() if it and it.length == row.start}
                check_the_states_read(self.state, batch, row, marks)
        for row in rows:
            self._write(batch, row)
        for block in failures(event)[0]:
            self._blocks.pop(block, None)

    def _source(self, row: Row, group: int) -> tuple[int, _State | None]:
        """The block from which a row takes its state, and what that holds."""
        earlier, block = self._left_in[row.track.life].get(group, (None, 0))
        if earlier is not row.context:
            block = _block(row.context.tables[group], row.start, self._sizes[group])
        return block, self._blocks.get(block)

    def _read(self, batch: Batch, row: Row) -> None:
        context, life = row.context, row.track.life
        for group in self._sizes:
            block, found = self._source(row, group)
            earlier = self._left_in[life].get(group, (None,))[0]
            if found is None:
                if self.state.probe.is_restored:
                    continue
                form, what = "never computed", "which holds no state"
            elif (earlier is context and found.tokens is context.tokens) or context.inherited_tables is not None:
                continue
            elif found.writer is life and life.turn and self.state.limits.num_speculative_tokens:
                continue  # the block has a state for each draft, and we don't see which the runner takes
            elif found.length != row.start:
                form, what = "another length", f"where {found.writer.request_id!r} left one of {found.length} tokens"
            elif found.prefix() != _State(life, row.start, context.tokens, context.inputs).prefix():
                form, what = "other tokens", f"which {found.writer.request_id!r} computed from other tokens"
            else:
                continue
            others = (found.writer.request_id,) if found and found.writer is not life else ()
            message = f"in batch {batch.step} it takes its state after {row.start} tokens from block {block}, {what}"
            self.state.report(OWN_STATE.broken_as(form), life.request_id, message, step=batch.step, others=others)

    def _write(self, batch: Batch, row: Row) -> None:
        context, life = row.context, row.track.life

        def after(length: int) -> _State:
            return _State(life, length, context.tokens, context.inputs, mark_of(batch, row, length))

        checkpoints, every_state = _checkpoints(batch, life.request_id), self.state.probe.saves_every_state
        accepted = row.position + max(len(row.sampled) - 1, 0)
        for group, size in self._sizes.items():
            table = context.tables[group]
            block = _block(table, row.start + row.count, size)
            self._left_in[life][group] = context, block
            first = (row.start + row.count - 1) // size + 1
            if self._on and sum(map(bool, table[first : first + len(row.drafts)])) < len(row.drafts):
                message = f"its {len(row.drafts)} drafts need a block each, and have {table[first:].tolist()}"
                self.state.report(OWN_STATE.broken_as("no block for a draft"), life.request_id, message)
            self._blocks[block] = after(accepted)
            if (boundary := accepted // size * size) >= row.position:
                self._blocks[_block(table, boundary, size)] = after(boundary)
            for length in range(row.start // size * size + size, accepted, size) if every_state else ():
                self._blocks[_block(table, length, size)] = after(length)
            if group in checkpoints:
                count, block = checkpoints[group]
                self._blocks[block] = after(row.start + count)
        self._blocks.pop(0, None)

    def on_retire(self, life: Life) -> None:
        self._left_in.pop(life, None)


class Zeroing(Observer):
    """Attention kernels read whole blocks, and a state's bytes may be NaN as keys and values."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        probe = state.probe
        is_on = probe.is_predictable
        self._groups = [n for n, it in enumerate(state.limits.groups) if is_on and it.is_full_attention]
        self._zeroed: set[int] = set()
        self._never_states = set() if _TO_ZERO in probe.output_fields else set(range(state.limits.num_blocks * is_on))
        """A release that zeroes no block is held to it only for those that did hold a state."""

    def on_transfer_start(self, transfer: Transfer) -> None:
        self._zeroed |= transfer.blocks if transfer.direction == "load" else set()  # it overwrites them whole

    def on_blocks_freed(self, blocks: list[int]) -> None:
        self._zeroed.difference_update(blocks)

    def on_schedule(self, batch: Batch) -> None:
        self._zeroed.update(to_zero := batch.event.fields.get(_TO_ZERO, ()))
        for transfer in (
            self.state.transfers.pending.values() if to_zero and self.state.probe.loads_are_unordered else ()
        ):
            if (
                transfer.direction == "load"
                and transfer.asynchronous
                and (both := transfer.blocks.intersection(to_zero))
            ):
                message = f"batch {batch.step} zeroes the blocks {sorted(both)[:8]}, which its load writes meanwhile"
                self.state.report(NOT_WIPED, transfer.life.request_id, message)
        for request_id, row in batch.rows.items():
            for group in self.state.probe.state_groups if row.new_blocks and self._never_states else ():
                self._never_states.difference_update(row.context.tables[group])
            for group in self._groups if row.new_blocks else ():
                table, size = row.context.tables[group], self.state.limits.groups[group].block_size
                first = max(-(-row.start // size), len(table) - len(row.new_blocks[group] if row.new_blocks else ()))
                if not row.track.life.resumable and (
                    dirty := sorted(set(table[first:]) - self._zeroed - self._never_states)
                ):
                    self.state.report(CLEARED, request_id, f"it gets the blocks {dirty[:8]}, which nobody zeroes")


def _checkpoints(batch: Batch, request_id: str) -> dict[int, list[int]]:
    """By group, after how many of its tokens in this batch a request's state is saved, and to which block."""
    plans = batch.event.fields.get("mamba_prefill_checkpoints") or {}
    return {group: it[request_id]["items"] for group, it in plans.get("items", ()) if request_id in it}


def _block(table: Sequence[int], length: int, size: int) -> int:
    """The block of the last of so many tokens, or the null block."""
    index = (length - 1) // size
    return table[index] if 0 <= index < len(table) else 0
