"""Choose the tokens and drafts of a scripted or guided run. They depend on request and position, never on batching."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from vllm_trace.engine.interface import WANTED_LOGPROBS, WANTED_PROMPT_LOGPROBS, Allowed, Sampling
from vllm_trace.replayer.state.batches import Batch, Context, Place, Row
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces.events import Drafts, Fields
from vllm_trace.traces.requests import Life, LifeKey, stop_tokens_of
from vllm_trace.traces.scenario.schema import Draft, Model

MOST_INVENTED = 64
"""Past the end of a recording, a request is ended within this many tokens."""


@dataclass
class TokenScript:
    """What the model says for one request."""

    says: tuple[int, ...] = ()
    """Its first tokens, as a scenario gives them."""
    fates: Mapping[int, Draft] = field(default_factory=dict)
    """A scenario's `drafts`, by the output token at which they begin."""
    tokens: dict[Place, int] = field(default_factory=dict)
    drafts: dict[Place, list[int]] = field(default_factory=dict)
    accepted: dict[Place, int] = field(default_factory=dict)
    """Under async scheduling drafts stay in the worker, and only their fate is known."""


class StandInModel:
    def __init__(self, state: RunState, scripts: Mapping[LifeKey, TokenScript], model: Model | None = None) -> None:
        """`model` is a scenario's. Without one, the scripts come from a recording."""
        self._state, self._token_scripts = state, scripts
        self._recorded, self._wrong_draft_every = model is None, model and model.wrong_draft_every
        self._last: Batch | None = None
        self._silent = TokenScript()
        self._invented: dict[LifeKey, int] = {}
        self.invented = 0
        """How many tokens were made up because the recording has none."""
        self.overdue: set[Life] = set()
        """Requests that should end now, and have no token that would end them."""
        self.endless: Collection[LifeKey] = ()
        """Requests that go on past their recorded tokens, until they are aborted."""

    def run(self, batch: Batch, allowed: Allowed) -> list[list[int]]:
        if batch.rows:
            self._last = batch
        rows = [batch.rows.get(request_id) for request_id in batch.event.req_ids]
        return [self._sample(row, allowed) if row is not None and row.samples else [] for row in rows]

    def wanted_logprobs(self, batch: Batch) -> Fields:
        """For a run with no worker, the fields that make the executor return logprobs with this batch."""
        counts, prompts, vocabulary = [], {}, self._state.limits.vocab_size
        for request_id, row in batch.rows.items():
            life = row.context.life
            params = (life.submit.fields.get("sampling_params") or {}).get("fields", {})
            if "logprobs" in params or "logprob_token_ids" in params:
                counts += [params.get("logprobs", 0) % (vocabulary + 1), len(params.get("logprob_token_ids", ()))]
            if "prompt_logprobs" in params and row.samples and row.position == row.context.turn_start > 1:
                prompts[request_id] = row.position - 1, params["prompt_logprobs"] % (vocabulary + 1)
        return {WANTED_LOGPROBS: max(counts, default=None), WANTED_PROMPT_LOGPROBS: prompts}

    def sample(self, batch: Batch, asked: list[Sampling], allowed: Allowed) -> list[list[int]]:
        """For the worker, at the positions and with the drafts that it really has. It samples prefill chunks too."""
        pairs = [(batch.rows.get(it.request_id), it) for it in asked]
        return [
            self._verify(row.context, it.position, it.drafts, allowed) if row and row.samples else [0]
            for row, it in pairs
        ]

    def propose(self, batch: Batch, positions: dict[str, int]) -> list[list[int]]:
        pairs = [(batch.rows.get(request_id), position) for request_id, position in positions.items()]
        return [self._propose(row.context, position) if row and row.samples else [] for row, position in pairs]

    def drafts(self) -> Drafts | None:
        """For the requests that sampled last, and those whose next batch waits for its drafts."""
        rows = dict(self._last.rows) if self._last else {}
        for batch in self._state.batches.in_flight.values():
            # The drafts of a request that is new in its batch are padding. No drafter has seen it.
            rows.update({request_id: row for request_id, row in batch.rows.items() if row.drafts and not row.fresh})
        contexts = [row.context if row.samples else None for row in rows.values()]
        return Drafts(list(rows), [self._propose(it, len(it.tokens)) if it else [] for it in contexts])

    def _sample(self, row: Row, allowed: Allowed) -> list[int]:
        drafts = row.drafts
        if drafts and max(drafts) < 0 and not row.fresh and not row.rewritten:
            drafts = self._propose(row.context, row.position)[: len(drafts)]
        return self._verify(row.context, row.position, drafts, allowed)

    def _verify(self, context: Context, first: int, drafts: list[int], allowed: Allowed) -> list[int]:
        life, sampled = context.life, []
        script = self._token_scripts.get(life.key, self._silent)
        accepted = script.accepted.get(context.place(first))
        for number, position in enumerate(range(first, first + len(drafts) + 1)):
            token = self._token(context, position, allowed(life.request_id, number))
            if self._recorded and context.place(position) not in script.tokens and not life.ended:
                self._invented[life.key] = self._invented.get(life.key, 0) + 1
                self.invented += 1
                if self._invented[life.key] >= MOST_INVENTED and life.key not in self.endless:
                    self.overdue.add(life)
                    token = next(iter(stop_tokens_of(life.submit)), token)
            sampled.append(token)
            if drafts[number : number + 1] != [token] or number == accepted:
                break
        return sampled

    def _propose(self, context: Context, position: int) -> list[int]:
        script, place = self._token_scripts.get(context.life.key, self._silent), context.place(position)
        if place in script.drafts:
            return script.drafts[place]
        count = self._state.limits.num_speculative_tokens
        right = [self._token(context, position + number, None) for number in range(count)]
        if self._recorded:
            return right[: script.accepted.get(place, 0)]
        every, vocabulary = self._wrong_draft_every, self._state.limits.vocab_size
        if (fate := script.fates.get(position - context.base)) is not None:
            return [(it + (n == fate.accepted)) % vocabulary for n, it in enumerate(right[: fate.proposed])]
        return [(it + bool(every and (position + n) % every == 0)) % vocabulary for n, it in enumerate(right)]

    def _token(self, context: Context, position: int, allowed: Sequence[int] | None) -> int:
        life, index = context.life, position - context.base
        script = self._token_scripts.get(life.key, self._silent)
        said = script.says[index] if 0 <= index < len(script.says) else script.tokens.get(context.place(position))
        if said is not None:
            return said
        rng = zlib.crc32(repr((life.key, index)).encode()) * 2654435761 >> 16
        stops = stop_tokens_of(life.submit)
        choices: Sequence[int] = range(self._state.limits.vocab_size) if allowed is None else allowed
        tries = (choices[(rng + n) % len(choices)] for n in range(min(len(stops) + 1, len(choices))))
        return next((token for token in tries if token not in stops), stops[0] if stops else 0)
