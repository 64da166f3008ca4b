"""Check that logprobs are those of their request and position: as the worker makes them, and as they are handed on."""

import math
from collections.abc import Iterator

from vllm_trace.engine.scores import MOST_COLUMNS, Logprobs, Routed, SamplerView, Scores, model_logits
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.sampling.checks import Sampled, is_close, items, sampled_rows
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, sampling_fields

OWN_LOGPROBS = Rule("content", "The worker returns the logprobs that a request asked for, each of its own position")
OWN_PROMPT_LOGPROBS = Rule("content", "The worker returns a request's prompt logprobs, each of its own position")
HANDED_ON = Rule("content", "The client gets the logprobs that the worker returned for its tokens and its prompt")
PROMPTS_SCORED = Rule("warning", "Prompt logprobs are replayed")

_Fault = tuple[str, str]
"""Its form, and what happened."""


class WorkerLogprobs(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._waiting: set[Life] = set()
        """Requests that are due prompt logprobs, since the model has computed every position that is scored."""

    def on_model_input(self, batch: Batch) -> None:
        for request_id in (*batch.event.new_req_ids, *batch.event.resumed_req_ids):
            if (row := batch.rows.get(request_id)) is not None:
                life, params = row.context.life, sampling_fields(row.context.life.submit)
                first = params.get("prompt_logprob_start") or 0
                self._waiting.discard(life)
                if life.delivered or life.turn or "prompt_logprobs" not in params:
                    continue
                if row.start <= first:
                    self._waiting.add(life)
                elif "prompt_logprob_start" in params and self.state.probe.is_plain:
                    message = f"it asks for them from position {first}, and its prefix hit goes to {row.start}"
                    self.state.report(OWN_PROMPT_LOGPROBS.broken_as("a hit skips them"), request_id, message)

    def on_retire(self, life: Life) -> None:
        self._waiting.discard(life)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if (
            batch.given is None
            or (view := batch.given.sampler) is None
            or not (view.draws or view.prompt_logprobs or self._waiting)
        ):
            return
        for it in sampled_rows(self.state, batch, batch.given):
            for rule, faults in ((OWN_LOGPROBS, self._of_tokens), (OWN_PROMPT_LOGPROBS, self._of_prompt)):
                for form, what in faults(it, view):
                    self.state.report(rule.broken_as(form), it.request_id, what, step=batch.step)
                    break

    def _of_tokens(self, sampled: Sampled, view: SamplerView) -> Iterator[_Fault]:
        request_id, row, params, _ = sampled
        count, chosen = params.get("logprobs"), items(params.get("logprob_token_ids"))
        if view.draws is None or (count is None and not chosen):
            return
        got, tokens = view.logprobs.get(request_id, []), row.context.tokens
        if len(got) != len(row.sampled):
            yield "some are missing", f"it gets {len(row.sampled)} tokens, and logprobs for {len(got)}"
        for position, (own, draw) in enumerate(zip(got, view.draws[request_id], strict=False), row.position):
            logits = model_logits(tokens[position - 1], position - 1, self.state.limits.vocab_size)
            if view.logprobs_mode.startswith("processed"):
                logits = draw.logits
            elif (allowed := view.allowed(request_id, position - row.position)) is not None:
                logits = Scores(-math.inf, {it: logits.of(it) for it in allowed})  # raw ones come after the grammar
            yield from self._of_position(own, logits, tokens, position, count or 0, chosen, view)

    def _of_prompt(self, sampled: Sampled, view: SamplerView) -> Iterator[_Fault]:
        request_id, row, params, length = sampled
        if row.context.life not in self._waiting:
            if row.position > length and request_id in (view.prompt_logprobs or ()):
                yield "they come again", f"it gets them with its token at position {row.position}, long past its prompt"
            return
        self._waiting.remove(row.context.life)
        if view.prompt_logprobs is None:
            why = view.failure or "max_num_batched_tokens rows of logits would be too many"
            self.state.report(PROMPTS_SCORED, None, f"they are unchecked: {why}")
            return
        if row.position != length or row.context.inputs:
            return
        got, tokens = view.prompt_logprobs.get(request_id, []), row.context.tokens
        positions = range(1 + (params.get("prompt_logprob_start") or 0), length)
        if len(got) != len(positions):
            yield "some are missing", f"it gets prompt logprobs for {len(got)} positions, not {len(positions)}"
        for position, own in zip(positions, got, strict=False):
            logits = model_logits(tokens[position - 1], position - 1, self.state.limits.vocab_size)
            yield from self._of_position(own, logits, tokens, position, params["prompt_logprobs"], [], view)

    def _of_position(
        self,
        got: Logprobs,
        logits: Scores,
        tokens: list[int],
        position: int,
        count: int,
        chosen: list[int],
        view: SamplerView,
    ) -> Iterator[_Fault]:
        """`count` of the likeliest tokens are wanted, or else those that are `chosen`."""
        vocab_size, token, where = self.state.limits.vocab_size, tokens[position], f"at position {position}"
        count = min(len(chosen) or (vocab_size if count < 0 else count), MOST_COLUMNS - 1)
        ids, wanted = got.ids[: 1 + count], [token, *chosen[:count]]
        if len(ids) <= count or ids[: len(wanted)] != wanted:
            yield "other tokens", f"{where} they are for the tokens {ids}, not for {wanted} and {count} in all after it"
            return
        usual, others = logits.usual, list(logits.others.values())
        num_usual, most = vocab_size - len(others), max([usual, *others])

        if logits.of(token) == -math.inf:  # the stand-in has chosen what a real sampler could not
            return
        total = num_usual * math.exp(usual - most) + sum(math.exp(it - most) for it in others)
        shift = 0 if view.logprobs_mode.endswith("logits") else most + math.log(total)
        for own, value in zip(ids, got.values, strict=False):
            if not is_close(value, right := logits.of(own) - shift):
                yield "other values", f"{where} token {own} has the logprob {value:.5g}, not {right:.5g}"
        best = sorted([*others, *[usual] * min(count, num_usual)], reverse=True)[:count]
        if not chosen and not all(map(is_close, map(logits.of, ids[1:]), best)):
            yield "other tokens", f"{where} the tokens {ids[1:]} are not the likeliest"
        # Log-softmax can make equal what was nearly so, hence the range.
        ranks = [
            sum(it >= least for it in others) + num_usual * (usual >= least)
            for least in (logits.of(token), logits.of(token) - 1e-4)
        ]
        if not ranks[0] <= got.rank <= ranks[1]:
            yield "another rank", f"{where} its token has the rank {got.rank}, not {ranks[0]}"


class HandedOnLogprobs(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._batch: Batch | None = None
        state.probe.on_logprobs(self._judge)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        self._batch = batch

    def _judge(self, outputs: list[Routed]) -> None:
        """Called before the run's state has these outputs."""
        for it in outputs:
            row = self._batch.rows.get(it.request_id) if self._batch else None
            if row is None or not row.is_wanted:
                continue
            params = sampling_fields(row.context.life.submit)
            # Some releases take logprob_token_ids only together with a number of logprobs.
            is_open = "logprobs" not in params and "logprob_token_ids" in params and not it.rows
            wanted = it.own_rows if params.keys() & {"logprobs", "logprob_token_ids"} else []
            if wanted is not None and it.rows != wanted and not is_open:
                what = f"it gets the rows {it.rows} of the batch's logprobs, not {wanted}"
                self.state.report(HANDED_ON.broken_as("logprobs"), it.request_id, what)
            if it.prompt_logprobs_of != (it.request_id if it.has_prompt_logprobs else None):
                whose = "none" if it.prompt_logprobs_of is None else f"those of {it.prompt_logprobs_of!r}"
                self.state.report(HANDED_ON.broken_as("prompt logprobs"), it.request_id, f"it gets {whose}")
