"""Check what the worker gives the model besides token ids: embeddings, M-RoPE positions and LoRA adapters."""

from collections.abc import Iterator, Mapping

from vllm_trace.engine.interface import AdapterMapping, ModelInput
from vllm_trace.engine.prompts import UNREACHABLE, Mark, PromptParts, rope_positions, source_of
from vllm_trace.replayer.checks.worker.model_input import stage_of
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life

OWN_EMBEDDING = Rule("content", "Each position gets the embedding of its own token, image or prompt embedding")
DRAFTERS_EMBEDDING = Rule("content", "The drafter gets the image embeddings of the positions one after the model's")
OWN_ROPE = Rule("content", "Under M-RoPE, each token gets the positions that its prompt's images give it")
OWN_ADAPTER = Rule("content", "Each token and each row of logits is computed with its request's LoRA adapter")
FREES_EMBEDDINGS = Rule("waste", "A worker that frees prompt embeddings does so with the prompt's last chunk")

_Fault = tuple[Rule, str]
_PLAIN = PromptParts()


class Prompts(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._parts: dict[Life, dict[object, PromptParts]] = {}
        """By the context in which the request was sent to the worker. Most requests have none."""

    def on_model_input(self, batch: Batch) -> None:
        for request_id, row in batch.rows.items() if _has_more_than_ids(batch.given) else ():
            if row.context.inputs and row.context not in (known := self._parts.setdefault(row.track.life, {})):
                known[row.context] = self.state.probe.prompt_parts(request_id)

    def on_retire(self, life: Life) -> None:
        self._parts.pop(life, None)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if batch.given is None or not _has_more_than_ids(batch.given):
            return
        for given in batch.given.stages:
            first_logit = 0
            for number, row in enumerate(batch.as_computed(given)):
                if row is None:
                    return
                request_id, places = given.req_ids[number], range(given.starts[number], given.starts[number + 1])
                logits = range(first_logit, first_logit := first_logit + 1 + len(row.drafts))
                parts = self._parts.get(row.track.life, {}).get(row.context, _PLAIN)
                for rule, what in _faults(given, row, parts, places, logits) if row.is_wanted else ():
                    self.state.report(
                        rule, request_id, f"in batch {batch.step}{stage_of(batch, given)} {what}", step=batch.step
                    )


def _has_more_than_ids(given: ModelInput | None) -> bool:
    return given is not None and (given.embedded, given.rope_positions, given.adapters) != (None, None, None)


def _faults(given: ModelInput, row: Row, parts: PromptParts, places: range, logits: range) -> Iterator[_Fault]:
    start, end = row.start, row.start + len(places)
    if given.embedded is not None:
        yield from _of_embeddings(OWN_EMBEDDING, given.embedded, parts.marks(start, end), parts, start, places)
    # Only the first pipeline stage has an encoder, so by design a drafter in the last goes without images.
    if (drafters := given.embedded_for_the_drafter) is not None and not given.earlier_stages:
        due = PromptParts(parts.images).marks(start + 1, end + 1)
        # An image that begins just past the chunk need not be encoded yet.
        if places[-1] not in drafters and any(it.start == end for it in parts.images):
            due.pop(end, None)
        yield from _of_embeddings(DRAFTERS_EMBEDDING, drafters, due, parts, start + 1, places)
    if parts.rows and row.samples and row.track.life.request_id in given.held_embeddings:
        yield FREES_EMBEDDINGS, "its prompt is computed, and the worker still holds its embeddings"
    if given.rope_positions is not None:
        end -= len(row.drafts) * (start < row.context.sent)  # those that pad a prefill are always rejected
        pairs = zip(
            given.rope_positions[places.start : places.stop], rope_positions(parts.images, start, end), strict=False
        )
        for position, (own, right) in enumerate(pairs, start):
            if own != right:
                yield OWN_ROPE, f"its token {position} is at {own}, not {right}"
                break
    if given.adapters is not None:
        yield from _of_adapters(given.adapters, parts.adapter, places, logits if given.sampled_from else range(0))


def _of_embeddings(
    rule: Rule, embedded: Mapping[int, Mark], due: Mapping[int, Mark], parts: PromptParts, start: int, places: range
) -> Iterator[_Fault]:
    for position, place in enumerate(places, start) if embedded or due else ():
        if (own := embedded.get(place)) != (right := due.get(position)):
            yield rule, f"position {position} gets {_in_words(own, parts, right)}, not {_in_words(right, parts, right)}"
            return


def _in_words(mark: Mark | None, parts: PromptParts, right: Mark | None) -> str:
    if mark is None:
        return "a token's embedding"
    if mark == UNREACHABLE:
        return "what lies in memory that is freed or not pinned"
    if mark.source < 0:
        return "its prompt embedding" if mark == right else "another prompt embedding"
    name = next((it.name for it in parts.images if source_of(it.name) == mark.source), None)
    return "an embedding that is of none of its images" if name is None else f"embedding {mark.number} of {name!r}"


def _of_adapters(mapping: AdapterMapping, adapter: int, places: range, logits: range) -> Iterator[_Fault]:
    for what, ids, own in (("tokens", mapping.tokens, places), ("logits", mapping.logits, logits)):
        if (found := ids[own.start : own.stop]) != [adapter] * len(own):
            yield (
                OWN_ADAPTER.broken_as(what),
                f"its {len(own)} {what} have the adapters {found[:8]}, and its own is {adapter}",
            )
    if adapter and adapter not in mapping.loaded:
        yield OWN_ADAPTER.broken_as("not loaded"), f"its adapter, {adapter}, is not among those that are activated"
