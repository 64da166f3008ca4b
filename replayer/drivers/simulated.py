"""Guided replay: drive an engine that may schedule as it likes, and answer it by request.

`script.py` directs such a run from a scenario, and `cues.py` from a recording.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm_trace.engine.interface import FAILED_LOADS, POOLED, Allowed, Moment, Sampling
from vllm_trace.replayer.checks.stall import PATIENCE
from vllm_trace.replayer.drivers.model import StandInModel
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.replayer.state.transfers import Direction
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev

if TYPE_CHECKING:
    from vllm_trace.engine.running import RunningEngine


@dataclass(frozen=True)
class Completion:
    """The connector reports a transfer."""

    direction: Direction
    request_id: str
    failed: bool = False


class SimulatedDriver(ABC):
    def __init__(self, engine: "RunningEngine", state: RunState, model: StandInModel, turn_via: str) -> None:
        self.engine, self.state, self.model = engine, state, model
        self._turn_via = turn_via
        self._settle: Callable[[], None] = lambda: None
        self._ready = False
        self.completing = False
        """Pending transfers complete by themselves."""

    def run(self, engine: "RunningEngine", settle: Callable[[], None]) -> None:
        self._settle = settle
        self.direct()

    @abstractmethod
    def direct(self) -> None:
        """Play the whole input, and drain the engine."""

    @abstractmethod
    def arrivals(self, moment: Moment) -> list[ev.Action]: ...

    @abstractmethod
    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        """What the connector reports with this batch's output, and any further fields of that report."""

    @abstractmethod
    def answer(self, name: str, request_id: str | None, args: list[Any]) -> ev.Fields: ...

    @abstractmethod
    def on_event(self, step: int, event: ev.Event) -> None:
        """Called once the books have taken the event in."""

    def act(self, *actions: ev.Action) -> None:
        self.engine.handle_inputs(actions)
        self._settle()

    def turn(self, *, ready: bool = False) -> None:
        self._ready = ready
        before = self.state.tokens_scheduled
        self.engine.perform(ev.Turn(self._turn_via))
        self._settle()
        if self._turn_via != ev.LOOP:
            executed = self.state.tokens_scheduled > before
            self.act(ev.Call(calls.POST_STEP, ev.DIRECT, {"args": [executed]}))
        self.act()

    def drain(self) -> None:
        self.completing = True
        self.state.quiet_turns = 0
        while self.can_go_on():
            self.turn()
            self.end_overdue_requests()
        self.completing = False

    def end_overdue_requests(self) -> None:
        overdue, self.model.overdue = self.model.overdue, set()
        for life in sorted(overdue, key=lambda life: life.key):
            if not life.ended:
                self.act(ev.Abort([life.request_id], ev.QUEUE if self.engine.has_loop else ev.DIRECT, False))

    def can_go_on(self) -> bool:
        state = self.state
        if not state.probe.has_work or state.quiet_turns > PATIENCE:
            return False
        return not any(it.kind == "stall" and state.step > it.step + 4 * PATIENCE for it in state.findings)

    def batch_is_ready(self) -> bool:
        return self._ready

    def worker_fails_now(self) -> bool:
        return False

    def sample(self, batch: int, rows: list[Sampling], allowed: Allowed) -> list[list[int]]:
        return self.model.sample(self.state.batches.in_flight[batch], rows, allowed)

    def inherited_tokens(self, batch: int) -> dict[str, list[int]]:
        return {}

    def propose(self, batch: int, positions: dict[str, int]) -> list[list[int]]:
        return self.model.propose(self.state.batches.in_flight[batch], positions)

    def drafts(self, produced: ev.Drafts | None) -> ev.Drafts | None:
        return produced if self.state.probe.worker_lives else self.model.drafts()

    def model_output(self, batch: int, allowed: Allowed, produced: ev.ModelOutput | None) -> ev.ModelOutput:
        landing = self.state.batches.about_to_land(batch)
        completions, fields = self.completions(batch)
        pending = self.state.transfers.pending
        if self.completing:
            named = {(it.direction, it.request_id) for it in completions}
            completions += [Completion(*key) for key, it in pending.items() if it.step <= batch and key not in named]
        for it in completions:
            if it.failed and (transfer := pending.get(("load", it.request_id))) is not None:
                fields.setdefault(FAILED_LOADS, {})[it.request_id] = sorted(transfer.blocks)
        loaded, saved = ([it.request_id for it in completions if it.direction == way] for way in ("load", "save"))
        if produced is not None:
            return produced._replace(finished_recving=loaded, finished_sending=saved, fields=produced.fields | fields)
        if self.state.limits.pooling:
            fields[POOLED] = [request_id for request_id, row in landing.rows.items() if row.samples]
        tokens = [] if self.state.limits.pooling else self.model.run(landing, allowed)
        return ev.ModelOutput(batch, landing.event.req_ids, tokens, loaded, saved, fields)
