"""What the router of a prefiller and a decoder knows, and the checks of both engines need."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario import schema as s

if TYPE_CHECKING:
    from vllm_trace.engine.probe import Probe

_USUAL_LEASE, _USUAL_TIMEOUT, _USUAL_IDLE_LIMIT = 30, 480, 3600
_USUAL_THRESHOLD = 64


class Conditions:
    def __init__(self, scenario: s.Scenario, now: Callable[[], float], engines: Sequence["Probe"]) -> None:
        self.now, self.has_heartbeats = now, engines[0].connector.sends_heartbeats
        self.lease: int = connectors.setting(scenario, connectors.LEASE) or _USUAL_LEASE
        self.decoders_lease: int = connectors.setting(scenario, connectors.DECODERS_LEASE) or _USUAL_TIMEOUT
        registration = connectors.setting(scenario, "push_registration_timeout") or _USUAL_TIMEOUT
        self.longest_timeout = max(self.lease, self.decoders_lease, registration, _USUAL_TIMEOUT)
        self.idle_limit: int = connectors.setting(scenario, connectors.IDLE_LIMIT) or _USUAL_IDLE_LIMIT
        self.backs_off = bool(connectors.setting(scenario, connectors.BACKOFF))
        self.pushes = connectors.NIXL_PUSH in connectors.names(scenario)
        self._shortest_fixed_timeout = min(self.decoders_lease, registration)
        # A heartbeat is due each sixth of the lease, and reaches the worker behind the batches in flight.
        self._longest_gap = 1.1 * self.lease / 6 / max(1, *(it.limits.most_in_flight - 1 for it in engines))
        threshold = connectors.setting(scenario, connectors.THRESHOLD)
        self.fewest_to_load: int = max(_USUAL_THRESHOLD if threshold is None else threshold, 1)
        """A next turn computes fewer tokens than these again."""
        self.routed: set[str] = set()
        self.kept_for: dict[str, int] = {}
        """For each next turn, how many of its tokens the decoder keeps."""
        self.taken_over: set[str] = set()
        """The requests that the decoder has loaded and gone on with."""
        self.answers: dict[str, list[int]] = {}
        """The decoder's, by request."""
        self.calm_down()

    def calm_down(self) -> None:
        """Nothing is left of what went wrong before, so the next request must go well."""
        self._is_upset, self._is_steady, self._calm_since = False, self.has_heartbeats, self.now()
        self._last_turn = dict.fromkeys(s.ENGINES, self.now())

    def upset(self) -> None:
        self._is_upset = True

    def note_a_turn(self, engine: str) -> None:
        self._is_steady = self._steps_often()
        self._last_turn[engine] = self.now()

    def _steps_often(self) -> bool:
        """Both engines have stepped often enough for heartbeats to keep every lease alive."""
        return self._is_steady and self.now() - min(self._last_turn.values()) <= self._longest_gap

    @property
    def is_calm(self) -> bool:
        """No copy has failed, no notification was held back, no call was made, and no lease is near its end."""
        safe = self._shortest_fixed_timeout if self._steps_often() else min(self.lease, self._shortest_fixed_timeout)
        return not self._is_upset and self.now() - self._calm_since < safe / 2
