"""The collectives of data-parallel ranks. Each knows which ranks have entered it, and is over once all have.

Ranks meet in two groups: their workers in each forward pass, and their engine cores in all-reduces. In a group, every
rank's nth collective is the same one.
"""

import functools
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from vllm_trace.engine.interface import StandInFailed
from vllm_trace.engine.standins.threads import Threads

FORWARD_PASS = "forward pass"
_REDUCTIONS: dict[Any, Callable[[Any, Any], Any]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
}


class Entry(NamedTuple):
    kind: str
    """All ranks must bring the same."""
    words: str
    """What this rank does there, such as "a dummy batch"."""
    value: Any = None


@dataclass(eq=False)
class Collective:
    entries: dict[int, Entry] = field(default_factory=dict)
    """By rank."""
    is_over: bool = False

    @property
    def is_mismatched(self) -> bool:
        return len({it.kind for it in self.entries.values()}) > 1


class Group:
    def __init__(self, size: int) -> None:
        self._size = size
        self.open = deque[Collective]()

    def enter(self, rank: int, entry: Entry) -> Collective:
        collective = next((it for it in self.open if rank not in it.entries), None)
        if collective is None:
            self.open.append(collective := Collective())
        collective.entries[rank] = entry
        while self.open and len(self.open[0].entries) == self._size and not self.open[0].is_mismatched:
            self.open.popleft().is_over = True
        return collective


class Collectives:
    def __init__(self, size: int, threads: Threads) -> None:
        self.size, self._threads = size, threads
        self.of_the_workers, self.of_the_engines = Group(size), Group(size)
        self.awaited: dict[int, Collective] = {}
        """By rank, the one that it is blocked in."""

    @property
    def mismatched(self) -> Collective | None:
        groups = self.of_the_workers, self.of_the_engines
        return next((it.open[0] for it in groups if it.open and it.open[0].is_mismatched), None)

    def wait(self, rank: int, collective: Collective) -> None:
        """A worker is stuck in the earliest one that it has entered, whichever its engine asks about."""
        if not collective.is_over:
            is_of_the_workers = collective in self.of_the_workers.open
            self.awaited[rank] = self.of_the_workers.open[0] if is_of_the_workers else collective
            self._threads.wait(lambda: collective.is_over)
            del self.awaited[rank]


class ProcessGroup:
    """One rank's `dp_group`."""

    def __init__(self, rank: int, collectives: Collectives) -> None:
        self._rank, self._collectives = rank, collectives
        _take_over_from_torch()

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._collectives.size

    def all_reduce(self, tensor: Any, op: Any = ReduceOp.SUM) -> Any:
        if op not in _REDUCTIONS:
            raise StandInFailed(f"the ranks reduce with {op}, which has no stand-in")
        kind = f"{op.name.lower()} all-reduce of {tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}"
        entries = self._meet(Entry(kind, f"a {kind}, in {_caller()}", tensor.clone())).entries
        return tensor.copy_(functools.reduce(_REDUCTIONS[op], (entries[it].value for it in sorted(entries))))

    def barrier(self) -> None:
        self._meet(Entry("barrier", f"a barrier, in {_caller()}"))

    def _meet(self, entry: Entry) -> Collective:
        collective = self._collectives.of_the_engines.enter(self._rank, entry)
        self._collectives.wait(self._rank, collective)
        return collective


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") != "vllm.v1.engine.core":
        frame = frame.f_back
    return str(frame.f_code.co_name)


@functools.cache
def _take_over_from_torch() -> None:
    """Other groups stay torch's. vLLM's own all-reduce over gloo's sends and receives counts as the wire."""
    all_reduce, barrier = torch.distributed.all_reduce, torch.distributed.barrier

    def own_all_reduce(tensor: Any, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        is_ours = isinstance(group, ProcessGroup)
        return group.all_reduce(tensor, op) if is_ours else all_reduce(tensor, op, group, async_op)

    def own_barrier(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        return group.barrier() if isinstance(group, ProcessGroup) else barrier(group, *args, **kwargs)

    vars(torch.distributed).update(all_reduce=own_all_reduce, barrier=own_barrier)
    for name in ("vllm.distributed.utils", "vllm.config.parallel"):
        if hasattr(module := sys.modules.get(name), "cpu_all_reduce_"):
            vars(module)["cpu_all_reduce_"] = lambda tensor, group, timeout=None: own_all_reduce(tensor, group=group)
