"""NIXL's agent, as far as vLLM uses it. A transfer stays in progress until the scenario lets it land or fail.

The checks follow the model's last KV head. Under tensor parallelism, a transfer of only other heads lands at once.
"""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from vllm_trace.engine.connectors.memory import Part
from vllm_trace.engine.connectors.outside.machine import Gpu
from vllm_trace.engine.connectors.streams import Copy
from vllm_trace.engine.interface import GARBLED, Place, Replayed, Tally
from vllm_trace.engine.standins.link import nothing
from vllm_trace.traces.scenario.schema import LOADS, SAVES

_Range = tuple[int, int]
"""An address and a size."""


class NixlError(Replayed):
    """NIXL refuses a call."""


@dataclass(eq=False)
class _Descriptors:
    owner: "Agent"
    ranges: list[_Range]

    def select(self, indices: Any) -> list[_Range]:
        if not all(0 <= it < len(self.ranges) for it in indices):
            raise NixlError("a descriptor's index is out of range")
        return [self.ranges[it] for it in indices]


@dataclass(eq=False)
class _Transfer:
    direction: str
    peer: "Agent"
    pairs: list[tuple[Place, Place]]
    notification: bytes
    size: int
    num_descriptors: int
    copy: Copy | None = None
    is_seen_over: bool = False


_Handle = TypeVar("_Handle", _Descriptors, _Transfer)


class Agent:
    deregister_memory = create_backend = staticmethod(nothing)

    def __init__(self, name: str, config: Any = None) -> None:
        self._gpu, self._machine = Gpu.active, Gpu.active.machine
        self._cluster = self._machine.cluster
        self._name = f"agent-{len(self._cluster.agents)}"
        self._cluster.agents[self._name] = self._gpu.agent = self
        self._handles: dict[_Descriptors | _Transfer, int] = {}
        """Those that have not been released, each with its number."""
        self._numbers = itertools.count(1)
        self._registered: list[range] = []
        self._peers: dict[str, Agent] = {}
        self._last_used: dict[str, float] = {}
        self._inbox: defaultdict[str, list[bytes]] = defaultdict(list)

    @property
    def spent_handles(self) -> set[int]:
        """Those of transfers that the connector has seen end, and of the descriptors of peers that it has dropped."""
        owners = (self, *self._peers.values())
        return {
            number
            for it, number in self._handles.items()
            if (it.is_seen_over if isinstance(it, _Transfer) else it.owner not in owners)
        }

    def _handed_out(self, handle: _Handle) -> _Handle:
        self._handles[handle] = next(self._numbers)
        return handle

    def release_xfer_handle(self, handle: _Descriptors | _Transfer) -> None:
        """A transfer that is in progress is not cancelled: its RDMA operations have been posted."""
        self._handles.pop(handle, None)

    release_dlist_handle = release_xfer_handle

    def get_agent_metadata(self) -> bytes:
        return self._name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        self._peers[metadata.decode()] = self._cluster.agents[metadata.decode()]
        return metadata.decode()

    def remove_remote_agent(self, name: str) -> None:
        if self._peers.pop(name, None) and name in self._last_used:
            self._machine.dropped_a_peer_after.append(round(self._cluster.now - self._last_used.pop(name), 2))

    def check_remote_metadata(self, name: str) -> bool:
        return name in self._peers and not self._peers[name]._machine.is_dead

    def _peer(self, name: str) -> "Agent":
        if not self.check_remote_metadata(name) or self._machine.is_dead:
            raise NixlError(f"{name} can't be reached")
        return self._peers[name]

    def register_memory(self, regions: Any, backends: Any = None) -> None:
        self._registered += [range(address, address + size) for address, size, *_ in regions]

    def get_reg_descs(self, descriptors: Any, memory_type: str) -> Any:
        return descriptors

    get_xfer_descs = get_reg_descs

    def prep_xfer_dlist(self, name: str, descriptors: Any, mem_type: str = "") -> _Descriptors:
        """A descriptor is an address, a size and a device. With a stride and a count, it stands for several."""
        ranges: list[_Range] = []
        for address, size, _, *more in descriptors.tolist() if hasattr(descriptors, "tolist") else descriptors:
            stride, count = more or (0, 1)
            ranges += [(address + number * stride, size) for number in range(count)]
        return self._handed_out(_Descriptors(self if name == "NIXL_INIT_AGENT" else self._peer(name), ranges))

    def make_prepped_xfer(
        self, operation: str, local: _Descriptors, ours: Any, remote: _Descriptors, theirs: Any, notif_msg: bytes = b""
    ) -> _Transfer:
        peer, here, there = self._peer(remote.owner._name), local.select(ours), remote.select(theirs)
        if not here or [size for _, size in here] != [size for _, size in there]:
            raise NixlError("the two lists of descriptors don't match")
        sides = self._parts(here), peer._parts(there)
        direction, sources, targets = (LOADS, *sides[::-1]) if operation == "READ" else (SAVES, *sides)
        followed = self._machine.gpus[-1].memory.last_head
        copied: defaultdict[tuple[Place, Place], list[range]] = defaultdict(list)
        for (source, read), (target, written) in zip(sources, targets, strict=True):
            if read != written or any(it.head == followed for it in written):
                copied[source, target] += [it.offsets for it in written if it.head == followed and read == written]
        is_whole = self._gpu.memory.covers_a_head
        pairs = [
            (source if is_whole(it) else source._replace(block=GARBLED), target)
            for (source, target), it in copied.items()
        ]
        return self._handed_out(_Transfer(direction, peer, pairs, notif_msg, sum(size for _, size in here), len(here)))

    def _parts(self, ranges: list[_Range]) -> list[tuple[Place, list[Part]]]:
        """Each block that they touch, with what they hold of it."""
        memory, name = self._gpu.memory, self._machine.name or ""
        for address, size in ranges:
            is_registered = any(it.start <= address and address + size <= it.stop for it in self._registered)
            if not (is_registered and memory.is_on_the_device(address)):
                raise NixlError("a descriptor lies outside the registered memory")
        return [(Place(name, block), memory.parts_of(block, *it)) for it in ranges for block in memory.blocks_in(*it)]

    def transfer(self, handle: _Transfer) -> str:
        self._peer(handle.peer._name)
        self._last_used[handle.peer._name] = self._cluster.now
        handle.copy = self._cluster.wire.start_apart([], handle.direction, functools.partial(self._landed, handle))
        if not handle.pairs:
            self._cluster.wire.finish([handle.copy])
        return "PROC"

    def _landed(self, handle: _Transfer) -> None:
        for pair in handle.pairs:
            self._cluster.on_copy(*pair)
        if handle.notification:
            self._notify(handle.peer, handle.notification)

    def check_xfer_state(self, handle: _Transfer) -> str:
        state = "ERR" if handle.copy is None or handle.copy.has_failed else "DONE" if handle.copy.is_over else "PROC"
        if state == "DONE" and not handle.is_seen_over:
            self._machine.tally.update(
                {Tally.BYTES_TRANSFERRED: handle.size, Tally.DESCRIPTORS: handle.num_descriptors}
            )
        self._machine.tally[Tally.FAILED_TRANSFERS] += state == "ERR" and not handle.is_seen_over
        handle.is_seen_over = state != "PROC"
        return state

    def get_xfer_telemetry(self, handle: _Transfer) -> Any:
        return SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=handle.size, descCount=handle.num_descriptors)

    def send_notif(self, name: str, notif_msg: bytes) -> None:
        self._notify(self._peer(name), notif_msg)

    def _notify(self, peer: "Agent", message: bytes) -> None:
        self._cluster.notify(lambda: peer._inbox[self._name].append(message))

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        inbox, self._inbox = self._inbox, defaultdict(list)
        return dict(inbox)
