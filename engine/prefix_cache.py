"""Read which prefixes of a request vLLM's block pool has cached, from the hashes on its blocks."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core import kv_cache_utils

Hashes = Sequence[bytes]
"""A request's block hashes. vLLM appends to the list as the request grows."""
Entries = set[tuple[bytes, int]]
"""The hash and the id of each cached block."""


class PrefixCache:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        self._managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self.lookahead: int | None = getattr(scheduler, "num_hash_lookahead_tokens", None)
        """How many tokens after a block its hash covers. None in releases that drop a hit's last block instead."""
        self.keeps_last_state = any(getattr(it, "keep_decode_resume_state", False) for it in self._managers)
        """Whether the Mamba state at an answer's last block boundary is kept though states are not cached densely."""

    @property
    def is_readable(self) -> bool:
        """Older releases make the hash of a large block from those of several small ones."""
        sizes = {getattr(self._pool, "hash_block_size", None), *(it.block_size for it in self._managers)}
        takes_the_last = len(sizes) == 1 or (None not in sizes and hasattr(kv_cache_utils, "resolve_block_hashes"))
        return takes_the_last and hasattr(kv_cache_utils, "make_block_hash_with_group_id")

    def about_to_be_looked_up(self) -> dict[str, Hashes]:
        """The requests that have nothing computed, and so will start from a prefix hit."""
        requests = self._scheduler.requests.items()
        return {request_id: it.block_hashes for request_id, it in requests if not it.num_computed_tokens}

    def marks_shared_prefixes(self, request_id: str) -> bool:
        """Whether a request that finds a prefix in only some groups caches it for the others."""
        return hasattr(self._scheduler.requests.get(request_id), "shared_prefix_boundary")

    def entries(self) -> Entries:
        return {(block.block_hash, block.block_id) for block in self._pool.blocks if block.block_hash is not None}

    def stale(self, entries: Entries) -> list[int]:
        """Of entries that the pool once had, the blocks that a lookup still finds though they have lost the hash."""
        index, further = self._pool.cached_block_hash_to_block, getattr(self._pool, "cached_block_hashes_by_block", {})
        found = ((key, index.get_one_block(key)) for key, _ in entries)
        return sorted(
            block.block_id
            for key, block in found
            if block is not None and key != block.block_hash and key not in further.get(block.block_id, ())
        )

    def key(self, hashes: Hashes, group: int, length: int) -> bytes:
        """Under which a group caches the block that ends a prefix of this length."""
        last = hashes[length // self._pool.hash_block_size - 1]
        return bytes(kv_cache_utils.make_block_hash_with_group_id(last, group))

    def cached_lengths(self, hashes: Hashes, entries: Entries) -> list[set[int]]:
        """For each KV cache group, the lengths of the prefixes whose last block is among the entries."""
        cached, unit = {it for it, _ in entries}, self._pool.hash_block_size
        key = kv_cache_utils.make_block_hash_with_group_id
        return [
            {number * unit for number, it in enumerate(hashes, 1) if key(it, group) in cached}
            for group in range(len(self._managers))
        ]
