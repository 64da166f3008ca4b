"""Describe a pause for a checkpoint.

While it waits for the engine to drain, vLLM keeps a callback, which is code. So the call that left the callback is
stored instead, and a restored engine is given that call again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vllm_trace.engine.serde.freeze import freeze
from vllm_trace.engine.tap.log import Log
from vllm_trace.traces.events import Fields


class Pauses:
    def __init__(self, core: Any, log: Log) -> None:
        self._core, self._log = core, log
        self._causes: dict[Any, Fields] = {}
        """By callback, the call that left it."""

    @property
    def callbacks(self) -> list[Any]:
        return list(getattr(self._core, "_idle_state_callbacks", ()))

    def watch(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps a call that may pause. If one calls another, the outer one is the last to return."""
        before = self.callbacks
        result = method(*args, **kwargs)
        self._log.attempt(self._note, before, name, args, kwargs)
        return result

    def _note(self, before: list[Any], name: str, args: tuple[Any, ...], kwargs: Fields) -> None:
        call = {"name": name, "args": freeze(list(args)), "kwargs": freeze(kwargs), "queued": bool(self._log.stack)}
        self._causes = {it: self._causes[it] for it in before if it in self._causes}
        self._causes.update({it: call for it in self.callbacks if it not in before})

    def adopt(self, calls: list[Fields]) -> None:
        """In a restored engine, which was given these calls before it was tapped."""
        self._causes = dict(zip(self.callbacks, calls, strict=True))

    def can_describe(self) -> bool:
        return all(it in self._causes for it in self.callbacks)

    def describe(self) -> Fields:
        executor = self._core.model_executor
        return {
            "waiting_calls": [self._causes[it] for it in self.callbacks],
            "sleeping_tags": sorted(getattr(executor, "sleeping_tags", ())),
        }
