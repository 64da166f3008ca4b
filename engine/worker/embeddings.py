"""The stand-in model's encoder, embedding table and M-RoPE. The runner's own code caches and gathers what they give."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

from vllm_trace.engine.interface import StandInFailed
from vllm_trace.engine.prompts import EMBEDDING_WIDTH, ImageSpan, Mark, rope_positions, source_of
from vllm_trace.engine.serde.freeze import digest_rows
from vllm_trace.engine.standins.link import ours
from vllm_trace.engine.worker.order import tensors
from vllm_trace.traces.errors import Cause

MISCOUNTED = Mark(2**24, 0)
"""Where the embeddings that a model is given don't match the positions that are marked for them."""


class Embedding:
    """The methods by which a runner knows a multimodal model."""

    supports_mrope = True
    requires_raw_input_tokens = False

    @ours
    def embed_multimodal(self, image: Any) -> list[Any]:
        with tensors.unobserved():
            outputs = [torch.zeros(count, EMBEDDING_WIDTH) for _, count in image.tolist()]
            for output, source in zip(outputs, image[:, 0], strict=True):
                output[:, 0], output[:, 1] = source, torch.arange(len(output))
        tensors.launch([image], results=outputs)
        return outputs

    @ours
    def embed_input_ids(self, input_ids: Any, multimodal_embeddings: Any = (), *, is_multimodal: Any = None) -> Any:
        with tensors.unobserved():
            embeddings = of_tokens(input_ids)
            for place, mark in placed(multimodal_embeddings, is_multimodal).items():
                embeddings[place, 0], embeddings[place, 1] = mark
        tensors.launch([input_ids, *multimodal_embeddings], results=[embeddings])
        return embeddings

    @ours
    def get_mrope_input_positions(self, input_tokens: Sequence[int], mm_features: Any) -> tuple[Any, int]:
        """Also returns how far a later token's position is from its index."""
        with tensors.unobserved():
            images, length = list(map(ImageSpan.of, mm_features)), len(input_tokens)
            *own, after = rope_positions(images, 0, length + 1)
            return torch.tensor(own).T.contiguous(), after[0] - length


def of_tokens(ids: Any) -> Any:
    embeddings = torch.zeros(len(ids), EMBEDDING_WIDTH)
    embeddings[:, 2] = ids
    return embeddings


def marks_in(embeddings: Any) -> dict[int, Mark]:
    """By place, of those that are no token's."""
    places = embeddings[:, 0].nonzero().flatten()
    return dict(zip(places.tolist(), map(Mark._make, embeddings[places, :2].long().tolist()), strict=True))


def placed(pieces: Sequence[Any], mask: Any) -> dict[int, Mark]:
    """A model puts the pieces, one after another, where the mask is set."""
    places = [] if mask is None else mask.nonzero().flatten().tolist()
    marks = [Mark(*it) for piece in pieces for it in piece[:, :2].long().tolist()]
    if len(marks) != len(places) or _stated_places(pieces) not in (None, places):
        return dict.fromkeys(places or [0], MISCOUNTED)
    return dict(zip(places, marks, strict=True))


def _stated_places(pieces: Sequence[Any]) -> list[int] | None:
    """Newer releases also tell a model where each piece goes, and some models go by that."""
    places: list[int] = []
    for piece in pieces:
        if (placement := getattr(piece, "mm_placement", None)) is None:
            return None
        start, end, is_embed = placement
        places += range(start, end) if is_embed is None else (start + is_embed.nonzero().flatten()).tolist()
    return places


class Payloads:
    """Puts the stand-in's inputs in place of a batch's pixels and prompt embeddings, which a trace doesn't hold."""

    def __init__(self, requests: Mapping[str, Any]) -> None:
        """`requests` are the scheduler's."""
        self._requests = requests
        self._lengths: dict[str, int] = {}

    @ours
    def put_into(self, scheduler_output: Any) -> Any:
        new = scheduler_output.scheduled_new_reqs
        if not any(it.mm_features or it.prompt_embeds is not None for it in new):
            return scheduler_output
        batch = copy.copy(scheduler_output)
        batch.scheduled_new_reqs = list(map(self._for_a_request, new))
        return batch

    def _for_a_request(self, data: Any) -> Any:
        data, request = copy.copy(data), self._requests[data.req_id]
        # Pixels that the scheduler has left out stay out. An older scenario's run never had any.
        pairs = zip(data.mm_features, request.mm_features, strict=False)
        data.mm_features = [
            it if it.data is None and own.data is not None else self._with_pixels(it) for it, own in pairs
        ]
        if data.prompt_embeds is not None:
            data.prompt_embeds = prompt_embeddings(data.prompt_embeds, data.prompt_token_ids)
        return data

    def _with_pixels(self, feature: Any) -> Any:
        length = len(ImageSpan.of(feature).places)
        if feature.modality == "prompt_embeds":
            raise _unsupported("embeddings in a chat")
        if self._lengths.setdefault(feature.identifier, length) != length:
            raise _unsupported("one image in two lengths")
        pixels = torch.tensor([source_of(feature.identifier), length])
        item = MultiModalKwargsItem({"image": MultiModalFieldElem(data=pixels, field=MultiModalBatchedField())})
        return dataclasses.replace(feature, data=item)


def _unsupported(what: str) -> StandInFailed:
    return StandInFailed(f"the worker can't be replayed with {what}", Cause.UNSUPPORTED, in_worker=True)


def prompt_embeddings(recorded: Any, prompt: Sequence[int] | None) -> Any:
    """For the last rows of a prompt, or all of them."""
    marks = list(map(Mark.of_a_row, digest_rows(recorded)["crc32"])) if len(recorded) else []
    ids = prompt[len(prompt) - len(marks) :] if prompt else [0] * len(marks)
    return torch.tensor([[*it, token] for it, token in zip(marks, ids, strict=True)], dtype=torch.float32).view(
        -1, EMBEDDING_WIDTH
    )
