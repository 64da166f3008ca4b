"""The stand-in for AsyncMPClient, the frontend's end of the sockets to the engine core."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_trace.engine.frontend.logprobs import fill_in
from vllm_trace.engine.frontend.records import Aborted, Called, News, SchedulerCounts
from vllm_trace.engine.frontend.telling import as_taken
from vllm_trace.engine.interface import Replayed
from vllm_trace.engine.standins.link import nothing, ours
from vllm_trace.engine.statistics import statistics_in
from vllm_trace.traces.calls import SCHEDULING_CALLS


class CallFailed(Replayed):
    """The core has answered a utility call with an error."""


class CoreClient:
    shutdown = staticmethod(nothing)

    def __init__(self, on_request: Callable[[Any], None], tell: Callable[[News], None], vocab_size: int) -> None:
        self._vocab_size, self._prompts = vocab_size, dict[str, list[int]]()
        self._on_request, self._tell = ours(on_request), tell
        self.engine_ranks_managed = [0]
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self._encoder, self._decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreOutputs)
        self._outputs = asyncio.Queue[Any]()
        self._calls: list[asyncio.Future[Any]] = []

    def __getattr__(self, name: str) -> Any:
        """The real client's own methods for the utility calls."""
        if name.removesuffix("_async") in SCHEDULING_CALLS and hasattr(AsyncMPClient, name):
            return getattr(AsyncMPClient, name).__get__(self)
        raise AttributeError(name, name=name, obj=self)

    def put(self, outputs: Any) -> None:
        """The frontend changes what it gets, so it gets a copy, as from a socket."""
        if (reply := outputs.utility_output) is None:
            copy = self._decoder.decode(self._encoder.encode(outputs))
            fill_in(copy, self._prompts, self._vocab_size)
            self._outputs.put_nowait(copy)
        elif reply.failure_message is None:
            self._calls[reply.call_id - 1].set_result(reply.result.result)
        else:
            self._calls[reply.call_id - 1].set_exception(CallFailed(reply.failure_message))

    async def call_utility_async(self, method: str, *args: Any) -> Any:
        """The engine numbers the calls from 1, as they reach it."""
        self._calls.append(reply := asyncio.get_running_loop().create_future())
        self._tell(Called(method, list(args)))
        return await reply

    async def call_utility_all_async(self, method: str, *args: Any) -> list[Any]:
        return [await self.call_utility_async(method, *args)]

    async def get_output_async(self) -> Any:
        outputs = await self._outputs.get()
        for it in outputs.outputs:
            self._tell(as_taken(it))
        if (statistics := statistics_in([outputs])) is not None:
            self._tell(SchedulerCounts(statistics.gauges, statistics.counts))
        return outputs

    async def add_request_async(self, request: Any) -> None:
        self._prompts.setdefault(request.request_id, list(request.prompt_token_ids))
        self._on_request(request)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        if request_ids:
            self._tell(Aborted(sorted(request_ids)))  # the order of a request's choices depends on the hash seed

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)
