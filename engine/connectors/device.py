"""What the worker's side of a connector finds in place of CUDA, for as long as it runs."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.platforms import current_platform

from vllm_trace.engine.connectors.outside.machine import Gpu
from vllm_trace.engine.connectors.streams import Event, Stream
from vllm_trace.engine.interface import Tally
from vllm_trace.engine.standins.link import nothing

_Replacement = tuple[Any, str, Any]
_ABSENT = object()


class Device:
    def __init__(self, gpu: Gpu) -> None:
        self.copies, self._memory, self._tally, self._gpu = gpu.copies, gpu.memory, gpu.machine.tally, gpu
        self._replacements = [*self._of_torch(), *self._of_offloading(), *self._of_simple_offloading()]

    @contextlib.contextmanager
    def in_effect(self, *more: _Replacement) -> Iterator[None]:
        """Not mock.patch, which would take longer than the step."""
        replacements = [*self._replacements, *more]
        before = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in replacements]
        try:
            for replacement in replacements:
                setattr(*replacement)
            yield
        finally:
            for owner, name, value in before:
                delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)

    def _start(self, copies: Iterable[tuple[int, int, int]], stream: Stream | None = None) -> None:
        """Each is a source address, a target address and a size."""
        place = self._memory.place
        pairs = [(place(source, size), place(target, size)) for source, target, size in copies]
        self.copies.start(pairs, stream or self.copies.current)

    def _of_torch(self) -> Iterator[_Replacement]:
        copies = self.copies
        stream, event = functools.partial(Stream, copies), functools.partial(Event, copies)
        vars(stream)["priority_range"] = lambda: (0, 0)
        for api in (torch.cuda, current_platform):
            yield from ((api, "Stream", stream), (api, "Event", event), (api, "stream", copies.using))
        for api in (torch.cuda, torch.accelerator, current_platform):
            yield api, "current_stream", lambda *device: copies.current
            yield api, "synchronize", lambda *device: copies.compute.synchronize()
        yield from ((torch, "Event", event), (torch.accelerator, "current_device_index", int))
        yield torch.Tensor, "is_cuda", property(lambda tensor: self._memory.is_on_the_device(tensor.data_ptr()))
        yield current_platform, "is_cuda_alike", lambda: True
        yield current_platform, "set_device", nothing

    def _of_offloading(self) -> Iterator[_Replacement]:
        def swap_blocks(source: Any, target: Any, size: int, mapping: Any) -> None:
            self._start((source.data_ptr() + a * size, target.data_ptr() + b * size, size) for a, b in mapping.tolist())

        def swap_blocks_batch(sources: Any, targets: Any, sizes: Any, **hints: Any) -> None:
            copies = list(zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True))
            self._start(copies)
            for _, target, size in copies:
                self._tally[Tally.BYTES_LOADED if self._memory.is_on_the_device(target) else Tally.BYTES_SAVED] += size

        yield from ((ops, "swap_blocks", swap_blocks), (ops, "swap_blocks_batch", swap_blocks_batch))
        # The CPU tier is plain tensors, as on a platform without shared memory, and not a file in /dev/shm.
        if spec := _module("vllm.v1.kv_offload.cpu.spec"):
            yield spec.CPUOffloadingSpec, "_uses_shared_region", lambda self: False
        if cuda := _module("vllm.v1.kv_offload.cpu.platforms.cuda"):
            runtime = cuda.CudaRuntime()
            runtime.capabilities = replace(runtime.capabilities, shared_region=False, async_init=False)
            yield spec, "get_device_runtime", lambda: runtime
            yield _module("vllm.v1.kv_offload.cpu.endpoints.local"), "get_device_runtime", lambda: runtime
            if tiers := sys.modules.get("vllm.v1.kv_offload.tiering.spec"):
                yield tiers, "get_device_runtime", lambda: runtime

    def _of_simple_offloading(self) -> Iterator[_Replacement]:
        def copy_blocks(sources: list[int], targets: list[int], params: Any) -> None:
            source_caches, target_caches, stream = params
            if self._gpu.is_followed and self._memory.is_on_the_device(next(iter(target_caches.values())).data_ptr()):
                self._tally[Tally.BLOCKS_LOADED] += len(targets)
            for name, source in source_caches.items():
                target, pairs = target_caches[name], zip(sources, targets, strict=True)
                self._start(((source[a].data_ptr(), target[b].data_ptr(), source[a].nbytes) for a, b in pairs), stream)

        if backend := _module("vllm.v1.simple_kv_offload.copy_backend"):
            yield _module("vllm.v1.simple_kv_offload.worker"), "pin_tensor", nothing
            yield backend, "build_params", lambda *params, **hints: params[:3]
            yield backend, "copy_blocks", copy_blocks
            yield backend, "queue", SimpleNamespace(SimpleQueue=_Queue)
            yield backend, "threading", SimpleNamespace(Thread=_thread)


class _Queue:
    """Its reader runs as soon as there is an item, and then gets the None that ends its loop."""

    reader: Callable[[], None]
    _item: Any = None

    def put(self, item: Any) -> None:
        self._item = item
        self.reader()

    def get(self) -> Any:
        item, self._item = self._item, None
        return item


def _thread(target: Callable[..., None], args: tuple[Any, ...], **options: Any) -> Any:
    """For a thread that reads the queue which is its first argument."""
    args[0].reader = functools.partial(target, *args)
    return SimpleNamespace(start=nothing, join=nothing)


@functools.cache
def _module(name: str) -> Any:
    """None if this release lacks it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not name.startswith(str(error.name)):
            raise
        return None
