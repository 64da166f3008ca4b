"""Check that the replayed worker's recurrent layers start from the state that `mamba.py` says a request has."""

from collections.abc import Mapping

from vllm_trace.engine.interface import StateMark, StateRead
from vllm_trace.replayer.checks.worker.model_input import stage_of
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import RunState

STATE_READ = Rule("content", "A recurrent layer goes on from the state that the token before left")

_LOADED = 2**23 - 1
"""In place of a batch's number."""


def _first_place(batch: Batch, row: Row) -> int | None:
    given, request_id = batch.given, row.track.life.request_id
    return given.starts[given.req_ids.index(request_id)] if given and request_id in given.req_ids else None


def mark_of(batch: Batch, row: Row, length: int) -> StateMark | None:
    """That of the state which this row leaves after so many tokens. None without the worker."""
    if (first := _first_place(batch, row)) is None:
        return None
    return StateMark.unpacked(StateMark(batch.step, first + length - row.start - 1, length).packed())


def load_into_the_worker(state: RunState, block: int, length: int) -> StateMark | None:
    """A connector's bytes don't reach the replayed worker, so its memory is given a mark in their place."""
    if (worker := state.probe.worker) is None:
        return None
    worker.load(block, mark := StateMark(_LOADED, 0, length))
    return mark


def check_the_states_read(state: RunState, batch: Batch, row: Row, due: Mapping[int, StateMark | None]) -> None:
    """`due` lacks a group, or has None for it, if it is not known what the worker holds."""
    request_id, last = row.track.life.request_id, batch.given
    if last is None or request_id not in last.req_ids:
        return
    # If a stage has other rows, the next gets the wrong tokens, and that is reported.
    for given in (it for it in last.stages if it.req_ids == last.req_ids):
        first, end = given.starts[given.req_ids.index(request_id) :][:2]
        for group, reads in given.states.items():
            read = next((it for it in reads if it.place == first and it.num_tokens == end - first), None)
            if fault := _fault(read, due.get(group), row.start):
                message = f"in batch {batch.step}{stage_of(batch, given) or ','} at position {row.start}, {fault[1]}"
                state.report(STATE_READ.broken_as(fault[0]), request_id, message, step=batch.step)


def _fault(read: StateRead | None, due: StateMark | None, start: int) -> tuple[str, str] | None:
    if read is None:
        return "no state slot", "the layer's metadata has no state slot for its tokens"
    for name, found in (("state", read.state), ("convolution window", read.window)):
        if found != due and (due or not start):
            form = "a stale state" if not start else "no state" if found is None else "another state"
            is_alike = _in_words(found) == _in_words(due)
            what = "another request's" if is_alike else _in_words(found)
            return form, f"its {name} from block {read.block} is {what}, and should be {_in_words(due)}"
    return None


def _in_words(mark: StateMark | None) -> str:
    if mark is None:
        return "empty"
    if not mark.length:
        return f"keys and values that attention wrote in batch {mark.batch}"
    origin = "a load" if mark.batch == _LOADED else f"batch {mark.batch}" if mark.batch else "a dummy batch"
    return f"that of {mark.length} tokens from {origin}"
