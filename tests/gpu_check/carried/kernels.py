"""With no GPU: compile for an H100 every Triton kernel that a run has interpreted, with the arguments that it got.

The interpreter takes code that the compiler refuses. `python -m carried.kernels FOLDER` reads the launches that a run
has left there, and writes FOLDER/compiled.json. It needs a process in which Triton doesn't interpret.
"""

import json
import pickle
import pkgutil
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import MockTensor

LAUNCHES = "launches.pickle"
_H100_SHARED_MEMORY = 227 * 1024


def note_launches():
    """Returns a list that gains each launch's kernel and arguments. Of a tensor it keeps the type alone."""
    launches = []
    run = InterpretedFunction.run

    def emptied(value):
        if isinstance(value, tuple):
            return tuple(map(emptied, value))
        return MockTensor(value.dtype) if isinstance(value, torch.Tensor) else value

    def note_and_run(kernel, *args, grid, warmup, **kwargs):
        name = f"{kernel.fn.__module__}:{kernel.fn.__qualname__}"
        launches.append((name, emptied(args), {key: emptied(it) for key, it in kwargs.items()}))
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    InterpretedFunction.run = note_and_run
    return launches


class _H100:
    """All that Triton asks of a driver in order to compile."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(folder):
    triton.runtime.driver.set_active(_H100())
    names = set()
    for name, args, kwargs in pickle.loads((folder / LAUNCHES).read_bytes()):
        kernel = pkgutil.resolve_name(name)
        while not isinstance(kernel, triton.JITFunction):
            kernel = kernel.fn
        compiled = kernel.run(*args, grid=(1,), warmup=True, **kwargs)
        if not compiled.asm["cubin"] or compiled.metadata.shared > _H100_SHARED_MEMORY:
            raise RuntimeError(f"{name} can't run on an H100: it needs {compiled.metadata.shared} shared bytes")
        names.add(name)
    (folder / "compiled.json").write_text(json.dumps(sorted(names)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
