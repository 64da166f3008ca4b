"""Find the line of vLLM's that makes an access."""

import sys
from types import CodeType
from typing import NamedTuple

from vllm_trace.engine.interface import Access
from vllm_trace.engine.source import OUR_FOLDERS, relative_to_vllm
from vllm_trace.engine.worker.order.clocks import Host, Stream

_VLLM, _STAND_IN, _IN_BETWEEN = range(3)
# Their callers say more: these copy any buffer, or only hand a call on.
_HELPERS = ("vllm/utils/", "vllm/v1/utils.py", "vllm/v1/worker/gpu/buffer_utils.py")
_OUR_WRAPPERS = ("/worker/order/", "/worker/kernels/", "/worker/device.py", "/cpu/memory.py", "/standins/link.py")
_roles: dict[str, int] = {}


class Line(NamedTuple):
    code: CodeType
    offset: int
    """Of the instruction. Python searches a table for its line's number, which few accesses are worth."""
    through_a_stand_in: bool
    """A stand-in of ours makes the access, in place of a kernel that this line would launch."""


def calling_line() -> Line:
    frame, through_a_stand_in = sys._getframe(2), False
    while True:
        code = frame.f_code
        try:
            role = _roles[code.co_filename]
        except KeyError:
            role = _roles[code.co_filename] = _role_of(code.co_filename)
        if role == _VLLM or (caller := frame.f_back) is None:
            return tuple.__new__(Line, (code, frame.f_lasti, through_a_stand_in))
        frame, through_a_stand_in = caller, through_a_stand_in or role == _STAND_IN


def access(host: Host, stream: Stream | None, is_write: bool, line: Line) -> Access:
    """Without a stream, it is the host's own."""
    by = "the host" if stream is None else "the main stream" if stream is host.streams[0] else "a side stream"
    file = line.code.co_filename
    number = next((it for start, end, it in line.code.co_lines() if start <= line.offset < end), None)
    return Access(by, is_write, relative_to_vllm(file) or file, number or line.code.co_firstlineno, line.code.co_name)


def _role_of(file: str) -> int:
    if (name := relative_to_vllm(file)) is not None:
        return _IN_BETWEEN if name.startswith(_HELPERS) else _VLLM
    is_a_stand_in = file.startswith(OUR_FOLDERS) and not any(it in file for it in _OUR_WRAPPERS)
    return _STAND_IN if is_a_stand_in else _IN_BETWEEN
