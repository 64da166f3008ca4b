"""For `--code`: run each kernel both as its array version and in Triton's interpreter, and compare all memory."""

import functools

import torch

from vllm_trace.engine.worker.kernels.arrays import VERSIONS
from vllm_trace.engine.worker.kernels.launch import Kernel

as_arrays = Kernel.run


def agree(tensor, one, other):
    """Sums of floats depend on their order."""
    if torch.equal(one, other):
        return True
    return tensor.is_floating_point() and torch.allclose(
        one.view(tensor.dtype), other.view(tensor.dtype), 1e-5, 1e-5, True
    )


def both(kernel, grid, named, triton, proven):
    assert kernel.digest in VERSIONS, f"{kernel.__name__} ({kernel.digest}) has no array version"
    tensors = [it for it in (*named.values(), *kernel.tables) if isinstance(it, torch.Tensor)]
    memory = [torch.empty(0, dtype=torch.uint8).set_(it.untyped_storage()) for it in tensors]
    before = [it.clone() for it in memory]
    as_arrays(kernel, grid, named)
    ours = [it.clone() for it in memory]
    for now, then in zip(memory, before, strict=True):
        now.copy_(then)
    kernel.triton = triton
    kernel.interpret(grid, named)
    assert all(map(agree, tensors, memory, ours)), f"{kernel.__name__} differs from its array version"
    with open(proven, "a") as file:
        print(kernel.digest, file=file)


def compare(triton, proven):
    """Takes Triton's folder, and the file in which to list the digests."""
    Kernel.run = functools.partialmethod(both, triton=triton, proven=proven)
