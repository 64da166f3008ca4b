"""Find the line of vLLM's that makes an access."""

import sys
from types import CodeType, FrameType
from typing import NamedTuple

from vllm_trace.engine.source import OUR_FOLDERS, relative_to_vllm

_VLLM, _STAND_IN, _IN_BETWEEN = range(3)
# Their callers say more: these copy any buffer, or only hand a call on.
_HELPERS = ("vllm/utils/", "vllm/v1/utils.py", "vllm/v1/worker/gpu/buffer_utils.py")
_OUR_WRAPPERS = ("/worker/order/", "/worker/kernels/", "/worker/device.py", "/cpu/memory.py", "/standins/link.py")
_roles: dict[str, int] = {}


class Line(NamedTuple):
    code: CodeType
    number: int
    through_a_stand_in: bool
    """A stand-in of ours makes the access, in place of a kernel that this line would launch."""


def calling_line() -> Line:
    frame: FrameType | None = sys._getframe(2)
    through_a_stand_in = False
    while True:
        assert frame is not None
        file = frame.f_code.co_filename
        role = _roles[file] if file in _roles else _roles.setdefault(file, _role_of(file))
        through_a_stand_in = through_a_stand_in or role == _STAND_IN
        if role == _VLLM or frame.f_back is None:
            return Line(frame.f_code, frame.f_lineno, through_a_stand_in)
        frame = frame.f_back


def _role_of(file: str) -> int:
    if (name := relative_to_vllm(file)) is not None:
        return _IN_BETWEEN if name.startswith(_HELPERS) else _VLLM
    is_a_stand_in = file.startswith(OUR_FOLDERS) and not any(it in file for it in _OUR_WRAPPERS)
    return _STAND_IN if is_a_stand_in else _IN_BETWEEN
