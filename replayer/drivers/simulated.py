"""The base of the drivers that leave an engine free to schedule as it likes, and answer for each request by itself.

`scripted.py` takes its inputs from a scenario, and `guided.py` from a recording.
"""

from abc import abstractmethod
from collections.abc import Iterator

from vllm_trace.engine.interface import FAILED_LOADS, POOLED, Allowed, Deliver, Move, Sampling
from vllm_trace.replayer.checks.stall import PATIENCE
from vllm_trace.replayer.drivers.base import Driver
from vllm_trace.replayer.drivers.model import StandInModel
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.replayer.state.transfers import Completion
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev


class SimulatedDriver(Driver):
    def __init__(self, state: RunState, model: StandInModel, turn_via: str) -> None:
        super().__init__()
        self.state, self.model = state, model
        self.via = ev.QUEUE if state.probe.has_loop else ev.DIRECT
        """How an action reaches this engine between two steps."""
        self._turn_via = turn_via
        self._ready = False
        self.is_draining = False
        """While the engine is drained, pending transfers complete by themselves."""

    @abstractmethod
    def completions(self, batch: int) -> tuple[list[Completion], ev.Fields]:
        """What the connector reports with this batch's output, and any further fields of that report."""

    def turn(self, *, ready: bool = False) -> Iterator[Move]:
        """One turn of the busy loop. With `ready`, a batch in flight is done without the engine waiting for it."""
        self._ready = ready
        before = self.state.tokens_scheduled
        yield ev.Turn(self._turn_via)
        if self._turn_via != ev.LOOP:
            yield Deliver([ev.Call(calls.POST_STEP, ev.DIRECT, {"args": [self.state.tokens_scheduled > before]})])
        yield Deliver()

    def drain(self) -> Iterator[Move]:
        self.is_draining = True
        self.state.quiet_turns = 0
        while self.can_go_on():
            yield from self.turn()
            yield from self.abort_overdue_requests()
        self.is_draining = False

    def abort_overdue_requests(self) -> Iterator[Move]:
        overdue, self.model.overdue = self.model.overdue, set()
        for life in sorted(overdue, key=lambda life: life.key):
            if not life.ended:
                yield Deliver([ev.Abort([life.request_id], self.via, False)])

    def can_go_on(self) -> bool:
        return self.state.probe.has_work and self.state.quiet_turns <= PATIENCE and not self.has_long_stalled()

    def has_long_stalled(self) -> bool:
        return any(it.kind == "stall" and self.state.step > it.step + 4 * PATIENCE for it in self.state.findings)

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
        landing.allowed = allowed
        completions, fields = self.completions(batch)
        pending = self.state.transfers.pending
        if self.is_draining:
            named = {(it.direction, it.request_id) for it in completions}
            completions += [Completion(*key) for key, it in pending.items() if it.step <= batch and key not in named]
        for it in (it for it in completions if it.failed):
            self.state.transfers.failed_loads.add(it.request_id)
            if (transfer := pending.get(("load", it.request_id))) is not None:
                fields.setdefault(FAILED_LOADS, {})[it.request_id] = sorted(transfer.blocks)
        loaded, saved = ([it.request_id for it in completions if it.direction == way] for way in ("load", "save"))
        if produced is not None:
            return produced._replace(finished_recving=loaded, finished_sending=saved, fields=produced.fields | fields)
        if self.state.limits.pooling:
            fields[POOLED] = [request_id for request_id, row in landing.rows.items() if row.samples]
        fields |= self.model.wanted_logprobs(landing)
        tokens = [] if self.state.limits.pooling else self.model.run(landing, allowed)
        return ev.ModelOutput(batch, landing.event.req_ids, tokens, loaded, saved, fields)
