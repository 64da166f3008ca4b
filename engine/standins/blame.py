"""Tell an exception that our stand-ins caused from one that a real device and a real executor would have met too."""

import re
import sys
import traceback

from vllm_trace.engine.seams.source import OUR_FOLDERS, relative_to_vllm

# Base classes of what we stand in for. Their own code runs only where a stand-in lacks a method.
_STOOD_IN_FOR = ("vllm/v1/executor/", "vllm/platforms/", "vllm/distributed/")
_OUR_OBJECTS = ("vllm_trace.", "types", "vllm.triton", "vllm.config")


class Replayed(Exception):
    """The base of an exception that a stand-in raises because the recorded outside world did."""


def is_ours(error: Exception, *, unanswered: bool = False) -> bool:
    """`unanswered` says that vLLM has just asked the workers something for which we have no answer."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    file, message = frame.f_code.co_filename, str(error)
    if isinstance(error, Replayed):
        return False
    if file.startswith(OUR_FOLDERS) or (relative_to_vllm(file) or "").startswith(_STOOD_IN_FOR):
        return True
    if isinstance(error, AttributeError) and type(error.obj).__module__.startswith(_OUR_OBJECTS):
        return True
    if isinstance(error, TypeError) and (called := re.match(r"(\w+)[\w.<>]*\(\) ", message)):
        return _we_define(called[1])
    return isinstance(error, ImportError) or (unanswered and "NoneType" in message)


def _we_define(name: str) -> bool:
    modules = [it for key, it in list(sys.modules.items()) if key.startswith("vllm_trace.engine.")]
    return any(getattr(vars(it).get(name), "__module__", None) == it.__name__ for it in modules)
