"""The model's stand-in in a guided replay. It answers by request and position, however they are batched."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_trace.engine.records import Allowed
from vllm_trace.replayer.batches import Batch, Context, Row
from vllm_trace.replayer.books import Books
from vllm_trace.traces.events import Drafts
from vllm_trace.traces.lives import Life, LifeKey, stop_tokens_of

MOST_INVENTED = 64
"""Past the end of a recording, a request is ended within this many tokens."""


@dataclass
class Speech:
    """What the model said for one request. Keys are indices into its output."""

    tokens: dict[int, int] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)
    accepted: dict[int, int] = field(default_factory=dict)
    """Under async scheduling drafts stay in the worker, and only their fate is known."""


class StandInModel:
    def __init__(
        self,
        books: Books,
        speeches: Mapping[LifeKey, Speech],
        *,
        recorded: bool,
        wrong_draft_every: int | None = None,
    ) -> None:
        self._books, self._speeches = books, speeches
        self._recorded, self._wrong_draft_every = recorded, wrong_draft_every
        self._last: Batch | None = None
        self._silent = Speech()
        self.invented = 0
        self.overdue: set[Life] = set()
        """Requests that should end now, and have no token that would end them."""

    def run(self, batch: Batch, allowed: Allowed) -> list[list[int]]:
        if batch.rows:
            self._last = batch
        rows = [batch.rows.get(request_id) for request_id in batch.event.req_ids]
        return [self._sample(row, allowed) if row is not None and row.samples else [] for row in rows]

    def drafts(self) -> Drafts | None:
        """For the requests that sampled last, and those whose next batch waits for its drafts."""
        rows = dict(self._last.rows) if self._last else {}
        for batch in self._books.batches.in_flight.values():
            rows.update({request_id: row for request_id, row in batch.rows.items() if row.drafts})
        proposals = [
            self._propose(row.context, len(row.context.tokens)) if row.samples else [] for row in rows.values()
        ]
        return Drafts(list(rows), proposals)

    def _sample(self, row: Row, allowed: Allowed) -> list[int]:
        life, drafts = row.track.life, row.drafts
        if drafts and max(drafts) < 0 and not row.fresh and not row.rewritten:
            drafts = self._propose(row.context, row.position)[: len(drafts)]
        speech, sampled = self._speeches.get(life.key, self._silent), []
        for number in range(len(drafts) + 1):
            index = row.index + number
            sampled.append(self._token(life, index, allowed(life.request_id, number)))
            if self._recorded and index not in speech.tokens and not life.ended:
                self.invented += 1
                if index + 1 >= len(speech.tokens) + MOST_INVENTED:
                    self.overdue.add(life)
                    sampled[-1] = (stop_tokens_of(life.submit) or sampled[-1:])[0]
            if drafts[number : number + 1] != sampled[-1:] or number == speech.accepted.get(row.index):
                break
        return sampled

    def _propose(self, context: Context, position: int) -> list[int]:
        speech, index = self._speeches.get(context.life.key, self._silent), position - context.base
        if index in speech.drafts:
            return speech.drafts[index]
        count = self._books.limits.num_speculative_tokens
        right = [self._token(context.life, index + number, None) for number in range(count)]
        if self._recorded:
            return right[: speech.accepted.get(index, 0)]
        every, vocabulary = self._wrong_draft_every, self._books.limits.vocab_size
        return [(it + bool(every and (position + n) % every == 0)) % vocabulary for n, it in enumerate(right)]

    def _token(self, life: Life, index: int, allowed: Sequence[int] | None) -> int:
        said = self._speeches.get(life.key, self._silent).tokens.get(index)
        if said is not None:
            return said
        dice = zlib.crc32(repr((life.key, index)).encode()) * 2654435761 >> 16
        stops = stop_tokens_of(life.submit)
        choices: Sequence[int] = range(self._books.limits.vocab_size) if allowed is None else allowed
        tries = (choices[(dice + n) % len(choices)] for n in range(min(len(stops) + 1, len(choices))))
        return next((token for token in tries if token not in stops), stops[0] if stops else 0)
