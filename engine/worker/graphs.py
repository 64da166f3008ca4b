"""Stand in for CUDA graphs, so that the V2 runner captures them, chooses among them and pads its batches for real.

A graph holds the addresses of its inputs. So its stand-in runs the model again on the tensors of the capture.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.worker.gpu import cudagraph_utils, model_runner

from vllm_trace.engine.standins.link import nothing, replaced
from vllm_trace.engine.worker.model import Model


class _Graph:
    replay: Callable[[], None]


def capture_graphs(runner: Any, model: Model) -> None:
    @contextlib.contextmanager
    def capturing(graph: _Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
        yield
        graph.replay = model.as_a_graph()

    def no_context(*args: Any, **kwargs: Any) -> Any:
        return contextlib.nullcontext(SimpleNamespace(stream=None))

    stand_ins = (
        (torch.cuda, "CUDAGraph", _Graph),
        (torch.cuda, "graph", capturing),
        (torch.cuda, "empty_cache", nothing),
        (torch.cuda, "mem_get_info", lambda: (0, 0)),
        (torch.accelerator, "get_memory_info", lambda: (0, 0)),
        (cudagraph_utils, "graph_capture", no_context),
        (cudagraph_utils, "current_stream", nothing),
        (cudagraph_utils, "is_global_first_rank", lambda: False),  # it would show a progress bar
        (model_runner, "lock_workspace", nothing),
        # A collection takes longer than a small run.
        (model_runner, "gc", SimpleNamespace(collect=nothing)),
        (model_runner, "freeze_gc_for_cudagraph_capture", no_context),
    )
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(replaced(owner, name, stand_in))
        runner.capture_model()
    model.forget()
