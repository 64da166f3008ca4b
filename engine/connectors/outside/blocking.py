"""The standard library's ways to wait for another thread, on the simulated clock of `threads.py`."""

import concurrent.futures
import queue
import threading
from collections import deque
from collections.abc import Callable
from types import GenericAlias
from typing import Any

from vllm_trace.engine.connectors.outside.machine import Machine
from vllm_trace.engine.standins.link import nothing


class _Waits:
    def __init__(self) -> None:
        self._threads = Machine.active.cluster.threads


class Lock(_Waits):
    """Also a semaphore."""

    def __init__(self, value: int = 1) -> None:
        super().__init__()
        self._free = value

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        if not self._free and not (blocking and self._threads.wait(lambda: self._free, timeout)):
            return False
        self._free -= 1
        return True

    def release(self, *exception: Any) -> None:
        self._free += 1

    def locked(self) -> bool:
        return not self._free

    __enter__, __exit__ = acquire, release


class RLock(Lock):
    _owner = _depth = 0

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        if self._owner != threading.get_ident() and not super().acquire(blocking, timeout):
            return False
        self._owner, self._depth = threading.get_ident(), self._depth + 1
        return True

    def release(self, *exception: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = 0
            super().release()

    __enter__, __exit__ = acquire, release


class Condition(_Waits):
    """A waiter's predicate is looked at whenever threads may run, so nobody has to be notified."""

    notify = notify_all = staticmethod(nothing)

    def __init__(self, lock: Lock | None = None) -> None:
        super().__init__()
        self._lock = lock or RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: Any) -> None:
        self._lock.release()

    def wait_for(self, predicate: Callable[[], Any], timeout: float | None = None) -> bool:
        self._lock.release()
        self._threads.wait(lambda: not self._lock.locked() and predicate(), timeout)
        self._lock.acquire()
        return bool(predicate())


class Event(_Waits):
    _is_set = False

    def set(self) -> None:
        self._is_set = True

    def clear(self) -> None:
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        return self._threads.wait(self.is_set, timeout)


class Queue(_Waits):
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self) -> None:
        super().__init__()
        self.queue: deque[Any] = deque()
        self.unfinished_tasks = 0

    def put(self, item: Any) -> None:
        self.queue.append(item)
        self.unfinished_tasks += 1

    put_nowait = put

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self.queue and not (block and self._threads.wait(self.qsize, timeout)):
            raise queue.Empty
        return self.queue.popleft()

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def qsize(self) -> int:
        return len(self.queue)

    def empty(self) -> bool:
        return not self.queue

    def task_done(self) -> None:
        self.unfinished_tasks -= 1

    def join(self) -> None:
        self._threads.wait(lambda: self.unfinished_tasks <= 0)


class Thread(threading.Thread):
    def start(self) -> None:
        self._threads = Machine.active.cluster.threads
        self._thread = self._threads.start(self.run)

    def is_alive(self) -> bool:
        return "_thread" in vars(self) and not self._thread.has_ended

    def join(self, timeout: float | None = None) -> None:
        self._threads.wait(lambda: self._thread.has_ended, timeout)


class Future(concurrent.futures.Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self._threads = Machine.active.cluster.threads

    def result(self, timeout: float | None = None) -> Any:
        self._threads.wait(self.done, timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._threads.wait(self.done, timeout)
        return super().exception(0)


class ThreadPoolExecutor(_Waits):
    """It has one thread, which lives for as long as there is work."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()
        self._jobs: deque[tuple[Future, Callable[[], Any]]] = deque()
        self._machine = Machine.active

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        if not self._jobs:
            self._threads.start(self._work)
        self._jobs.append((future := Future(), lambda: function(*args, **kwargs)))
        return future

    def _work(self) -> None:
        while self._jobs:
            future, job = self._jobs[0]
            if future.set_running_or_notify_cancel():
                try:
                    result = job()
                except Exception as error:
                    self._machine.cluster.on_error(error)
                    future.set_exception(error)
                else:
                    future.set_result(result)
            self._jobs.popleft()

    def shutdown(self, wait: bool = True, **options: Any) -> None:
        if wait:
            self._threads.wait(lambda: not self._jobs)
