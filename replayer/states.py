"""The state of requests after a step, in the scheduler and in the worker. A trace holds none; a replay has it."""

from dataclasses import dataclass
from typing import Any

from vllm_trace.engine.records import Halt
from vllm_trace.replayer.books import Books, Observer
from vllm_trace.traces import events as ev

_MOST_TOKENS = 16


@dataclass(frozen=True)
class Watch:
    """Every request after one step, or one request after each step that changes it."""

    step: int | None = None
    request: str | None = None


@dataclass(frozen=True)
class States:
    step: int
    requests: dict[str, dict[str, Any]]
    """The fields of each. Those of the worker begin with `worker.`."""


class Watcher(Observer):
    def __init__(self, books: Books, watch: Watch) -> None:
        super().__init__(books)
        self._watch, self._turned = watch, False
        self.states: list[States] = []

    def seen(self, event: ev.Event) -> None:
        self._turned |= isinstance(event, ev.Turn)

    def settled(self, *, crashed: bool) -> None:
        watch, probe, step = self._watch, self.books.probe, self.books.step
        turned, self._turned = self._turned, False
        if watch.step is not None and step > watch.step and not crashed:
            raise Halt
        if not (turned or crashed) or watch.step not in (None, step):
            return
        if watch.request is None:
            requests = {request_id: probe.details(request_id) for request_id in probe.held}
        else:
            # Whole token lists at every step would grow with the square of the request's length.
            fields = probe.details(watch.request).items()
            requests = {
                watch.request: {name: it[-_MOST_TOKENS:] if isinstance(it, list) else it for name, it in fields}
            }
        if self.states and self.states[-1].step == step:
            self.states.pop()
        before = self.states[-1].requests if self.states else {watch.request or "": {}}
        if requests != before:
            self.states.append(States(step, requests))
