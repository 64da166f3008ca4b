"""Follow each batch from its SchedulerOutput to its ModelRunnerOutput, as a correct worker would.

Under async scheduling a batch is made before the tokens that it consumes are known, and its positions assume
that all drafts in flight will be accepted. Both are settled when the batch lands, because batches land in order.
"""

from array import array
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import TYPE_CHECKING, Any

from vllm_trace.engine.interface import Allowed, ModelInput
from vllm_trace.traces.events import ModelOutput, Rewrite, Schedule
from vllm_trace.traces.requests import Life, max_tokens_of

if TYPE_CHECKING:
    from vllm_trace.engine.probe import Probe

Place = tuple[int, int]
"""An output token's streaming turn, and its index in that turn."""


@dataclass(eq=False, slots=True)
class Context:
    """What the worker holds of a request, from when it is sent whole until it is sent whole again."""

    life: Life
    tokens: list[int]
    base: int
    """The position of the request's first output token, were all its output in `tokens`."""
    inputs: list[tuple[int, object]]
    turn: int
    turn_start: int
    step: int
    sent: int
    """How many tokens the SchedulerOutput of `step` sent."""
    tables: "list[array[int]]"
    """Its blocks in each KV cache group."""
    limit: int
    """The length at which this turn meets max_tokens or max_model_len."""
    rejected: int = 0
    inherited_tables: list[list[int]] | None = None
    """The blocks that it had at the checkpoint. Empty if it had lost them, with a batch still in flight."""

    def place(self, position: int) -> Place:
        return self.turn, position - self.turn_start


@dataclass(eq=False, slots=True)
class Track:
    """A request, with what the worker and its grammar hold of it."""

    life: Life
    context: Context | None = None
    in_grammar: list[int] = field(default_factory=list)
    """The tokens that its grammar has accepted."""


@dataclass(eq=False, slots=True)
class Row:
    """One request's part of a batch."""

    track: Track
    context: Context
    turn: int
    start: int
    count: int
    drafts: list[int]
    new_blocks: list[list[int]] | None
    samples: bool
    rejected_before: int
    sampled: list[int]
    fresh: bool = False
    rewritten: bool = False
    missing: int = 0
    """How many of the positions that it computes have no token."""

    @property
    def position(self) -> int:
        """Where the first sampled token goes."""
        return self.start + self.count - len(self.drafts)

    @property
    def is_wanted(self) -> bool:
        """Its request, and its streaming turn, still go on."""
        life = self.track.life
        return life.finish_reason is None and life.turn == self.turn and not life.idle


@dataclass(eq=False, slots=True)
class Batch:
    step: int
    event: Schedule
    rows: dict[str, Row]
    strangers: list[str]
    """Scheduled ids that were never submitted, or that the worker was never sent."""
    given: ModelInput | None = None
    """What the replayed worker made of it."""
    allowed: Allowed | None = None
    """The grammar masks that it was sampled under, if the run makes up its tokens."""
    was_early: bool = False
    """It landed while there was room for another batch, so the engine didn't have to wait for it."""

    def as_computed(self, given: ModelInput) -> list[Row | None]:
        """The rows in the worker's order, less the drafts that it may drop and did."""
        rows = list(map(self.rows.get, given.req_ids))
        for number, row in enumerate(rows) if given.may_drop_drafts else ():
            if row and 0 < (dropped := row.count - given.starts[number + 1] + given.starts[number]) <= len(row.drafts):
                rows[number] = replace(row, count=row.count - dropped, drafts=row.drafts[:-dropped])
        return rows


_NOTHING_NEW: Any = {"new_req_ids": [], "resumed_req_ids": [], "finished_req_ids": []}
_NONE: list[int] = []
"""Shared by all rows without drafts or tokens. The loops below run for each token, and set a replay's pace."""


class Batches:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self.tracks: dict[str, Track] = {}
        """The latest life of each id."""
        self.in_flight: dict[int, Batch] = {}

    def rows_in_flight(self, track: Track) -> list[Row]:
        rows = (batch.rows.get(track.life.request_id) for batch in self.in_flight.values())
        return [row for row in rows if row is not None and row.track is track]

    def schedule(self, step: int, event: Schedule) -> Batch:
        batch = self.in_flight[step] = Batch(step, event, {}, [])
        fresh, rows = [*event.new_req_ids, *event.resumed_req_ids], batch.rows
        for request_id in fresh:
            if track := self.tracks.get(request_id):
                track.context = self._context(step, track.life)
        for request_id, track, length, start, count, drafts, blocks in zip(
            event.req_ids,
            map(self.tracks.get, event.req_ids),
            self._probe.lengths(event.req_ids),
            event.num_computed_tokens,
            event.num_scheduled_tokens,
            event.draft_token_ids or repeat(_NONE),
            event.block_ids,
            strict=False,
        ):
            if track is None or length is None or (context := track.context) is None:
                batch.strangers.append(request_id)
                continue
            samples, turn = start + count >= length, track.life.turn
            rows[request_id] = Row(track, context, turn, start, count, drafts, blocks, samples, context.rejected, _NONE)
            if blocks:
                for table, new in zip(context.tables, blocks, strict=False):
                    table.extend(new)
        for request_id in rows.keys() & fresh:
            rows[request_id].fresh = True
        return batch

    def inherit(self, step: int, in_flight: list[tuple[int, Schedule]]) -> None:
        for request_id, track in self.tracks.items():
            context = track.context = self._context(step, track.life)
            state = self._probe.state(request_id)
            context.inherited_tables = self._probe.tables(request_id) if state and state.status == "RUNNING" else []
            for table, blocks in zip(context.tables, context.inherited_tables, strict=False):
                table.extend(blocks)
        seen: set[Context] = set()
        for number, event in in_flight:
            batch = self.schedule(number, event._replace(**_NOTHING_NEW, block_ids=[None] * len(event.req_ids)))
            for row in batch.rows.values():
                if row.context not in seen:  # its oldest row counted on drafts that have since been rejected
                    seen.add(row.context)
                    row.context.rejected = max(row.position - len(row.context.tokens), 0)
                row.rejected_before = 0

    def _context(self, step: int, life: Life) -> Context:
        tokens, inputs = self._probe.tokens(life.request_id), self._probe.inputs_besides_tokens(life.request_id)
        base, tables = len(tokens) - life.delivered, [array("i") for _ in self._probe.limits.groups]
        turn_start = base + life.before_turn
        limit = min(turn_start + (max_tokens_of(life.submit) or 0), self._probe.limits.max_model_len)
        return Context(life, tokens, base, inputs, life.turn, turn_start, step, len(tokens), tables, limit)

    def rewrite(self, event: Rewrite) -> None:
        rows = self.in_flight[event.batch].rows
        for request_id, drafts in zip(event.req_ids, event.draft_token_ids, strict=True):
            if request_id in rows and len(drafts) == len(rows[request_id].drafts):
                rows[request_id].rewritten = rows[request_id].rewritten or drafts != rows[request_id].drafts
                rows[request_id].drafts = drafts

    def about_to_land(self, step: int) -> Batch:
        """Take back the drafts that were rejected while this batch waited."""
        batch = self.in_flight[step]
        for row in batch.rows.values() if self._probe.limits.num_speculative_tokens else ():
            row.start -= row.context.rejected - row.rejected_before
            row.rejected_before = row.context.rejected
        return batch

    def land(self, event: ModelOutput) -> Batch:
        batch = self.about_to_land(event.batch)
        del self.in_flight[event.batch]
        for row, sampled in zip(batch.rows.values(), map(event.sampled().get, batch.rows), strict=True):
            context = row.context
            tokens, position = context.tokens, row.start + row.count - len(row.drafts)
            if position > len(tokens):
                row.missing = position - len(tokens)
            if sampled:
                if position != len(tokens):
                    tokens[max(position, 0) :] = [0] * row.missing
                tokens += sampled
                row.sampled = sampled
                if row.drafts:
                    context.rejected += max(len(row.drafts) + 1 - len(sampled), 0)
        return batch
