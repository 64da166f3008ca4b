"""Warnings: behaviour that is legal, but that an operator would want to know of."""

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life

STORM = Rule("warning", "A step does not preempt several requests and schedule none")
STARVATION = Rule("warning", "A request is not passed over for long by requests that came later")
CALL_FAILED = Rule("warning", "A utility call succeeds")

_STARVED_AFTER = 1000


class Heuristics(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._unstarted: dict[str, int] = {}
        """The step at which each request came that has never run, oldest first."""
        self._called = False

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call) and event.name != calls.POST_STEP:
            self._called = True
        elif isinstance(event, ev.Reply) and event.message is not None:
            self.state.report(CALL_FAILED, None, f"{event.name} raised: {event.message}")

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        if what == "submit":
            self._unstarted.pop(request_id, None)
            self._unstarted[request_id] = step

    def on_retire(self, life: Life) -> None:
        if life.request_id not in self.state.lives.open:
            self._unstarted.pop(life.request_id, None)

    def on_schedule(self, batch: Batch) -> None:
        preempted = batch.event.preempted_req_ids
        # A cache reset preempts everything, and is meant to.
        if len(preempted) > 1 and not batch.rows and not self._called:
            self.state.report(STORM, None, f"{len(preempted)} requests were preempted: {preempted[:8]}")
        self._called = False
        for request_id in batch.event.new_req_ids:
            came = self._unstarted.pop(request_id, None)
            for oldest, since in self._unstarted.items():
                if came is not None and came - since > _STARVED_AFTER:
                    message = f"it has waited since step {since}, and {request_id!r} from step {came} runs first"
                    self.state.report(STARVATION, oldest, message)
                break
