"""A pool on a Ray cluster. Each piece of work is a task, which Ray runs again elsewhere if its worker is lost.

A Ray worker keeps its engines from task to task, and fetches a release into its own node's cache.
"""

import functools
import logging
import os
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from vllm_trace.engine.process import warm
from vllm_trace.engine.process.package_copy import package_digest
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.pool.slots import Pending, PoolSlot, Target
from vllm_trace.traces.errors import CannotJudge, InputError, TraceError

_RETRIES, _CONNECT_SECONDS = 8, 5


@functools.cache
def _slot() -> PoolSlot:
    os.environ[warm.SECONDS] = "0"  # nothing may stay behind on a cluster's node
    return PoolSlot(Engines(lambda doing: None))


def _work(code: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Our own errors come back as values, since Ray would wrap them in a traceback."""
    if code != package_digest():
        return CannotJudge(f"{socket.gethostname()} has another vllm-trace than this machine. Install the same on all.")
    try:
        return _slot().work(function, arguments)
    except TraceError as error:
        return error


class RayPool:
    is_remote = True

    def __init__(self, address: str, most: int | None) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray. Install it with: pip install ray") from None
        _reach(address)
        self._ray, self._is_ours = ray, not ray.is_initialized()
        try:
            if self._is_ours:
                ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise CannotJudge(f"Ray at {address} can't be used: {' '.join(str(error).split())[:300]}") from error
        self.size: int = most or max(int(ray.cluster_resources().get("CPU", 1)), 1)
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_work)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        return _Task(self._ray, self._task.remote(package_digest(), function, arguments))

    def warm_up(self, target: Target) -> None:
        """Ray chooses the workers, so each imports vLLM with its first task."""

    def close(self) -> None:
        if self._is_ours:
            self._ray.shutdown()


class _Task:
    def __init__(self, ray: Any, reference: Any) -> None:
        self._ray, self._reference = ray, reference

    def result(self) -> Any:
        try:
            value = self._ray.get(self._reference)
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2][:300]
            raise CannotJudge(f"Ray gave up on a task: {cause}. Is vllm-trace installed on every node?") from error
        if isinstance(value, TraceError):
            raise value
        return value

    def cancel(self) -> None:
        """It runs to its end. Interrupting it would cost its worker the imported vLLM."""


def _reach(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray {address} is no address. Give HOST:PORT as `ray start --head` printed it, or auto.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise CannotJudge(f"no Ray answers at {address}: {error}. Start one with `ray start --head`.") from error
