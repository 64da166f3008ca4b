"""Learn from a live worker what the engine core never sees: how its runner was set up, and why it failed.

A worker in a process of its own, a child or a Ray actor, sends its exception as a string. So it leaves notes in
shared memory, named for its engine's process, which the engine reads and removes. They may quote a user's text,
and the trace's disk may hang, so they never go there.
"""

import contextlib
import functools
import json
import os
import socket
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_trace.engine.replayed_code import is_worker
from vllm_trace.engine.serde.freeze import class_name
from vllm_trace.engine.tap.crash import crash
from vllm_trace.traces.events import Crash, Fields


def _facts(worker: Any, shares_objects: bool) -> Fields | None:
    """How the worker's model runner is set up. None until it has its KV cache."""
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


def tap_worker_processes(process_class: Any, trace: Path, engine_pid: Callable[[], int | None]) -> None:
    """Wrap `WorkerProc.handle_output`, which every reply passes through. `engine_pid` gives None on another host."""
    handle = process_class.handle_output
    described = False
    seen: set[type] = set()

    def leave(note: Fields) -> None:
        if (pid := engine_pid()) is not None:
            with open(_notes_file(trace, pid), "a", opener=_open_own) as file:
                file.write(json.dumps(note) + "\n")

    @functools.wraps(handle)
    def note_and_handle(self: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal described
        if not described or type(output) not in seen:
            with contextlib.suppress(Exception):
                if isinstance(output, Exception):
                    leave({"crash": crash(output, 0)})
                elif type(output) not in seen:
                    seen.add(type(output))
                    _note_late_errors(type(output), leave)
                if not described and (facts := _facts(self.worker, shares_objects=False)):
                    described = True
                    leave({"facts": facts})
        return handle(self, output, *args, **kwargs)

    process_class.handle_output = note_and_handle


def _note_late_errors(output_class: Any, leave: Callable[[Fields], None]) -> None:
    """An asynchronous output waits for the device in `get_output`, so that is where a device's fault surfaces."""
    get_output = getattr(output_class, "get_output", None)
    if get_output is None:
        return

    @functools.wraps(get_output)
    def get_or_note(*args: Any, **kwargs: Any) -> Any:
        try:
            return get_output(*args, **kwargs)
        except Exception as error:
            with contextlib.suppress(Exception):
                leave({"crash": crash(error, 0)})
            raise

    output_class.get_output = get_or_note


def _notes_file(trace: Path, engine_pid: int) -> Path:
    """The name includes the host's, since containers may share the folder and have the same process ids."""
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return Path(folder, f"vllm-trace-{zlib.crc32(ascii((socket.gethostname(), trace)).encode()):08x}-{engine_pid}")


def _open_own(path: str, flags: int) -> int:
    """An opener that refuses links and other users' files, since anyone may write to the folder."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(path)
    return descriptor


class WorkerNotes:
    """Reads and removes, in the engine's process, the notes that its workers have left."""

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

    def discard(self) -> None:
        """Remove the notes of errors that the engine survived, which are never read."""
        with contextlib.suppress(OSError):
            self._path.unlink()

    def facts(self, core: Any) -> Fields | None:
        """How the model runner is set up. None if the executor runs none of vLLM's workers on this host."""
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
