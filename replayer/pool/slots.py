"""A pool runs functions side by side, each in a slot that has engines of its own. `local.py` opens one."""

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from vllm_trace.engine.process.launch import ProcessDied
from vllm_trace.engine.provision.names import EngineName
from vllm_trace.engine.provision.patch import Patch
from vllm_trace.replayer.pool.engines import Engine, Engines


@dataclass(frozen=True)
class Target:
    """The vLLM to run, in a form that can be sent to another machine."""

    name: EngineName
    patches: tuple[Patch, ...] = ()
    code: tuple[str, ...] = ()
    measured: frozenset[str] = frozenset()
    """Files whose lines are measured, besides those that its patches and edits change."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class PoolSlot:
    def __init__(self, engines: Engines) -> None:
        self.engines, self.is_closed = engines, False
        self._latest: dict[str, Engine] = {}

    def engine(self, target: Target) -> Engine:
        """A checkout is looked at once, and not for every call."""
        if target.key not in self._latest:
            self._latest = dict(list(self._latest.items())[-1:])
            self._latest[target.key] = self.engines.get(target.name, target.patches, target.code)
            self._latest[target.key].process.measure(target.measured)
        return self._latest[target.key]

    def call(self, target: Target, function: str, *arguments: Any) -> Any:
        return self.engine(target).call(function, *arguments)

    def work(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """An engine's process that is lost is replaced once."""
        try:
            return function(self, *arguments)
        except ProcessDied:
            if self.is_closed:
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
        """Start the engines' processes. It returns at once, while they import vLLM."""

    def close(self) -> None: ...


def in_order(pool: Pool, target: Target, function: str, calls: Iterable[tuple[Any, ...]]) -> Generator[Any, None, None]:
    """The result of each call. It reads ahead to keep the pool busy, and drops what nobody waits for any more."""
    pending: deque[Pending] = deque()
    try:
        for arguments in calls:
            pending.append(pool.submit(PoolSlot.call, target, function, *arguments))
            if len(pending) > pool.size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for it in pending:
            it.cancel()
