"""Record vLLM's scheduler, and replay it with no GPU. docs/python.md describes this API.

The tap imports this package inside live servers, so its names are loaded only when they are used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_trace.replayer.check_change.report import Checked as Checked
    from vllm_trace.replayer.compare.joined import Joined as Joined
    from vllm_trace.replayer.compare.ranges import RangeResult as RangeResult
    from vllm_trace.replayer.export import Exported as Exported
    from vllm_trace.replayer.fuzz.report import Fuzzed as Fuzzed
    from vllm_trace.replayer.redact import Redacted as Redacted
    from vllm_trace.replayer.results import Result as Result
    from vllm_trace.replayer.session import Session as Session
    from vllm_trace.replayer.session import replay as replay
    from vllm_trace.replayer.shrink.command import Shrunk as Shrunk
    from vllm_trace.replayer.triage.command import Triaged as Triaged
    from vllm_trace.replayer.what_if.command import WhatIfResult as WhatIfResult
    from vllm_trace.traces.activity.queries import find_requests as find_requests
    from vllm_trace.traces.activity.queries import stats as stats
    from vllm_trace.traces.errors import InputError as InputError
    from vllm_trace.traces.errors import TraceError as TraceError
    from vllm_trace.traces.format.reader import Trace as Trace
    from vllm_trace.traces.hand_overs import hand_overs as hand_overs
    from vllm_trace.traces.inputs import open_trace as open_trace
    from vllm_trace.traces.summary import find_request as find_request
    from vllm_trace.traces.summary import summarize as summarize

_EXPORTS = {
    "replayer.check_change.report": ["Checked"],
    "replayer.compare.joined": ["Joined"],
    "replayer.compare.ranges": ["RangeResult"],
    "replayer.export": ["Exported"],
    "replayer.fuzz.report": ["Fuzzed"],
    "replayer.redact": ["Redacted"],
    "replayer.results": ["Result"],
    "replayer.session": ["Session", "replay"],
    "replayer.shrink.command": ["Shrunk"],
    "replayer.triage.command": ["Triaged"],
    "replayer.what_if.command": ["WhatIfResult"],
    "traces.activity.queries": ["find_requests", "stats"],
    "traces.errors": ["InputError", "TraceError"],
    "traces.format.reader": ["Trace"],
    "traces.hand_overs": ["hand_overs"],
    "traces.inputs": ["open_trace"],
    "traces.summary": ["find_request", "summarize"],
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
