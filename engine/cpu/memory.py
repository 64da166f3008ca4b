"""Pinned memory and allocator caches, for a torch that has no accelerator: all host memory counts as pinned."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_FILLS = ("empty", "zeros", "ones", "full")
_FACTORIES = ("tensor", "arange", "empty_strided", *_FILLS, *(f"{name}_like" for name in _FILLS))


def _as_it_is(tensor: Any) -> Any:
    return tensor


# A replayed worker puts its own in their place, since it tells pinned memory from the rest.
as_pinned: Callable[[Any], Any] = _as_it_is
as_seen_by_the_device: Callable[[Any], Any] = _as_it_is


@functools.cache
def install() -> None:
    for name in _FACTORIES:
        setattr(torch, name, _accepting_pin_memory(getattr(torch, name)))
    for name in ("tensor", *_FILLS):
        setattr(torch.Tensor, f"new_{name}", _accepting_pin_memory(getattr(torch.Tensor, f"new_{name}")))
    torch.Tensor.pin_memory = lambda tensor: as_pinned(tensor.clone())
    torch.Tensor.is_pinned = lambda tensor: True
    # There is no caching allocator to empty, and torch raises when asked to.
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None


def _accepting_pin_memory(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return as_pinned(factory(*args, **kwargs)) if pin_memory else factory(*args, **kwargs)

    return create
