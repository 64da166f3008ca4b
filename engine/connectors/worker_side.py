"""The worker's side of a real connector, called through the helpers that vLLM's model runner calls it through.

It takes its turn when a batch's output is awaited. That is lawful, since a worker may be any time behind its engine.
"""

import copy
import inspect
import pickle
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from vllm_trace.engine.connectors.device import Device
from vllm_trace.engine.connectors.memory import KvMemory
from vllm_trace.engine.connectors.recorded import tell
from vllm_trace.engine.connectors.streams import Pair
from vllm_trace.engine.interface import LANDING
from vllm_trace.engine.serde.edits import REPORTS
from vllm_trace.engine.serde.walk_order import WalkOrder
from vllm_trace.engine.source import has_v1_runner
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.worker import device as cpu_as_a_gpu
from vllm_trace.traces.events import COPIED, Fields


class WorkerSide:
    def __init__(self, config: Any, kv_cache_config: Any, link: Link) -> None:
        if config.parallel_config.world_size > 1:
            raise NotImplementedError("a real KV connector is run with one worker only")
        self._link = link
        cpu_as_a_gpu.install()
        config, kv_cache_config = copy.copy(config), copy.deepcopy(kv_cache_config)
        memory = KvMemory(config, kv_cache_config)
        vars(config)["compilation_config"] = copy.copy(config.compilation_config)
        vars(config.compilation_config)["static_forward_context"] = memory.layers
        self._config, self._device = config, Device(memory)
        is_v2 = not has_v1_runner() or envs.VLLM_USE_V2_MODEL_RUNNER
        self._around_a_forward = self._as_the_v2_runner if is_v2 else self._as_the_v1_runner
        with self._device.in_effect(), set_current_vllm_config(config):
            self._connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_cache_config)
        with self._in_effect(), set_current_vllm_config(config):
            given = {"vllm_config": config, "kv_cache_config": kv_cache_config, "kv_caches_dict": memory.caches}
            self._calls = _call(ActiveKVConnector, **given, output_copy_stream=None)
        self._calls._polls = False  # between steps, on a timer; a report then comes with the same step's output

    def _in_effect(self) -> Any:
        return self._device.in_effect((kv_transfer_state, "_KV_CONNECTOR_AGENT", self._connector))

    def answers(self) -> Fields:
        """Some releases ask the workers how large the CPU tier is."""
        count = getattr(self._connector, "get_aligned_num_cpu_blocks", None)
        return {"get_simple_cpu_offload_num_cpu_blocks": count()} if count else {}

    def as_sent(self, scheduler_output: Any) -> Any:
        """The scheduler's side may change its metadata after the launch, and the worker's side changes its own copy."""
        sent = copy.copy(scheduler_output)
        sent.kv_connector_metadata = pickle.loads(pickle.dumps(sent.kv_connector_metadata))
        return sent

    def step(self, sent: Any, output: Callable[[], Any]) -> Any:
        copies, landed = self._device.copies, list[Pair]()
        copies.let_land(ours(self._link.ask)(COPIED).get(LANDING, ()))
        with self._in_effect():
            report = self._around_a_forward(sent, lambda: landed.extend(copies.take_landed()))
        tell(self._link, {"value": list(map(list, landed)), "in_flight": len(copies.in_flight)})
        for name in REPORTS if report else ():
            setattr(report, name, WalkOrder(sorted(getattr(report, name) or ())) or None)
        result = output()
        result.kv_connector_output = report
        return result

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

        handle = self._connector.handle_preemptions
        if "preempted_req_ids" not in inspect.signature(handle).parameters:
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


def _call(function: Any, **offered: Any) -> Any:
    """With those of the arguments that this release takes."""
    return function(**{name: offered[name] for name in inspect.signature(function).parameters if name in offered})
