"""The known bugs that crash the engine. `benchmarks/scoreboard.py` runs them, and writes their list."""

from dataclasses import dataclass

import msgspec

from vllm_trace.replayer.triage.place import has_the_source, innermost, is_in
from vllm_trace.replayer.triage.tracebacks import Traceback
from vllm_trace.traces.inputs import EXAMPLES

LIST = EXAMPLES / "crashes.json"


@dataclass(frozen=True)
class KnownBug:
    title: str
    report: str | None
    """The address of vLLM's report or fix."""
    example: str | None
    seen_on: str
    fixed_in: str | None
    """None if no release is known to fix it."""


@dataclass(frozen=True)
class KnownCrash:
    bug: KnownBug
    type: str
    file: str
    function: str
    source: str
    """The line that raises."""
    scenario: str


def all_known() -> list[KnownCrash]:
    return msgspec.json.decode(LIST.read_bytes(), type=list[KnownCrash])


def known_like(crash: Traceback) -> list[KnownCrash]:
    """Those that raise the same exception at the same line of the same function."""
    if (frame := innermost(crash.frames)) is None:
        return []
    alike = (it for it in all_known() if crash.type in ("", it.type) and it.function == frame.function)
    return [it for it in alike if is_in(it.file, frame) and has_the_source(frame, it.source)]
