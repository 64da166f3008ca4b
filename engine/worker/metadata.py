"""Find what an attention kernel would trip over in the metadata that a runner gives it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from vllm import envs


def faults_in(common: Any, num_tokens: int, num_rows: int | None, *, is_a_graph: bool) -> Iterator[tuple[str, str]]:
    """Each is a field of this CommonAttentionMetadata, and what is wrong with it.

    `num_rows` leaves out the padding, and is None for a dummy batch. A graph sees only the tensors on the device.
    """
    starts, lengths = common.query_start_loc.tolist(), common.seq_lens.tolist()
    counts = [end - start for start, end in pairwise(starts)]
    if len(counts) != common.num_reqs or len(lengths) != common.num_reqs:
        yield "num_reqs", f"is {common.num_reqs}, with {len(counts)} queries and {len(lengths)} lengths"
        return
    if starts[0] or min(counts) < 0 or starts[-1] > num_tokens:
        yield "query_start_loc", f"is {starts}, in a batch of {num_tokens} tokens"
    # A request's own length is judged with its positions.
    is_wrong = lengths != counts if num_rows is None else any(lengths[num_rows:])
    if is_wrong:
        yield "seq_lens", f"is {lengths}, for queries of {counts} tokens"
    if is_a_graph:
        return
    if (on_the_host := common.query_start_loc_cpu.tolist()) != starts:
        yield "query_start_loc_cpu", f"is {on_the_host}, and {starts} on the device"
    for name, least in {
        "max_query_len": max(counts),
        "max_seq_len": max(lengths),
        "num_actual_tokens": starts[-1],
    }.items():
        if getattr(common, name) < least:
            yield name, f"is {getattr(common, name)}, and the batch has {least}"
    bounds = getattr(common, "seq_lens_cpu_upper_bound", None)
    if bounds is not None and any(bound < it for bound, it in zip(bounds.tolist(), lengths, strict=False)):
        yield "seq_lens_cpu_upper_bound", f"is {bounds.tolist()}, and seq_lens is {lengths}"


def faults_beside_a_graph(built: Any, captured: Any, num_tokens: int, num_rows: int) -> Iterator[tuple[str, str]]:
    """A backend plans a graph's kernels on the host, from the metadata that is built for this batch."""
    if built.num_reqs != captured.num_reqs:
        yield "num_reqs", f"is {built.num_reqs}, and was {captured.num_reqs} when the graph was captured"
    yield from faults_in(built, num_tokens, num_rows, is_a_graph=False)


def faults_in_the_mask(is_padding: Any, num_tokens: int) -> Iterator[tuple[str, str]]:
    """MoE layers skip the tokens that are marked as padding, unless a switch says that they don't."""
    if is_padding is None:
        return
    marks = is_padding.tolist()
    is_skipped, is_computed = any(marks[:num_tokens]), not all(marks[num_tokens:])
    if (is_skipped or is_computed) and getattr(envs, "VLLM_MOE_SKIP_PADDING", True):
        yield "is_padding", "is set for a request's token" if is_skipped else "is not set for the padding"
