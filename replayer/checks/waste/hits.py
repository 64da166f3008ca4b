"""The longest prefix that every KV cache group can serve, given which of its blocks each has cached."""

import math
from collections.abc import Sequence

from vllm_trace.replayer.state.run_state import RunState

Lengths = list[set[int]]
"""For each group, the lengths of the prefixes whose last block is cached."""

_MOST_BLOCKS = 256
"""Reading the cache takes a walk over the pool."""


class Hits:
    @staticmethod
    def can_tell(state: RunState) -> bool:
        probe, limits = state.probe, state.limits
        is_known = all(it.positional or number in probe.state_groups for number, it in enumerate(limits.groups))
        is_known &= not probe.hides_states
        drops_a_block = limits.num_speculative_tokens and probe.prefix_cache.lookahead is None
        return is_known and not drops_a_block and limits.num_blocks <= _MOST_BLOCKS and probe.prefix_cache.is_readable

    def __init__(self, state: RunState) -> None:
        self._groups = state.limits.groups
        self.block = math.lcm(*(it.block_size for it in self._groups))
        self.unit: int = (state.probe.state_groups and state.probe.setting("prefix_match_unit")) or self.block
        """A hit's length is a multiple of this."""

    def longest(self, cached: Lengths, most: int) -> int:
        return self._longest(cached, most, range(len(self._groups)))

    def shared(self, cached: Lengths, most: int) -> int:
        """The longest hit in whole blocks that full attention could serve, whatever the other groups have."""
        groups = [n for n, it in enumerate(self._groups) if it.is_full_attention]
        return self._longest(cached, most, groups) // self.block * self.block

    def _longest(self, cached: Lengths, most: int, groups: Sequence[int]) -> int:
        lengths = range(most // self.unit * self.unit, 0, -self.unit)
        return next((it for it in lengths if all(self._serves(n, cached[n], it, most) for n in groups)), 0)

    def needed(self, number: int, length: int) -> set[int]:
        """What a group must have cached for a hit of this length."""
        group = self._groups[number]
        size = group.block_size
        first = max(length - group.window + 1, 0) // size if group.window else 0
        return {length, *range((first + 1) * size, length, size)} if group.positional else {length}

    def _serves(self, number: int, cached: set[int], length: int, most: int) -> bool:
        group = self._groups[number]
        block_end = -(-length // group.block_size) * group.block_size
        has_the_tail = length in cached or (group.positional and block_end <= most and block_end in cached)
        return has_the_tail and cached.issuperset(self.needed(number, length) - {length})
