"""The states that a run reaches, coarsely enough to recur. The search goes on from cases that reach rare ones.

A state is how a request was scheduled, or how an action met it, together with what happened to it just before. It is
made from the tap's events alone, so it means the same on every release.
"""

import functools
import zlib
from collections.abc import Hashable

from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.traces import events as ev


@functools.cache
def _number(label: Hashable) -> int:
    return zlib.crc32(repr(label).encode())


def kind_of(reached: int) -> int:
    """The part of a state's number that says what happened, whatever came before it and whatever its details."""
    return reached >> 32


def of_its_own_kind(number: int) -> int:
    return number << 32


class States(Observer):
    def __init__(self, state: RunState, *, worker: bool) -> None:
        super().__init__(state)
        limits = state.limits
        self._engine = (limits.most_in_flight, limits.num_speculative_tokens > 0, len(limits.groups), worker)
        self._before: dict[str, Hashable] = {}
        self.reached: set[int] = set()
        self.fewest_free = state.probe.num_free_blocks
        self.preempts = self.chunks = False
        self.blocks_copied = 0

    def _reach(self, request_id: str, label: Hashable, *detail: Hashable) -> None:
        kind = _number((self.state.limits.most_in_flight, label)) << 32
        self.reached.add(kind | _number((self._engine, self._before.get(request_id))))
        self.reached.add(kind | _number((self._engine, "in detail", detail)))
        self._before[request_id] = label

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call):
            for request_id in self.state.lives.open:
                self._reach(request_id, (event.name, repr(event.fields.get("args"))), len(self.state.batches.in_flight))

    def on_copy(self, source: int, target: int) -> None:
        self.blocks_copied += 1

    def on_copy_from(self, peer: "States", source: int, target: int) -> None:
        self.blocks_copied += 1

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        pending = self.state.transfers.pending
        transfers = (("load", request_id) in pending, ("save", request_id) in pending)
        self._reach(request_id, (what, progress and (progress.status, *progress[2:]), transfers))

    def on_schedule(self, batch: Batch) -> None:
        state, limits, event = self.state, self.state.limits, batch.event
        free, block = state.probe.num_free_blocks, limits.groups[0].block_size if limits.groups else 1
        self.fewest_free, self.preempts = min(self.fewest_free, free), self.preempts or bool(event.preempted_req_ids)
        for request_id in event.preempted_req_ids:
            self._reach(request_id, "preempted", min(len(event.req_ids), 2), bool(state.transfers.pending))
        for request_id, row in batch.rows.items():
            self.chunks |= not row.samples
            life, end = row.track.life, row.start + row.count
            earlier = tuple(
                (it.samples, it.turn == row.turn and it.track is row.track)
                for other in state.batches.in_flight.values()
                if other is not batch and (it := other.rows.get(request_id))
            )
            start = (request_id in event.resumed_req_ids, row.start > 0) if row.fresh else None
            fills_a_block = row.samples and (end + 1) % block == 0
            streaming = (min(life.turn, 2), bool(life.updates))
            label = (start, row.samples, bool(row.drafts), earlier, *streaming, fills_a_block)
            edges = (min(limits.max_model_len - end, 3), min(end % block, 2), row.count - len(row.drafts) == 1)
            self._reach(request_id, label, edges, len(batch.rows) > 1, free == 0)
