"""Follow each batch from its SchedulerOutput to its ModelRunnerOutput, as a correct worker would.

Under async scheduling a batch is made before the tokens that it consumes are known, and its positions assume
that all drafts in flight will be accepted. Both are settled when the batch lands, because batches land in order.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_trace.engine.records import ModelInput
from vllm_trace.traces.events import ModelOutput, Rewrite, Schedule
from vllm_trace.traces.lives import Life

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
    rejected: int = 0
    sampled_at: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=4))
    """The position and the step of its latest sampled tokens."""

    def place(self, position: int) -> Place:
        return self.turn, position - self.turn_start


@dataclass(eq=False, slots=True)
class Track:
    """One life's dealings with the worker."""

    life: Life
    context: Context | None = None
    in_flight: int = 0
    sampling: int = 0
    tokens_due: int = 0
    """The most tokens that its batches in flight can bring."""
    in_grammar: list[int] = field(default_factory=list)
    """The tokens that its grammar has accepted."""


@dataclass(eq=False, slots=True)
class Row:
    track: Track
    context: Context
    turn: int
    start: int
    count: int
    drafts: list[int]
    new_blocks: list[list[int]] | None
    fresh: bool
    samples: bool
    rejected_before: int
    rewritten: bool = False
    missing: int = 0
    """How many of the positions that it computes have no token."""
    sampled: list[int] = field(default_factory=list)

    @property
    def position(self) -> int:
        """Where the first sampled token goes."""
        return self.start + self.count - len(self.drafts)

    @property
    def is_wanted(self) -> bool:
        """Its request, and its streaming turn, still go on."""
        life = self.track.life
        return life.finish_reason is None and life.turn == self.turn and not life.idle

    @property
    def index(self) -> int:
        """Which of the request's output tokens that is."""
        return self.position - self.context.base


@dataclass(eq=False, slots=True)
class Batch:
    step: int
    event: Schedule
    rows: dict[str, Row]
    strangers: list[str]
    """Scheduled ids that were never submitted, or that the worker was never sent."""
    given: ModelInput | None = None
    """What the replayed worker made of it."""


class Batches:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self.tracks: dict[str, Track] = {}
        """The latest life of each id."""
        self.in_flight: dict[int, Batch] = {}

    def schedule(self, step: int, event: Schedule) -> Batch:
        fresh = {*event.new_req_ids, *event.resumed_req_ids}
        batch = self.in_flight[step] = Batch(step, event, {}, [])
        for number, request_id in enumerate(event.req_ids):
            track, state = self.tracks.get(request_id), self._probe.state(request_id)
            if track is not None and request_id in fresh:
                tokens, inputs = self._probe.tokens(request_id), self._probe.inputs_besides_tokens(request_id)
                life, base = track.life, len(tokens) - track.life.delivered
                tables = [array("i") for _ in self._probe.limits.groups]
                track.context = Context(
                    life, tokens, base, inputs, life.turn, base + life.before_turn, step, len(tokens), tables
                )
            if track is None or track.context is None or state is None:
                batch.strangers.append(request_id)
                continue
            start, count = event.num_computed_tokens[number], event.num_scheduled_tokens[number]
            row = batch.rows[request_id] = Row(
                track,
                track.context,
                track.life.turn,
                start,
                count,
                event.draft_token_ids[number] if event.draft_token_ids else [],
                event.block_ids[number],
                request_id in fresh,
                start + count >= state.num_tokens,
                track.context.rejected,
            )
            for table, blocks in zip(track.context.tables, row.new_blocks or (), strict=False):
                table.extend(blocks)
            track.in_flight += 1
            track.sampling += row.samples
            track.tokens_due += row.samples * (1 + len(row.drafts))
        return batch

    def rewrite(self, event: Rewrite) -> None:
        rows = self.in_flight[event.batch].rows
        for request_id, drafts in zip(event.req_ids, event.draft_token_ids, strict=True):
            if request_id in rows and len(drafts) == len(rows[request_id].drafts):
                rows[request_id].rewritten = rows[request_id].rewritten or drafts != rows[request_id].drafts
                rows[request_id].drafts = drafts

    def about_to_land(self, step: int) -> Batch:
        """Take back the drafts that were rejected while this batch waited."""
        batch = self.in_flight[step]
        for row in batch.rows.values():
            row.start -= row.context.rejected - row.rejected_before
            row.rejected_before = row.context.rejected
        return batch

    def land(self, event: ModelOutput) -> Batch:
        batch = self.about_to_land(event.batch)
        del self.in_flight[event.batch]
        sampled = event.sampled()
        for request_id, row in batch.rows.items():
            context = row.context
            row.track.in_flight -= 1
            row.track.sampling -= row.samples
            row.track.tokens_due -= row.samples * (1 + len(row.drafts))
            row.missing = max(row.position - len(context.tokens), 0)
            row.sampled = sampled.get(request_id, [])
            if row.sampled:
                context.tokens[max(row.position, 0) :] = [0] * row.missing + row.sampled
                context.sampled_at.append((row.position, batch.step))
                context.rejected += max(len(row.drafts) + 1 - len(row.sampled), 0)
        return batch
