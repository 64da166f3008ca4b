"""Listen to the calls that the V2 runner makes to the worker's side of a KV connector, through vLLM's own helper.

The connector that moves blocks is run apart from the runner, in `engine/connectors/`. This one only takes notes.
"""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from vllm_trace.engine.interface import Duty
from vllm_trace.engine.standins.link import nothing, replaced
from vllm_trace.engine.worker.duties import Report

FORWARD, DRAFTER = "the forward pass", "the drafter"
_PREEMPTIONS, _BIND, _LOAD, _FINISH = "handle_preemptions", "bind_connector_metadata", "start_load_kv", "finish_forward"
_SAVE, _COLLECT, _CLEAR = "wait_for_save", "get_finished", "clear_connector_metadata"
_ANSWERS = {
    "get_block_ids_with_load_errors": "invalid_block_ids",
    "get_kv_connector_stats": "kv_connector_stats",
    "get_kv_connector_kv_cache_events": "kv_cache_events",
    "build_connector_worker_meta": "kv_connector_worker_meta",
}
"""The field of a KVConnectorOutput that each goes to."""
_REPORTED = ("finished_sending", "finished_recving", *_ANSWERS.values())


class ConnectorCalls:
    def __init__(self, report: Report) -> None:
        self._report, self._batch = report, 0
        self._calls: list[str] = []
        self._told_of: set[str] = set()
        members: dict[str, Any] = dict.fromkeys(KVConnectorBase_V1.__abstractmethods__, nothing)
        members |= {name: self._noting(name) for name in (_PREEMPTIONS, _BIND, _LOAD, _FINISH, _SAVE, _CLEAR)}
        members |= dict.fromkeys(_ANSWERS, self._answer)
        members |= {"__init__": nothing, _COLLECT: self._collect}
        members |= dict.fromkeys(["requires_kv_delivery", "has_unordered_loads", "supports_transfer_polling"], False)
        self._listener = type("Listener", (KVConnectorBase_V1,), members)()

    def offered(self) -> Any:
        """A context in which the runner finds this connector, as a worker's process has one."""
        return replaced(kv_transfer_state, "_KV_CONNECTOR_AGENT", self._listener)

    def _noting(self, name: str) -> Any:
        return lambda *args, **kwargs: self.note(name)

    def note(self, name: str) -> None:
        self._calls.append(name)

    def _answer(self) -> set[int]:
        """Each answer is the batch's number, so that it is known again in the output."""
        return {self._batch}

    def _collect(self, finished_req_ids: set[str]) -> tuple[set[int], set[int]]:
        self.note(_COLLECT)
        self._told_of = set(finished_req_ids)
        return self._answer(), self._answer()

    def begin(self, batch: int) -> None:
        self._batch, self._calls = batch, []

    def end_a_dummy(self) -> None:
        kv_transfer_state._KV_CONNECTOR_AGENT = None  # the helper has set it, and other engines share this process
        for name in (it for it in self._calls if it not in (FORWARD, DRAFTER)):
            self._report(Duty.CONNECTOR, "a dummy batch", f"a dummy batch calls {name}")

    def end(self, scheduler_output: Any) -> None:
        for form, message in self._faults(scheduler_output):
            self._report(Duty.CONNECTOR, form, message)
            return

    def _faults(self, scheduler_output: Any) -> Iterator[tuple[str, str]]:
        calls, has = self._calls, functools.partial(hasattr, ActiveKVConnector)
        is_sync = getattr(scheduler_output, "has_sync_kv_loads", True)
        chains = [[_PREEMPTIONS] * has(_PREEMPTIONS) + [_BIND, _LOAD, _COLLECT, _CLEAR]]
        if FORWARD in calls:
            chains += [[_BIND, *[_LOAD] * is_sync, FORWARD, *[_FINISH] * has(_FINISH), _SAVE, _CLEAR]]
            chains += [[FORWARD, _COLLECT]]
        if DRAFTER in calls and has("finalize_step"):  # the drafter's layers have KV to save too
            chains += [[DRAFTER, _SAVE]]
        for chain in chains:
            for name in (it for it in chain if calls.count(it) != 1):
                yield name, f"the step has {calls.count(name)} calls of {name}, not one"
            for first, second in pairwise(chain):
                if calls.index(first) > calls.index(second):
                    yield second, f"{second} comes before {first}"
        if untold := set(scheduler_output.finished_req_ids) - self._told_of:
            yield "finished_req_ids", f"it is not told that {min(untold)!r} has finished"

    def take_its_report(self, batch: int, output: Any) -> None:
        """Out of a ModelRunnerOutput, since the engine gets the scenario's reports."""
        report = output.kv_connector_output
        if report is None:
            self._report(Duty.CONNECTOR, "no report", f"the output of batch {batch} has no kv_connector_output")
            return
        output.kv_connector_output = None
        for name in (it for it in _REPORTED if getattr(report, it, {batch}) != {batch}):
            self._report(Duty.CONNECTOR, name, f"the output of batch {batch} lacks the connector's {name}")
