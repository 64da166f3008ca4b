"""Check that the bookkeeping of the scheduler and the model runner does not grow with the requests that it has served.

Caches grow too, and a step may leave its ids behind for the next. So the engine is looked at each time it goes idle,
and only what outlasts that counts.
"""

from collections import deque
from numbers import Integral

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces.scenario.connectors import clients_id, id_on
from vllm_trace.traces.scenario.schema import ENGINES

FORGETS = Rule("ledger", "An idle engine's bookkeeping does not grow with the requests that it has served")

_IN_A_ROW = 8


class Leaks(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._has_worked = False
        self._growth: dict[str, tuple[int, int]] = {}
        """For each list, its length when the engine was last idle, and how often in a row it has grown."""
        self._ids: dict[str, set[str]] = {}
        """For each container, the oldest request ids that were in it then."""
        self._outlasting: dict[str, set[str]] = {}
        self._slight: set[str] = set()
        """The runner's dicts that keep only a number for an id. The mirror rules say if a row is lost with it."""
        self._jobs: dict[str, set[int]] = {}
        """For each of a connector's containers, the numbers of the jobs, events or blocks that were in it then."""
        self._old_jobs: dict[str, set[int]] = {}
        own = state.probe.connector_containers()
        self._tables = {path: {key for key in it if type(key) is int} for path, it in own.items()}
        """The numbers that each held from the start, such as those of the KV cache groups."""
        self._served: set[str] = set()
        """The ids that have come since."""

    def on_input(self, what: str, request_id: str, progress: object, step: int) -> None:
        self._served.add(request_id)
        if self.state.transfers.sees_the_peer:
            self._served |= {id_on(it, clients_id(request_id)) for it in ENGINES}

    def on_schedule(self, batch: Batch) -> None:
        self._has_worked = self._has_worked or bool(batch.rows)

    def on_rest(self, *, crashed: bool) -> None:
        state = self.state
        if not self._has_worked or state.lives.open or crashed or state.probe.held or state.probe.has_work:
            return
        served, self._served, self._has_worked = self._served, set(), False
        excused = served | state.probe.connector.saved_later
        for path, container in state.probe.containers().items():
            if isinstance(container, list | deque):
                length, times = self._growth.get(path, (0, 0))
                self._growth[path] = len(container), times + 1 if len(container) > length else 0
            elif container or path in self._ids:
                if path in self._tables and not state.transfers.writes_in_flight:
                    jobs = {it for it in container if type(it) is int and it >= 0} - self._tables[path]
                    self._old_jobs[path], self._jobs[path] = jobs & self._jobs.get(path, set()), jobs
                old = self._outlasting[path] = {it for it in self._ids.get(path, ()) if it in container} - excused
                if old and path.startswith("runner.") and isinstance(container, dict):
                    self._slight |= {path} if all(isinstance(container[it], Integral) for it in old) else set()
                self._ids[path] = old or {it for it in served if it in container}

    def on_end(self) -> None:
        for path, (length, times) in self._growth.items():
            if times >= _IN_A_ROW and length > self.state.limits.num_blocks:
                message = f"{path} was longer each of the last {times} times it went idle, and has {length} entries"
                self.state.report_at_the_end(FORGETS.broken_as("a list grows"), None, message)
        for path in (path for path, jobs in self._old_jobs.items() if jobs):
            message = f"{min(self._old_jobs[path])} is still in {path}, though the engine has gone idle twice since"
            self.state.report_at_the_end(FORGETS.broken_as("a job stays"), None, message)
        for path, ids in self._outlasting.items():
            if ids:
                message = f"it is still in {path}, though the engine has since served others and gone idle again"
                rule = FORGETS.broken_as("an id stays")
                self.state.report_at_the_end(
                    rule._replace(kind="warning") if path in self._slight else rule, min(ids), message
                )
