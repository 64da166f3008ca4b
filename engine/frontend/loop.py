"""An asyncio event loop that runs only when it is told to. It has no selector, no thread and no real clock."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm_trace.engine.interface import Hung

_MOST_PASSES = 10_000


class SteppedLoop(asyncio.BaseEventLoop):
    _ready: Any
    _scheduled: Any

    def __init__(self) -> None:
        super().__init__()
        self._now, self._selector = 0.0, SimpleNamespace(select=lambda timeout: ())

    def settle(self) -> None:
        """Run the tasks until each waits for another. A sleep is over as soon as nothing else can run."""
        for _ in range(_MOST_PASSES):
            if not (self._ready or self._scheduled):
                return
            if not self._ready:
                self._now = max(self._now, self._scheduled[0].when())
            self.stop()  # after one pass
            self.run_forever()
        raise Hung("the frontend's event loop never comes to rest")

    def time(self) -> float:
        return self._now

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        async def run() -> Any:
            return func(*args)

        return self.create_task(run())

    def _process_events(self, events: Any) -> None:
        """There is no socket that could have one."""

    def _write_to_self(self) -> None:
        """There is no other thread that would have to wake the loop."""
