"""The workers of an engine with a real connector. They take their turn when a batch's output is awaited.

That is lawful, since a worker may be any time behind its engine. Under tensor parallelism, the scenario times the
copies of the last worker, and the checks follow its KV. The others' copies land at once. So the scheduler must wait for
the slowest, and vLLM's own aggregator merges their reports.
"""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm.v1.executor.abstract import Executor

from vllm_trace.engine.connectors.outside.machine import Gpu
from vllm_trace.engine.connectors.recorded import tell
from vllm_trace.engine.connectors.worker_side import WorkerSide, as_received
from vllm_trace.engine.interface import FAILING, LANDING
from vllm_trace.engine.serde.edits import REPORTS
from vllm_trace.engine.serde.walk_order import WalkOrder
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.worker import device as cpu_as_a_gpu
from vllm_trace.traces.events import COPIED, Fields
from vllm_trace.traces.scenario.schema import DIRECTIONS, LOOKUPS

_SECONDS_A_BATCH = 0.01


class _Sent(NamedTuple):
    batch: int
    scheduler_outputs: list[Any]
    """One for each worker."""
    awaited: int
    """The latest batch whose output the engine had when it launched this one."""


class Workers:
    _awaited = 0

    def __init__(self, config: Any, kv_cache_config: Any, link: Link) -> None:
        count = config.parallel_config.tensor_parallel_size
        if config.parallel_config.world_size > count or config.parallel_config.decode_context_parallel_size > 1:
            raise NotImplementedError("a real KV connector is not run with pipeline or context parallelism")
        self._link, self._machine = link, link.machine
        cpu_as_a_gpu.install()
        self._machine.gpus += [Gpu(self._machine, rank) for rank in range(1, count)]
        self.workers = [WorkerSide(config, kv_cache_config, gpu) for gpu in self._machine.gpus]

    def answers(self) -> Fields:
        """What the scheduler's side needs to know of the workers': how to shake hands, and the CPU tier's size."""
        answers: Fields = {}
        by_stage = "tuple" in str(Executor.get_kv_connector_handshake_metadata.__annotations__)
        for rank, real in enumerate(it.real for it in self.workers):
            if (handshake := real.get_handshake_metadata()) is not None:
                answers.setdefault("get_kv_connector_handshake_metadata", {})[(0, rank) if by_stage else rank] = (
                    handshake
                )
            for connector in (real, *getattr(real, "_connectors", ())):
                if count := getattr(connector, "get_aligned_num_cpu_blocks", None):
                    answers["get_simple_cpu_offload_num_cpu_blocks"] = count()
        return answers

    def as_sent(self, batch: int, scheduler_output: Any) -> _Sent:
        """The scheduler's side may change its metadata after the launch, and each worker changes its own copy."""
        copies = [copy.copy(scheduler_output) for _ in self.workers]
        for it in copies:
            it.kv_connector_metadata = as_received(it.kv_connector_metadata)
        return _Sent(batch, copies, self._awaited)

    def step(self, sent: _Sent, output: Callable[[], Any]) -> Any:
        machine, due, seen = self._machine, ours(self._link.ask)(COPIED), dict[str, Any]()
        self._awaited, machine.fails_lookups = sent.batch, LOOKUPS in due.get(FAILING, ())
        machine.cluster.has_had_faults |= FAILING in due
        machine.cluster.threads.now += _SECONDS_A_BATCH
        reports = [
            self._turn(it, sent, due if it.gpu.is_followed else {LANDING: DIRECTIONS}, seen) for it in self.workers
        ]
        tell(self._link, {**seen, **self._news()})
        result = output()
        result.kv_connector_output = report = self._merged(reports)
        for name in REPORTS if report else ():
            setattr(report, name, WalkOrder(sorted(getattr(report, name) or ())) or None)
        return result

    def _turn(self, worker: WorkerSide, sent: _Sent, due: Fields, seen: Fields) -> Any:
        """Returns its report. `seen` gets the copies that the followed worker's forward pass finds."""
        copies, threads, own = worker.gpu.copies, self._machine.cluster.threads, sent.scheduler_outputs[worker.gpu.rank]
        copies.wait_for((), sent.awaited)

        def forward() -> None:
            if own.total_num_scheduled_tokens:
                copies.compute.batch = sent.batch
            landed = copies.take_landed()
            if worker.gpu.is_followed:
                seen["value"] = list(map(list, landed))
                if saving := copies.being_saved():
                    seen["being_saved"] = list(map(list, saving))

        with worker.in_effect():
            copies.let_fail(due.get(FAILING, ()))
            threads.settle()
            while copies.let_land(due.get(LANDING, ())):  # with those that a thread had queued behind them
                threads.settle()
            report = worker.around_a_forward(own, forward)
            threads.settle()
        return report

    def _merged(self, reports: list[Any]) -> Any:
        if len(reports) == 1:
            return reports[0]
        outputs = [SimpleNamespace(kv_connector_output=it) for it in reports]
        return self._link.core.model_executor.kv_output_aggregator.aggregate(outputs).kv_connector_output

    def _news(self) -> Fields:
        machine, copies = self._machine, self._machine.gpus[-1].copies
        errors, machine.cluster.errors = list(dict.fromkeys(machine.cluster.errors)), []
        dropped, machine.dropped_a_peer_after = machine.dropped_a_peer_after, []
        news = {
            "errors": errors,
            "unordered": copies.take_unordered(),
            "after_faults": machine.cluster.has_had_faults,
            "locked": machine.store and machine.store.locked,
            "writes_in_flight": len(copies.in_flight) - copies.num_to_collect,
            "has_a_peer": bool(machine.name),
            "dropped_a_peer_after": dropped,
        }
        in_flight = sum(it.copies.num_to_collect for it in machine.gpus)
        return {"in_flight": in_flight, **{name: it for name, it in news.items() if it}}
