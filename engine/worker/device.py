"""Make torch's CPU act as a GPU for the replayed model runner, with memory, streams and events of its own."""

import functools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import torch

from vllm_trace.engine.cpu import memory
from vllm_trace.engine.worker import ranks
from vllm_trace.engine.worker.order import clocks, tensors
from vllm_trace.engine.worker.order.tensors import DEVICE

_LAZY_ELEMENTS = 2**20


@functools.cache
def install() -> None:
    clocks.install()
    tensors.install()
    ranks.install()
    memory.as_pinned = functools.partial(tensors.place, on_the_device=False)
    memory.as_seen_by_the_device = tensors.view_for_the_device
    _allocate_lazily()


def _allocate_lazily() -> None:
    """The runners hold max_num_seqs times max_model_len tokens. Pages that are never touched should cost nothing."""
    zeros = torch.zeros

    @functools.wraps(zeros)
    def untouched_zeros(*size: Any, **options: Any) -> Any:
        shape = size or options["size"]
        if len(shape) == 1 and isinstance(shape[0], Sequence):
            shape = shape[0]
        if math.prod(shape) < _LAZY_ELEMENTS:
            return zeros(*size, **options)
        # torch also takes Python's own types, such as bool, for a dtype.
        dtype = zeros(0, dtype=options.get("dtype")).dtype
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with tensors.unobserved():
            tensor = torch.frombuffer(pages, dtype=dtype).view(*shape)
        on_the_device = options.get("device") == DEVICE
        is_placed = on_the_device or options.get("pin_memory")
        return tensors.place(tensor, on_the_device=on_the_device) if is_placed else tensor

    torch.zeros = untouched_zeros
