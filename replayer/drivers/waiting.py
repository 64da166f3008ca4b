"""Refuse a scenario in which the engine would wait for too many turns, as soon as that can be foreseen.

The file's numbers alone don't tell: `times=1000000000` ends when the engine is idle, and an abort ends any delay.
"""

import math

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.limits import EMPTY_TURNS

_LOOK_AHEAD_EVERY = 1000


class EmptyTurns:
    """Counts the turns of the busy loop in which no token is scheduled."""

    def __init__(self, scenario_name: str) -> None:
        self._name = scenario_name
        self.delays: dict[object, int] = {}
        """For each question that the engine has asked in this turn, how many more times it will get "not yet"."""
        self._total = self._in_a_row = 0
        self.turns_left: float = math.inf
        """How many turns the `step` line that is being played has left."""

    def count(self, *, empty: bool) -> None:
        self._total += empty
        self._in_a_row = self._in_a_row + 1 if empty else 0
        ahead = 0.0
        if self._in_a_row and self._in_a_row % _LOOK_AHEAD_EVERY == 0:
            ahead = min([self.turns_left, *(it for it in self.delays.values() if it >= 0)])
        self.delays.clear()
        expected = self._total + (ahead if ahead < math.inf else 0)
        if expected > EMPTY_TURNS:
            raise InputError(
                f"{self._name}: the engine would wait through {int(expected):,} turns with nothing to schedule, past "
                f"the limit of {EMPTY_TURNS:,}. Lower `times`, `kv_lookup_delay` or `grammar_delay`."
            )
