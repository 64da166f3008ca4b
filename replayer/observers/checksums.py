"""Find the first step at which two runs differ, in their outputs or in the state of any request, and say how."""

import zlib
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from vllm_trace.replayer.differences import OUTPUTS, comparable, describe, difference, without
from vllm_trace.replayer.observers.history import changed_fields
from vllm_trace.replayer.results import Change
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev


@dataclass
class Snapshot:
    """One step of one run."""

    outputs: list[tuple[str, list[Any]]] = field(default_factory=list)
    """The kind and the values of each event."""
    requests: dict[str, dict[str, Any]] = field(default_factory=dict)
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    free_blocks: int = 0


class StepChecksums(Observer):
    """Keeps a checksum of each step, and a full snapshot of the step `focus`."""

    def __init__(self, state: RunState, focus: int | None) -> None:
        super().__init__(state)
        self._focus, self._steps_before = focus, state.step
        self._turned = False
        self.checksums: list[int] = []
        self.snapshot = Snapshot()

    def _add(self, step: int, content: object) -> None:
        index = max(step - 1 - self._steps_before, 0)
        self.checksums += [0] * (index + 1 - len(self.checksums))
        self.checksums[index] = zlib.crc32(repr(content).encode(), self.checksums[index])

    def on_event(self, event: ev.Event) -> None:
        self._turned |= isinstance(event, ev.Turn)
        if isinstance(event, OUTPUTS):
            step = event.fields["step"] if isinstance(event, ev.Crash) else max(self.state.step, 1)
            event = without(event, self.state.added_fields)
            self._add(step, comparable(event))
            if step == self._focus:
                self.snapshot.outputs.append((ev.KIND_OF[type(event)], list(event)))

    def on_model_input(self, batch: Batch) -> None:
        assert batch.given is not None
        given = batch.given
        spans = zip(given.req_ids, given.starts, given.starts[1:], strict=False)
        inputs = {
            request_id: {
                "model input_ids": given.ids[start:end],
                "model positions": given.positions[start:end],
                "model slots": [slot for slots in given.slots for slot in slots[start:end]],
            }
            for request_id, start, end in spans
        }
        self._add(batch.step, inputs)
        if batch.step == self._focus:
            self.snapshot.inputs = inputs

    def on_rest(self, *, crashed: bool) -> None:
        probe, step = self.state.probe, max(self.state.step, 1)
        if self._turned or crashed:
            self._add(step, ([(it, probe.state(it)) for it in probe.held], probe.num_free_blocks))
            if step == self._focus:
                self.snapshot.requests = {request_id: probe.details(request_id) for request_id in probe.held}
                self.snapshot.free_blocks = probe.num_free_blocks
        self._turned = False


def first_difference(one: list[int], other: list[int], first_step: int) -> int | None:
    return next((step for step, (a, b) in enumerate(zip_longest(one, other), first_step) if a != b), None)


def differences(one: Snapshot, other: Snapshot) -> tuple[Change, ...]:
    outputs = [[ev.KINDS[kind](*values) for kind, values in it.outputs] for it in (one, other)]
    raised = [next((it for it in side if isinstance(it, ev.Crash)), None) for side in outputs]
    changes = []
    if describe(raised[0]) != describe(raised[1]):
        changes.append(Change(None, "raises", describe(raised[0]), describe(raised[1])))
    for pair in zip_longest(*outputs):
        if not any(isinstance(it, ev.Crash) for it in pair) and (change := difference(*pair)):
            changes.append(change)
            break
    for request_id in [it for it in one.inputs if it in other.inputs]:
        changes += changed_fields(request_id, one.inputs[request_id], other.inputs[request_id])
    for request_id in {**one.requests, **other.requests}:
        changes += changed_fields(request_id, one.requests.get(request_id, {}), other.requests.get(request_id, {}))
    if one.free_blocks != other.free_blocks:
        changes.append(Change(None, "free blocks", one.free_blocks, other.free_blocks))
    return tuple(changes)
