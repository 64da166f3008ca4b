"""Refuse a scenario that would have the engine spin for ever, as soon as that shows and not when the limit is reached.

The numbers alone don't tell: `times=1000000000` ends when the engine is idle, and an abort ends any delay.
"""

import math
from collections.abc import Callable

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.limits import EMPTY_TURNS

_LOOK_AHEAD_EVERY = 1000


class EmptyTurns:
    """Counts the turns of the busy loop in which no token is scheduled."""

    def __init__(self, scenario_name: str, shortest_delay: Callable[[], float]) -> None:
        """`shortest_delay` gives the turns until a lookup or a grammar is ready, or infinity if none is pending."""
        self._name, self._shortest_delay = scenario_name, shortest_delay
        self._total = self._in_a_row = 0
        self.turns_left: float = math.inf
        """Of the `step` line that is being played."""

    def count(self, *, empty: bool) -> None:
        self._total += empty
        self._in_a_row = self._in_a_row + 1 if empty else 0
        ahead = 0.0
        if self._in_a_row and self._in_a_row % _LOOK_AHEAD_EVERY == 0:
            ahead = min(self.turns_left, self._shortest_delay())
        expected = self._total + (ahead if ahead < math.inf else 0)
        if expected > EMPTY_TURNS:
            raise InputError(
                f"{self._name}: the engine would wait through {int(expected):,} turns with nothing to schedule, past "
                f"the limit of {EMPTY_TURNS:,}. Lower `times`, `kv_lookup_delay` or `grammar_delay`."
            )
