"""The tensors of the KV cache that a connector registers, and which block or host page an address stands for."""

import functools
import inspect
import itertools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer.kv_connector import utils as connector_utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker import utils as worker_utils

from vllm_trace.engine.interface import MAMBA_SHAPES, StandInFailed
from vllm_trace.engine.state_groups import spec_of
from vllm_trace.traces.errors import CannotJudge


class _Backend(AttentionBackend):
    """An attention backend that keeps a block's keys and values together."""

    @staticmethod
    def get_name() -> str:
        return "STAND_IN"

    @staticmethod
    def get_kv_cache_shape(num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **more: Any) -> Any:
        if _packs_keys_and_values():
            return num_blocks, num_kv_heads, block_size, 2 * head_size
        return num_blocks, 2, block_size, num_kv_heads, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return tuple(range(5 - _packs_keys_and_values() + include_num_layers_dimension))


class _Layer(Attention):
    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        self.attn_backend = _Backend


class Part(NamedTuple):
    """Some of the bytes that a block holds of one of the model's KV heads."""

    head: int
    offsets: range


class HostPages:
    """They are numbered from -1 down as they are met, since their addresses differ from run to run."""

    def __init__(self) -> None:
        self.new = functools.partial(next, itertools.count(-1, -1))
        self.by_address: defaultdict[int, int] = defaultdict(self.new)


class KvMemory:
    """The stand-in model has one layer in each KV cache group, so all groups share one tensor, with a page a block."""

    def __init__(self, config: Any, kv_cache_config: Any, host: HostPages, rank: int) -> None:
        if any(len(group.layer_names) > 1 for group in kv_cache_config.kv_cache_groups):
            raise CannotJudge(
                "with a window or Mamba state, a real KV connector is run only under the hybrid KV cache manager. "
                "Drop disable_hybrid_kv_cache_manager."
            )
        count = max(getattr(spec_of(it), "num_kv_heads", 1) for it in kv_cache_config.kv_cache_groups)
        heads = range(rank * count, (rank + 1) * count)
        self.caches = _allocate(config, kv_cache_config)
        self.layers = {name: _Layer() for name in self.caches}
        first = next(iter(self.caches.values()))
        self._start, self._page = first.data_ptr(), first.stride(0) * first.element_size()
        self._end = self._start + kv_cache_config.num_blocks * self._page
        states = [it for it in self.caches if it.endswith("mamba")]
        self._least = sum(map(math.prod, MAMBA_SHAPES)) * 4 if states else self._page // len(heads)
        """How many bytes of a block hold something of one head."""
        self._halves = first.ndim - 3
        """A page is one head after the other, or in older releases all heads' keys and then all their values."""
        self._host, self._heads, self.last_head = host, heads, heads[-1]

    def is_on_the_device(self, address: int) -> bool:
        return bool(self._start <= address < self._end)

    def place(self, address: int, size: int) -> int:
        """A block's id, or a host page's number."""
        if not self.is_on_the_device(address):
            return self._host.by_address[address]
        block, offset = divmod(address - self._start, self._page)
        if offset or size > self._page:
            raise StandInFailed(f"the connector copies {size} bytes from byte {offset} of a block of {self._page}")
        return int(block)

    def host_pages(self, address: int, size: int) -> list[int]:
        return [self.place(it, self._page) for it in range(address, address + size, self._page)]

    def blocks_in(self, address: int, size: int) -> range:
        """Those that a range of the device's memory touches."""
        if not self.is_on_the_device(address):
            raise StandInFailed("the connector copies from or to memory that is not the KV cache")
        return range((address - self._start) // self._page, (address + size - 1 - self._start) // self._page + 1)

    def parts_of(self, block: int, address: int, size: int) -> list[Part]:
        """What a range of the device's memory holds of this block, in terms that don't depend on the sharding."""
        offset = address - self._start - block * self._page
        start, stop = max(offset, 0), min(offset + size, self._page)
        if len(self._heads) == 1:
            return [Part(self._heads[0], range(start, stop))]
        cell, parts = self._page // len(self._heads) // self._halves, []
        for number in range(start // cell, -(-stop // cell)):
            half, head = divmod(number, len(self._heads))
            low, high, shift = max(start, number * cell), min(stop, (number + 1) * cell), (half - number) * cell
            parts.append(Part(self._heads[head], range(low + shift, high + shift)))
        return parts

    def covers_a_head(self, parts: list[range]) -> bool:
        end = 0
        for part in sorted(parts, key=lambda it: it.start):
            end = max(end, part.stop) if part.start <= end else end
        return bool(end >= self._least)


def _allocate(config: Any, kv_cache_config: Any) -> dict[str, Any]:
    if hasattr(worker_utils, "allocate_kv_cache"):
        layout = config.cache_config.get_resolved_kv_cache_layout()
        return dict(worker_utils.allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout))
    # In older releases the attention backend gives the shape.
    specs = {group.layer_names[0]: group.kv_cache_spec for group in kv_cache_config.kv_cache_groups}
    pages = torch.empty(kv_cache_config.num_blocks, next(iter(specs.values())).page_size_bytes // 4)
    return {name: _view(pages, spec) for name, spec in specs.items()}


def _view(pages: Any, spec: Any) -> Any:
    if not isinstance(spec, MambaSpec):
        return pages.view(_Backend.get_kv_cache_shape(len(pages), spec.block_size, spec.num_kv_heads, spec.head_size))
    if hasattr(MambaBase, "bind_kv_cache"):  # the layer then splits a page into its states
        return pages.view(torch.int8).view(len(pages), 1, 1, -1)
    sizes = [math.prod(it) for it in spec.shapes]
    states = pages[:, : sum(sizes)].split(sizes, dim=1)
    return [state.unflatten(1, shape) for state, shape in zip(states, spec.shapes, strict=True)]


@functools.cache
def _packs_keys_and_values() -> bool:
    """From 0.26 a token's key and value lie side by side, and NIXL insists on that."""
    return "content_size" in inspect.getsource(connector_utils)
