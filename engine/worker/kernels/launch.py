"""Launch vLLM's Triton kernels with no GPU.

A kernel whose source we know runs as its array version. Any other, a patched one included, runs in Triton's
interpreter, which is a hundred times slower. `install` must come before vLLM defines its kernels.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar

from vllm.triton_utils import triton

from vllm_trace.engine import line_probes
from vllm_trace.engine.interface import StandInFailed
from vllm_trace.engine.process import channel
from vllm_trace.engine.standins import moved
from vllm_trace.engine.worker.kernels import mamba_arrays, prompt_arrays, sampler_arrays  # noqa: F401 (they add to VERSIONS)
from vllm_trace.engine.worker.kernels.arrays import VERSIONS, Launch, tensors_among
from vllm_trace.engine.worker.kernels.stores import written_arguments
from vllm_trace.engine.worker.order import tensors


def install() -> None:
    def jit(function: Any = None, **options: Any) -> Any:
        return jit if function is None else Kernel(function)

    def heuristics(values: dict[str, Any]) -> Any:
        def decorate(kernel: Any) -> Any:
            kernel.heuristics = values
            return kernel

        return decorate

    triton.jit, triton.heuristics = jit, heuristics
    triton.next_power_of_2 = lambda number: 1 << max(number - 1, 0).bit_length()
    triton.cdiv = lambda number, divisor: -(-number // divisor)


class Kernel:
    triton: ClassVar[str | Exception | None] = None
    """The folder that holds Triton, once the tool has been asked for it, or why it could not be fetched."""
    tables: ClassVar[list[Any]] = []
    """The running worker's tensors that kernels reach by their address."""

    def __init__(self, function: Any) -> None:
        self.fn = function
        self.heuristics: dict[str, Any] = {}
        """Arguments that are computed from the others."""
        self.__name__, self.__module__ = function.__name__, function.__module__
        self.arg_names = list(function.__code__.co_varnames[: function.__code__.co_argcount])

    @property
    def helpers(self) -> dict[str, "Kernel"]:
        found = {name: self.fn.__globals__.get(name) for name in self.fn.__code__.co_names}
        return {name: it for name, it in found.items() if isinstance(it, Kernel) and it is not self}

    @cached_property
    def tree(self) -> ast.FunctionDef:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(self.fn))).body
        assert isinstance(function, ast.FunctionDef)
        function.decorator_list = []
        function.body = function.body[ast.get_docstring(function) is not None :]
        return function

    @cached_property
    def digest(self) -> str:
        """Of its code and that of the kernels that it calls. Comments and layout don't count."""
        text = ast.unparse(self.tree) + "".join(it.digest for it in self.helpers.values())
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @cached_property
    def written(self) -> list[str]:
        """The arguments through which it writes."""
        helpers = {name: [arg in it.written for arg in it.arg_names] for name, it in self.helpers.items()}
        return sorted(written_arguments(self.tree, helpers), key=self.arg_names.index)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            named = dict(zip(self.arg_names, args, strict=False), **kwargs)
            for name, compute in self.heuristics.items():
                named[name] = compute(named)
            names = tensors_among(named)
            given, written = map(named.get, names), [named[it] for it in self.written if it in names]
            run = partial(self.run, grid(named) if callable(grid) else grid, named)
            tensors.launch(given, written, kernel=run)

        return launch

    def run(self, grid: tuple[int, ...], named: dict[str, Any]) -> None:
        try:
            if self.digest in VERSIONS:
                VERSIONS[self.digest](Launch(grid, named, self.tables))
            else:
                self.interpret(grid, named)
        except Exception as error:
            raise StandInFailed(f"the kernel {self.__name__} can't be run: {type(error).__name__}: {error}") from error

    def interpret(self, grid: tuple[int, ...], named: dict[str, Any]) -> None:
        if self.digest not in VERSIONS:
            moved.note(f"{self.__module__}.{self.__name__}", "this kernel is new or changed, and is interpreted slowly")
        if self.triton is None:
            Kernel.triton = channel.tell_tool(channel.Need.TRITON)
        if not isinstance(self.triton, str):
            need = f"the kernel {self.__name__} is new or changed, and needs Triton's interpreter"
            raise StandInFailed(f"{need}, but {str(self.triton).rstrip('.')}", in_worker=True)
        self._note_as_run()
        self._interpreted[grid](**named)

    def _note_as_run(self) -> None:
        line_probes.note_whole(self.__module__.replace(".", "/") + ".py", self.fn.__code__)
        for helper in self.helpers.values():
            helper._note_as_run()

    @cached_property
    def _interpreted(self) -> Any:
        from vllm_trace.engine.worker.kernels.interpreted import interpreted

        return interpreted(self)
