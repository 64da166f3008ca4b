"""CUDA streams and events for the CPU, where each operation has finished when its call returns."""

import contextlib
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


def install() -> None:
    """Replace the parts of torch that the GPU model runners use without asking the platform."""
    torch.Event = torch.cuda.Event = Event
    torch.Stream = torch.cuda.Stream = Stream
    torch.cuda.stream = contextlib.nullcontext
    for api in (torch.cuda, torch.accelerator):
        api.current_stream = Stream
        api.set_stream = api.synchronize = _nothing_pending
    torch.Tensor.record_stream = _nothing_pending
