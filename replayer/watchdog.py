"""Stop a step that never returns. It counts CPU time, so a busy or suspended machine raises no false alarm."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from types import FrameType

LIMIT = "VLLMTRACE_STEP_SECONDS"
_DEFAULT_SECONDS = 30.0


class Hung(BaseException):
    """Not an Exception, so that vLLM's handlers let it through."""


def step_seconds() -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(LIMIT, ""))) < 1e6:
            return seconds
    return _DEFAULT_SECONDS


@contextlib.contextmanager
def watchdog(progress: Callable[[], int], place_of: Callable[[FrameType | None], str | None]) -> Iterator[None]:
    """Raises `Hung` inside vLLM's code once `progress` has stood still for a whole period."""
    seconds, last = step_seconds(), -1

    def look(number: int, frame: FrameType | None) -> None:
        nonlocal last
        before, last = last, progress()
        if before == last and (place := place_of(frame)) is not None:
            raise Hung(f"after {seconds:g} s of CPU time vLLM is still in {place}")

    previous = signal.signal(signal.SIGVTALRM, look)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
