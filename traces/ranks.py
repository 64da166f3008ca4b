"""Find the streams of a trace that are the ranks of one data-parallel deployment."""

from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.summary import dig


def ranks_of(trace: Trace) -> list[Trace]:
    """By rank. Raises `CannotJudge` unless the trace has each rank that steps together with the others once."""
    size = dig(trace.header, "config", "fields", "parallel_config", "fields", "data_parallel_size")
    streams = [it for name in trace.streams if (it := Trace(trace.path, name)).header.get("data_parallel")]
    numbers = [it.header.get("data_parallel_rank") for it in streams]
    if len(numbers) != size or any(numbers.count(it) != 1 for it in range(len(numbers))):
        raise CannotJudge(f"the trace has the ranks {numbers}, and not each of {size} once.")
    return [streams[numbers.index(it)] for it in range(len(numbers))]


def whole_ranks(trace: Trace) -> list[Trace]:
    """Likewise, if each is there from its start-up. No checkpoint holds a wave."""
    ranks = ranks_of(trace)
    for it in (it for it in ranks if it.origins()[0].is_checkpoint):
        raise CannotJudge(f"the start of {it.stream} is no longer there.")
    return ranks
