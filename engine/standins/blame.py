"""Tell an exception that our stand-ins caused from one that a real device and a real executor would have met too.

What vLLM's code raises is vLLM's failure. The exceptions to that rule are listed here, and each has a stand-in as its
visible cause. This works because a stand-in answers None only where the real thing may.
"""

import functools
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from vllm_trace.engine.interface import Replayed, StandInFailed
from vllm_trace.engine.replayed_code import is_connector
from vllm_trace.engine.source import OUR_FOLDERS, relative_to_vllm
from vllm_trace.engine.standins import user_code

# Base classes of what we stand in for. Their own code runs only where a stand-in lacks a method.
_STOOD_IN_FOR = ("vllm/v1/executor/", "vllm/platforms/", "vllm/distributed/")
_OUR_OBJECTS = ("vllm_trace.", "types", "vllm.triton", "vllm.config")
_DEVICE_LIBRARIES = re.compile(r"/(torch/(cuda|accelerator|distributed|_ops)|triton/)")
_NO_DEVICE = re.compile("cuda|accelerator|pin_memory|pinned|privateuse", re.IGNORECASE)
# These only hand vLLM's arguments on to torch, so what torch says of the arguments is not their doing.
_PASS_THROUGH = tuple(os.path.join(OUR_FOLDERS[0], it) for it in ("cpu/memory.py", "worker/device.py", "worker/order/"))


def is_ours(error: Exception, *, unanswered: bool = False) -> bool:
    """`unanswered` says that vLLM has just asked the workers something for which we have no answer."""
    if isinstance(error, Replayed):
        return False
    file = relative_to_vllm(_origin(error)) or ""
    is_stood_in_for = file.startswith(_STOOD_IN_FOR) and not is_connector(file)
    return is_a_lack_of_ours(error) or is_stood_in_for or (unanswered and "NoneType" in str(error))


def is_a_lack_of_ours(error: Exception) -> bool:
    """Our own code raised, or vLLM wanted something of a stand-in, a package or a device that isn't there."""
    if isinstance(error, Replayed):
        return False
    if _origin(error).startswith(OUR_FOLDERS) or isinstance(error, ImportError):
        return True
    if isinstance(error, AttributeError) and type(error.obj).__module__.startswith(_OUR_OBJECTS):
        return True
    if isinstance(error, TypeError) and (called := re.match(r"(\w+)[\w.<>]*\(\) ", str(error))):
        return _we_define(called[1])
    return any(map(_DEVICE_LIBRARIES.search, _files(error)))


def where_in_vllm(error: BaseException) -> str | None:
    """The innermost of vLLM's functions that it came through."""
    own = [it.name for it in traceback.extract_tb(error.__traceback__) if relative_to_vllm(it.filename)]
    return own[-1] if own else None


def guard_utility_call(call: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM hands a utility call's error to the caller and lives on, which would hide a failure of our stand-ins."""

    @functools.wraps(call)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if error.__traceback__ and error.__traceback__.tb_next and is_a_lack_of_ours(error):
                raise StandInFailed(f"{call.__name__} raised {type(error).__name__}: {error}") from error
            raise

    return guarded


def wants_a_device(error: Exception) -> bool:
    """torch's compiled code leaves no frame, so there is only its message to go by."""
    return bool(_NO_DEVICE.search(str(error)))


def _files(error: Exception) -> list[str]:
    return [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]


def _origin(error: Exception) -> str:
    """The innermost file of vLLM's, of the user's `--code` or of ours. A library raises for whoever called it."""
    known = (*OUR_FOLDERS, *(str(module.__file__) for module in user_code.modules))
    callers = [it for it in _files(error) if it.startswith(known) or relative_to_vllm(it) is not None]
    return next((it for it in reversed(callers) if not it.startswith(_PASS_THROUGH)), "")


def _we_define(name: str) -> bool:
    modules = [it for key, it in list(sys.modules.items()) if key.startswith("vllm_trace.engine.")]
    return any(getattr(vars(it).get(name), "__module__", None) == it.__name__ for it in modules)
