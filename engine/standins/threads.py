"""A simulated clock, and threads that take turns on it, so that vLLM's own threads run the same every time.

Each is a real thread, but only one runs at once. It runs until it has to wait, and then hands back to the main one.
"""

import ctypes
import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from vllm_trace.engine.interface import Halt, Hung

_MOST_TIMEOUTS = 10_000
"""While the engine's thread waits. A thread that polls would otherwise hide a deadlock."""


class _Ended(BaseException):
    """Unwinds a thread when its run is over."""


_handed_to: list[int] = []


def running_frames() -> list[FrameType]:
    """That of the thread which the main one is waiting for, if any."""
    return [frame for ident, frame in sys._current_frames().items() if ident in _handed_to]


def _raise(error: Exception) -> None:
    raise error


def _taken() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Thread:
    clock_origin: float
    context: Any
    until: Callable[[], object] = lambda: True
    deadline: float = math.inf
    has_ended: bool = False
    go: threading.Lock = field(default_factory=_taken)
    ident: int = 0


class Threads:
    def __init__(
        self,
        finish_copies: Callable[[], bool] = bool,
        on_error: Callable[[Exception], None] = _raise,
        swap_context: Callable[[Any], Any] = lambda context: None,
    ) -> None:
        """`finish_copies` lands the copies that threads wait for, and says whether there were any.

        A thread runs in the context in which it was started, such as a worker's. `swap_context` makes one the active
        one, and returns the one that was. What `on_error` raises in a thread, `settle` raises in the main one.
        """
        self._swap_context = swap_context
        self.now = 0.0
        self.clock_origin = 0.0
        """What the clock of the process that runs now showed when the scenario began."""
        self._finish_copies, self._on_error = finish_copies, on_error
        self.last_context: Any = None
        self._all: list[Thread] = []
        self._running: Thread | None = None
        self._back = _taken()
        self._halt: Halt | Exception | None = None
        self._is_closed = False

    def clock(self) -> float:
        return self.clock_origin + self.now

    def start(self, run: Callable[[], object]) -> Thread:
        thread = Thread(self.clock_origin, self._swap_context(None), has_ended=self._is_closed)
        if not self._is_closed:
            self._all.append(thread)
            real = threading.Thread(target=self._live, args=(thread, run), daemon=True)
            real.start()
            thread.ident = real.ident or 0
        return thread

    def _live(self, thread: Thread, run: Callable[[], object]) -> None:
        try:
            thread.go.acquire()
            try:
                if not self._is_closed:
                    run()
            except Exception as error:
                self._on_error(error)
        except (Halt, Exception) as halt:
            self._halt = halt
        except _Ended:
            pass
        finally:
            thread.has_ended = True
            self._back.release()

    def wait(self, until: Callable[[], object], timeout: float | None = None) -> bool:
        """Block the calling thread. Returns False if the time ran out."""
        deadline = math.inf if timeout is None else self.now + timeout
        if (thread := self._running) is not None:
            thread.until, thread.deadline = until, deadline
            if not self._is_closed and not self._is_due(thread):
                self._back.release()
                thread.go.acquire()
            if self._is_closed:
                raise _Ended
        elif not self._is_closed:
            self._run_the_others(until, deadline)
        return bool(until())

    def _run_the_others(self, until: Callable[[], object], deadline: float) -> None:
        for _ in range(_MOST_TIMEOUTS):
            if until():
                return
            self.settle()
            if until() or self.now >= deadline:
                return
            if not self._finish_copies():
                if (soonest := min(deadline, self.soonest_timeout)) == math.inf:
                    break
                self.now = soonest
        raise Hung("the engine waits for one of the connector's threads, and none of them can go on")

    @property
    def soonest_timeout(self) -> float:
        return min((it.deadline for it in self._all), default=math.inf)

    def _is_due(self, thread: Thread) -> bool:
        return self.now >= thread.deadline or bool(thread.until())

    def settle(self) -> None:
        """Run the threads, oldest first, until they all wait."""
        while thread := next(filter(self._is_due, self._all), None):
            self._resume(thread)
            if (halt := self._halt) is not None:
                self._halt = None
                raise halt

    def _resume(self, thread: Thread) -> None:
        origin, self.clock_origin, self._running = self.clock_origin, thread.clock_origin, thread
        context, self.last_context = self._swap_context(thread.context), thread.context
        _handed_to.append(thread.ident)
        try:
            thread.go.release()
            while not self._back.acquire(timeout=0.2):
                pass  # lets the watchdog's signal handler run
        finally:
            _handed_to.pop()
        self.clock_origin, self._running = origin, None
        self._swap_context(context)
        if thread.has_ended:
            self._all.remove(thread)

    def close(self) -> None:
        self._is_closed = True
        if (spinning := self._running) is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(spinning.ident), ctypes.py_object(_Ended))
            self._back.acquire()
            self._all.remove(spinning)
            self._running = None
        while self._all:
            self._resume(self._all[0])
