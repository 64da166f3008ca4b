"""Read from a layer's attention metadata which tokens its kernels would put into which slots."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any, NamedTuple


class Run(NamedTuple):
    """The tokens of one row of a batch."""

    places: Sequence[int]
    slots: list[int]
    """One for the state after its last token, or with drafts one for the state after each."""
    has_a_state: bool = True
    accepted: int | None = None
    """With drafts, how many tokens of the step before count. That says which of its states to go on from."""
    checkpoints: Sequence[tuple[int, int]] = ()
    """After how many of its tokens the state is saved to a further slot, and to which."""
    source: int | None = None
    """The slot that it starts from, if that is another."""


def runs_in(metadata: Any, block_size: int) -> Iterator[Run]:
    if getattr(metadata, "block_idx_last_computed_token", None) is not None:
        return _of_mamba_with_every_state(metadata, block_size)
    return _of_a_gated_delta_net(metadata) if hasattr(metadata, "spec_sequence_masks") else _of_mamba(metadata)


def _spans(query_start_loc: Any, first: int = 0) -> list[range]:
    return [range(first + start, first + end) for start, end in pairwise(query_start_loc.tolist())]


def _checkpoints(plan: Any) -> Iterable[tuple[int, int]]:
    if plan is None:
        return repeat((0, 0))
    return zip(plan.checkpoint_offsets.tolist(), plan.state_indices.tolist(), strict=True)


def _of_mamba(metadata: Any) -> Iterator[Run]:
    """The decodes come first in the batch."""
    if metadata.num_decodes and metadata.num_accepted_tokens is None:
        slots = metadata.state_indices_tensor_d.reshape(len(metadata.state_indices_tensor_d), -1)[:, :1].tolist()
        yield from (Run([place], it) for place, it in enumerate(slots[: metadata.num_decode_tokens]))
    elif metadata.num_decodes:
        rows = metadata.state_indices_tensor_d.tolist(), metadata.num_accepted_tokens.tolist()
        for places, slots, accepted in zip(_spans(metadata.query_start_loc_d), *rows, strict=False):
            yield Run(places, slots, accepted=accepted)
    if metadata.num_prefills:
        rows = metadata.state_indices_tensor_p.tolist(), metadata.has_initial_states_p.tolist()
        spans = _spans(metadata.query_start_loc_p, metadata.num_decode_tokens)
        checkpoints = _checkpoints(getattr(metadata, "checkpoint_meta", None))
        for places, slot, has_one, checkpoint in zip(spans, *rows, checkpoints, strict=False):
            yield Run(places, [slot], has_one, checkpoints=[checkpoint])


def _of_mamba_with_every_state(metadata: Any, block_size: int) -> Iterator[Run]:
    """In the cache mode `all`, the layer picks its slots from whole block tables, and saves a state in each block."""
    sources, targets = metadata.block_idx_last_computed_token.tolist(), metadata.block_idx_last_scheduled_token.tolist()
    for row, table in enumerate(metadata.state_indices_tensor_d.tolist() if metadata.num_decodes else ()):
        yield Run([row], [table[targets[row]]], source=table[sources[row]])
    if metadata.num_prefills:
        columns = metadata.state_indices_tensor_p, metadata.has_initial_states_p, metadata.num_computed_tokens_p
        rows = zip(*(it.tolist() for it in (*columns, metadata.block_idx_first_scheduled_token_p)), strict=False)
        spans = _spans(metadata.query_start_loc_p, metadata.num_decode_tokens)
        for row, (places, (table, has_one, computed, first)) in enumerate(
            zip(spans, rows, strict=False), metadata.num_decodes
        ):
            saved = [((it + 1) * block_size - computed, table[it]) for it in range(first, targets[row])]
            yield Run(places, [table[targets[row]]], has_one, checkpoints=saved, source=table[sources[row]])


def _of_a_gated_delta_net(metadata: Any) -> Iterator[Run]:
    """In a mixed batch, the rows with drafts are gathered apart from the others."""
    with_drafts = without = range(metadata.num_actual_tokens)
    has_others = metadata.num_prefills or metadata.num_decodes
    if metadata.spec_sequence_masks is not None:
        if has_others:
            with_drafts, without = metadata.spec_token_indx.tolist(), metadata.non_spec_token_indx.tolist()
        rows = metadata.spec_state_indices_tensor.tolist(), metadata.num_accepted_tokens.tolist()
        spans = _spans(metadata.spec_query_start_loc)[: metadata.num_spec_decodes]
        for span, slots, accepted in zip(spans, *rows, strict=False):
            yield Run(with_drafts[span.start : span.stop], slots, accepted=accepted)
    if has_others:
        slots = metadata.non_spec_state_indices_tensor.tolist()
        have_one = metadata.has_initial_state.tolist() if metadata.num_prefills else [True] * len(slots)
        spans, checkpoints = (
            _spans(metadata.non_spec_query_start_loc),
            _checkpoints(getattr(metadata, "checkpoint", None)),
        )
        for span, slot, has_one, checkpoint in zip(spans, slots, have_one, checkpoints, strict=False):
            yield Run(without[span.start : span.stop], [slot], has_one, checkpoints=[checkpoint])
