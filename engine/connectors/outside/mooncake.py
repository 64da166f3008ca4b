"""Mooncake's distributed store, as far as vLLM uses it. A put or a get blocks its thread until it lands or fails."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

from vllm_trace.engine.connectors.outside.machine import Gpu
from vllm_trace.engine.interface import Replayed
from vllm_trace.traces.scenario.schema import LOADS, SAVES

_NOT_FOUND, _TRANSFER_FAILED = -704, -800
_Buffers = Sequence[Sequence[int]]


class StoreError(Replayed, RuntimeError):
    """The store's master does not answer."""


class Store:
    def __init__(self) -> None:
        self._gpu, self._machine, self._pages = Gpu.active, Gpu.active.machine, Gpu.active.machine.objects

    def setup(self, *args: Any, **options: Any) -> int:
        return 0

    register_buffer = unregister_buffer = close = setup

    def remove_all(self, force: bool = False) -> int:
        self._pages.clear()
        return 0

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        if self._machine.fails_lookups:
            raise StoreError
        return [int(key in self._pages) for key in keys]

    def batch_put_from_multi_buffers(
        self, keys: Sequence[str], addresses: _Buffers, sizes: _Buffers, config: Any = None
    ) -> list[int]:
        """A key can be found once its put has landed. The first put of a key wins."""
        blocks = self._blocks(addresses, sizes)
        pages = [[self._machine.host_pages.new() for _ in it] for it in blocks]
        pairs = [pair for it in zip(blocks, pages, strict=True) for pair in zip(*it, strict=True)]
        if not self._gpu.copy_and_wait(pairs, SAVES):
            return [_TRANSFER_FAILED] * len(keys)
        self._pages.update(dict(zip(keys, pages, strict=True)) | self._pages)
        return [0] * len(keys)

    def batch_get_into_multi_buffers(self, keys: Sequence[str], addresses: _Buffers, sizes: _Buffers) -> list[int]:
        pages, blocks = [self._pages.get(key, []) for key in keys], self._blocks(addresses, sizes)
        pairs = [pair for it in zip(pages, blocks, strict=True) for pair in zip(*it, strict=False)]
        if not self._gpu.copy_and_wait(pairs, LOADS):
            return [_TRANSFER_FAILED] * len(keys)
        return [sum(size) if found else _NOT_FOUND for found, size in zip(pages, sizes, strict=True)]

    def _blocks(self, addresses: _Buffers, sizes: _Buffers) -> list[list[int]]:
        """Of each key."""
        blocks_in = self._gpu.memory.blocks_in
        buffers = (zip(*it, strict=True) for it in zip(addresses, sizes, strict=True))
        return [list(dict.fromkeys(block for it in ranges for block in blocks_in(*it))) for ranges in buffers]


def install() -> None:
    for name in ("mooncake", "mooncake.store"):
        sys.modules[name] = ModuleType(name)
    vars(sys.modules["mooncake.store"]).update(MooncakeDistributedStore=Store, ReplicateConfig=SimpleNamespace)
    os.environ["MOONCAKE_CONFIG_PATH"] = f"/dev/fd/{_config_file().fileno()}"
    os.lseek(_config_file().fileno(), 0, os.SEEK_SET)
    # The lookup server deletes whatever lies at its socket's path, which a live server on this machine may use.
    os.environ["VLLM_RPC_BASE_PATH"] = os.devnull


@cache
def _config_file() -> Any:
    file = tempfile.TemporaryFile("w+")  # noqa: SIM115
    json.dump({"protocol": "tcp"}, file)
    file.flush()
    return file
