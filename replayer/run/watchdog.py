"""Stop a step that never returns. It counts CPU time, so a busy or suspended machine raises no false alarm."""

import contextlib
import signal
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from vllm_trace.engine.interface import Hung
from vllm_trace.engine.standins.threads import running_frames


@contextlib.contextmanager
def watchdog(
    progress: Callable[[], int], place_of: Callable[[FrameType | None], str | None], seconds: float
) -> Iterator[None]:
    """Raises `Hung` inside vLLM's code once `progress` has stood still for so long. An import may take longer."""
    last = -1

    def look(number: int, frame: FrameType | None) -> None:
        nonlocal last
        before, last = last, progress()
        frames = [*running_frames(), frame]
        if any(it.f_code.co_name == "_find_and_load" for inner in frames for it, _ in traceback.walk_stack(inner)):
            last = -1
        elif before == last and (place := next(filter(None, map(place_of, frames)), None)):
            raise Hung(f"after {seconds:g} s of CPU time vLLM is still in {place}")

    previous = signal.signal(signal.SIGVTALRM, look)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
