"""Stand in for CUDA graphs, so that a runner captures them, chooses among them and pads its batches for real.

A graph holds the addresses of its inputs. So its stand-in runs the model again on the tensors of the capture, and
then repeats the copies that the runner made of the model's output.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_trace.engine.standins.link import nothing, replaced
from vllm_trace.engine.worker.model import Model


class _Graph:
    work: list[Callable[[], object]]

    def replay(self) -> None:
        for launch in self.work:
            launch()


class _CopiesOfTheOutput(TorchFunctionMode):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model, self.copies = model, list[Callable[[], object]]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(function, *args, **kwargs or {})
        is_a_copy = getattr(function, "__name__", "") in ("__setitem__", "copy_")
        if is_a_copy and any(isinstance(it, torch.Tensor) and self._model.has_put_out(it) for it in args[1:]):
            self.copies.append(call)
        return call()


def _no_context(*args: Any, **kwargs: Any) -> Any:
    return contextlib.nullcontext(SimpleNamespace(stream=None))


_IN_VLLM = {
    "graph_capture": _no_context,
    "is_global_first_rank": lambda: False,  # it would show a progress bar
    "lock_workspace": nothing,
    "weak_ref_tensors": lambda output: output,
    # A collection takes longer than a small run.
    "gc": SimpleNamespace(collect=nothing, freeze=nothing, unfreeze=nothing),
    "freeze_gc_for_cudagraph_capture": _no_context,
}


def capture_graphs(runner: Any, model: Model, modules: Iterable[Any]) -> None:
    """`modules` are those of vLLM's that do the capturing."""

    @contextlib.contextmanager
    def capturing(graph: _Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
        with _CopiesOfTheOutput(model) as made:
            yield
        graph.work = [model.as_a_graph(), *made.copies]

    stand_ins = (
        (torch.cuda, "CUDAGraph", _Graph),
        (torch.cuda, "graph", capturing),
        (torch.cuda, "empty_cache", nothing),
        (torch.cuda, "mem_get_info", lambda: (0, 0)),
        (torch.accelerator, "get_memory_info", lambda: (0, 0)),
        (runner, "_freeze_gc", _no_context),
        *((module, name, it) for module in modules for name, it in _IN_VLLM.items() if hasattr(module, name)),
    )
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(replaced(owner, name, stand_in))
        runner.capture_model()
    model.forget()
