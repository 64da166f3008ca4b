"""One worker's side of a real connector, called through the helpers that vLLM's model runner calls it through."""

import contextlib
import copy
import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from vllm_trace.engine.connectors.device import Device
from vllm_trace.engine.connectors.memory import KvMemory
from vllm_trace.engine.connectors.outside.machine import Gpu
from vllm_trace.engine.source import has_v1_runner
from vllm_trace.engine.worker.ranks import tensor_group

_MODEL = "stand-in"


class WorkerSide:
    def __init__(self, config: Any, kv_cache_config: Any, gpu: Gpu) -> None:
        count = len(gpu.machine.gpus)
        self.gpu, self.name = gpu, f"worker {gpu.rank}" if count > 1 else "worker"
        config, kv_cache_config = copy.copy(config), as_received(kv_cache_config)
        gpu.memory = memory = KvMemory(config, kv_cache_config, gpu.machine.host_pages, gpu.rank)
        _change(config, "compilation_config", static_forward_context=memory.layers)
        _change(config, "parallel_config", rank=gpu.rank)
        # Peers must agree on the models' names, and ours are those of temporary folders.
        _change(config, "model_config", model=_MODEL)
        if getattr(config.speculative_config, "draft_model_config", None) is not None:
            _change(config, "speculative_config", model=_MODEL)
            _change(config.speculative_config, "draft_model_config", model=_MODEL)
        self._config, self._device = config, Device(gpu)
        is_v2 = not has_v1_runner() or envs.VLLM_USE_V2_MODEL_RUNNER
        self.around_a_forward = self._as_the_v2_runner if is_v2 else self._as_the_v1_runner
        """Takes a SchedulerOutput and the forward pass, and returns the worker's report."""
        self._globals: list[tuple[Any, str, Any]] = []
        if count > 1:
            self._globals += [(parallel_state, it, tensor_group(gpu.rank, count)) for it in ("_TP", "_WORLD")]
            self._globals.append((parallel_state, "in_the_same_node_as", lambda *args, **options: [True] * count))
        with self.in_effect(), set_current_vllm_config(config):
            self.real = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_cache_config)
        self._globals.append((kv_transfer_state, "_KV_CONNECTOR_AGENT", self.real))
        with self.in_effect(), set_current_vllm_config(config):
            given = {"vllm_config": config, "kv_cache_config": kv_cache_config, "kv_caches_dict": memory.caches}
            self._calls = _call(ActiveKVConnector, **given, output_copy_stream=None)
        self._calls._polls = False  # between steps, on a timer; a report then comes with the same step's output

    @contextlib.contextmanager
    def in_effect(self) -> Iterator[None]:
        with self._device.in_effect(*self._globals), self.gpu.in_its_worker():
            yield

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


def as_received(value: Any) -> Any:
    """A copy, as it reaches a worker's process."""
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
