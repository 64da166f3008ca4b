"""Spread work over the cores of this machine. `cluster.py` does the same over a Ray cluster."""

import contextlib
import os
import queue
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vllm_trace.engine.process.launch import ProcessDied
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.names import EngineName
from vllm_trace.engine.provision.patch import Patch
from vllm_trace.replayer.pool.engines import Engine, Engines
from vllm_trace.replayer.protocol import RemoteCall

_BYTES_AN_ENGINE = 2**30


@dataclass(frozen=True)
class Target:
    """The code to be run."""

    name: EngineName
    patches: tuple[Patch, ...] = ()
    code: tuple[str, ...] = ()
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class PoolSlot:
    """One member of a crew, with engines of its own."""

    def __init__(self, engines: Engines) -> None:
        self.engines, self.is_dismissed = engines, False
        self._latest: dict[str, Engine] = {}

    def engine(self, target: Target) -> Engine:
        """A checkout is looked at once, and not for every errand."""
        if target.key not in self._latest:
            self._latest = dict(list(self._latest.items())[-1:])
            self._latest[target.key] = self.engines.get(target.name, target.patches, target.code)
        return self._latest[target.key]

    def do(self, target: Target, call: RemoteCall) -> Any:
        return self.engine(target).do(replace(call, code=target.code))

    def work(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """An engine's process that is lost is replaced once."""
        try:
            return function(self, *arguments)
        except ProcessDied:
            if self.is_dismissed:
                raise
            return function(self, *arguments)


class Pending(Protocol):
    def result(self) -> Any: ...

    def cancel(self) -> object: ...


class Pool(Protocol):
    size: int
    is_remote: bool

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        """`function` gets a `PoolSlot` before the arguments."""

    def warm_up(self, target: Target) -> None:
        """Returns at once, while vLLM is imported."""

    def close(self) -> None: ...


def usable_cores() -> int:
    """Fewer than there are if their engines would not fit into memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // _BYTES_AN_ENGINE), 1)


class LocalPool:
    is_remote = False

    def __init__(self, size: int, progress: Progress, lent: Engines | None = None) -> None:
        """`lent` engines are used too, and stay open. Their owner leaves them alone while work is under way."""
        self.size, self._lent = size, lent

        def downloads(doing: str) -> None:
            if doing.endswith("once)"):
                progress(doing)

        self._slots = [PoolSlot(lent if lent and not number else Engines(downloads)) for number in range(size)]
        self._idle: queue.SimpleQueue[PoolSlot] = queue.SimpleQueue()
        for slot in self._slots:
            self._idle.put(slot)
        self._threads = ThreadPoolExecutor(size)
        self._busy: set[PoolSlot] = set()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        return self._threads.submit(self._work, function, arguments)

    def _work(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._busy.add(slot := self._idle.get())
        try:
            return slot.work(function, arguments)
        finally:
            self._busy.remove(slot)
            self._idle.put(slot)

    def warm_up(self, target: Target) -> None:
        for slot in self._slots:
            slot.engine(target).process.start()

    def close(self) -> None:
        """Work that is under way is broken off."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._slots:
            slot.is_dismissed = True
        for slot in list(self._busy):
            slot.engines.interrupt()
        self._threads.shutdown()
        for slot in self._slots:
            if slot.engines is not self._lent:
                slot.engines.close()


def open_pool(
    jobs: int | None, ray: str | None, progress: Progress, lent: Engines | None = None
) -> contextlib.closing[Pool]:
    if ray is None:
        return contextlib.closing(LocalPool(jobs or usable_cores(), progress, lent))
    from vllm_trace.replayer.pool.ray_cluster import RayPool

    return contextlib.closing(RayPool(ray, jobs))


def in_order(pool: Pool, target: Target, remote_calls: Iterable[RemoteCall]) -> Generator[Any, None, None]:
    """Their answers. It reads ahead to keep the crew busy, and what nobody waits for any more is dropped."""
    pending: deque[Pending] = deque()
    try:
        for call in remote_calls:
            pending.append(pool.submit(PoolSlot.do, target, call))
            if len(pending) > pool.size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for it in pending:
            it.cancel()
