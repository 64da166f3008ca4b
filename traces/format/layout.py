"""Where things lie in a trace folder, and what a kill leaves behind at each moment.

    trace.json               the format version; written first, by an atomic rename
    engine-N/                one stream for each EngineCore, in order of start-up
        lock                 held by the engine and its packer for as long as they may write
        claim                how many more bytes the packer may write before it asks the budget again
        000001.spool         a segment of events, as they came
        000001.arrow         the same events, packed
        000001.window        a window begins with this segment: none from here on needs an earlier one
        000001.checkpoint    the engine's state before this segment
        000001.findings      the checks that broke in this segment while the server ran; its window is saved
        sealed               the number of the last segment, written once all are packed
        clean                the engine was shut down, and had not crashed
        incomplete           the disk took no more, and the engine ran on unrecorded
        snapshot             this is a copy of a stream that was still being recorded

Only the newest spool file is appended to, so a kill can tear just its last block. Every other file is written as
a .tmp, which readers ignore, and then renamed. A spool file is deleted after its .arrow is there; of both, readers
take the packed one. A window is dropped checkpoints first, so what a kill leaves of it is never started from.

The tap imports this module, so it needs only the standard library.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from vllm_trace.traces.events import FORMAT

MANIFEST = "trace.json"
LOCK = "lock"
SEALED = "sealed"
INCOMPLETE = "incomplete"
CLAIM = "claim"
CLEAN = "clean"
SNAPSHOT = "snapshot"
WINDOW = ".window"
CHECKPOINT = ".checkpoint"
FINDINGS = ".findings"
SPOOL = ".spool"
PACKED = ".arrow"

_STREAM = re.compile(r"engine-(\d{1,9})")
NUMBERED = re.compile(r"([0-9]{6,9})(\.[a-z]+)")


class Origin(NamedTuple):
    """A place that a replay can start from: the engine's start-up, or a checkpoint."""

    segment: int
    steps_before: int
    is_checkpoint: bool


def segment_name(number: int, suffix: str) -> str:
    return f"{number:06d}{suffix}"


def stream_names(names: Iterable[str]) -> list[str]:
    numbered = [(int(match[1]), name) for name in names if (match := _STREAM.fullmatch(name))]
    return [name for _, name in sorted(numbered)]


def segment_numbers(names: Iterable[str], *suffixes: str) -> list[int]:
    """The numbers of the files with these suffixes; by default, those of the segments."""
    matches = filter(None, map(NUMBERED.fullmatch, names))
    return sorted({int(match[1]) for match in matches if match[2] in (suffixes or (PACKED, SPOOL))})


def write_atomically(path: Path, data: bytes, *, durably: bool = False) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            if durably:
                file.flush()
                os.fsync(descriptor)
        os.replace(temporary, path)
    except OSError:
        Path(temporary).unlink(missing_ok=True)
        raise


def mark(path: Path) -> None:
    """Create an empty marker file, which needs no space."""
    path.touch(mode=0o600)


def prepare(trace: Path) -> None:
    """Make the folder a trace, if it isn't one yet. Prompts are private, so only the owner may read it."""
    trace.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (trace / MANIFEST).exists() or (trace / MANIFEST).read_bytes() in map(_manifest, range(1, FORMAT)):
        write_atomically(trace / MANIFEST, _manifest(FORMAT))


def _manifest(version: int) -> bytes:
    return (json.dumps({"format": version}) + "\n").encode()


def new_stream(trace: Path) -> Path:
    """Claim the next stream. Engines that start at the same moment each get their own."""
    prepare(trace)
    taken = [int(name.partition("-")[2]) for name in stream_names(os.listdir(trace))]
    for number in itertools.count(max(taken, default=-1) + 1):
        stream = trace / f"engine-{number}"
        with contextlib.suppress(FileExistsError):
            stream.mkdir(mode=0o700)
            break
    return stream


def is_recording(stream: Path) -> bool:
    try:
        with open(stream / LOCK, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
