"""Find a request by an id, reading event by event only the steps in which that id may occur."""

import heapq
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.run import Run
from vllm_trace.traces.activity.segment import Segment
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.seek import Steps
from vllm_trace.traces.summary import RequestHistory, engine_ids, find_request, history_of

_ALSO_NAMING = ("finished_recving", "finished_sending")


class _Named(msgspec.Struct, gc=False):
    external_req_id: str | None = None


class _Names(NamedTuple):
    """Of a segment. The first three have an entry for each request that reached the engine or was turned away."""

    ids: list[str]
    external_ids: list[str | None]
    steps: list[int]
    named: Any
    """An Arrow array of every id that an event names."""
    last_step: int
    shares_with: set[int]
    """The segments that hold the beginnings of its prompts."""


class _Naming:
    columns: tuple[str, ...] = ("name", "shared_prompt", *_ALSO_NAMING)

    def take(self, segment: Segment) -> _Names:
        table, notes = segment.table, segment.rows(ev.Note)
        is_rejection = [it == ev.REJECTED for it in table["name"].take(notes).to_pylist()]
        rows = np.sort(np.concatenate([segment.submit_rows, notes[np.array(is_rejection, bool)]]))
        return _Names(
            table["request_id"].take(rows).dictionary_decode().fill_null("").to_numpy(zero_copy_only=False).tolist(),
            [it.external_req_id for it in segment.fields(rows, _Named)],
            segment.step[rows].tolist(),
            pa.concat_arrays([segment.ids, *(table[it].values.dictionary for it in _ALSO_NAMING)]),
            int(segment.step.max(initial=0)),
            set(segment.lists("shared_prompt").values.to_numpy()[::3].tolist()),
        )


def run_with_a_request(trace: Trace, request_id: str) -> tuple[Run, RequestHistory]:
    """The run, and what `find_request` gives."""
    run, external_ids, first_steps = Run(trace, _Naming()), dict[str, str | None](), dict[str, int]()
    parts: list[_Names] = [it for it, _ in run.answers]
    if trace.damage is not None or set[int]().union(*(it.shares_with for it in parts)) - set(trace.segment_numbers()):
        return run, find_request(trace, request_id)  # only a walk from the start knows which events are lost
    for part in parts:
        for own, external, step in zip(part.ids, part.external_ids, part.steps, strict=True):
            external_ids[own] = external or external_ids.get(own)
            first_steps.setdefault(own, step)
    *siblings, own = engine_ids(trace, external_ids, request_id)
    low = first_steps[own] - 1  # so that the step with which its first event is shown can be told
    high = max((it.last_step for it in parts if pc.index(it.named, own).as_py() >= 0), default=run.last_step)
    openings = (it for it in run.openings if low <= it.step <= high)
    events = heapq.merge(openings, Steps(trace).between(low, high), key=lambda it: it.time_us)
    return run, history_of(events, own, external_ids[own], request_id, siblings)
