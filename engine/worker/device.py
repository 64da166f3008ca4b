"""Make torch's CPU act as a single GPU for the replayed model runner: moving a tensor to or from it makes a copy."""

import contextlib
import functools
import importlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from vllm.distributed import parallel_state

from vllm_trace.engine.cpu import streams
from vllm_trace.engine.worker.passive import Passive

DEVICE = torch.device("cpu")
_LAZY_ELEMENTS = 2**20


@functools.cache
def install() -> None:
    streams.install()
    _copy_between_host_and_device()
    _allocate_lazily()
    # Each runner looks for plugins, which reads every package's metadata and takes a third of a small run.
    with contextlib.suppress(ImportError, AttributeError):
        loader = importlib.import_module("vllm.v1.worker.gpu.sample.logits_processor.loader")
        vars(loader)["entry_points"] = functools.cache(loader.entry_points)
    ranks = {"rank": 0, "rank_in_group": 0, "local_rank": 0, "ranks": [0]}
    alone = Passive(parallel_state.GroupCoordinator, **ranks, world_size=1, is_first_rank=True, is_last_rank=True)
    for name in ("_WORLD", "_TP", "_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, alone)


def _copy_between_host_and_device() -> None:
    """Make `to` and `cpu` copy. Else they return the tensor itself, and a write to one side shows on the other."""
    to = torch.Tensor.to

    def to_a_copy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        moved = to(tensor, *args, **kwargs)
        names_a_device = "device" in kwargs or (args and isinstance(args[0], str | torch.device))
        return moved.clone() if moved is tensor and names_a_device else moved

    torch.Tensor.to = to_a_copy
    torch.Tensor.cpu = torch.Tensor.clone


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
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        return torch.frombuffer(memory, dtype=dtype).view(*shape)

    torch.zeros = untouched_zeros
