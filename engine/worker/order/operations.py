"""Turn each of torch's operations into what a GPU would do: accesses by the current stream or the host, and waits.

Moving a tensor between host and device also makes a real copy. Which operations make the host wait was measured on a
GPU, by tests/gpu_check/waits.py.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vllm_trace.engine.worker.order import addresses, clocks
from vllm_trace.engine.worker.order.buffers import PinnedBuffer, inverted
from vllm_trace.engine.worker.order.clocks import Host, now
from vllm_trace.engine.worker.order.host_arrays import watched
from vllm_trace.engine.worker.order.lines import Line, calling_line
from vllm_trace.engine.worker.order.tensors import (
    CPU,
    DEVICE,
    buffer_of,
    end_the_operation,
    enqueue,
    is_on_the_device,
    place,
    read_by_the_host,
    span_of,
    written_by_the_host,
)

_Args = tuple[Any, ...]
_Named = dict[str, Any]
_Handler = Callable[[Any, _Args, _Named], Any]

_TOUCH_NO_ELEMENT = {
    *("size", "dim", "numel", "stride", "element_size", "storage_offset", "untyped_storage", "__len__"),
    *("is_contiguous", "view", "unsqueeze", "squeeze", "expand", "unbind", "__get__", "__set__", "_set_grad_enabled"),
}
_GIVE_THE_HOST_A_VALUE = {
    *("item", "tolist", "equal", "allclose", "is_nonzero", "__array__", "__contains__"),
    *("__int__", "__float__", "__bool__", "__index__"),
}
_NEED_A_SIZE_FROM_THE_DEVICE = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_TAKE_PYTHON_DATA = {"tensor", "as_tensor", "new_tensor"}
_TAKE_ONLY_NUMBERS = ("empty", "zeros", "ones", "full", "arange")
_IN_PLACE = {f"__i{it}__" for it in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "and", "or", "xor")}
_BASIC_KEYS = (int, slice, type(None), type(...))
_NO_INDEX = (*_BASIC_KEYS, np.integer)
_SEQUENCES, _NUMBERS, _DEVICES = (tuple, list), (int, float), (str, torch.device, Tensor)
_NOTHING: _Named = {}


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: _Args = (), kwargs: _Named | None = None) -> Any:
        if function is _GET_ITEM and type(args[1]) in _BASIC_KEYS:
            return function(*args)
        try:
            handler = _handlers[function]
        except KeyError:
            handler = _handlers[function] = _handler_of(function)
        if handler is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        result = handler(function, args, kwargs or _NOTHING)
        end_the_operation()
        return result


_MODE = _Mode()
_GET_ITEM = Tensor.__getitem__
_handlers: dict[Any, _Handler | None] = {}


class running_as:
    """A context in which this thread runs vLLM's code."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def __enter__(self) -> None:
        now.host = self._host
        clocks.set_stream(self._host.stream)
        _MODE.__enter__()

    def __exit__(self, *error: object) -> None:
        _MODE.__exit__(*error)
        now.host = None


def _handler_of(function: Any) -> _Handler | None:
    name = getattr(function, "__name__", "")
    if getattr(getattr(function, "__self__", None), "__name__", None) == "device":
        return _device_of
    if name in _TOUCH_NO_ELEMENT:
        return None
    if name in _GIVE_THE_HOST_A_VALUE:
        return _read_out
    usual = _change if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) else _compute
    special = {"to": _move, "cpu": _move, "copy_": _copy, "numpy": _as_an_array, "data_ptr": _address_of}
    special |= dict.fromkeys(_TAKE_ONLY_NUMBERS, _create) | dict.fromkeys(["new_empty", "empty_like"], _allocate_alike)
    return {**special, "__getitem__": _get_item, "__setitem__": _set_item}.get(name, usual)


def _device_of(function: Any, args: _Args, named: _Named) -> Any:
    return DEVICE if is_on_the_device(args[0]) else function(*args)


def _address_of(function: Any, args: _Args, named: _Named) -> Any:
    addresses.note(args[0])
    return function(*args)


def _tensors_in(*values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES) and value and not isinstance(value[0], _NUMBERS):
            found += _tensors_in(*value)
    return found


def _on_the_device(line: Line, reads: list[Any], writes: list[Any]) -> None:
    """An operand on the host, such as an index, is copied before the call returns."""
    if reads:
        read_by_the_host(reads)
        enqueue(line, filter(is_on_the_device, reads), is_write=False)
    enqueue(line, writes, is_write=True)


def _create(function: Any, args: _Args, named: _Named) -> Any:
    """A short way through `_compute`, for a new tensor that is made from numbers alone."""
    if _tensors_in(*args, *named.values()):
        return _compute(function, args, named)
    if named.get("device") == DEVICE:
        result = function(*args, **{**named, "device": CPU})
        line = None if function.__name__ == "empty" else calling_line()
    elif (line := calling_line()).through_a_stand_in:
        return _compute(function, args, named)
    else:
        return function(*args, **named)
    place(result, on_the_device=True)
    if line is not None:
        enqueue(line, [result], is_write=True)
    return result


def _allocate_alike(function: Any, args: _Args, named: _Named) -> Any:
    """Another, for an empty tensor beside one that is on the device."""
    if "device" in named or not args or not is_on_the_device(args[0]):
        return _compute(function, args, named)
    return place(function(*args, **named), on_the_device=True)


def _wait(line: Line) -> None:
    if not line.through_a_stand_in:
        clocks.current_stream().synchronize()


def _compute(function: Any, args: _Args, named: _Named, *, waits: bool = False) -> Any:
    """An operation that makes a new tensor, or a view."""
    if named.get("out") is not None:
        return _change(function, args, named)
    device = named.get("device")
    named = {**named, "device": CPU} if device == DEVICE else named
    result = function(*args, **named)
    results = [result] if isinstance(result, Tensor) else _tensors_in(result)
    operands = _tensors_in(*args, *named.values())
    if not results or (operands and results[0].untyped_storage() is operands[0].untyped_storage()):
        return result
    line, name = calling_line(), function.__name__
    is_for_the_device = any(map(is_on_the_device, operands)) if device is None else device == DEVICE
    if name.endswith("_like") or name.startswith("new_"):
        operands = []
    if not (is_for_the_device or line.through_a_stand_in):
        read_by_the_host(operands)
        return result
    fresh = [place(it, on_the_device=True) for it in results if buffer_of(it) is None]
    _on_the_device(line, operands, [] if "empty" in name else fresh)
    if now.host is not None and now.host.log.to_undo and isinstance(result, Tensor):  # an operand is read late
        result.copy_(function(*args, **named))
    if waits or _has_to_wait(name, args, named):
        _wait(line)
    return result


def _has_to_wait(name: str, args: _Args, named: _Named) -> bool:
    if name == "repeat_interleave":
        return isinstance(named.get("repeats", args[:2][-1]), Tensor) and named.get("output_size") is None
    if name == "where":
        return len(args) + len(named) == 1
    return name in _NEED_A_SIZE_FROM_THE_DEVICE or name in _TAKE_PYTHON_DATA


def _change(function: Any, args: _Args, named: _Named, *, waits: bool = False) -> Any:
    """An operation in place, or one with `out`."""
    out = named.get("out")
    targets, operands = _tensors_in(args[0] if out is None else out), _tensors_in(*args[out is None :])
    if named:
        operands += _tensors_in(*[it for name, it in named.items() if name != "out"])
    if not targets:
        return function(*args, **named)
    if not is_on_the_device(targets[0]):
        if from_the_device := list(filter(is_on_the_device, operands)):
            enqueue(line := calling_line(), from_the_device, is_write=False)
            _wait(line)
        read_by_the_host(operands)
        return written_by_the_host(targets[0], lambda: function(*args, **named))
    _on_the_device(line := calling_line(), operands, targets)
    if waits:
        _wait(line)
    return function(*args, **named)


def _read_out(function: Any, args: _Args, named: _Named) -> Any:
    operands = _tensors_in(*args)
    if not any(map(is_on_the_device, operands)):
        read_by_the_host(operands)
    elif not (line := calling_line()).through_a_stand_in:
        _on_the_device(line, operands, [])
        _wait(line)
    return function(*args, **named)


def _as_an_array(function: Any, args: _Args, named: _Named) -> Any:
    if is_on_the_device(args[0]):
        return _read_out(function, args, named)
    array, buffer = function(*args, **named), buffer_of(args[0])
    return watched(array, buffer) if isinstance(buffer, PinnedBuffer) else array


def _copy(function: Any, args: _Args, named: _Named) -> Any:
    target, source = args[:2]
    if not isinstance(source, Tensor) or is_on_the_device(target) == is_on_the_device(source):
        return _change(function, args, named)
    line, is_pinned = calling_line(), is_on_the_device(source) and buffer_of(target) is not None
    enqueue(line, [source], is_write=False)
    enqueue(line, [target], is_write=True, old=span_of(target).content() if is_pinned else None)
    return _transferred(line, function(*args, **named), non_blocking=any(args[2:]) or named.get("non_blocking"))


def _move(function: Any, args: _Args, named: _Named) -> Any:
    source, *options = args
    devices = [it for it in (*options, named.get("device")) if isinstance(it, _DEVICES)]
    if not devices and function.__name__ == "to":
        return _compute(function, args, named)
    to_the_device = any(is_on_the_device(it) if isinstance(it, Tensor) else it == DEVICE for it in devices)
    args = (source, *[CPU if isinstance(it, torch.device) else it for it in options])
    if "device" in named:
        named = {name: it for name, it in named.items() if name != "device"}
    if to_the_device == is_on_the_device(source):
        return _compute(function, args, named)
    enqueue(line := calling_line(), [source], is_write=False)
    moved = function(*args, **named)
    target = moved.clone() if moved is source else moved
    non_blocking = named.get("non_blocking") or any(it is True for it in options)
    if to_the_device or non_blocking:  # torch pins the target of such a copy
        place(target, on_the_device=to_the_device)
        enqueue(line, [target], is_write=True, old=None if to_the_device else inverted(span_of(target).content()))
    return _transferred(line, target, non_blocking=non_blocking)


def _transferred(line: Line, target: Any, *, non_blocking: object) -> Any:
    """Pageable memory is read at once, but a copy to it is waited for."""
    end_the_operation()
    if not non_blocking or buffer_of(target) is None:
        _wait(line)
    return target


def _is_basic(key: Any) -> bool:
    return isinstance(key, _BASIC_KEYS) or (type(key) is tuple and all(isinstance(it, _BASIC_KEYS) for it in key))


def _parts(key: Any) -> list[Any]:
    return [it for it in (key if type(key) is tuple else (key,)) if not isinstance(it, _NO_INDEX)]


def _is_a_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _is_a_number(value: Any) -> bool:
    return not isinstance(value, Tensor) or not (value.dim() or is_on_the_device(value))


def _index_waits(index: Any) -> bool:
    """The host needs a device's number, or the size of what its mask selects. Its own list has to be copied."""
    if isinstance(index, Tensor) and is_on_the_device(index):
        return _is_a_mask(index) or not index.dim()
    return not (isinstance(index, Tensor) and (_is_a_mask(index) or not index.dim()))


def _get_item(function: Any, args: _Args, named: _Named) -> Any:
    if _is_basic(args[1]):
        return function(*args)
    parts = _parts(args[1])
    for number in (it for it in parts if isinstance(it, Tensor) and not it.dim()):
        _read_out(int, (number,), named)
    return _compute(function, args, named, waits=any(map(_index_waits, parts)))


def _set_item(function: Any, args: _Args, named: _Named) -> Any:
    target, key, value = args
    if not is_on_the_device(target):
        return _change(function, args, named)
    parts = _parts(key)
    if not _is_a_number(value):
        waits = not is_on_the_device(value) or any(map(_index_waits, parts))
    elif parts:  # a mask is filled, but for other indices the number is first copied to the device
        waits = not all(map(_is_a_mask, parts))
    else:
        waits = not target[key].dim()
    return _change(function, args, named, waits=waits)
