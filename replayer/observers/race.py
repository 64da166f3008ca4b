"""Was the race offered again? A run that never met the race proves nothing about a patch.

It was if, up to the baseline's first bad step, each action and each completion on the requests that the failure
names met its request with the same status, delivered tokens and batches in flight, as many of which sample for it.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from vllm_trace.replayer.state.run_state import Books, Observer, Situation
from vllm_trace.replayer.state.transfers import Direction, Transfer

Occasion = tuple[str, str, int]
"""What happened, to which id, and how often that had happened to the id before."""

_WORDS = {"load": "completion of the KV load", "save": "completion of the KV save"}


class Meeting(NamedTuple):
    situation: Situation | None
    step: int
    started: bool = False
    """A completion of a transfer that the engine had started."""


class Meetings(Observer):
    def __init__(self, books: Books) -> None:
        super().__init__(books)
        self.met_as: dict[Occasion, Meeting] = {}
        self.counts: Counter[tuple[str, str]] = Counter()

    def met(self, what: str, request_id: str, situation: Situation | None, step: int) -> None:
        self.met_as[what, request_id, self.counts[what, request_id]] = Meeting(situation, step)
        self.counts[what, request_id] += 1

    def transfer_reported(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        occasion = (direction, request_id, self.counts[direction, request_id] - 1)
        if transfer is not None and occasion in self.met_as:
            self.met_as[occasion] = self.met_as[occasion]._replace(started=True)


def missed_meeting(
    baseline: Mapping[Occasion, Meeting],
    run: Mapping[Occasion, Meeting],
    requests: Collection[str],
    first_bad_step: int,
) -> str | None:
    """Says in words what went differently. A failure that names no request is held to all of them."""
    for occasion, meeting in baseline.items():
        what, request_id, _ = occasion
        if meeting.step > first_bad_step or (requests and request_id not in requests):
            continue
        subject = f"the {_WORDS.get(what, what)} of {request_id!r}"
        if occasion not in run:
            return f"{subject} never reached the engine"
        if run[occasion].situation != meeting.situation:
            return f"{subject} met it as ({run[occasion].situation}), not as ({meeting.situation})"
    return None
