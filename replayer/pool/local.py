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
from vllm_trace.replayer.protocol import Errand

_BYTES_AN_ENGINE = 2**30


@dataclass(frozen=True)
class Target:
    """The code to be run."""

    name: EngineName
    patches: tuple[Patch, ...] = ()
    code: tuple[str, ...] = ()
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Hand:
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

    def do(self, target: Target, errand: Errand) -> Any:
        return self.engine(target).do(replace(errand, code=target.code))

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


class Crew(Protocol):
    size: int
    is_remote: bool

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        """`function` gets a `Hand` before the arguments."""

    def warm_up(self, target: Target) -> None:
        """Returns at once, while vLLM is imported."""

    def close(self) -> None: ...


def usable_cores() -> int:
    """Fewer than there are if their engines would not fit into memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // _BYTES_AN_ENGINE), 1)


class LocalCrew:
    is_remote = False

    def __init__(self, size: int, progress: Progress, lent: Engines | None = None) -> None:
        """`lent` engines are used too, and stay open. Their owner leaves them alone while work is under way."""
        self.size, self._lent = size, lent

        def downloads(doing: str) -> None:
            if doing.endswith("once)"):
                progress(doing)

        self._hands = [Hand(lent if lent and not number else Engines(downloads)) for number in range(size)]
        self._idle: queue.SimpleQueue[Hand] = queue.SimpleQueue()
        for hand in self._hands:
            self._idle.put(hand)
        self._threads = ThreadPoolExecutor(size)
        self._busy: set[Hand] = set()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        return self._threads.submit(self._work, function, arguments)

    def _work(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._busy.add(hand := self._idle.get())
        try:
            return hand.work(function, arguments)
        finally:
            self._busy.remove(hand)
            self._idle.put(hand)

    def warm_up(self, target: Target) -> None:
        for hand in self._hands:
            hand.engine(target).process.start()

    def close(self) -> None:
        """Work that is under way is broken off."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for hand in self._hands:
            hand.is_dismissed = True
        for hand in list(self._busy):
            hand.engines.interrupt()
        self._threads.shutdown()
        for hand in self._hands:
            if hand.engines is not self._lent:
                hand.engines.close()


def hire(
    jobs: int | None, ray: str | None, progress: Progress, lent: Engines | None = None
) -> contextlib.closing[Crew]:
    if ray is None:
        return contextlib.closing(LocalCrew(jobs or usable_cores(), progress, lent))
    from vllm_trace.replayer.pool.ray_cluster import Cluster

    return contextlib.closing(Cluster(ray, jobs))


def in_order(crew: Crew, target: Target, errands: Iterable[Errand]) -> Generator[Any, None, None]:
    """Their answers. It reads ahead to keep the crew busy, and what nobody waits for any more is dropped."""
    pending: deque[Pending] = deque()
    try:
        for errand in errands:
            pending.append(crew.submit(Hand.do, target, errand))
            if len(pending) > crew.size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for it in pending:
            it.cancel()
