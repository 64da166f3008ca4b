"""Tap vLLM's Python frontend: how each request ended for its client, and the exception that ended them all.

The core's own recording has the rest, such as the stop strings. This costs nothing for a token, and a few microseconds
for a request. The same tap serves a live server and a replay, and no failure of it reaches vLLM.
"""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any

from vllm_trace.engine.tap.answers import wrap
from vllm_trace.engine.tap.crash import crash
from vllm_trace.traces import events as ev


class _RequestStates(dict[str, Any]):
    """The output processor takes a request out of here once, however it ends."""

    on_removal: Callable[[Any], None]

    def pop(self, request_id: str, *default: Any) -> Any:
        if request_id in self:
            self.on_removal(self[request_id])
        return super().pop(request_id, *default)

    def __delitem__(self, request_id: str) -> None:
        self.pop(request_id)


class ClientsTap:
    def __init__(self, output_processor: Any, emit: Callable[[ev.Note], None]) -> None:
        self._emit, self._how = emit, ev.FINISHED
        states = _RequestStates(output_processor.request_states)
        states.on_removal = self._on_an_end
        output_processor.request_states = states
        wrap(output_processor, "abort_requests", self._abort_requests)
        wrap(output_processor, "propagate_error", self._propagate_error)

    def _on_an_end(self, state: Any) -> None:
        with contextlib.suppress(Exception):
            text, parent = getattr(state.detokenizer, "output_text", ""), state.parent_req
            fields = {"how": self._how, "tokens": len(state.detokenizer.output_token_ids), "characters": len(text)}
            fields["crc32"] = zlib.crc32(text.encode(errors="replace"))
            if parent is not None:
                fields |= {"parent": parent.request_id, "choice": state.request_index, "n": parent.n}
            self._emit(ev.Note(ev.CLIENT_ENDED, state.request_id, fields))

    def _abort_requests(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A client's own handler aborts by the internal id, and the server by the client's. It calls itself."""
        before, is_internal = self._how, kwargs.get("internal", args[1:] == (True,))
        if before == ev.FINISHED:
            self._how = ev.DISCONNECTED if is_internal else ev.ABORTED
        try:
            return method(*args, **kwargs)
        finally:
            self._how = before

    def _propagate_error(self, method: Callable[[Exception], Any], error: Exception) -> Any:
        with contextlib.suppress(Exception):
            if type(error).__name__ != "EngineDeadError":
                event = crash(error, 0)
                fields = {"type": event.name, "message": event.message, "traceback": event.fields["traceback"]}
                self._emit(ev.Note(ev.FRONTEND_RAISED, None, fields))
        return method(error)
