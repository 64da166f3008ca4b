"""The tensors of the KV cache that a connector registers, and which block or host page an address stands for."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker import utils as worker_utils

from vllm_trace.engine.interface import StandInFailed
from vllm_trace.engine.worker.device import DEVICE


class _Backend:
    """An attention backend that keeps a block's keys and values together."""

    @staticmethod
    def get_kv_cache_shape(num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **more: Any) -> Any:
        return num_blocks, 2, block_size, num_kv_heads, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return tuple(range(5 + include_num_layers_dimension))


class _Layer(Attention):
    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        self.attn_backend = _Backend


class KvMemory:
    """The stand-in model has one layer in each KV cache group, so all groups share one tensor, with a page a block."""

    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        if any(len(group.layer_names) > 1 for group in kv_cache_config.kv_cache_groups):
            raise NotImplementedError("a real KV connector needs the hybrid KV cache manager for this model")
        self.caches = _allocate(config, kv_cache_config)
        self.layers = {name: _Layer() for name in self.caches}
        first = next(iter(self.caches.values()))
        self._start, self._page = first.data_ptr(), first.stride(0) * first.element_size()
        self._end = self._start + kv_cache_config.num_blocks * self._page
        self._host_pages: dict[int, int] = {}

    def is_on_the_device(self, address: int) -> bool:
        return bool(self._start <= address < self._end)

    def place(self, address: int, size: int) -> int:
        """Host pages are numbered from -1 down as they are met, since their addresses differ from run to run."""
        if not self.is_on_the_device(address):
            return self._host_pages.setdefault(address, -1 - len(self._host_pages))
        block, offset = divmod(address - self._start, self._page)
        if offset or size > self._page:
            raise StandInFailed(f"the connector copies {size} bytes from byte {offset} of a block of {self._page}")
        return int(block)


def _allocate(config: Any, kv_cache_config: Any) -> dict[str, Any]:
    if hasattr(worker_utils, "allocate_kv_cache"):
        layout = config.cache_config.get_resolved_kv_cache_layout()
        return dict(worker_utils.allocate_kv_cache(kv_cache_config, DEVICE, layout))
    # In older releases the attention backend gives the shape.
    specs = {group.layer_names[0]: group.kv_cache_spec for group in kv_cache_config.kv_cache_groups}
    pages = torch.empty(kv_cache_config.num_blocks, next(iter(specs.values())).page_size_bytes // 4)
    return {
        name: [pages[:, :1]] if isinstance(spec, MambaSpec) else pages.view(len(pages), 2, spec.block_size, 1, -1)
        for name, spec in specs.items()
    }
