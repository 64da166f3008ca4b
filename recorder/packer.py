"""Pack spool files into Arrow segments, outside the server's process."""

import os
import sys
import time
from pathlib import Path

from vllm_trace.recorder.notice import say
from vllm_trace.traces import layout
from vllm_trace.traces.segments import read_spool, write_segment

POLL_SECONDS = 0.5


class Packer:
    """A spool file that can't be packed is left as it is: readers take both forms."""

    def __init__(self) -> None:
        self._given_up: set[Path] = set()

    def pack_trace(self, trace: Path, *, final: bool) -> None:
        names = os.listdir(trace) if trace.is_dir() else []
        for name in layout.stream_names(names):
            self.pack_stream(trace / name, final=final)

    def pack_stream(self, stream: Path, *, final: bool) -> None:
        """The newest file is packed only when `final`, and the engine has let go of its lock."""
        if stream in self._given_up or (stream / layout.SEALED).exists():
            return
        try:
            over = final and not layout.is_recording(stream)
            numbers = layout.segment_numbers(os.listdir(stream))
            for number in numbers if over else numbers[:-1]:
                _pack(stream, number, last=number == numbers[-1])
            if over and numbers:
                layout.write_atomically(stream / layout.SEALED, f"{numbers[-1]}\n")
        except Exception as error:
            self._given_up.add(stream)
            say(f"{stream} stays unpacked: {error}. It can be read as it is.")


def _pack(stream: Path, number: int, *, last: bool) -> None:
    spool = stream / layout.segment_name(number, layout.SPOOL)
    if spool.exists():
        temporary = spool.with_suffix(".tmp")
        try:
            write_segment(temporary, read_spool(spool.read_bytes(), last=last))
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.replace(spool.with_suffix(layout.PACKED))
        finally:
            temporary.unlink(missing_ok=True)
        spool.unlink()


def follow(stream: Path) -> None:
    """Pack one stream for as long as its engine lives."""
    packer = Packer()
    while layout.is_recording(stream):
        packer.pack_stream(stream, final=False)
        time.sleep(POLL_SECONDS)
    # Without a lock there is no telling whether the engine still writes.
    packer.pack_stream(stream, final=(stream / layout.LOCK).exists())


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
