"""Put the stand-ins into the modules of a connector, in place of the names through which it would reach out."""

import concurrent.futures
import functools
import importlib
import mmap
import os
import queue
import sys
import threading
import time
from collections.abc import Collection
from typing import Any

import zmq
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.platforms import current_platform
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

from vllm_trace.engine.connectors.outside import blocking, disk, lmcache, mooncake, nixl, sockets
from vllm_trace.engine.connectors.outside.machine import Machine
from vllm_trace.engine.replayed_code import reaches_out
from vllm_trace.engine.standins.link import nothing
from vllm_trace.traces.errors import NotInThisVllm
from vllm_trace.traces.scenario import connectors

_CONV_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"
_PACKAGES = {connectors.MOONCAKE_STORE: mooncake.install, connectors.LMCACHE: lmcache.install}


class _Overlay:
    """A module or an object, with some of its members replaced."""

    def __init__(self, real: Any, **members: Any) -> None:
        vars(self).update(members, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _clock() -> float:
    return Machine.active.cluster.threads.clock()


def _sleep(seconds: float) -> None:
    Machine.active.cluster.threads.wait(lambda: False, seconds)


def _log(*args: Any, **options: Any) -> None:
    if isinstance(caught := sys.exception(), Exception):
        Machine.active.cluster.on_error(caught)


def _log_an_error(*args: Any, **options: Any) -> None:
    cluster = Machine.active.cluster
    if sys.exception() is not None:
        _log()
    elif not cluster.has_had_delays:
        cluster.errors.append(f"an error in {sys._getframe(1).f_code.co_name}")


_LOCKS = {
    **dict.fromkeys(["Lock", "Semaphore", "BoundedSemaphore"], blocking.Lock),
    **{it.__name__: it for it in (blocking.RLock, blocking.Condition)},
}
_OF_THE_TIERS: list[tuple[Any, Any]] = [
    (os, _Overlay(os, **disk.OF_OS, path=_Overlay(os.path, exists=disk.exists))),
    (mmap, _Overlay(mmap, mmap=disk.shared_memory)),
]
_BY_VALUE: list[tuple[Any, Any]] = [
    (time, _Overlay(time, perf_counter=_clock, monotonic=_clock, time=_clock, sleep=_sleep)),
    *((it, _clock) for it in (time.perf_counter, time.monotonic)),
    (threading, _Overlay(threading, Thread=blocking.Thread, Event=blocking.Event, **_LOCKS)),
    (queue, _Overlay(queue, Queue=blocking.Queue, SimpleQueue=blocking.Queue)),
    (zmq, _Overlay(zmq, Context=sockets.Context)),
    (concurrent.futures.ThreadPoolExecutor, blocking.ThreadPoolExecutor),
    (current_platform, _Overlay(current_platform, discover_numa_topology=list, set_device=nothing)),
]
_BY_NAME: dict[str, Any] = {
    **disk.BY_NAME,
    "make_zmq_socket": sockets.Socket,
    "get_ip": lambda: "127.0.0.1",
    "NixlWrapper": nixl.Agent,
    "nixl_agent_config": None,
    "check_nixl_version": nothing,
    "create_scheduler_adapter": lmcache.SchedulerAdapter,
    "create_worker_adapter": lmcache.WorkerAdapter,
}


def prepare(names: Collection[str], machine: Machine) -> None:
    """Before these connectors are constructed. The environment is put back once the engine is built."""
    os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST=connectors.HOST, VLLM_NIXL_SIDE_CHANNEL_PORT=str(machine.port))
    if not set(names).isdisjoint(connectors.BETWEEN_ENGINES):
        os.environ[_CONV_LAYOUT] = "DS"  # as NIXL asks its users to set
    for name in names:
        _PACKAGES.get(name, nothing)()
        _stand_in(name)


@functools.cache
def _stand_in(connector: str) -> None:
    try:
        if connector == connectors.TIERING:
            for module in ("spec", "fs.manager"):
                importlib.import_module(f"vllm.v1.kv_offload.tiering.{module}")
        else:
            KVConnectorFactory.get_connector_class_by_name(connector)
        if connector == connectors.OFFLOADING:
            OffloadingSpecFactory._registry["CPUOffloadingSpec"]()  # imports the CPU tier's modules
    except ImportError as error:
        if str(error.name).startswith("vllm.v1.kv_offload.tiering"):
            raise NotInThisVllm("it has no tiers below the CPU's") from error
        if not str(error.name).startswith("lmcache"):
            raise
        raise NotInThisVllm(f"its {connector} is in part the code of the lmcache package") from error
    # vLLM would keep the first engine's for the whole process.
    vars(mamba_utils)["get_conv_state_layout"] = lambda: os.environ.get(_CONV_LAYOUT, "SD")
    for name, loaded in list(sys.modules.items()):
        if reaches_out(name.replace(".", "/")):
            _replace_names(vars(loaded), _BY_VALUE + _OF_THE_TIERS * name.startswith("vllm.v1.kv_offload."))
            _drop_finalizers(vars(loaded))


def _drop_finalizers(names: dict[str, Any]) -> None:
    """The garbage collector would call them during a later run, whose clock and threads they would then use."""
    for value in names.values():
        if isinstance(value, type) and value.__module__ == names["__name__"] and "__del__" in vars(value):
            delattr(value, "__del__")


def _replace_names(names: dict[str, Any], by_value: list[tuple[Any, Any]]) -> None:
    for name, value in list(names.items()):
        if isinstance(value, type) and threading.Thread in value.__bases__:
            value.__bases__ = tuple(blocking.Thread if it is threading.Thread else it for it in value.__bases__)
        elif name == "logger" and not isinstance(value, _Overlay):
            names[name] = _Overlay(value, debug=_log, warning=_log, error=_log_an_error, exception=_log_an_error)
        else:
            names[name] = _BY_NAME.get(name, next((new for old, new in by_value if old is value), value))
