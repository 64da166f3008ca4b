"""NumPy views of pinned memory that tell their buffer of the host's reads and writes.

NumPy has no hook for an array that is only the value or the index in a plain array's assignment, so those reads are
not seen.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vllm_trace.engine.worker.order.buffers import PinnedBuffer

_WRITES_ITS_FIRST = (np.copyto, np.put, np.putmask, np.place)
_get, _set = np.ndarray.__getitem__, np.ndarray.__setitem__


def _reading(method: Any) -> Any:
    def read(self: "PinnedArray", *args: Any, **kwargs: Any) -> Any:
        _note_reads([self])
        return method(_plain(self), *args, **kwargs)

    return read


class PinnedArray(np.ndarray):
    buffer: PinnedBuffer

    def __array_finalize__(self, source: Any) -> None:
        """Only views get here, since whatever copies is done on a plain array."""
        self.buffer = getattr(source, "buffer", _NO_BUFFER)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and not self.buffer.enqueued:
            return _get(self, key)
        plain = _plain(self)
        result = plain[key]
        if isinstance(result, np.ndarray) and np.may_share_memory(result, plain):
            return watched(result, self.buffer)
        if self.buffer.is_busy():
            self.buffer.read_by_the_host(plain, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is PinnedArray:
            _note_reads([value])
        if self.buffer.enqueued and self.buffer.is_busy():
            self.buffer.written_by_the_host(self, lambda: _set(self, key, value))
        else:
            _set(self, key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        targets = kwargs.get("out", inputs[:1] * (method == "at"))
        result = _call(getattr(ufunc, method), inputs, kwargs, targets)
        return targets[0] if "out" in kwargs and len(targets) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(function, args, kwargs, args[:1] if function in _WRITES_ITS_FIRST else [kwargs.get("out")])


_NO_BUFFER = PinnedBuffer()
for _name in ("tolist", "item", "copy", "astype", "flatten", "repeat", "take", "nonzero", "cumsum", "argsort"):
    setattr(PinnedArray, _name, _reading(getattr(np.ndarray, _name)))


def watched(array: Any, buffer: PinnedBuffer) -> PinnedArray:
    view: PinnedArray = array.view(PinnedArray)
    view.buffer = buffer
    return view


def _plain(value: Any) -> Any:
    if type(value) is PinnedArray:
        return value.view(np.ndarray)
    return type(value)(map(_plain, value)) if type(value) in (tuple, list) else value


def _note_reads(values: Iterable[Any]) -> None:
    for value in values:
        if type(value) is PinnedArray and value.buffer.is_busy():
            value.buffer.read_by_the_host(_plain(value))
        elif type(value) in (tuple, list):
            _note_reads(value)


def _call(function: Any, args: Any, kwargs: Any, targets: Iterable[Any]) -> Any:
    _note_reads(args)
    call: Callable[[], Any] = functools.partial(function, *_plain(args), **{k: _plain(it) for k, it in kwargs.items()})
    for target in targets:
        if type(target) is PinnedArray and target.buffer.is_busy():
            call = functools.partial(target.buffer.written_by_the_host, target, call)
    return call()
