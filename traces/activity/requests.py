"""Say of a request what it was asked and answered, where its time went, and why it ended."""

import functools
import heapq
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.delays import GRAMMAR, TRANSFER, Delay, Delays
from vllm_trace.traces.activity.load import Load
from vllm_trace.traces.activity.run import Run
from vllm_trace.traces.activity.tokenizer import Tokenizer
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.seek import Steps, by_step
from vllm_trace.traces.requests import max_tokens_of, sampling_fields, stop_strings_of, stop_tokens_of
from vllm_trace.traces.summary import History, RequestHistory

STOP_STRING, DISCONNECT, EITHER = "a stop string", "a disconnect", "a stop string or a disconnect"
_LATE_STEPS = 4
"""A request's history goes on for as long as batches with it may land."""


@dataclass
class Seconds:
    """From its arrival at the server. None stands for what has not happened, or did before the trace's checkpoint."""

    total: float
    queued: float | None
    to_first_token: float | None
    preempted: float
    between_tokens: float | None
    """The mean."""
    longest_between_tokens: float | None
    transfer: float
    grammar: float


@dataclass
class Request(RequestHistory):
    prompt_text: str | None = None
    output_text: str | None = None
    client_text: str | None = None
    """What the frontend made of it, if that was recorded: without a stop string, or as far as its client stayed."""
    arrived: str | None = None
    seconds: Seconds | None = None
    held_back_by: list[Delay] = field(default_factory=list)
    ended_by: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    use: int = 0
    """How often its id had been used before."""


def describe(run: Run, numbers: Sequence[int], tokenizer: Tokenizer | None) -> list[Request]:
    """Only the steps in which these requests lived are read again."""
    load = functools.cache(lambda: run.load_beside(numbers))
    steps, followers = Steps(run.trace), {number: _Follower(run, number, load) for number in numbers}
    for group in _overlapping(list(followers.values())):
        low, high = group[0].first, max(it.last for it in group)
        openings = (it for it in run.openings if low <= it.step <= high)
        events, times = itertools.tee(heapq.merge(openings, steps.between(low, high), key=lambda it: it.time_us))
        for (made, step, event), (_, time_us, _) in zip(by_step(events), times, strict=True):
            for follower in (it for it in group if it.first <= made <= it.last):
                follower.on_event(made, step, time_us, event)
    return [request for number in numbers if (request := followers[number].request(tokenizer)) is not None]


def _overlapping(followers: list["_Follower"]) -> Iterator[list["_Follower"]]:
    group, last = list[_Follower](), -1
    for follower in sorted(followers, key=lambda it: it.first):
        if group and follower.first > last:
            yield group
            group = []
        group.append(follower)
        last = max(last, follower.last)
    yield from filter(None, [group])


class _Follower:
    def __init__(self, run: Run, number: int, load: Callable[[], Load]) -> None:
        requests = run.requests
        self._run, self._number, self._id = run, number, requests.ids[number]
        self.first, self.last = int(requests.submit_step[number]), int(requests.end_step[number]) + _LATE_STEPS
        self._submit_us, self._end_us = requests.submit_us[number], min(int(requests.end_us[number]), run.last_us)
        self._history, self._delays = History(self._id), Delays(run, number, load)
        self._times: dict[str, list[int]] = {"scheduled": [], "preempted": [], "delivered": []}

    def on_event(self, made: int, step: int, time_us: int, event: ev.Event) -> None:
        history = self._history
        if history.found or (time_us >= self._submit_us and isinstance(event, ev.Submit)):
            for entry in history.add(step, event) if len(history.found) < 2 else ():
                if len(history.found) == 1 and entry.get("token_ids") != []:
                    self._times.get(entry["event"], []).append(time_us)
            if history.found and time_us <= self._end_us:
                self._delays.on_event(made, time_us, event)

    def request(self, tokenizer: Tokenizer | None) -> Request | None:
        if not self._history.found:
            return None
        life, history = next(iter(self._history.found.items()))
        request, run = Request(**vars(history)), self._run
        if tokenizer is not None:
            request.prompt_text, request.output_text = tokenizer.text(life.prompt), tokenizer.text(life.output)
        request.held_back_by = self._delays.ended(self._end_us)
        request.arrived, request.seconds = (
            run.clock.iso(run.requests.arrival_us[self._number]),
            self._seconds(request, life.submit),
        )
        request.ended_by, request.sampling = _ended_by(request, life.submit, run.trace), _sampling(life.submit)
        request.use = run.requests.uses[self._number]
        add_the_clients_side(request, tokenizer)
        return request

    def _seconds(self, request: Request, submit: ev.Submit) -> Seconds:
        arrival, delivered = int(self._run.requests.arrival_us[self._number]), self._times["delivered"]
        scheduled, delays = (
            [*self._times["scheduled"], self._end_us],
            {it.reason: it.seconds for it in request.held_back_by},
        )
        away = sum(next((then for then in scheduled if then > it), it) - it for it in self._times["preempted"])
        gaps = [(later - it) / 1e6 for it, later in itertools.pairwise(delivered)]
        earlier = submit.fields.get(ev.INHERITED)
        tokens = len(request.output_token_ids) - (earlier or 0)
        return Seconds(
            total=(self._end_us - arrival) / 1e6,
            queued=(scheduled[0] - arrival) / 1e6 if earlier is None else None,
            to_first_token=(delivered[0] - arrival) / 1e6 if delivered and not earlier else None,
            preempted=away / 1e6,
            between_tokens=round(sum(gaps) / max(tokens - 1, 1), 6) if gaps else None,
            longest_between_tokens=max(gaps, default=None),
            transfer=delays.get(TRANSFER, 0.0),
            grammar=delays.get(GRAMMAR, 0.0),
        )


def add_the_clients_side(request: Request, tokenizer: Tokenizer | None) -> None:
    """From the frontend's note in its history, which has the length and a checksum of the text."""
    note = next((it for it in request.history if it["event"] == ev.CLIENT_ENDED), None)
    if note is None or not {"how", "tokens", "characters"} <= note.keys():
        return
    says_a_stop = any(str(it) in (request.output_text or "") for it in request.sampling.get("stop", ()))
    if note["how"] != ev.FINISHED:
        request.ended_by = DISCONNECT if note["how"] == ev.DISCONNECTED else "the server's abort"
    elif says_a_stop or any(it["event"] == "abort" for it in request.history):
        request.ended_by = STOP_STRING
    if tokenizer is None:
        return
    for skips in (True, False):
        text = tokenizer.piece(request.output_token_ids[: note["tokens"]], skips_special=skips)[: note["characters"]]
        if zlib.crc32(text.encode(errors="replace")) == note.get("crc32"):
            request.client_text = text


def _ended_by(request: Request, submit: ev.Submit, trace: Trace) -> str | None:
    reason, tokens = request.finish_reason, request.output_token_ids
    if any(it["event"] == "abort" for it in request.history):
        return EITHER if trace.header.get("redacted") else cause_of_an_abort(submit, len(tokens), request.output_text)
    if reason == "length":
        return "max_tokens" if len(tokens) >= (max_tokens_of(submit) or 0) else "max_model_len"
    if reason == "stop" and tokens:
        if tokens[-1] not in stop_tokens_of(submit):
            return "its grammar" if sampling_fields(submit).get("structured_outputs") else "a stop token"
        return "the end-of-text token" if tokens[-1] == sampling_fields(submit).get("_eos_token_id") else "a stop token"
    return {"abort": "the engine's own abort", "error": "an error", "stop": "its last output"}.get(reason or "", reason)


def cause_of_an_abort(submit: ev.Submit, tokens: int, text: str | None) -> str:
    """The frontend looks for stop strings, and aborts a request that has said one. The engine is not told why."""
    if not (stops := stop_strings_of(submit)) or not tokens:
        return DISCONNECT
    return EITHER if text is None else STOP_STRING if any(it in text for it in stops) else DISCONNECT


def _sampling(submit: ev.Submit) -> dict[str, Any]:
    """Its SamplingParams, but for those at their default and vLLM's own notes."""
    own = {name: _plain(it) for name, it in sampling_fields(submit).items() if not name.startswith(("_", "skip_"))}
    return {name: it for name, it in own.items() if it is not False and it not in (None, [], {})}


def _plain(value: Any) -> Any:
    if not isinstance(value, dict) or "$" not in value:
        return value
    fields = value.get("fields")
    if isinstance(fields, dict):
        return {name: _plain(it) for name, it in fields.items() if it and not name.startswith("_")}
    return next((value[key] for key in ("name", "items", "value") if key in value), None)
