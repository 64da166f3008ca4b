"""Check that the model computes on the request's own tokens and KV, and the client gets what was sampled for it."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_trace.replayer.checks.shadow import BadRead, Reader, ShadowCache
from vllm_trace.replayer.failure import VALID_IDS, Rule
from vllm_trace.replayer.state.batches import Batch, Context, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Direction, Transfer, failures
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Delivery

OWN_TOKENS = Rule("content", "A request is sent to the worker as its prompt and the tokens that its client got")
OWN_KV = Rule("content", "Each KV slot that a request reads was computed from its own prefix")
SAMPLED = Rule("content", "The client gets exactly the tokens that were sampled for it, in order")
UNCHECKED = Rule("warning", "The content checks need positions that they can follow")

_ABSENT = None, Reader("", {}, [])


class Content(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._shadow = ShadowCache(state.limits.groups, range(state.limits.num_blocks * state.probe.is_restored))
        self._resident: dict[str, tuple[Context, Reader]] = {}
        self._loading: dict[Transfer, Reader] = {}
        self._loads_by_step: defaultdict[int, list[Transfer]] = defaultdict(list)
        self._on = True
        if not state.limits.autoregressive:
            self._turn_off("the model is not autoregressive")

    def take_over(self, earlier: "Content") -> None:
        """Go on with the shadow cache of the run that led to our checkpoint, but for blocks that are being written."""
        for _, reader in earlier._resident.values():
            earlier._shadow.catch_up(reader)
        rows = [row for batch in earlier.state.batches.in_flight.values() for row in batch.rows.values()]
        sizes = [group.block_size for group in self.state.limits.groups]
        spans = ((row.start - row.context.rejected + row.rejected_before, row.context.tables) for row in rows)
        unsure = {block for transfer in earlier._loading for block in transfer.blocks}
        for start, tables in spans:
            unsure.update(*(table[max(start, 0) // size :] for table, size in zip(tables, sizes, strict=True)))
        if earlier._on:
            self._shadow.take_over(earlier._shadow, unsure)

    def _turn_off(self, why: str) -> None:
        self._on = False
        self.state.report(UNCHECKED, None, f"they are off from here on, because {why}")
        self.state.caveat(f"the content checks were off, because {why}")

    def on_cache_discarded(self) -> None:
        self._shadow.spoil_all()

    def on_copy(self, source: int, target: int) -> None:
        self._shadow.copy(source, target)

    def on_saving(self, pairs: Sequence[Sequence[int]]) -> None:
        self._shadow.note_saves(pairs)

    def on_copy_from(self, peer: "Content", source: int, target: int) -> None:
        self._shadow.copy(source, target, peer._shadow)

    def on_schedule(self, batch: Batch) -> None:
        for request_id in (*batch.event.new_req_ids, *batch.event.resumed_req_ids):
            if self._on and request_id in batch.rows:
                self._check_tokens(request_id, batch.rows[request_id].context)

    def _check_tokens(self, request_id: str, context: Context) -> None:
        life, tokens, vocabulary = context.life, context.tokens, self.state.limits.vocab_size
        if tokens and (min(tokens) < 0 or (max(tokens) >= vocabulary and not context.inputs)):
            position = next(n for n, token in enumerate(tokens) if not 0 <= token < vocabulary)
            self.state.report(VALID_IDS, request_id, f"token id {tokens[position]} is at position {position}")
        if life.resumable or life.ended or "prompt_embeds" in life.submit.fields:
            return
        if tokens != (own := life.prompt + life.output):
            pairs = enumerate(zip(tokens, own, strict=False))
            position = next((n for n, (sent, right) in pairs if sent != right), min(len(tokens), len(own)))
            sent, right = tokens[position : position + 4], own[position : position + 4]
            self.state.report(OWN_TOKENS, request_id, f"from position {position} it has {sent}, not {right}")

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction == "load" and self._on:
            request_id, probe = transfer.life.request_id, self.state.probe
            inputs = _by_position(probe.inputs_besides_tokens(request_id))
            reader = Reader(request_id, inputs, probe.tokens(request_id), tables=transfer.tables)
            reader.hash_up_to(transfer.span.stop)
            self._loading[transfer] = reader
            if not transfer.asynchronous:
                self._loads_by_step[transfer.step].append(transfer)

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        if transfer is not None and transfer in self._loading:
            self._load(transfer)

    def _load(self, transfer: Transfer) -> None:
        """Unless its copies are known, a connector is trusted to bring the right KV for the tokens that it offered."""
        reader = self._loading.pop(transfer)
        if not self.state.transfers.are_followed:
            self._shadow.write(reader, transfer.span.start, transfer.span.stop, whole_blocks=True)
        for block in transfer.invalid:
            self._shadow.spoil(block)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if ev.REWRITTEN in event.fields and self._on:
            self._turn_off("the worker changed a SchedulerOutput")
        if not self._on:
            return
        for request_id in batch.event.finished_req_ids:
            self._evict(request_id)
        for copy in batch.event.fields.get("kv_cache_block_copies", ()):
            self.on_copy(copy["fields"]["src_block_id"], copy["fields"]["dst_block_id"])
        for transfer in self._loads_by_step.pop(batch.step, ()):
            self._load(transfer)
        # A batch writes all its KV before it reads any: a request may hit a prefix that another computes now.
        written, resident = [], self._resident
        for request_id, row in batch.rows.items():
            context, reader = resident.get(request_id, _ABSENT)
            if context is not row.context:
                if row.context.inherited_tables == []:
                    continue
                reader = self._admit(request_id, row.context)
            if row.new_blocks:
                self._shadow.extend_tables(reader, row.new_blocks)
            if reader.end == row.start < reader.private_until and row.count == 1 and not row.missing:
                reader.end += 1
            elif row.count > 0:
                self._write(reader, row)
                written.append((row, reader))
        for row, reader in written:
            if not row.track.life.ended:
                self._read(batch, row, reader)
        for block in failures(event)[0]:
            self._shadow.spoil(block)

    def _evict(self, request_id: str) -> None:
        if request_id in self._resident:
            self._shadow.release(self._resident.pop(request_id)[1])

    def _admit(self, request_id: str, context: Context) -> Reader:
        self._evict(request_id)
        reader = Reader(request_id, _by_position(context.inputs), context.tokens)
        self._resident[request_id] = context, reader
        self._shadow.extend_tables(reader, context.inherited_tables or [])
        return reader

    def _write(self, reader: Reader, row: Row) -> None:
        start = max(row.start, 0)
        self._shadow.catch_up(reader)
        del reader.hashes[start:]
        # Of the sampled tokens, all but the last were drafts, whose KV this batch has computed.
        reader.hash_up_to(row.position + max(len(row.sampled) - 1, 0))
        self._shadow.write(reader, start, row.start + row.count)

    def _read(self, batch: Batch, row: Row, reader: Reader) -> None:
        if row.missing:
            message = f"batch {batch.step} computes it up to position {row.position - 1}, but it has only"
            message = f"{message} {row.position - row.missing} tokens"
            self.state.report(VALID_IDS, reader.request_id, message, step=batch.step)
            return
        for bad in self._shadow.read(reader, max(row.start, 0), len(reader.hashes)):
            others = (bad.writer,) if bad.writer not in (None, reader.request_id) and bad.writer else ()
            self.state.report(OWN_KV, reader.request_id, _describe(bad, batch), step=batch.step, others=others)

    def on_delivery(self, deliveries: list[Delivery], batch: Batch | None) -> None:
        for delivery in deliveries:
            life, tokens = delivery.life, delivery.token_ids
            row = batch.rows.get(life.request_id) if batch else None
            if not tokens or not self._on:
                continue
            if row is None:
                message = f"it got {tokens}, but was not in the batch"
                self.state.report(SAMPLED.broken_as("never sampled"), life.request_id, message)
            elif row.track.life is not life or row.turn != delivery.turn:
                continue  # the lifetime checks say whose they were
            elif tokens != (row.sampled[: len(tokens)] if delivery.finish_reason else row.sampled):
                message = f"it got {tokens}, but {row.sampled} were sampled"
                self.state.report(SAMPLED.broken_as("other tokens"), life.request_id, message)
            elif (meant := row.position - row.context.base) != (index := life.delivered - len(tokens)):
                message = f"it got {tokens} as its token {index + 1}, but they were sampled as token {meant + 1}"
                self.state.report(SAMPLED.broken_as("out of order"), life.request_id, message)


def _by_position(inputs: list[tuple[int, object]]) -> dict[int, object]:
    merged: dict[int, object] = {}
    for position, value in inputs:
        merged[position] = (merged.get(position), value)
    return merged


def _describe(bad: BadRead, batch: Batch) -> str:
    reads = f"in batch {batch.step} it reads position {bad.position}"
    if bad.block is None:
        return f"{reads}, for which it has no block"
    if bad.writer is None:
        return f"{reads} from block {bad.block}, where that slot was never computed"
    return f"{reads} from block {bad.block}, which {bad.writer!r} computed from other tokens"
