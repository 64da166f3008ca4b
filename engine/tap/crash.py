"""Describe an exception so that it reads, and compares, the same on any machine."""

import linecache
import os
import traceback
from types import FrameType

from vllm_trace.engine.replayed_code import FRONTEND, OF_RANKS, is_connector, is_replayed, is_worker
from vllm_trace.engine.serde.secrets import scrub
from vllm_trace.engine.source import OUR_FOLDERS, relative_to_vllm
from vllm_trace.traces.events import Crash

_MAX_MESSAGE = 4000


def message_of(error: BaseException) -> str:
    return scrub(str(error)[:_MAX_MESSAGE])


def crash(error: BaseException, step: int) -> Crash:
    """The event for an exception. Its place is the innermost frame of the code that a replay runs."""
    frames = []
    place: dict[str, object] = {}
    request_id = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        path, function = frame.f_code.co_filename, frame.f_code.co_name
        if path.startswith(OUR_FOLDERS):
            continue
        file = relative_to_vllm(path) or os.path.basename(path)
        source = linecache.getline(path, line).strip()
        frames.append({"file": file, "line": line, "function": function, "source": scrub(source)})
        if is_replayed(file) or is_worker(file) or is_connector(file):
            place = {"file": file, "line": line, "function": function}
            request_id = _request_in(frame) or request_id
    fields = {"step": step, **place, "traceback": frames}
    return Crash(type(error).__name__, message_of(error), request_id, fields)


def place_of(frame: FrameType | None) -> str | None:
    """The innermost frame of the code that a replay runs, in words."""
    for outer, line in traceback.walk_stack(frame):
        file = relative_to_vllm(outer.f_code.co_filename) or ""
        if is_replayed(file) or is_worker(file) or file in (*FRONTEND, *OF_RANKS):
            return f"{outer.f_code.co_name} ({file}:{line})"
    return None


def _request_in(frame: FrameType) -> str | None:
    """The request that a frame was working on, by vLLM's habits of naming."""
    names = frame.f_locals
    for name in ("req_id", "request", "req", "session", "request_id"):
        value = names.get(name)
        value = getattr(value, "request_id", value)
        if isinstance(value, str):
            return value
    return None
