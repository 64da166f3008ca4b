"""Check that a patched run went through the same race as the baseline. If it did not, it proves nothing.

Say the bug needs an abort to arrive while a batch is in flight. A patch that only shifts the timing, so that the abort
now finds no batch in flight, has fixed nothing. So for the requests that the baseline's failure names, each action and
each transfer report up to the first bad step must find the same `RequestProgress` in both runs.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.replayer.state.transfers import Direction, Transfer

InputKey = tuple[str, str, int]
"""What happened, to which id, and how often that had happened to the id before."""

_WORDS = {"load": "completion of the KV load", "save": "completion of the KV save"}


class RacePoint(NamedTuple):
    progress: RequestProgress | None
    step: int
    started: bool = False
    """It reports a transfer, and the engine had started that transfer."""


class RacePoints(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self.points: dict[InputKey, RacePoint] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        self.points[what, request_id, self._counts[what, request_id]] = RacePoint(progress, step)
        self._counts[what, request_id] += 1

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        key = (direction, request_id, self._counts[direction, request_id] - 1)
        if transfer is not None and key in self.points:
            self.points[key] = self.points[key]._replace(started=True)


def missed_race(
    baseline: Mapping[InputKey, RacePoint],
    run: Mapping[InputKey, RacePoint],
    requests: Collection[str],
    first_bad_step: int,
) -> str | None:
    """What went differently, in words. If the failure names no requests, all of them are compared."""
    for key, point in baseline.items():
        what, request_id, _ = key
        if point.step > first_bad_step or (requests and request_id not in requests):
            continue
        subject = f"the {_WORDS.get(what, what)} of {request_id!r}"
        if key not in run:
            return f"{subject} never reached the engine"
        if run[key].progress != point.progress:
            return f"{subject} met it as ({run[key].progress}), not as ({point.progress})"
    return None
