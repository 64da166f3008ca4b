"""Where things lie in a trace folder, and what a kill leaves behind at each moment.

    trace.json               the format version; written first, by an atomic rename
    worker-notes-PID.tmp     what an engine's workers have told it and it has not yet read; readers ignore it
    engine-N/                one stream for each EngineCore, in order of start-up
        lock                 held by the engine's process for as long as it may write
        000001.spool         msgpack frames as the tap wrote them
        000001.arrow         the same events, packed
        sealed               the number of segments, written once all are packed
        incomplete           the tap could not write, and the engine ran on unrecorded

The tap appends to its newest spool file only, so a kill can tear just the last frame there; the frames before
it are whole. The packer writes NNNNNN.tmp, renames it to .arrow and then deletes the spool file. A kill
leaves a .tmp, which readers ignore, or both files, of which they take the packed one.

The tap imports this module, so it needs only the standard library.
"""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import re
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path

from vllm_trace.traces.events import FORMAT

MANIFEST = "trace.json"
LOCK = "lock"
SEALED = "sealed"
INCOMPLETE = "incomplete"
SPOOL = ".spool"
PACKED = ".arrow"
WORKER_NOTES = "worker-notes-{}.tmp"

FRAME_HEADER = struct.Struct("<I")
"""A spool frame is this length, then that many bytes of msgpack: [kind, step, time_us, [fields...]]."""

_STREAM = re.compile(r"engine-(\d{1,9})")
_SEGMENT = re.compile(r"(\d{6,9})(\.arrow|\.spool)")


def segment_name(number: int, suffix: str) -> str:
    return f"{number:06d}{suffix}"


def stream_names(names: Iterable[str]) -> list[str]:
    numbered = [(int(match[1]), name) for name in names if (match := _STREAM.fullmatch(name))]
    return [name for _, name in sorted(numbered)]


def segment_numbers(names: Iterable[str]) -> list[int]:
    return sorted({int(match[1]) for name in names if (match := _SEGMENT.fullmatch(name))})


def write_atomically(path: Path, text: str) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    with os.fdopen(descriptor, "w") as file:
        file.write(text)
    os.replace(temporary, path)


def prepare(trace: Path) -> None:
    """Make the folder a trace, if it isn't one yet. Prompts are private, so only the owner may read it."""
    trace.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (trace / MANIFEST).exists():
        write_atomically(trace / MANIFEST, json.dumps({"format": FORMAT}) + "\n")


def new_stream(trace: Path) -> Path:
    """Claim the next stream. Engines that start at the same moment each get their own."""
    prepare(trace)
    for number in itertools.count():
        stream = trace / f"engine-{number}"
        try:
            stream.mkdir(mode=0o700)
        except FileExistsError:
            continue
        break
    return stream


def is_recording(stream: Path) -> bool:
    try:
        with open(stream / LOCK, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False
