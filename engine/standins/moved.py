"""Notes on where this vLLM no longer meets our stand-ins. `trace engines verify` reports them."""

import contextlib
from typing import Any

from vllm_trace.engine.standins.link import replaced

_notes: dict[str, str] = {}


def note(seam: str, consequence: str) -> None:
    _notes.setdefault(seam, consequence)


def notes() -> dict[str, str]:
    """By seam, for all engines that this process has built."""
    return dict(_notes)


def standing_in(owner: Any, name: str, stand_in: Any) -> contextlib.AbstractContextManager[None]:
    """Replace one of vLLM's names for a while. If the name has gone, whatever took its place runs for real."""
    if not hasattr(owner, name):
        note(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}", "it is gone, so its stand-in is not used")
    return replaced(owner, name, stand_in)
