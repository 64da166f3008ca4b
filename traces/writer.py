"""Create traces. Nothing overwrites an existing one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.traces import layout
from vllm_trace.traces.archive import write_zip
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import Stamped, is_entry
from vllm_trace.traces.segments import SegmentWriter

_EVENTS_A_SEGMENT = 50_000


@contextlib.contextmanager
def new_trace(target: Path) -> Iterator[Path]:
    """Yield a folder to record into. It is zipped if `target` is a .zip, and removed if it gets no stream."""
    zipped = target.suffix == ".zip"
    folder = target.with_name(f"{target.name}.partial") if zipped else target
    for path in (target, folder):
        if os.path.lexists(path) and (path != folder or not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} already exists, and nothing overwrites a trace. Choose another -o.")
    existed = folder.exists()
    try:
        layout.prepare(folder)
    except OSError as error:
        raise InputError(f"{target} can't be created: {error.strerror}. Choose another -o.") from error
    try:
        yield folder
    finally:
        if not folder.is_dir() or not layout.stream_names(os.listdir(folder)):
            with contextlib.suppress(OSError):
                (folder / layout.MANIFEST).unlink()
                if not existed:
                    folder.rmdir()
        elif zipped:
            write_zip(folder, target)
            shutil.rmtree(folder)


class StreamWriter:
    """Writes a stream straight to packed segments, for a run that needs no spool."""

    def __init__(self, trace: Path) -> None:
        self._folder = layout.new_stream(trace)
        self._segments = 0
        self._begin()

    def add(self, stamped: Stamped) -> None:
        if self._events >= _EVENTS_A_SEGMENT and is_entry(stamped.event):
            self._segment.close()
            self._begin()
        self._segment.add(stamped)
        self._events += 1

    def close(self) -> None:
        self._segment.close()
        layout.write_atomically(self._folder / layout.SEALED, f"{self._segments}\n")

    def _begin(self) -> None:
        self._segments += 1
        self._events = 0
        self._segment = SegmentWriter(self._folder / layout.segment_name(self._segments, layout.PACKED))
