"""The worker's side of a real connector, called through the helpers that vLLM's model runner calls it through.

It takes its turn when a batch's output is awaited. That is lawful, since a worker may be any time behind its engine.
"""

import contextlib
import copy
import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.executor.abstract import Executor
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from vllm_trace.engine.connectors.device import Device
from vllm_trace.engine.connectors.memory import KvMemory
from vllm_trace.engine.connectors.recorded import tell
from vllm_trace.engine.interface import FAILING, LANDING
from vllm_trace.engine.serde.edits import REPORTS
from vllm_trace.engine.serde.walk_order import WalkOrder
from vllm_trace.engine.source import has_v1_runner
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.worker import device as cpu_as_a_gpu
from vllm_trace.traces.events import COPIED, Fields
from vllm_trace.traces.scenario.schema import LOOKUPS

_SECONDS_A_BATCH, _MODEL = 0.01, "stand-in"


class _Sent(NamedTuple):
    batch: int
    scheduler_output: Any
    awaited: int
    """The latest batch whose output the engine had when it launched this one."""


class WorkerSide:
    _awaited = 0

    def __init__(self, config: Any, kv_cache_config: Any, link: Link) -> None:
        if config.parallel_config.world_size > 1:
            raise NotImplementedError("a real KV connector is run with one worker only")
        assert link.machine is not None
        self._link, self._machine = link, link.machine
        cpu_as_a_gpu.install()
        config, kv_cache_config = copy.copy(config), _sent(kv_cache_config)
        memory = self._machine.memory = KvMemory(config, kv_cache_config)
        _change(config, "compilation_config", static_forward_context=memory.layers)
        # Peers must agree on the models' names, and ours are those of temporary folders.
        _change(config, "model_config", model=_MODEL)
        if getattr(config.speculative_config, "draft_model_config", None) is not None:
            _change(config, "speculative_config", model=_MODEL)
            _change(config.speculative_config, "draft_model_config", model=_MODEL)
        self._config, self._device = config, Device(memory, self._machine.copies, self._machine.tally)
        is_v2 = not has_v1_runner() or envs.VLLM_USE_V2_MODEL_RUNNER
        self._around_a_forward = self._as_the_v2_runner if is_v2 else self._as_the_v1_runner
        with self._device.in_effect(), self._machine.in_the_worker(), set_current_vllm_config(config):
            self.real = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_cache_config)
        with self._in_effect(), set_current_vllm_config(config):
            given = {"vllm_config": config, "kv_cache_config": kv_cache_config, "kv_caches_dict": memory.caches}
            self._calls = _call(ActiveKVConnector, **given, output_copy_stream=None)
        self._calls._polls = False  # between steps, on a timer; a report then comes with the same step's output

    @contextlib.contextmanager
    def _in_effect(self) -> Iterator[None]:
        agent = kv_transfer_state, "_KV_CONNECTOR_AGENT", self.real
        with self._device.in_effect(agent), self._machine.in_the_worker():
            yield

    def answers(self) -> Fields:
        """What the scheduler's side needs to know of the worker's: how to shake hands, and the CPU tier's size."""
        answers: Fields = {}
        if (handshake := self.real.get_handshake_metadata()) is not None:
            by_stage = "tuple" in str(Executor.get_kv_connector_handshake_metadata.__annotations__)
            answers["get_kv_connector_handshake_metadata"] = {(0, 0) if by_stage else 0: handshake}
        for connector in (self.real, *getattr(self.real, "_connectors", ())):
            if count := getattr(connector, "get_aligned_num_cpu_blocks", None):
                answers["get_simple_cpu_offload_num_cpu_blocks"] = count()
        return answers

    def as_sent(self, batch: int, scheduler_output: Any) -> _Sent:
        """The scheduler's side may change its metadata after the launch, and the worker's side changes its own copy."""
        sent = copy.copy(scheduler_output)
        sent.kv_connector_metadata = _sent(sent.kv_connector_metadata)
        return _Sent(batch, sent, self._awaited)

    def step(self, sent: _Sent, output: Callable[[], Any]) -> Any:
        copies, at_the_forward = self._device.copies, dict[str, Any]()
        copies.wait_for((), sent.awaited)
        self._awaited = sent.batch

        def forward() -> None:
            if sent.scheduler_output.total_num_scheduled_tokens:
                copies.compute.batch = sent.batch
            at_the_forward["value"] = list(map(list, copies.take_landed()))
            if saving := copies.being_saved():
                at_the_forward["being_saved"] = list(map(list, saving))

        due, threads = ours(self._link.ask)(COPIED), self._machine.cluster.threads
        self._machine.fails_lookups = LOOKUPS in due.get(FAILING, ())
        self._machine.cluster.has_had_faults |= FAILING in due
        threads.now += _SECONDS_A_BATCH
        with self._in_effect():
            copies.let_fail(due.get(FAILING, ()))
            threads.settle()
            while copies.let_land(due.get(LANDING, ())):  # with those that a thread had queued behind them
                threads.settle()
            report = self._around_a_forward(sent.scheduler_output, forward)
            threads.settle()
        tell(self._link, {**at_the_forward, "in_flight": copies.num_to_collect, **self._news()})
        for name in REPORTS if report else ():
            setattr(report, name, WalkOrder(sorted(getattr(report, name) or ())) or None)
        result = output()
        result.kv_connector_output = report
        return result

    def _news(self) -> Fields:
        machine = self._machine
        errors, machine.cluster.errors = list(dict.fromkeys(machine.cluster.errors)), []
        dropped, machine.dropped_a_peer_after = machine.dropped_a_peer_after, []
        news = {
            "errors": errors,
            "unordered": machine.copies.take_unordered(),
            "after_faults": machine.cluster.has_had_faults,
            "locked": machine.store and machine.store.locked,
            "writes_in_flight": len(machine.copies.in_flight) - machine.copies.num_to_collect,
            "has_a_peer": bool(machine.name),
            "dropped_a_peer_after": dropped,
        }
        return {name: it for name, it in news.items() if it}

    def _as_the_v2_runner(self, sent: Any, forward: Callable[[], None]) -> Any:
        calls = self._calls
        if hasattr(calls, "handle_preemptions"):
            calls.handle_preemptions(sent)
        if not sent.total_num_scheduled_tokens:
            report = calls.no_forward(sent).kv_connector_output
            forward()
            return report
        calls.pre_forward(sent)
        forward()
        if hasattr(calls, "finish_forward"):
            calls.finish_forward()
        return _call(calls.post_forward, scheduler_output=sent, finished_req_ids=sent.finished_req_ids)

    def _as_the_v1_runner(self, sent: Any, forward: Callable[[], None]) -> Any:
        from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin as Mixin

        handle = self.real.handle_preemptions
        if "preempted_req_ids" not in _parameters(handle.__func__):
            handle(sent.kv_connector_metadata)
        elif sent.preempted_req_ids:
            handle(sent.preempted_req_ids)
        if not sent.total_num_scheduled_tokens:
            report = Mixin.kv_connector_no_forward(sent, self._config).kv_connector_output
            forward()
            return report
        with set_forward_context(None, self._config), Mixin.maybe_get_kv_connector_output(sent) as report:
            forward()
        return report


def _sent(value: Any) -> Any:
    """As it reaches a worker's process."""
    return pickle.loads(pickle.dumps(value))


def _change(config: Any, section: str, **values: Any) -> None:
    """In a copy of that section, which the scheduler's side shares."""
    vars(config)[section] = copy.copy(getattr(config, section))
    vars(getattr(config, section)).update(values)


def _call(function: Any, **offered: Any) -> Any:
    """With those of the arguments that this release takes."""
    taken = _parameters(getattr(function, "__func__", function))
    return function(**{name: offered[name] for name in taken if name in offered})


@functools.cache
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)
