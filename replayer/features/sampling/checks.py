"""Check that the worker's sampler goes by each request's own parameters, tokens and grammar mask.

vLLM's sampler runs on the stand-in model's logits, up to the choice. What arrives there is compared with what the
request's SamplingParams say should arrive. So it doesn't matter how a runner keeps or moves that state.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_trace.engine.interface import ModelInput
from vllm_trace.engine.scores import Draw, SamplerView, Scores, model_logits
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import sampling_fields

OWN_STATE = Rule("content", "A request is sampled with its own parameters, token history and grammar mask")
FOLLOWED = Rule("warning", "The sampler is replayed")

_BANNED = -math.inf
_SHAPING = {
    *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "_bad_words_token_ids", "structured_outputs"),
    *("logprobs", "logprob_token_ids"),
}
_LAST_SEEDS = 1024


class Sampled(NamedTuple):
    """A row that has landed with tokens, and whose request and inputs are beyond doubt."""

    request_id: str
    row: Row
    params: ev.Fields
    prompt_length: int


def sampled_rows(state: RunState, batch: Batch, given: ModelInput) -> Iterator[Sampled]:
    """If the model got the wrong tokens, or the wrong logits were taken, the rules on its input say so."""
    taken = set(given.sampled_from or ())
    for request_id, end in zip(given.req_ids, given.starts[1:], strict=False):
        row = batch.rows.get(request_id)
        if row is None or not (row.sampled and row.samples and row.is_wanted) or row.missing:
            continue
        context, first, count = row.context, end - 1 - len(row.drafts), len(row.sampled)
        own = context.tokens[row.position - 1 : row.position - 1 + count]
        is_sound = given.ids[first : first + count] == own and given.positions[first] == row.position - 1
        # A checkpoint's submit has the output so far as a part of its prompt.
        is_whole = ev.INHERITED not in context.life.submit.fields or request_id not in state.inherited
        if is_sound and is_whole and taken.issuperset(range(first, end)) and context.turn == row.turn:
            yield Sampled(request_id, row, sampling_fields(context.life.submit), context.turn_start)


def is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-4)


class SamplingState(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._seeds: dict[int, None] = {}
        self._has_warned = self._is_asked_for = False

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Submit):
            params = sampling_fields(event)
            self._is_asked_for |= not _SHAPING.isdisjoint(params)
            if isinstance(seed := params.get("seed"), int):
                self._seeds[seed] = None
                if len(self._seeds) > _LAST_SEEDS:
                    del self._seeds[next(iter(self._seeds))]

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if batch.given is None or (view := batch.given.sampler) is None:
            return
        if view.draws is None:
            self._warn(batch, view)
            return
        for it in sampled_rows(self.state, batch, batch.given):
            for form, what in self._faults(it, view, view.draws.get(it.request_id, [])):
                self.state.report(OWN_STATE.broken_as(form), it.request_id, what, step=batch.step)
                break

    def _warn(self, batch: Batch, view: SamplerView) -> None:
        if not self._has_warned and (view.failure or self._is_asked_for):
            self._has_warned = True
            why = view.failure or "it would slow this run down, so large batches and most later ones go without it"
            self.state.report(FOLLOWED, None, f"sampling state and logprobs are unchecked: {why}", step=batch.step)

    def _faults(self, sampled: Sampled, view: SamplerView, draws: list[Draw]) -> Iterator[tuple[str, str]]:
        request_id, row, params, prompt_length = sampled
        if "thinking_token_budget" in params:  # it forces tokens, by rules of its own
            return
        params = {name: it for name, it in params.items() if name not in view.lacks}
        tokens, vocab_size = row.context.tokens, self.state.limits.vocab_size
        if len(draws) < len(row.sampled):
            yield "a draw is missing", f"it gets {len(row.sampled)} tokens from {len(draws)} rows of logits"
        for index, draw in enumerate(draws[: len(row.sampled)]):
            position = row.position + index
            where = f"for its token at position {position}"
            for name, got, wanted in self._settings(draw, params, position):
                yield f"a wrong {name}", f"{where} the sampler's {name} is {got}, not {wanted}"
            logits = model_logits(tokens[position - 1], position - 1, vocab_size)
            history = tokens[:prompt_length], tokens[prompt_length:position]
            expected = processed(logits, params, *history, view.allowed(request_id, index))
            if expected is None or (token := _first_difference(draw.logits, expected, vocab_size)) is None:
                continue
            got, wanted = draw.logits.of(token), expected.of(token)
            if _BANNED in (got, wanted):
                verdict = "banned" if got == _BANNED else "not banned"
                yield "a wrong mask", f"{where}, token {token} is {verdict}"
            else:
                yield "a wrong logit", f"{where}, token {token} has the logit {got:.4g}, not {wanted:.4g}"

    def _settings(self, draw: Draw, params: ev.Fields, position: int) -> Iterator[tuple[str, Any, Any]]:
        is_greedy, vocab_size = not params.get("temperature", 1), self.state.limits.vocab_size
        if draw.is_greedy != is_greedy:
            yield "kind of choice", *(("greedy", "random") if draw.is_greedy else ("random", "greedy"))
        if is_greedy:
            return
        top_k, top_p, seed = params.get("top_k", 0), params.get("top_p", 1.0), params.get("seed")
        if (vocab_size if draw.top_k is None else draw.top_k) != (top_k if 0 < top_k < vocab_size else vocab_size):
            yield "top_k", draw.top_k, top_k
        if not is_close(1.0 if draw.top_p is None else draw.top_p, top_p):
            yield "top_p", draw.top_p, top_p
        # A request without a seed may be given any, but not that of another.
        if draw.seed != seed and (isinstance(seed, int) or draw.seed in self._seeds):
            yield "seed", "another" if draw.seed not in self._seeds else draw.seed, seed
        if draw.counter not in (None, position - 1):
            yield "position for random numbers", draw.counter, position - 1


def processed(
    logits: Scores, params: ev.Fields, prompt: list[int], output: list[int], grammar: Sequence[int] | None
) -> Scores | None:
    """The logits as SamplingParams defines them. None where it leaves them open."""
    usual, values = logits.usual, dict(logits.others)
    for token, bias in items(params.get("logit_bias")):
        values[token] = values.get(token, usual) + bias
    if (factor := params.get("repetition_penalty", 1)) != 1:
        for token in {*prompt, *output}:
            value = values.get(token, usual)
            values[token] = value / factor if value > 0 else value * factor
    frequency, presence = params.get("frequency_penalty", 0), params.get("presence_penalty", 0)
    for token, count in Counter(output if frequency or presence else ()).items():
        values[token] = values.get(token, usual) - frequency * count - presence
    for allowed in (grammar, params.get("allowed_token_ids") or None):
        if allowed is not None:
            values, usual = {token: values.get(token, usual) for token in allowed}, _BANNED
    for *before, last in params.get("_bad_words_token_ids") or ():
        if not before or output[-len(before) :] == before:
            values[last] = _BANNED
    if len(output) < params.get("min_tokens", 0):
        values.update(dict.fromkeys(items(params.get("_all_stop_token_ids")), _BANNED))
    if max([usual, *values.values()]) == _BANNED:
        return None
    if temperature := params.get("temperature", 1):
        usual, values = usual / temperature, {token: it / temperature for token, it in values.items()}
    if temperature and params.get("min_p"):
        least = max([usual, *values.values()]) + math.log(params["min_p"])
        if any(is_close(it, least) for it in (usual, *values.values())):
            return None
        usual = usual if usual >= least else _BANNED
        values = {token: it if it >= least else _BANNED for token, it in values.items()}
    return Scores(usual, values)


def items(frozen: Any) -> list[Any]:
    """Of a list, set or dict, as an event holds it."""
    return list(frozen.get("items", ()) if isinstance(frozen, dict) else frozen or ())


def _first_difference(one: Scores, other: Scores, vocab_size: int) -> int | None:
    named = one.others.keys() | other.others.keys()
    unnamed = next(token for token in range(len(named) + 1) if token not in named)
    tokens = (token for token in (*sorted(named), unnamed) if 0 <= token < vocab_size)
    return next((token for token in tokens if not is_close(one.of(token), other.of(token))), None)
