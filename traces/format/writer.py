"""Create traces. Nothing overwrites an existing one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import Checkpoint, Stamped, is_entry
from vllm_trace.traces.format import layout
from vllm_trace.traces.format.archive import write_zip
from vllm_trace.traces.format.checkpoints import pack_checkpoint
from vllm_trace.traces.format.prompts import PromptIndex
from vllm_trace.traces.format.segments import pack
from vllm_trace.traces.limits import read_file

_WEIGHT_OF_A_SEGMENT = 500_000
"""About so many requests' rows, which bounds the memory that it takes to pack or read one."""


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
        self._folder, self._prompts = layout.new_stream(trace), PromptIndex()
        self._number, self._weight = 1, 0
        self._pending: list[Stamped] = []

    def add(self, stamped: Stamped) -> None:
        event = stamped.event
        if self._weight >= _WEIGHT_OF_A_SEGMENT and is_entry(event):
            self._flush()
        self._pending.append(stamped)
        prompt = getattr(event, "prompt_token_ids", None) or ()
        self._weight += 16 + len(getattr(event, "req_ids", ())) + len(prompt) // 4

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._flush()
        self._write(layout.CHECKPOINT, pack_checkpoint(checkpoint))

    def close(self) -> None:
        self._flush()
        layout.write_atomically(self._folder / layout.SEALED, b"%d\n" % (self._number - 1))

    def _flush(self) -> None:
        if self._pending:
            self._write(layout.PACKED, pack(self._number, self._pending, self._prompts))
            self._number, self._pending, self._weight = self._number + 1, [], 0

    def _write(self, suffix: str, data: bytes) -> None:
        layout.write_atomically(self._folder / layout.segment_name(self._number, suffix), data)


def copy_trace(source: Path, target: Path) -> None:
    """Copy a trace, even one that is being recorded, packed and trimmed."""
    with new_trace(target) as folder:
        for name in layout.stream_names(os.listdir(source)):
            was_recording = layout.is_recording(source / name)
            (folder / name).mkdir(mode=0o700)
            _copy_stream(source / name, folder / name)
            if was_recording:
                layout.mark(folder / name / layout.SNAPSHOT)


def _copy_stream(source: Path, target: Path) -> None:
    """Checkpoints last: a window that is dropped meanwhile loses those first, and so is never started from."""
    names = [it for it in os.listdir(source) if it not in (layout.LOCK, layout.CLAIM) and not it.endswith(".tmp")]
    for name in sorted(names, key=lambda name: (name.endswith(layout.CHECKPOINT), name)):
        for current in (name, name.replace(layout.SPOOL, layout.PACKED)):
            with contextlib.suppress(FileNotFoundError):
                layout.write_atomically(target / current, read_file(source / current))
                break
