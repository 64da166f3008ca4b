"""Memory that a kernel reaches through an address which the runner has put into a table."""

import weakref
from typing import Any

from vllm_trace.engine.worker.order.buffers import DeviceBuffer, PinnedBuffer
from vllm_trace.engine.worker.order.clocks import now
from vllm_trace.engine.worker.order.lines import calling_line
from vllm_trace.engine.worker.order.log import Span

_spans: weakref.WeakKeyDictionary[DeviceBuffer | PinnedBuffer, Span] = weakref.WeakKeyDictionary()
"""Of the live buffers whose address has been taken."""


def note(tensor: Any) -> None:
    storage = tensor.untyped_storage()
    if storage.buffer is not None:
        _spans[storage.buffer] = Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def read(span: Span) -> bytes | None:
    """By a kernel on the current stream. None if a GPU could not: that memory is freed, or is pageable."""
    host = now.host
    assert host is not None
    stamp = host.stream.point, calling_line()
    for buffer, own in list(_spans.items()):
        if own.start <= span.start and span.end <= own.end:
            if isinstance(buffer, PinnedBuffer):
                buffer.used_by_a_kernel(host, stamp, False)
            else:
                buffer.enqueue(host, stamp, False)
            return span.content()
    return None
