"""vLLM's DP coordinator on a thread of the simulated clock, with queues in place of its three sockets."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import msgspec
import zmq
from vllm.v1.engine import coordinator
from vllm.v1.serial_utils import MsgpackEncoder

from vllm_trace.engine.standins.link import nothing
from vllm_trace.engine.standins.threads import Threads

_own = threading.local()
_FRONT, _REPORTS, _WAKE_UPS = "front", "reports", "wake-ups"


class _Socket(contextlib.nullcontext["_Socket"]):
    def __init__(self, threads: Threads, send: Callable[[list[bytes]], None]) -> None:
        super().__init__(self)
        self._threads, self.send_multipart = threads, send
        self.inbox = deque[bytes]()

    def send(self, frame: bytes) -> None:
        self.send_multipart([frame])

    def recv(self) -> bytes:
        self._threads.wait(lambda: self.inbox)
        return self.inbox.popleft()


class _Poller:
    def __init__(self) -> None:
        self._sockets: list[_Socket] = []

    def register(self, socket: _Socket, flags: int) -> None:
        self._sockets.append(socket)

    def poll(self, timeout: float | None = None) -> list[tuple[_Socket, int]]:
        _own.threads.wait(lambda: any(it.inbox for it in self._sockets), None if timeout is None else timeout / 1000)
        return [(it, zmq.POLLIN) for it in self._sockets if it.inbox]


class Coordinator:
    def __init__(
        self,
        num_ranks: int,
        threads: Threads,
        to_the_balancer: Callable[[bytes], None],
        start_a_wave: Callable[[int, int | None], None],
    ) -> None:
        """`start_a_wave` gets each START_DP_WAVE: the wave, and the rank that need not be told."""
        _stand_in()
        self._encoder, self._start_a_wave = MsgpackEncoder(), start_a_wave
        self.is_ready = False
        """It has told the ranks so. Until then, a real one takes no input."""
        self._sockets = {
            _FRONT: _Socket(threads, lambda frames: to_the_balancer(frames[0])),
            _REPORTS: _Socket(threads, nothing),
            _WAKE_UPS: _Socket(threads, self._to_the_ranks),
        }
        self._sockets[_WAKE_UPS].inbox += [b"\x01"] * num_ranks  # their subscriptions
        threads.start(functools.partial(self._run, num_ranks, threads))

    def _run(self, num_ranks: int, threads: Threads) -> None:
        _own.threads, _own.sockets = threads, self._sockets
        coordinator.DPCoordinatorProc(num_ranks).process_input_socket(_FRONT, _REPORTS, _WAKE_UPS)

    def _to_the_ranks(self, frames: list[bytes]) -> None:
        if frames[0] == b"READY":
            self.is_ready = True
        else:
            self._start_a_wave(*msgspec.msgpack.decode(frames[1]))

    def from_a_rank(self, outputs: Any) -> None:
        self._sockets[_REPORTS].inbox.append(bytes(self._encoder.encode(outputs)[0]))

    def from_the_balancer(self, frame: bytes) -> None:
        self._sockets[_FRONT].inbox.append(frame)


@functools.cache
def _stand_in() -> None:
    constants = {name: getattr(zmq, name) for name in dir(zmq) if name.isupper()}
    vars(coordinator).update(
        zmq=SimpleNamespace(**constants, Context=nothing, Poller=_Poller),
        make_zmq_socket=lambda path, **options: _own.sockets[path],
        time=SimpleNamespace(time=lambda: _own.threads.now + 1e6, monotonic=lambda: _own.threads.now),
        set_process_title=nothing,
    )
