"""Where each tensor would lie beside a GPU: on the device, in pinned memory, or in ordinary pageable memory.

Its storage says so. One that is not marked is pageable.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from vllm_trace.engine.worker.order.buffers import Buffer
from vllm_trace.engine.worker.order.clocks import now
from vllm_trace.engine.worker.order.host_arrays import PinnedArray
from vllm_trace.engine.worker.order.lines import Line, calling_line
from vllm_trace.engine.worker.order.log import Span

_R = TypeVar("_R")

DEVICE, CPU = torch.device("privateuseone"), torch.device("cpu")
"""The first stands for the GPU, so vLLM skips its shortcuts for the CPU and calls no compiled kernel of CUDA's.

Only in `operations.py` does torch take it.
"""

unobserved = torch._C.DisableTorchFunction
"""A context for stand-ins, in which torch's operations count as no access."""

_from_numpy = torch.from_numpy


def is_on_the_device(tensor: Any) -> bool:
    return getattr(tensor.untyped_storage(), "is_on_the_device", False)


def buffer_of(tensor: Any) -> Buffer | None:
    return getattr(tensor.untyped_storage(), "buffer", None)


def place(tensor: _R, buffer: Buffer | None = None, *, on_the_device: bool) -> _R:
    """A new tensor is put on the device, or else pinned."""
    with unobserved():
        storage = tensor.untyped_storage()  # type: ignore[attr-defined]
    storage.is_on_the_device, storage.buffer = on_the_device, buffer or Buffer(is_pinned=not on_the_device)
    return tensor


def is_pinned(tensor: Any) -> bool:
    """Outside a model runner nothing is marked, and all memory counts as pinned."""
    with unobserved():
        return now.host is None or (buffer_of(tensor) is not None and not is_on_the_device(tensor))


def view_for_the_device(tensor: Any) -> Any:
    """The same pinned memory, as kernels read it in place."""
    with unobserved():
        return place(_from_numpy(tensor.numpy()), buffer_of(tensor), on_the_device=True)


def from_numpy(array: Any) -> Any:
    tensor = _from_numpy(array)
    return place(tensor, array.buffer, on_the_device=False) if isinstance(array, PinnedArray) else tensor


def enqueue(line: Line, tensors: Iterable[Any], *, is_write: bool, old: bytes | None = None) -> None:
    """The current stream reads or writes these. Pageable ones are copied at once, and are left out."""
    assert now.host is not None
    for tensor in tensors:
        if (buffer := getattr(tensor.untyped_storage(), "buffer", None)) is not None:
            if buffer.is_pinned:
                buffer.enqueue_on_pinned(now.host, line, is_write, span_of(tensor), old, tensor)
            else:
                buffer.enqueue(now.host, line, is_write)


def launch(
    reads: Iterable[Any],
    writes: Iterable[Any] = (),
    results: Iterable[Any] = (),
    kernel: Callable[[], None] | None = None,
) -> None:
    """For a kernel or its stand-in. `results` are new tensors, which are put on the device."""
    line = calling_line()
    with unobserved():
        enqueue(line, reads, is_write=False)
        enqueue(line, [*writes, *(place(it, on_the_device=True) for it in results)], is_write=True)
        if kernel is not None:
            kernel()
        end_the_operation()


def end_the_operation() -> None:
    if now.host is not None:
        now.host.log.end_the_operation()


def read_by_the_host(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if (buffer := buffer_of(tensor)) is not None and buffer.is_pinned and buffer.is_busy():
            buffer.read_by_the_host(tensor.numpy())


def written_by_the_host(tensor: Any, write: Callable[[], _R]) -> _R:
    buffer = buffer_of(tensor)
    return buffer.written_by_the_host(tensor.numpy(), write) if buffer and buffer.is_busy() else write()


def span_of(tensor: Any) -> Span:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return Span(start, start + tensor.nbytes)
    item = tensor.element_size()
    return Span.of(start, tensor.shape, [it * item for it in tensor.stride()], item)
