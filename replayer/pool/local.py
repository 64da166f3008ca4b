"""A pool with one slot for each core of this machine. `ray_cluster.py` has its counterpart on Ray."""

import contextlib
import os
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.pool.slots import Pending, Pool, PoolSlot, Target

_BYTES_AN_ENGINE = 2**30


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
            slot.is_closed = True
        for slot in list(self._busy):
            slot.engines.interrupt()
        self._threads.shutdown()
        for slot in self._slots:
            slot.engines.resume() if slot.engines is self._lent else slot.engines.close()


def open_pool(
    jobs: int | None, ray: str | None, progress: Progress, lent: Engines | None = None
) -> contextlib.closing[Pool]:
    if ray is None:
        return contextlib.closing(LocalPool(jobs or usable_cores(), progress, lent))
    from vllm_trace.replayer.pool.ray_cluster import RayPool

    return contextlib.closing(RayPool(ray, jobs))
