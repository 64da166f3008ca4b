"""Find memory that is freed while the device may still use it.

torch's allocator gives a freed block to the next tensor of the stream that allocated it, at once, unless
`record_stream` has named another stream. Its allocator of pinned memory waits for copies, but not for kernels.
"""

from vllm_trace.engine.interface import Race
from vllm_trace.engine.worker.order.clocks import Host, Point, Stream, now
from vllm_trace.engine.worker.order.lines import Line, access, calling_line


class Lifetime:
    """The uses of a buffer that its allocator doesn't wait for. Only the buffer holds this, so they go together."""

    __slots__ = ("_log", "_owner", "recorded", "uses")

    def __init__(self, host: Host, owner: Stream | None) -> None:
        """`owner` has allocated the buffer. Pinned memory has none."""
        self._log, self._owner = host.log, owner
        self.uses: dict[Stream, tuple[Point, Line, bool]] = {}
        """The latest of each stream, and whether it writes."""
        self.recorded: set[Stream] = set()

    def __del__(self) -> None:
        host = now.host
        if host is None or host.log is not self._log or not self._log.judges_frees:
            return
        for stream, (point, line, is_write) in self.uses.items():
            # Of threads that share a tensor, any may be the last to drop it. So the wait of any of them counts.
            has_ended = point.tick <= stream.awaited or (self._owner is not None and self._owner.is_after(point))
            if not (has_ended or stream is self._owner or stream in self.recorded):
                use, free = access(host, stream, is_write, line), access(host, None, True, calling_line())
                host.log.note(Race(use, free, is_a_free=True), None)
