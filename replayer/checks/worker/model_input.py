"""Check that the worker gives the model what the scheduler asked for: ids, positions, slots, rows and blocks.

A batch is judged when it lands, since only then is it known which tokens it was meant to consume. If it agrees
with its SchedulerOutput, the shadow KV cache of `content.py` speaks for the worker too.
"""

from collections import deque
from collections.abc import Iterable
from itertools import pairwise

from vllm_trace.engine.interface import ModelInput
from vllm_trace.replayer.failure import VALID_IDS, Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev

OWN_IDS = Rule("content", "The model gets a request's own tokens, each at its position")
OWN_SLOTS = Rule("content", "A token's KV is written to the slot of its position in the request's blocks")
OWN_LOGITS = Rule("content", "A request is sampled from the logits of its last token and its drafts")
DRAFTER_SLOTS = Rule("content", "The drafter writes KV only to the slots of its positions in the request's blocks")
DRAFTER_LENGTH = Rule("bounds", "The drafter writes no KV for a position past max_model_len")
ROWS = Rule("mirror", "The worker's batch has one row for each scheduled request, with its number of tokens")
BLOCKS = Rule("mirror", "The worker's block table for a request is the one that the scheduler sent")
DRAFTS = Rule("mirror", "A request's drafts are those that were proposed for it")
SAMPLES = Rule("mirror", "The worker returns tokens for a request exactly when its prefill is over")
HELD = Rule("mirror", "The worker drops a request when it is told that it has finished")

_BYTES_AN_ID = 4


class ModelInputs(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._landed: deque[Batch] = deque(maxlen=8)

    def on_model_input(self, batch: Batch) -> None:
        for request_id in batch.event.finished_req_ids:
            if request_id not in batch.rows and self.state.probe.worker_holds(request_id):
                self.state.report(HELD, request_id, "it is over, but the worker still holds its state")

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if batch.given is None:
            return
        self._judge_each_stage(batch, batch.given)
        self._landed.append(batch)
        for request_id, row in batch.rows.items():
            if row.samples != bool(row.sampled) and not self.state.limits.pooling and row.is_wanted:
                expected = "a token" if row.samples else "no token"
                message = f"batch {batch.step} returns {row.sampled} for it, but the scheduler expects {expected}"
                rule = SAMPLES.broken_as("a token is missing" if row.samples else "a token too many")
                self.state.report(rule, request_id, message, step=batch.step)

    def on_end(self) -> None:
        """A batch that never landed may be what killed the device. Only of the oldest are the tokens known."""
        for number, (step, batch) in enumerate(self.state.batches.in_flight.items()):
            if batch.given is not None and number == 0:
                self._judge_each_stage(self.state.batches.about_to_land(step), batch.given)
            elif batch.given is not None:
                self._check_valid(batch, batch.given)

    def _judge_each_stage(self, batch: Batch, last: ModelInput) -> None:
        for given in last.stages:
            self._judge(batch, given)

    def _judge(self, batch: Batch, given: ModelInput) -> None:
        self._check_valid(batch, given)
        event, starts = batch.event, given.starts
        counts = [end - start for start, end in pairwise(starts)]
        own = dict(zip(given.req_ids, counts, strict=True))
        scheduled = dict(zip(event.req_ids, event.num_scheduled_tokens, strict=True))
        rows = batch.as_computed(given)
        if given.may_drop_drafts:
            scheduled |= {request_id: row.count for request_id, row in zip(given.req_ids, rows, strict=True) if row}
        if own != scheduled or len(own) != len(counts):
            odd = next((it for it in {**scheduled, **own} if own.get(it) != scheduled.get(it)), None)
            where = f"in batch {batch.step}{stage_of(batch, given)}"
            message = f"it has {own.get(odd or '', 0)} tokens {where}, not {scheduled.get(odd or '', 0)}"
            self.state.report(ROWS, odd, message, step=batch.step)
            return
        wanted = [(number, row) for number, row in enumerate(rows) if row is not None and row.is_wanted]
        self._check_tokens(batch, given, wanted)
        for group in (number for number, it in enumerate(self.state.limits.groups) if it.positional):
            self._check_blocks(batch, given, wanted, group)
        if given.drafter_writes:
            self._check_drafter(batch, given, wanted)
        last_tokens = [] if event.draft_token_ids else [end - 1 for end in starts[1:]]
        if given.sampled_from not in (None, last_tokens):
            self._check_logits(batch, given, rows)

    def _report(self, rule: Rule, batch: Batch, given: ModelInput, number: int, what: str) -> None:
        message = f"in row {number} of batch {batch.step}{stage_of(batch, given)} {what}"
        self.state.report(rule, given.req_ids[number], message, step=batch.step)

    def _check_valid(self, batch: Batch, given: ModelInput) -> None:
        vocabulary, ids = self.state.limits.vocab_size, given.ids
        if min(ids) >= 0 and max(ids) < vocabulary:
            return
        for number, request_id in enumerate(given.req_ids):
            row = batch.rows.get(request_id)
            # The placeholders of an image may lie beyond the vocabulary.
            highest = float("inf") if row is not None and row.context.inputs else vocabulary
            for place in range(given.starts[number], given.starts[number + 1]):
                if not 0 <= ids[place] < highest:
                    what = f"the model gets token id {ids[place]} at position {given.positions[place]}"
                    origin = _origin(batch, self._landed, row, given.starts[number + 1] - place, given.positions[place])
                    self._report(VALID_IDS, batch, given, number, f"{what}, {origin}")
                    break

    def _check_tokens(self, batch: Batch, given: ModelInput, rows: list[tuple[int, Row]]) -> None:
        ids, positions, starts, lengths = given.ids, given.positions, given.starts, given.seq_lens
        for number, row in rows:
            first, start, count, tokens = starts[number], row.start, row.count, row.context.tokens
            is_at_the_end = count == 1 and positions[first] == start == lengths[number] - 1
            if is_at_the_end and tokens[start : start + 1] == [ids[first]]:
                continue
            own, end, stop = tokens[start : row.position], first + count - len(row.drafts), start + count
            if positions[first : first + count] != list(range(start, stop)) or lengths[number] != stop:
                span = f"{positions[first]} to {positions[first + count - 1]} of {lengths[number]}"
                what = f"it is at positions {span}, not {start} to {start + count - 1}"
                self._report(OWN_IDS.broken_as("wrong positions"), batch, given, number, what)
            elif ids[first : first + len(own)] != own and not row.missing:
                wrong = next(n for n, token in enumerate(own) if ids[first + n] != token)
                what = f"the model gets token {ids[first + wrong]} at position {start + wrong}, not its {own[wrong]}"
                if ids[first + wrong] >= 0:
                    self._report(OWN_IDS.broken_as("a wrong token"), batch, given, number, what)
            drafts = ids[end : first + count]
            # Runners fill in zeros where no draft could be made.
            if any(drafts) and min(drafts) >= 0 and drafts != row.drafts:
                proposed = given.proposed.get(given.req_ids[number], [])[: len(drafts)]
                if drafts != proposed:
                    self._report(DRAFTS, batch, given, number, f"its drafts are {drafts}, which were not proposed")

    def _check_blocks(self, batch: Batch, given: ModelInput, rows: list[tuple[int, Row]], group: int) -> None:
        size, window = self.state.limits.groups[group].block_size, self.state.limits.groups[group].window
        slots, tables, starts = given.slots[group], given.tables[group], given.starts
        width = len(tables) // len(given.req_ids)
        for number, row in rows:
            table, start, end, first = row.context.tables[group], row.start, row.start + row.count, starts[number]
            low, high = max(start - window + 1, 0) // size if window else 0, (end - 1) // size + 1
            if start < 0 or high > len(table) or given.positions[first] != start:
                continue  # the checks of positions and of the KV cache say so
            own = tables[number * width + low * _BYTES_AN_ID : number * width + high * _BYTES_AN_ID]
            if own != table[low:high].tobytes():
                sent, has = table[low:high].tolist(), memoryview(own).cast("i").tolist()
                self._report(BLOCKS, batch, given, number, f"its blocks end in {has[-8:]}, not {sent[-8:]}")
            elif end - start > 1 or slots[first] != table[high - 1] * size + start % size:
                for position, slot in enumerate(slots[first : first + row.count], start):
                    if slot != (right := table[position // size] * size + position % size):
                        what = f"position {position} is written to slot {slot}, not {right}"
                        self._report(OWN_SLOTS, batch, given, number, what)
                        break

    def _check_drafter(self, batch: Batch, given: ModelInput, rows: list[tuple[int, Row]]) -> None:
        size = self.state.limits.groups[0].block_size
        for number, row in rows:
            table = row.context.tables[0]
            for position, slot in (it for it in given.drafter_writes[number] if it[1] >= 0):
                what = f"the drafter writes position {position} to slot {slot}"
                if position >= self.state.limits.max_model_len:
                    self._report(DRAFTER_LENGTH, batch, given, number, what)
                elif position // size >= len(table) or slot != table[position // size] * size + position % size:
                    what += f", but its blocks end in {table[-4:].tolist()}"
                    self._report(DRAFTER_SLOTS, batch, given, number, what)

    def _check_logits(self, batch: Batch, given: ModelInput, rows: list[Row | None]) -> None:
        taken = iter(given.sampled_from or ())
        for number, row in enumerate(rows):
            end, count = given.starts[number + 1], 1 + len(row.drafts if row else ())
            places = [next(taken, -1) for _ in range(count)]
            if places != list(range(end - count, end)):
                what = f"it is sampled from the batch's tokens {places}, not from {end - count} to {end - 1}"
                self._report(OWN_LOGITS, batch, given, number, what)
                return


def stage_of(batch: Batch, given: ModelInput) -> str:
    """For a message. Empty without pipeline parallelism."""
    stages = batch.given.stages if batch.given else []
    return f", in pipeline stage {stages.index(given)}," if stages[1:] else ""


def _origin(batch: Batch, landed: Iterable[Batch], row: Row | None, from_end: int, position: int) -> str:
    """The step that put an invalid id where the model would meet it."""
    if row is None or from_end <= len(row.drafts):
        return f"where step {batch.step} scheduled a placeholder and no draft took its place"
    context = row.context
    if position < context.sent:
        return f"among the tokens that step {context.step} sent to the worker"
    rows = ((it.step, it.rows.get(context.life.request_id)) for it in landed)
    earlier = [step for step, own in rows if own and own.sampled and own.position <= position]
    return f"where step {earlier[-1] if earlier else context.step} left a placeholder for a token that it sampled"
