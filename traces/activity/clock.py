"""Put a trace's times on the wall clock, and read the times that users type."""

import datetime as dt
import re
from typing import NamedTuple

import numpy as np

from vllm_trace.traces.activity.segment import Array, Submits
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import HAS_REPLAY_TIMES, Fields

_PLAUSIBLE = (1e9, 1e11)
_SLACK_SECONDS, _DAY = 60, 86400
_PRECISIONS = {r"\d\d[.,]\d": 0.001, r":\d\d:\d\d|T\d{6}": 1, r"\d:\d\d|T\d{4}": 60, r"[T ]\d\d": 3600, "": _DAY}
"""How many seconds a time stands for, by its smallest part."""


class Clock(NamedTuple):
    started: float | None
    """The Unix time at which `time_us` was 0. None for a trace that no server recorded."""

    @classmethod
    def of(cls, header: Fields, submits: Submits) -> "Clock":
        """The frontend stamps each request with the wall clock. The quickest is taken to reach the engine at once."""
        arrival_times, submit_us, is_inherited = submits.arrival_time, submits.time_us, submits.is_inherited
        starts = arrival_times - submit_us / 1e6
        started = float(starts.max(initial=0))
        # Older saved replays are not marked. A replay is the quicker, so its requests seem to come before its start.
        is_replayed = header.get(HAS_REPLAY_TIMES) or (arrival_times[~is_inherited] < started - _SLACK_SECONDS).any()
        is_plausible = _PLAUSIBLE[0] < started <= started + submit_us.max(initial=0) / 1e6 < _PLAUSIBLE[1]
        return cls(started if is_plausible and not is_replayed else None)

    def arrivals(self, arrival_times: Array, submit_us: Array) -> Array:
        """As `time_us`. Without a wall clock, a request arrives when the scheduler gets it."""
        if self.started is None:
            return submit_us
        return np.asarray(np.clip((arrival_times - self.started) * 1e6, -1e15, submit_us).astype(int))

    def iso(self, time_us: float) -> str | None:
        """In the local zone."""
        if self.started is None or not _PLAUSIBLE[0] < (seconds := self.started + time_us / 1e6) < _PLAUSIBLE[1]:
            return None
        return dt.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")

    def span(self, text: str, first_us: int, last_us: int) -> tuple[float, float]:
        """`14:03` stands for that whole minute, on the last day on which the run has it."""
        if self.started is None:
            raise InputError("this trace has no wall-clock times, since no server recorded it. Use --step.")
        text = re.sub(r"^(\d:)", r"0\1", text.strip())
        length = next(
            it for pattern, it in _PRECISIONS.items() if re.search(pattern, re.sub(r"[+-]\d\d:\d\d$", "", text))
        )
        try:
            start = _moment(text, self.started + last_us / 1e6)
        except (ValueError, OverflowError):
            raise InputError(
                f"{text!r} is no time. Write it as 14:03, 14:03:21 or 2026-03-01T14:03:21+01:00."
            ) from None
        low, high = (start - self.started) * 1e6, (start + length - self.started) * 1e6
        if high < first_us or low > last_us:
            raise InputError(
                f"{text} is not in the trace, which goes from {self.iso(first_us)} to {self.iso(last_us)}."
            )
        return low, high


def _moment(text: str, latest: float) -> float:
    if re.match(r"\d\d-\d\d \d", text):  # as in vLLM's log, without the year
        year = dt.datetime.fromtimestamp(latest).year
        moment = dt.datetime.fromisoformat(f"{year}-{text}")
        return (moment if moment.timestamp() <= latest + _DAY else moment.replace(year=year - 1)).timestamp()
    if text[2:3] != ":":
        return dt.datetime.fromisoformat(text).timestamp()
    time = dt.time.fromisoformat(text)
    today = dt.datetime.combine(dt.datetime.fromtimestamp(latest, time.tzinfo).date(), time)
    return (today if today.timestamp() <= latest else today - dt.timedelta(days=1)).timestamp()
