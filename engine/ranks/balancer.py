"""vLLM's DPLBAsyncMPClient, which spreads requests over the ranks, with queues in place of its sockets."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import zmq
import zmq.asyncio
from vllm.v1.engine import EngineCoreRequestType, core_client

from vllm_trace.engine.frontend.loop import SteppedLoop
from vllm_trace.engine.interface import WEIGHT_UPDATE, StandInFailed
from vllm_trace.engine.serde.thaw import engine_core_request
from vllm_trace.engine.standins.link import nothing, replaced
from vllm_trace.traces import events as ev

_STATS = "stats"


class WeightUpdate(NamedTuple):
    call_id: int


Message = ev.Action | WeightUpdate
"""What a client sends to a rank."""


class _Socket(contextlib.nullcontext["_Socket"]):
    """Its methods return futures, as those of zmq.asyncio do."""

    def __init__(self, loop: SteppedLoop, send: Callable[[Any], None] = nothing) -> None:
        super().__init__(self)
        self._loop, self.peer = loop, send
        self.inbox, self.has_mail = deque[Any](), asyncio.Event()

    def put(self, message: Any) -> None:
        self.inbox.append(message)
        self.has_mail.set()

    def send(self, message: Any, **options: Any) -> asyncio.Future[Any]:
        self.peer(message)
        (sent := self._loop.create_future()).set_result(SimpleNamespace(done=True))
        return sent

    send_multipart = send

    def recv(self, flags: int = 0) -> asyncio.Future[Any]:
        """Only ever with NOBLOCK."""
        received = self._loop.create_future()
        received.set_result(self.inbox.popleft()) if self.inbox else received.set_exception(zmq.Again())
        return received

    async def recv_multipart(self, **options: Any) -> Any:
        while not self.inbox:
            self.has_mail.clear()
            await self.has_mail.wait()
        return self.inbox.popleft()


class _Poller:
    def __init__(self) -> None:
        self._sockets: list[_Socket] = []
        self._has_mail = asyncio.Event()

    def register(self, socket: _Socket, flags: int) -> None:
        self._sockets.append(socket)
        socket.has_mail = self._has_mail

    async def poll(self) -> list[tuple[_Socket, int]]:
        await asyncio.sleep(0)
        while not any(it.inbox for it in self._sockets):
            self._has_mail.clear()
            await self._has_mail.wait()
        return [(it, zmq.POLLIN) for it in self._sockets if it.inbox]


class Balancer:
    def __init__(
        self, config: Any, to_a_rank: Callable[[int, Message], None], to_the_coordinator: Callable[[bytes], None]
    ) -> None:
        _stand_in()
        self._loop, self._to_a_rank = SteppedLoop(), to_a_rank
        self._outputs, self._stats = _Socket(self._loop), _Socket(self._loop, to_the_coordinator)
        self._pairs: dict[str, _Socket] = {}
        self._submits: dict[float, ev.Submit] = {}
        """By arrival time."""
        self._tasks: list[asyncio.Task[Any]] = []
        self._call: asyncio.Task[Any] | None = None
        self.received: list[tuple[str, int, bool]] = []
        """For each output that it has passed on: the request's id, its number of tokens, and whether it ends."""
        self.num_statistics = 0

        def connect(client: Any, *args: Any, **kwargs: Any) -> None:
            vars(client).update(self._connections(config))

        with replaced(core_client.MPClient, "__init__", connect):
            self._client = core_client.DPLBAsyncMPClient(config, None, True)
        self._start(self._listen)
        self._loop.settle()

    def _connections(self, config: Any) -> dict[str, Any]:
        """What MPClient's constructor leaves behind, once it has launched the engines and shaken hands with them."""
        ranks = list(range(config.parallel_config.data_parallel_size))
        engines = [it.to_bytes(2, "little") for it in ranks]
        return {
            "vllm_config": config,
            "ctx": self._socket_for,
            "stats_update_address": _STATS,
            "engine_ranks_managed": ranks,
            "core_engines": engines,
            "core_engine": engines[0],
            "engines_running": False,
            "utility_results": {},
            "pending_messages": deque(),
            "resources": core_client.BackgroundResources(ctx=None, output_socket=self._outputs),
            "input_socket": _Socket(self._loop, self._on_a_message),
            "encoder": SimpleNamespace(encode=lambda it: [it]),
            "decoder": SimpleNamespace(decode=lambda frames: frames[1]),
        }

    def _socket_for(self, address: str) -> _Socket:
        """The coordinator's, or an end of a pair inside the client."""
        if address == _STATS:
            return self._stats
        socket = _Socket(self._loop)
        if (other := self._pairs.setdefault(address, socket)) is not socket:
            socket.peer, other.peer = other.put, socket.put
        return socket

    async def _listen(self) -> None:
        self._client._ensure_stats_update_task()
        self._tasks.append(self._client.resources.stats_update_task)
        while True:
            outputs = await self._client.get_output_async()
            self.num_statistics += outputs.scheduler_stats is not None
            self.received += [(it.request_id, len(it.new_token_ids), it.finished) for it in outputs.outputs]

    def _on_a_message(self, frames: tuple[bytes, bytes, Any]) -> None:
        engine, kind, payload = frames
        message: Message
        if kind == EngineCoreRequestType.ADD.value:
            submit = self._submits.pop(payload.arrival_time)
            message = submit._replace(fields={**submit.fields, "current_wave": payload.current_wave})
        elif kind == EngineCoreRequestType.ABORT.value:
            message = ev.Abort(list(payload), ev.QUEUE, False)
        elif kind == EngineCoreRequestType.UTILITY.value:
            message = call_message(*payload[1:])
        else:
            raise StandInFailed(f"the load balancer sends a message of the unknown kind {kind!r}")
        self._to_a_rank(int.from_bytes(engine, "little"), message)

    def _start(self, work: Callable[[], Awaitable[Any]]) -> asyncio.Task[Any]:
        async def run() -> None:
            await work()

        self._tasks.append(task := self._loop.create_task(run()))
        return task

    def add(self, submit: ev.Submit) -> None:
        self._submits[submit.fields["arrival_time"]] = submit
        request = engine_core_request(submit)
        self._start(lambda: self._client.add_request_async(request))

    def abort(self, request_id: str) -> None:
        self._start(lambda: self._client.abort_requests_async([request_id]))

    def call(self, method: str, args: Collection[Any]) -> None:
        """It goes to every rank. An error in a reply ends the call, as it does for a real client."""

        async def call() -> None:
            try:
                await self._client.call_utility_async(method, *args)
            except Exception as error:
                if type(error) is not Exception:  # the type that vLLM gives a rank's failure message
                    raise

        self._call = self._start(call)

    @property
    def is_calling(self) -> bool:
        return self._call is not None and not self._call.done()

    def from_a_rank(self, outputs: Any) -> None:
        self._outputs.put([None, outputs])

    def from_the_coordinator(self, frame: bytes) -> None:
        self._stats.put(frame)

    def settle(self) -> None:
        """Run it until it waits for a message. Raises what its code has raised."""
        self._loop.settle()
        ended, self._tasks = [it for it in self._tasks if it.done()], [it for it in self._tasks if not it.done()]
        for task in ended:
            task.result()

    @property
    def request_counts(self) -> list[list[int]]:
        """For each rank, how many requests it takes to be waiting and to be running."""
        return [list(it[:2]) for it in self._client.lb_engines]

    @property
    def wave(self) -> tuple[int, bool]:
        """Which it takes to be the current one, and whether that is under way."""
        return self._client.current_wave, self._client.engines_running

    def places_that_keep(self, request_ids: Collection[str]) -> Iterator[tuple[str, str]]:
        """Each of these ids that it still has, with the name of the container."""
        for name, it in vars(self._client).items():
            yield from ((key, name) for key in request_ids if isinstance(it, dict | set) and key in it)

    def close(self) -> None:
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self._loop.settle()
        self._loop.close()


def call_message(call_id: int, method: str, args: Collection[Any]) -> Message:
    if list(args) == [WEIGHT_UPDATE]:
        return WeightUpdate(call_id)
    return ev.Call(method, ev.QUEUE, {"args": list(args), "call_id": call_id})


@functools.cache
def _stand_in() -> None:
    constants = {name: getattr(zmq, name) for name in dir(zmq) if name.isupper()}
    sockets = SimpleNamespace(Socket=_Socket, Poller=_Poller)
    vars(core_client).update(
        zmq=SimpleNamespace(**constants, Again=zmq.Again, asyncio=sockets),
        make_zmq_socket=lambda socket_for, address, *args, **options: socket_for(address),
    )
