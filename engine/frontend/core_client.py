"""The stand-in for AsyncMPClient, the frontend's end of the sockets to the engine core."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_trace.engine.frontend.records import Aborted, News, Taken
from vllm_trace.engine.standins.link import nothing, ours


class CoreClient:
    shutdown = staticmethod(nothing)

    def __init__(self, on_request: Callable[[Any], None], tell: Callable[[News], None]) -> None:
        self._on_request, self._tell = ours(on_request), tell
        self.engine_ranks_managed = [0]
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self._encoder, self._decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreOutputs)
        self._outputs = asyncio.Queue[Any]()

    def put(self, outputs: Any) -> None:
        """The frontend changes what it gets, so it gets a copy, as from a socket."""
        self._outputs.put_nowait(self._decoder.decode(self._encoder.encode(outputs)))

    async def get_output_async(self) -> Any:
        outputs = await self._outputs.get()
        for it in outputs.outputs:
            reason = None if it.finish_reason is None else str(it.finish_reason)
            self._tell(Taken(it.request_id, list(it.new_token_ids), reason, it.stop_reason))
        return outputs

    async def add_request_async(self, request: Any) -> None:
        self._on_request(request)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        if request_ids:
            self._tell(Aborted(sorted(request_ids)))  # the order of a request's choices depends on the hash seed

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)
