"""Note each name in vLLM that a stand-in expects and this release lacks. `trace engines verify` reports them."""

import ast
import contextlib
from pathlib import Path
from typing import Any

import vllm

from vllm_trace.engine.standins.link import replaced

_notes: dict[str, str] = {}
_unanswered: set[str] = set()


def note(seam: str, consequence: str) -> None:
    _notes.setdefault(seam, consequence)


def notes() -> dict[str, str]:
    """By seam, for all engines that this process has built."""
    results = _results_of_the_worker()
    # None is the right answer unless a real worker would never give it.
    wrongly_none = (f"Worker.{it}" for it in sorted(_unanswered) if "None" not in results.get(it, "None"))
    return _notes | dict.fromkeys(wrongly_none, "the engine asks the workers for this, and gets None")


def standing_in(owner: Any, name: str, stand_in: Any) -> contextlib.AbstractContextManager[Any]:
    """Replace one of vLLM's names for a while. If the name has gone, whatever took its place runs for real."""
    if not hasattr(owner, name):
        note(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}", "it is gone, so its stand-in is not used")
    return replaced(owner, name, stand_in)


def note_an_unanswered_call(method: Any) -> None:
    """The stand-in executor answers None to what it doesn't know."""
    if isinstance(method, str):
        _unanswered.add(method)


def _results_of_the_worker() -> dict[str, str]:
    """The return annotation of each method. The source is read, since importing it would take seconds."""
    files = Path(vllm.__file__).parent.glob("v1/worker/gpu_worker.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    return {it.name: ast.unparse(it.returns) for it in nodes if isinstance(it, ast.FunctionDef) and it.returns}
