"""Where each tensor would lie beside a GPU: on the device, in pinned memory, or in ordinary pageable memory.

Its storage says so. One that is not marked is pageable.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from vllm_trace.engine.worker.order.buffers import DeviceBuffer, PinnedBuffer
from vllm_trace.engine.worker.order.clocks import Stream, current_stream, now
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


def install() -> None:
    torch.UntypedStorage.is_on_the_device, torch.UntypedStorage.buffer = False, None
    torch.Tensor.is_pinned, torch.Tensor.record_stream, torch.from_numpy = is_pinned, record_stream, from_numpy
    # A runner asks for these all the time. They touch no element, and this spares them the way through `operations.py`.
    torch.Tensor.shape = property(_unobserved(torch.Tensor.shape.__get__))
    torch.Tensor.stride = _unobserved(torch.Tensor.stride)


def _unobserved(method: Callable[..., _R]) -> Callable[..., _R]:
    def call(*args: Any, **kwargs: Any) -> _R:
        with unobserved():
            return method(*args, **kwargs)

    return call


def is_on_the_device(tensor: Any) -> bool:
    return tensor.untyped_storage().is_on_the_device  # type: ignore[no-any-return]


def buffer_of(tensor: Any) -> DeviceBuffer | PinnedBuffer | None:
    return tensor.untyped_storage().buffer  # type: ignore[no-any-return]


def place(tensor: _R, buffer: DeviceBuffer | PinnedBuffer | None = None, *, on_the_device: bool) -> _R:
    """A new tensor is put on the device, or else pinned."""
    with unobserved():
        storage = tensor.untyped_storage()  # type: ignore[attr-defined]
    if on_the_device:
        storage.is_on_the_device, storage.buffer = True, buffer or DeviceBuffer(current_stream())
    else:
        storage.is_on_the_device, storage.buffer = False, buffer or PinnedBuffer()
    return tensor


def record_stream(tensor: Any, stream: Stream) -> None:
    with unobserved():
        if now.host is not None and isinstance(buffer := buffer_of(tensor), DeviceBuffer):
            buffer.shared(now.host).recorded.add(stream)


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
    host = now.host
    assert host is not None
    stream = host.stream
    stamp = stream.point, line
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if (buffer := storage.buffer) is None:
            continue
        if buffer.alone is stream:
            buffer.stamps[is_write] = stamp
        elif type(buffer) is DeviceBuffer:
            buffer.enqueue(host, stamp, is_write)
        else:
            buffer.enqueue(host, stamp, is_write, span_of(tensor), old, tensor)
            if storage.is_on_the_device and host.log.judges_frees:
                buffer.used_by_a_kernel(host, stamp, is_write)


def launch(
    reads: Iterable[Any],
    writes: Sequence[Any] = (),
    results: Sequence[Any] = (),
    kernel: Callable[[], None] | None = None,
) -> None:
    """For a kernel or its stand-in. `results` are new tensors, which are put on the device."""
    line = calling_line()
    with unobserved():
        if reads:
            enqueue(line, reads, is_write=False)
        if results:
            writes = [*writes, *[place(it, on_the_device=True) for it in results]]
        if writes:
            enqueue(line, writes, is_write=True)
        if kernel is not None:
            kernel()
        end_the_operation()


def end_the_operation() -> None:
    if now.host is not None and now.host.log.to_undo:
        now.host.log.end_the_operation()


def read_by_the_host(tensors: Iterable[Any]) -> None:
    """Those that are on the device are left out."""
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if not storage.is_on_the_device and storage.buffer is not None and storage.buffer.is_busy():
            storage.buffer.read_by_the_host(tensor.numpy())


def written_by_the_host(tensor: Any, write: Callable[[], _R]) -> _R:
    buffer = buffer_of(tensor)
    if isinstance(buffer, PinnedBuffer) and buffer.is_busy():
        return buffer.written_by_the_host(tensor.numpy(), write)
    return write()


def span_of(tensor: Any) -> Span:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return tuple.__new__(Span, (start, start + tensor.nbytes))
    item = tensor.element_size()
    return Span.of(start, tensor.shape, [it * item for it in tensor.stride()], item)
