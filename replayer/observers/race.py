"""Was the race offered again? A run that never met the race proves nothing about a patch.

It was if, up to the baseline's first bad step, each action and each completion on the requests that the failure
names met its request with the same status, delivered tokens and batches in flight, as many of which sample for it.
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
    """A completion of a transfer that the engine had started."""


class RacePoints(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self.met_as: dict[InputKey, RacePoint] = {}
        self.counts: Counter[tuple[str, str]] = Counter()

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        self.met_as[what, request_id, self.counts[what, request_id]] = RacePoint(progress, step)
        self.counts[what, request_id] += 1

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        key = (direction, request_id, self.counts[direction, request_id] - 1)
        if transfer is not None and key in self.met_as:
            self.met_as[key] = self.met_as[key]._replace(started=True)


def missed_race(
    baseline: Mapping[InputKey, RacePoint],
    run: Mapping[InputKey, RacePoint],
    requests: Collection[str],
    first_bad_step: int,
) -> str | None:
    """Says in words what went differently. A failure that names no request is held to all of them."""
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
