"""LMCache's server, and the two adapters through which vLLM's LMCacheMPConnector reaches it.

A lookup locks the chunks that it finds. A retrieve unlocks those that it reads, and the connector must free the rest.
"""

import logging
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

from vllm_trace.engine.connectors.outside.machine import Gpu, Machine
from vllm_trace.engine.connectors.streams import Copy
from vllm_trace.engine.standins.link import nothing
from vllm_trace.traces.scenario.connectors import LMCACHE_CHUNK_BLOCKS
from vllm_trace.traces.scenario.schema import LOADS, SAVES

_Key = tuple[str, tuple[int, ...]]
"""A cache salt, and all tokens up to the end of a chunk."""


@dataclass
class LoadStoreOp:
    token_ids: list[int]
    block_ids: list[int]
    start: int = 0
    end: int = 0
    skip_first_n_tokens: int = 0

    def __len__(self) -> int:
        return len(self.block_ids)


class Server:
    def __init__(self, block_size: int) -> None:
        self.block_size, self.chunk = block_size, block_size * LMCACHE_CHUNK_BLOCKS
        self.pages: dict[_Key, list[int]] = {}
        self.locks: defaultdict[str, set[int]] = defaultdict(set)
        """By request, the first token of each chunk that it has locked."""

    @property
    def locked(self) -> list[str]:
        return sorted(request_id for request_id, chunks in self.locks.items() if chunks)

    def keys(self, salt: str, tokens: Sequence[int], start: int, end: int) -> list[_Key]:
        return [(salt, tuple(tokens[:it])) for it in range(start + self.chunk, end + 1, self.chunk)]

    def unlock(self, request_id: str, start: int, end: int) -> None:
        self.locks[request_id] -= set(range(start, end - self.chunk + 1, self.chunk))


class _Adapter:
    shutdown = report_block_allocations = register_kv_caches = staticmethod(nothing)
    use_mla = False

    def __init__(self, server_url: str, context: Any, vllm_config: Any, *timeouts: float) -> None:
        machine = self._machine = Machine.active
        machine.store = machine.store or Server(vllm_config.cache_config.block_size)
        self._server: Server = machine.store

    def num_blocks_per_chunk(self) -> int:
        return LMCACHE_CHUNK_BLOCKS


class SchedulerAdapter(_Adapter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._hits: dict[str, int] = {}
        self._asked: Counter[str] = Counter()

    def maybe_submit_lookup_request(self, request_id: str, token_ids: Sequence[int], cache_salt: str = "") -> None:
        if request_id not in self._hits:
            server = self._server
            found = [it in server.pages for it in server.keys(cache_salt, token_ids, 0, len(token_ids))]
            hit = self._hits[request_id] = 0 if self._machine.fails_lookups else [*found, False].index(False)
            server.locks[request_id] |= set(range(0, hit * server.chunk, server.chunk))

    def check_lookup_result(self, request_id: str) -> int | None:
        """A hit takes the server until the next step, since it brings the chunks into memory."""
        self._asked[request_id] += 1
        hit = self._hits.get(request_id, 0) * self._server.chunk
        return None if hit and self._asked[request_id] == 1 else hit

    def cleanup_lookup_result(self, request_id: str) -> None:
        self._hits.pop(request_id, None)
        self._asked.pop(request_id, None)

    def free_lookup_locks(self, token_ids: Sequence[int], start: int, end: int, request_id: str, **more: Any) -> None:
        self._server.unlock(request_id, start, end)

    def end_session(self, request_id: str) -> None:
        """The connector can't free the locks of a lookup whose result it has not used, so they don't count."""
        if request_id in self._hits:
            self._server.locks.pop(request_id, None)
        self.cleanup_lookup_result(request_id)


class WorkerAdapter(_Adapter):
    """As vLLM's own copy of it does, it reports each load, and each request that has ended once its saves are over."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._saves: defaultdict[str, list[Copy]] = defaultdict(list)
        self._loads: dict[str, tuple[Copy, list[int], bool]] = {}
        self._ended: set[str] = set()
        self._invalid: set[int] = set()

    def batched_submit_store_requests(self, ids: list[str], ops: list[LoadStoreOp], event: Any, **more: Any) -> None:
        for request_id, op, keys in self._each(ids, ops, more):
            pages = [self._machine.host_pages.new() for _ in op.block_ids]
            size = LMCACHE_CHUNK_BLOCKS
            chunks = {key: pages[number * size : (number + 1) * size] for number, key in enumerate(keys)}
            pairs = list(zip(op.block_ids, pages, strict=True))
            self._saves[request_id].append(Gpu.active.copies.start_apart(pairs, SAVES, self._keeping(chunks)))

    def _keeping(self, chunks: dict[_Key, list[int]]) -> Any:
        return lambda: self._server.pages.update(chunks | self._server.pages)

    def batched_submit_retrieve_requests(self, ids: list[str], ops: list[LoadStoreOp], event: Any, **more: Any) -> None:
        server = self._server
        for request_id, op, keys in self._each(ids, ops, more):
            pages = [page for key in keys for page in server.pages.get(key, ())]
            is_whole = len(pages) == len(op.block_ids)
            pairs = list(zip(pages, op.block_ids, strict=False))[op.skip_first_n_tokens // server.block_size :]
            self._loads[request_id] = Gpu.active.copies.start_apart(pairs * is_whole, LOADS), op.block_ids, is_whole
            server.unlock(request_id, op.start, op.end)

    def _each(self, ids: list[str], ops: list[LoadStoreOp], more: dict[str, Any]) -> list[tuple[str, Any, list[_Key]]]:
        rows = zip(ids, ops, more.get("cache_salts") or [""] * len(ids), strict=True)
        return [(it, op, self._server.keys(salt, op.token_ids, op.start, op.end)) for it, op, salt in rows]

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        self._ended |= finished_req_ids
        saved = {it for it in self._ended if all(copy.is_over for copy in self._saves[it])}
        self._ended -= saved
        for request_id in saved:
            del self._saves[request_id]
        loaded = {request_id for request_id, (copy, _, _) in self._loads.items() if copy.is_over}
        for copy, blocks, is_whole in map(self._loads.pop, loaded):
            self._invalid.update(blocks if copy.has_failed or not is_whole else ())
        return saved, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        invalid, self._invalid = self._invalid, set()
        return invalid


_ADAPTERS = ("LMCacheMPSchedulerAdapter", "LMCacheMPWorkerAdapter", "ParallelStrategy")
_PACKAGE: dict[str, dict[str, Any]] = {
    **{it: {} for it in ("", ".integration", ".integration.vllm", ".v1", ".v1.multiprocess")},
    ".utils": {"init_logger": logging.getLogger},
    ".integration.vllm.utils": {"mla_enabled": lambda config: False},
    ".integration.vllm.vllm_multi_process_adapter": {"LoadStoreOp": LoadStoreOp, **dict.fromkeys(_ADAPTERS)},
    ".v1.multiprocess.custom_types": dict.fromkeys(
        ["RequestAllocationRecord", "BlockAllocationRecord"], SimpleNamespace
    ),
}


def install() -> None:
    os.environ["LMCACHE_USE_UPSTREAM_MP"] = "1"  # or the connector's class would be LMCache's own
    for name, members in _PACKAGE.items():
        module = sys.modules[f"lmcache{name}"] = ModuleType(f"lmcache{name}")
        vars(module).update(members)
