"""Learn from a live worker what the engine core never sees: how its runner was set up, and why it failed.

Under the multiprocess executor a worker is a child of the engine, and its exception arrives as a string. So it
leaves notes in shared memory, named for its parent, which the engine reads and removes. They may quote a user's
text, and the trace's disk may hang, so they never go there.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import tempfile
import zlib
from pathlib import Path
from typing import Any

from vllm_trace.engine.parts import is_worker
from vllm_trace.engine.seams.crash import crash
from vllm_trace.engine.seams.freeze import class_name
from vllm_trace.traces.events import Crash, Fields


def _facts(worker: Any, shares_objects: bool) -> Fields | None:
    """None until it has its KV cache."""
    runner = getattr(worker, "model_runner", None)
    if getattr(runner, "kv_cache_config", None) is None:
        return None
    sizes = getattr(runner, "kernel_block_sizes", None) or getattr(runner, "_kernel_block_sizes", None)
    return {
        "runner": class_name(type(runner)),
        "shares_objects": shares_objects,
        "reorder_batch_threshold": getattr(runner, "reorder_batch_threshold", None),
        "kernel_block_sizes": sizes and list(sizes),
    }


def tap_worker_processes(process_class: Any, trace: Path) -> None:
    """Every answer of a worker's process passes through this method."""
    handle = process_class.handle_output
    described = False

    @functools.wraps(handle)
    def note_and_handle(self: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal described
        if not described or isinstance(output, Exception):
            with contextlib.suppress(Exception):
                if isinstance(output, Exception):
                    _leave(trace, {"crash": crash(output, 0)})
                elif facts := _facts(self.worker, shares_objects=False):
                    described = True
                    _leave(trace, {"facts": facts})
        return handle(self, output, *args, **kwargs)

    process_class.handle_output = note_and_handle


def _notes_file(trace: Path, engine_pid: int) -> Path:
    """Containers may share the folder, and have the same process ids."""
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return Path(folder, f"vllm-trace-{zlib.crc32(ascii((socket.gethostname(), trace)).encode()):08x}-{engine_pid}")


def _open_own(path: str, flags: int) -> int:
    """Anyone may write to the folder."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(path)
    return descriptor


def _leave(trace: Path, note: Fields) -> None:
    with open(_notes_file(trace, os.getppid()), "a", opener=_open_own) as file:
        file.write(json.dumps(note) + "\n")


class WorkerNotes:
    """The engine's side."""

    def __init__(self, trace: Path) -> None:
        self._path = _notes_file(trace, os.getpid())

    def _take(self, kind: str) -> list[Any]:
        try:
            with open(self._path, opener=_open_own) as file:
                lines = file.readlines()
            self._path.unlink()
            return [note[kind] for note in map(json.loads, lines) if kind in note]
        except (OSError, ValueError):
            return []

    def facts(self, core: Any) -> Fields | None:
        """None for an executor that runs none of vLLM's workers on this host."""
        own = _facts(getattr(core.model_executor, "driver_worker", None), shares_objects=True)
        return own or next(iter(self._take("facts")), None)

    def cause_of(self, error: Crash) -> Crash:
        """The worker's own exception, if the engine's only quotes it."""
        for name, message, request_id, fields in self._take("crash"):
            if f"'{message}'" in error.message or (is_worker(fields.get("file", "")) and "orker" in error.message):
                frames = [*error.fields["traceback"], *fields["traceback"]]
                place = {key: fields[key] for key in ("file", "line", "function") if key in fields}
                return Crash(name, message, request_id, {**error.fields, **place, "traceback": frames})
        return error
