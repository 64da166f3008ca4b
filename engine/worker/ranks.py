"""Stand in for the process groups of a worker, and for what pipeline stages send each other."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.distributed import parallel_state

from vllm_trace.engine.interface import Hung
from vllm_trace.engine.standins.link import nothing
from vllm_trace.engine.worker.order import tensors
from vllm_trace.engine.worker.order.clocks import Clock, Event, Stream, current_stream
from vllm_trace.engine.worker.order.tensors import DEVICE
from vllm_trace.engine.worker.passive import Passive


class Sent(NamedTuple):
    """A tensor on its way to another stage."""

    content: Any
    clock: Clock

    @classmethod
    def of(cls, tensor: Any) -> "Sent":
        """In the sender's process."""
        tensors.launch([tensor])
        with tensors.unobserved():
            return cls(tensor.clone(), current_stream().mark())

    def received(self, target: Any = None) -> Any:
        """In the receiver's. Its current stream waits for the sender's, and its host goes on."""
        current_stream().follow(self.clock)
        with tensors.unobserved():
            target = tensors.place(self.content, on_the_device=True) if target is None else target.copy_(self.content)
        tensors.launch([], [target])
        return target


class _Communicator:
    """One stage's end of a process group. The last stage samples first, so what is not there yet will never come."""

    def __init__(self, rank: int, inboxes: list[deque[Sent]]) -> None:
        self._rank, self._inboxes = rank, inboxes
        self.stream: Stream | None = None
        self.on_broadcast: Callable[[], None] = nothing

    def broadcast(self, tensor: Any, source: int) -> None:
        self.on_broadcast()
        if source == self._rank:
            sent = Sent.of(tensor)
            for inbox in (it for rank, it in enumerate(self._inboxes) if rank != source):
                inbox.append(sent)
            return
        waits = f"pipeline stage {self._rank} waits for a broadcast of {_described(tensor)}"
        if not (inbox := self._inboxes[self._rank]):
            raise Hung(f"{waits}, which stage {source} never sends")
        if (sent := inbox.popleft()).content.nbytes != tensor.nbytes or sent.content.dtype != tensor.dtype:
            raise Hung(f"{waits}, but stage {source} has sent {_described(sent.content)}")
        sent._replace(content=sent.content.reshape(tensor.shape)).received(tensor)


def _described(tensor: Any) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def pipeline_groups(size: int) -> list[Any]:
    """The GroupCoordinator of each stage."""
    inboxes: list[deque[Sent]] = [deque() for _ in range(size)]
    return [_group(rank, size, _Communicator(rank, inboxes)) for rank in range(size)]


def tensor_group(rank: int, size: int) -> Any:
    """Its workers send each other nothing that a replay needs."""
    return _group(rank, size, None)


def _group(rank: int, size: int, communicator: _Communicator | None) -> Any:
    return Passive(
        parallel_state.GroupCoordinator,
        **dict.fromkeys(["rank", "rank_in_group", "local_rank"], rank),
        ranks=list(range(size)),
        world_size=size,
        last_rank=size - 1,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device=DEVICE,
        device_group=communicator,
        cpu_group=None,
        make_sibling_device_group=lambda **options: communicator,
    )


_ALONE = _group(0, 1, None)


def join(group: Any) -> None:
    """Make that the process's place in the pipeline. With None it is alone."""
    parallel_state._PP = _ALONE if group is None else group


def install() -> None:
    def broadcast(tensor: Any, src: int, group: _Communicator, async_op: bool = False) -> Event | None:
        """An asynchronous one runs on a stream of NCCL's. The caller's stream follows that only on `wait`."""
        if not async_op:
            group.broadcast(tensor, src)
            return None
        group.stream = group.stream or Stream()
        group.stream.wait_stream(current_stream())
        with torch.cuda.stream(group.stream):
            group.broadcast(tensor, src)
        tensor.record_stream(group.stream)  # the process group keeps the tensor alive
        return group.stream.record_event()

    torch.distributed.broadcast = broadcast
    for name in ("_WORLD", "_TP", "_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, _ALONE)
