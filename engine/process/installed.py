"""Answer vLLM's questions about installed packages from memory, in a process that builds many engines.

vLLM asks for versions with each config, and for plugins with each model runner. Both search every package's metadata.
"""

import functools
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any


def remember_packages() -> None:
    """Call it before vLLM is imported."""
    for name in ("entry_points", "version"):
        setattr(metadata, name, _remembered(getattr(metadata, name)))


def _remembered(ask: Callable[..., Any]) -> Callable[..., Any]:
    """By the search path too, to which Triton is added when a kernel needs it."""
    answer = functools.cache(lambda path, *args, **kwargs: ask(*args, **kwargs))
    return lambda *args, **kwargs: answer(tuple(sys.path), *args, **kwargs)
