"""ZeroMQ's request and reply sockets, between the threads of one cluster. Nothing is opened."""

from collections import deque
from typing import Any

import zmq

from vllm_trace.engine.connectors.outside.machine import Machine
from vllm_trace.engine.interface import Replayed
from vllm_trace.engine.standins.link import nothing


class _Again(zmq.Again, Replayed):
    """The time for an answer has run out."""


class Context:
    destroy = term = staticmethod(nothing)

    @classmethod
    def instance(cls) -> "Context":
        return cls()


class Socket:
    """Takes the arguments of vLLM's `make_zmq_socket`."""

    close = staticmethod(nothing)

    def __init__(self, ctx: Any, path: str, socket_type: int, bind: bool = False, **options: Any) -> None:
        self._machine, self._kind = Machine.active, socket_type
        self._cluster = self._machine.cluster
        self._address = f"{self._machine.port}:{path}" if path.startswith("ipc:") else path
        self._inbox: deque[tuple[Socket, list[bytes]]] = deque()
        self._timeout: float | None = None
        self._asker: Socket | None = None
        if bind:
            self._cluster.listeners[self._address] = self

    def setsockopt(self, option: int, value: int) -> None:
        if option == zmq.RCVTIMEO:
            self._timeout = value / 1000

    def send_multipart(self, frames: Any, *args: Any, **options: Any) -> None:
        peer = self._cluster.listeners.get(self._address) if self._kind == zmq.REQ else self._asker
        if peer is not None and not (peer._machine.is_dead or self._machine.is_dead):
            # A router is given, and gives back, an identity and an empty frame before the message.
            message = list(map(bytes, frames))[2 * (self._kind == zmq.ROUTER) :]
            peer._inbox.append((self, [b"peer", b""] * (peer._kind == zmq.ROUTER) + message))

    def send(self, frame: Any, *args: Any, **options: Any) -> None:
        self.send_multipart([frame])

    def poll(self, timeout: float | None = None, flags: int = zmq.POLLIN) -> int:
        if flags == zmq.POLLOUT:
            return flags
        return flags * self._cluster.threads.wait(lambda: self._inbox, None if timeout is None else timeout / 1000)

    def recv_multipart(self, flags: int = 0, copy: bool = True) -> list[Any]:
        if not self._cluster.threads.wait(lambda: self._inbox, 0 if flags & zmq.NOBLOCK else self._timeout):
            raise _Again
        self._asker, frames = self._inbox.popleft()
        return frames if copy else list(map(zmq.Frame, frames))

    def recv(self, flags: int = 0, copy: bool = True) -> Any:
        return self.recv_multipart(flags, copy)[0]
