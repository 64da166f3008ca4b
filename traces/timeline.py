"""A trace as a timeline for Perfetto, in Chrome's JSON format: a track for the steps, and one for each request."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, Lives, Prefills

_ENGINE, _REQUESTS = 1, 2
"""Perfetto groups tracks by process."""
Mark = tuple[int, str | None, str, str]
"""A finding: its step, request, kind and words."""


@dataclass
class _Track:
    number: int
    phase: str | None = None
    since: int = 0
    details: dict[str, Any] = field(default_factory=dict)


class _Timeline:
    def __init__(self, marks: Sequence[Mark], started: float | None) -> None:
        self._started = started
        self._lives, self._tracks, self._steps = Lives(), dict[str, _Track](), _Track(0)
        self._marks = sorted(marks, key=lambda it: -it[0])
        self._made = self._now = self._step = 0
        self._prefills = Prefills()
        self.out: list[dict[str, Any]] = [
            *(_named("process", pid, 0, name) for pid, name in ((_ENGINE, "Engine"), (_REQUESTS, "Requests"))),
            _named("thread", _ENGINE, 1, "Steps"),
        ]

    def add(self, stamped: ev.Stamped) -> None:
        # Time never stands still, so that the order of events shows however quickly they came.
        self._now, self._step, event = max(stamped.time_us, self._now + 1), stamped.step, stamped.event
        match event:
            case ev.Submit():
                self._submit(event)
            case ev.Abort():
                for request_id in filter(self._lives.open.__contains__, event.req_ids):
                    self._lives.end(request_id, "abort")
                    self._finish(request_id, "abort")
            case ev.Call() if event.name in calls.SCHEDULING_CALLS:
                self._instant(None, event.name, args=event.fields.get("args"))
            case ev.Schedule():
                self._schedule(event)
            case ev.ModelOutput():
                self._model_output(event)
            case ev.Output():
                for it in self._lives.output(event):
                    self._delivered(it.life, it.finish_reason)
            case ev.Answer() if event.name == ev.LOOKUP and (event.fields.get("value") or [0, 0])[1]:
                self._enter(event.request_id, "loading KV")
            case ev.Answer() if event.name == ev.REQUEST_FINISHED and (event.fields.get("value") or [0])[0]:
                self._instant(event.request_id, "KV save starts")
            case ev.Crash():
                self._instant(event.request_id, f"CRASH: {event.name}", message=event.message)
            case ev.Gap():
                self._instant(None, "gap", why=event.message)
                self.end()
            case ev.Resume():
                self._lives.resume()

    def _submit(self, event: ev.Submit) -> None:
        what, life = self._lives.submit(event)
        self._prefills.submit(event, what, life)
        if what == "submit":
            self._made += 1
            self._tracks[event.request_id] = _Track(self._made)
            name = f"{event.request_id} (use {life.key[1] + 1})" if life.key[1] else event.request_id
            self.out.append(_named("thread", _REQUESTS, 1 + self._made, name))
            self._arrive(self._tracks[event.request_id], event.fields.get("arrival_time"))
        self._instant(event.request_id, what, prompt_tokens=len(event.prompt_token_ids or ()))
        if life.ended:
            self._finish(event.request_id, life.finish_reason)
        elif self._tracks[event.request_id].phase in (None, "waiting for input"):
            self._enter(event.request_id, "waiting")

    def _arrive(self, track: _Track, arrival_time: Any) -> None:
        """The scheduler gets a request only between two steps."""
        if self._started is not None and isinstance(arrival_time, float):
            track.phase, track.details = "on its way to the scheduler", {"first_step": self._step}
            track.since = min(max(int((arrival_time - self._started) * 1e6), 0), self._now)
            if track.since == self._now:
                track.phase = None  # Perfetto would nest a slice of no length inside the next
            self._change(track, None)

    def _schedule(self, event: ev.Schedule) -> None:
        self._add_findings_through(self._step - 1)
        tokens, was_idle = sum(event.num_scheduled_tokens), self._steps.phase == "empty steps"
        self._change(self._steps, None if event.req_ids else "empty steps")
        if event.req_ids:
            self._change(self._steps, f"step {self._step}")
            self._steps.details.update(requests=len(event.req_ids), tokens=tokens)
        if event.req_ids or not was_idle:
            self._count(tokens)
        for request_id in event.preempted_req_ids:
            self._enter(request_id, "preempted")
        prefilling = self._prefills.in_batch(event)
        for request_id, count in zip(event.req_ids, event.num_scheduled_tokens, strict=False):
            track = self._enter(request_id, "prefill" if request_id in prefilling else "decode")
            if track is not None:
                track.details.update(last_step=self._step, tokens=track.details.get("tokens", 0) + count)

    def _count(self, tokens: int) -> None:
        """Perfetto draws a counter at its value until the next."""
        self.out.append({"ph": "C", "pid": _ENGINE, "name": "Scheduled", "ts": self._now, "args": {"tokens": tokens}})

    def _model_output(self, event: ev.ModelOutput) -> None:
        for request_id in event.finished_recving:
            self._instant(request_id, "KV loaded")
            if request_id in self._tracks and self._tracks[request_id].phase == "loading KV":
                self._enter(request_id, "waiting")
        for request_id in event.finished_sending:
            self._instant(request_id, "KV saved")

    def _delivered(self, life: Life, reason: str | None) -> None:
        if life.ended:
            self._finish(life.request_id, life.finish_reason)
            life.forget_tokens()
        elif reason is not None:
            self._enter(life.request_id, "waiting for input" if life.idle else "waiting")

    def _finish(self, request_id: str, reason: str | None) -> None:
        if (track := self._tracks[request_id]).phase is not None:
            self._instant(request_id, f"finished: {reason}")
            self._change(track, None)

    def _enter(self, request_id: str | None, phase: str) -> _Track | None:
        if request_id is None or request_id not in self._lives.open:
            return None
        self._change(track := self._tracks[request_id], phase)
        return track

    def _change(self, track: _Track, phase: str | None) -> None:
        """Steps in one phase make one slice."""
        if phase == track.phase:
            return
        if track.phase is not None:
            span = {"ts": track.since, "dur": self._now - track.since, "args": track.details}
            self.out.append({"ph": "X", "name": track.phase, **_place(track), **span})
        track.phase, track.since, track.details = phase, self._now, {"first_step": self._step}

    def _instant(self, request_id: str | None, name: str, **details: Any) -> None:
        place = _place(self._tracks.get(request_id or "", self._steps))
        args = {"step": self._step, **details}
        self.out.append({"ph": "i", "s": "t", "name": name, **place, "ts": self._now, "args": args})

    def _add_findings_through(self, last_step: int) -> None:
        while self._marks and self._marks[-1][0] <= last_step:
            step, request_id, kind, words = self._marks.pop()
            self._instant(request_id, f"BROKEN: {kind}", step=step, rule=words)

    def end(self) -> None:
        self._now += 1
        self._add_findings_through(self._step + 1)
        self._count(0)
        for track in (self._steps, *self._tracks.values()):
            self._change(track, None)


def _place(track: _Track) -> dict[str, int]:
    return {"pid": _REQUESTS if track.number else _ENGINE, "tid": 1 + track.number}


def _named(what: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def write_timeline(file: IO[str], events: Iterable[ev.Stamped], marks: Sequence[Mark], started: float | None) -> None:
    """Write the timeline of these events, with the findings in `marks`. It holds no tokens.

    `started` is the Unix time at which their `time_us` was 0.
    """
    timeline, separator = _Timeline(marks, started), '{"traceEvents": [\n'
    for stamped in itertools.chain(events, [None]):
        if stamped is None:
            timeline.end()
        else:
            timeline.add(stamped)
        for entry in timeline.out:
            # Perfetto shows a \u escape in a name as it is written, and may hang on one of an emoji.
            text = json.dumps(entry, separators=(",", ":"), ensure_ascii=False)
            file.write(separator + text.encode(errors="replace").decode())
            separator = ",\n"
        timeline.out.clear()
    file.write("\n]}\n")
