"""Check that a grammar constrains all of a request's answer and none of its reasoning.

Each request is followed by a grammar of our own, which is given the tokens that the client got. That takes a tokenizer,
so these rules hold in scenarios and not in recordings.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life

if TYPE_CHECKING:
    from vllm_trace.engine.grammar import ReferenceGrammar

MASKED = Rule("content", "Once reasoning has ended, each token is sampled under the mask that those before it lead to")
GIVEN = Rule("content", "A grammar is given exactly the tokens of the answer, in order")
NOT_REASONING = Rule("content", "A grammar neither masks reasoning nor is given any")


class GrammarChecks(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._grammars: dict[Life, ReferenceGrammar] = {}
        self._refused: dict[Life, list[int]] = {}
        """The tokens that the engine's grammar was offered last, if it refused them."""
        self._landed: list[tuple[Batch, Row, int]] = []
        """Each with the number of tokens that the client had before."""

    def on_schedule(self, batch: Batch) -> None:
        for request_id in batch.event.new_req_ids:
            life = batch.rows[request_id].track.life if request_id in batch.rows else None
            if life is None or life.delivered or life.resumable or life in self._grammars:
                continue
            if (grammar := self.state.probe.reference_grammar(life.submit)) is not None:
                self._grammars[life] = grammar

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        if event.name == ev.GRAMMAR_ACCEPT and life in self._grammars:
            self._refused[life] = [] if event.fields.get("value") else event.fields["args"][0]

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        for life in self._grammars:
            row = batch.rows.get(life.request_id)
            if row is not None and row.track.life is life and row.sampled:
                self._landed.append((batch, row, life.delivered))

    def on_rest(self, *, crashed: bool) -> None:
        landed, self._landed = self._landed, []
        for batch, row, before in () if crashed else landed:
            life = row.track.life
            tokens = life.output[before:]
            if tokens and life in self._grammars and not self._follow(batch, row, tokens):
                del self._grammars[life]

    def _follow(self, batch: Batch, row: Row, tokens: list[int]) -> bool:
        """Returns whether there is anything left to judge of this request."""
        life = row.track.life
        grammar = self._grammars[life]
        if batch.allowed is None or tokens != row.sampled[: len(tokens)]:
            return False
        for index, token in enumerate(tokens):
            number = life.delivered - len(tokens) + index + 1
            self._check_mask(life, number, batch.allowed(life.request_id, index), batch.step)
            if not grammar.advance(token) or grammar.is_over:
                return False
        self._check_given(row, batch.step)
        return True

    def _check_mask(self, life: Life, number: int, mask: Sequence[int] | None, step: int) -> None:
        grammar = self._grammars[life]
        right = grammar.allowed()
        if mask is None and len(right) == self.state.limits.vocab_size:
            return
        if mask is not None and list(mask) == list(right):
            return
        how = "with no mask" if mask is None else f"under a mask that allows {len(mask)} tokens, from {list(mask[:3])}"
        message = f"its token {number} was sampled {how}; {len(right)} may come there, from {list(right[:3])}"
        if grammar.is_reasoning:
            rule = NOT_REASONING.broken_as("a wrong mask")
        else:
            rule = MASKED.broken_as("no mask" if mask is None else "another mask")
        self.state.report(rule, life.request_id, message, step=step)

    def _check_given(self, row: Row, step: int) -> None:
        life = row.track.life
        refused = self._refused.get(life, []) if life.finish_reason == "error" else []
        given, right = row.track.in_grammar + refused, self._grammars[life].content
        if not refused and (life.ended or given == right):
            return
        if len(given) > len(right) and given == life.output[-len(given) :]:
            message = f"its grammar was given {given[: len(given) - len(right)]}, which are reasoning"
            self.state.report(NOT_REASONING.broken_as("it is given"), life.request_id, message, step=step)
        elif given == right:
            message = f"it was ended because its grammar refused {refused}, which are valid there"
            self.state.report(GIVEN.broken_as("refused"), life.request_id, message, step=step)
        else:
            message = f"its answer has {len(right)} tokens, ending in {right[-4:]}"
            message += f", but its grammar was given {len(given)}, ending in {given[-4:]}"
            self.state.report(GIVEN, life.request_id, message, step=step)

    def on_retire(self, life: Life) -> None:
        self._grammars.pop(life, None)
        self._refused.pop(life, None)
