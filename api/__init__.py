"""Record vLLM's scheduler, and replay it with no GPU. docs/python.md describes this API.

The tap imports this package inside live servers, so its names are loaded only when they are used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_trace.replayer.compare.ranges import RangeResult
    from vllm_trace.replayer.export import Exported
    from vllm_trace.replayer.fuzz.report import Fuzzed
    from vllm_trace.replayer.redact import Redacted
    from vllm_trace.replayer.results import Result
    from vllm_trace.replayer.session import Session, replay
    from vllm_trace.replayer.shrink.command import Shrunk
    from vllm_trace.traces.errors import InputError, TraceError
    from vllm_trace.traces.format.reader import Trace
    from vllm_trace.traces.inputs import open_trace
    from vllm_trace.traces.summary import find_request, summarize

__all__ = [
    "Exported",
    "Fuzzed",
    "InputError",
    "RangeResult",
    "Redacted",
    "Result",
    "Session",
    "Shrunk",
    "Trace",
    "TraceError",
    "find_request",
    "open_trace",
    "replay",
    "summarize",
]

_HOMES = {
    "Exported": "replayer.export",
    "Fuzzed": "replayer.fuzz.report",
    "InputError": "traces.errors",
    "RangeResult": "replayer.compare.ranges",
    "Redacted": "replayer.redact",
    "Result": "replayer.results",
    "Session": "replayer.session",
    "Shrunk": "replayer.shrink.command",
    "Trace": "traces.format.reader",
    "TraceError": "traces.errors",
    "find_request": "traces.summary",
    "open_trace": "traces.inputs",
    "replay": "replayer.session",
    "summarize": "traces.summary",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
