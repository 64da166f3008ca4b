"""Streams, events and pinned memory for a device that has finished each operation when the call returns."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch


def _nothing_pending(*_args: Any, **_kwargs: Any) -> None:
    """There is never any work in flight to order or to wait for."""


class Event:
    __init__ = record = wait = synchronize = _nothing_pending

    def query(self) -> bool:
        return True


class Stream:
    __init__ = wait_stream = wait_event = synchronize = _nothing_pending
    device = torch.device("cpu")


def _unpinned(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return factory(*args, **kwargs)

    return create


def forget_caches() -> None:
    """There is no caching allocator to empty, and torch raises when asked to."""
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = _nothing_pending


def share_buffers_with_the_host() -> None:
    """The V2 runner has a GPU read some of the host's memory in place."""
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: True
    buffer_utils.get_accelerator_view_from_cpu_tensor = lambda tensor: tensor


def install() -> None:
    """Replace the parts of torch that the GPU model runners use without asking the platform."""
    torch.Event = torch.cuda.Event = Event
    torch.Stream = torch.cuda.Stream = Stream
    torch.cuda.stream = contextlib.nullcontext
    for api in (torch.cuda, torch.accelerator):
        api.current_stream = Stream
        api.set_stream = api.synchronize = _nothing_pending
    torch.Tensor.record_stream = _nothing_pending
    torch.Tensor.pin_memory = torch.Tensor.clone
    for name in ("tensor", "zeros", "empty", "full"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
