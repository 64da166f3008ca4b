"""Summarise a trace, one of its steps or one of its requests, for `trace show`. None of this needs an engine."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.client_ids import external_id_of, names_of, response_id
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.seek import Steps, by_step
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import Life, Lives, max_tokens_of

Ending = Literal["clean", "crashed", "killed", "recording"]
_MOST_COMPARED = 2000
"""Of so many requests, the ids are compared with one that is not found."""


@dataclass
class Summary:
    format: int
    vllm: str
    model: str | None
    stream: str
    streams: list[str]
    first_step: int = 1
    steps: int = 0
    requests: list[str] = field(default_factory=list)
    generated_tokens: int = 0
    aborts: int = 0
    preemptions: int = 0
    seconds: float = 0.0
    ended: Ending = "killed"
    failure: Raised | None = None
    gap: str | None = None
    truncated: str | None = None
    last_step: int = 0
    checkpoints: list[int] = field(default_factory=list)
    """The first step after each checkpoint."""
    findings: list[dict[str, Any]] = field(default_factory=list)
    """The checks that broke while the server ran."""
    data_parallel_rank: int | None = None
    redacted: bool = False


@dataclass
class RequestHistory:
    id: str
    client_id: str | None
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    finish_reason: str | None
    history: list[dict[str, Any]]
    earlier: list["RequestHistory"] = field(default_factory=list)
    """Requests that bore this id before."""
    siblings: list[str] = field(default_factory=list)
    """The engine's ids of the other requests that the client's id stands for."""


@dataclass
class StepEvents:
    step: int
    events: list[dict[str, Any]]
    time: str | None = None
    """When it was scheduled, on the wall clock."""


def summarize(trace: Trace) -> Summary:
    """Counts for the whole trace, and how it ended."""
    model = dig(trace.header, "config", "fields", "model_config", "fields", "model")
    summary = Summary(trace.format, trace.vllm, model, trace.stream, trace.streams)
    summary.checkpoints = [it.steps_before + 1 for it in trace.origins() if it.is_checkpoint]
    summary.findings = [{"step": it.step, "rule": it.rule, "request": it.request} for it in trace.live_findings()]
    summary.redacted = bool(trace.header.get("redacted"))
    summary.data_parallel_rank = trace.header.get("data_parallel_rank")
    recording = trace.is_recording or trace.is_snapshot
    lives, ids, began = Lives(), dict[str, None](), 0
    for step, time_us, event in trace.events():
        if isinstance(event, ev.Start):
            summary.first_step, began = step + 1, time_us
        summary.last_step, summary.seconds = step, (time_us - began) / 1e6
        match event:
            case ev.Resume():
                lives.resume()
                summary.ended = "killed"  # fault tolerance has outlived any crash before this
            case ev.Submit():
                ids[event.request_id] = None
                lives.submit(event)[1].forget_tokens()
            case ev.Note(ev.REJECTED, str(request_id)):
                ids[request_id] = None
            case ev.Abort():
                summary.aborts += sum(lives.end(request_id, "abort") is not None for request_id in event.req_ids)
            case ev.Schedule():
                summary.steps += 1
                summary.preemptions += len(event.preempted_req_ids)
            case ev.Output():
                summary.generated_tokens += sum(map(len, event.token_ids))
                for delivery in lives.output(event):
                    delivery.life.output.clear()
            case ev.Crash() if summary.ended != "crashed":
                summary.ended, summary.failure = "crashed", Raised.of(event)
            case ev.End() if summary.ended != "crashed":
                summary.ended = "clean"
            case ev.Gap():
                summary.gap = summary.gap or event.message
    if recording and summary.ended == "killed":
        summary.ended = "recording"
    summary.requests, summary.truncated = list(ids), trace.truncation
    return summary


def dig(data: Any, *keys: str) -> Any:
    """What lies under these keys in nested tables, or None."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def find_step(trace: Trace, step: int) -> StepEvents:
    """A step's SchedulerOutput, the actions and answers that led to it, and all up to the next action or turn."""
    found: list[dict[str, Any]] = []
    steps = Steps(trace)
    for event in steps.at(step):
        chore = isinstance(event, ev.Call) and event.name == calls.POST_STEP
        if not chore and not isinstance(event, ev.Start | ev.Turn | ev.End):
            found.append({"kind": ev.KIND_OF[type(event)], **event._asdict()})
    if not found or step < steps.first:
        summary = summarize(trace)
        held = f"steps {summary.first_step} to {summary.last_step}" + (" with a gap" if summary.gap else "")
        raise InputError(summary.truncated or f"{trace.path} has {held}, and no step {step}.")
    return StepEvents(step, found)


def find_request(trace: Trace, request_id: str) -> RequestHistory:
    """The last request with this id: the engine's own, or one that the API client saw or sent."""
    external_ids = _external_ids(trace)
    *siblings, own = engine_ids(trace, external_ids, request_id)
    return history_of(trace.events(), own, external_ids[own], request_id, siblings)


def history_of(
    events: Iterable[ev.Stamped], own: str, external_id: str | None, asked_for: str, siblings: list[str]
) -> RequestHistory:
    """Of the last request with the engine's id `own`, which the user has `asked_for` by that id or by a client's."""
    history = History(own)
    for _, step, event in by_step(events):
        history.add(step, event)
    if not history.found:
        raise InputError(f"the steps of request {own!r} have been dropped from the trace, or are damaged.")
    for life, it in history.found.items():
        external = life.submit.fields.get("external_req_id") or external_id
        it.client_id = external and response_id(external, asked_for)
    *earlier, latest = history.found.values()
    latest.earlier = earlier
    latest.siblings = siblings
    return latest


class History:
    """Follows the requests that bear one of the engine's ids."""

    def __init__(self, request_id: str) -> None:
        self._id, self._lives = request_id, Lives()
        self.found: dict[Life, RequestHistory] = {}

    def add(self, step: int, event: ev.Event) -> list[dict[str, Any]]:
        """Returns the entries that it has added to the history of the latest."""
        entries = list(_entries(event, self._id, self._lives))
        if entries:
            life = self._lives.latest[self._id]
            if life not in self.found:
                external = life.submit.fields.get("external_req_id")
                client_id = external and response_id(external)
                self.found[life] = RequestHistory(self._id, client_id, life.prompt, life.output, None, [])
                if earlier_output := life.submit.fields.get(ev.INHERITED):
                    life.output += life.prompt[-earlier_output:]
                    del life.prompt[-earlier_output:]
            self.found[life].history += ({"step": step, **it} for it in entries)
            self.found[life].finish_reason = life.finish_reason
        return entries


def _entries(event: ev.Event, own: str, lives: Lives) -> Iterator[dict[str, Any]]:
    if isinstance(event, ev.Note) and (event.name, event.request_id) == (ev.REJECTED, own):
        if lives.submit(ev.Submit(own, None, ev.QUEUE, False, {}))[0] == "submit":
            lives.end(own, "error")
        yield {"event": "rejected"}
    elif isinstance(event, ev.Submit) and event.request_id == own:
        what = lives.submit(event)[0]
        sent = {"prompt_token_ids": event.prompt_token_ids, "max_tokens": max_tokens_of(event)}
        if ev.INHERITED in event.fields:
            what = "inherited"
        yield {"event": what, **({} if what in ("close", "inherited") else sent)}
    elif isinstance(event, ev.Resume):
        lives.resume()
    elif own not in lives.latest:
        return
    elif isinstance(event, ev.Abort) and own in event.req_ids and lives.end(own, "abort"):
        yield {"event": "abort", "in_step": event.in_step}
    elif isinstance(event, ev.Schedule):
        if own in event.preempted_req_ids:
            yield {"event": "preempted"}
        if own in event.req_ids:
            row = event.req_ids.index(own)
            yield {
                "event": "scheduled",
                "num_computed_tokens": event.num_computed_tokens[row],
                "num_scheduled_tokens": event.num_scheduled_tokens[row],
                "block_ids": event.block_ids[row],
                "draft_token_ids": event.draft_token_ids[row] if event.draft_token_ids else [],
            }
    elif isinstance(event, ev.ModelOutput):
        if own in event.req_ids and (sampled := event.sampled().get(own)):
            yield {"event": "sampled", "batch": event.batch, "token_ids": sampled}
        yield from ({"event": it} for it in ("finished_recving", "finished_sending") if own in getattr(event, it))
    elif isinstance(event, ev.Output) and own in event.req_ids:
        for delivery in lives.output(event):
            yield {"event": "delivered", "token_ids": delivery.token_ids, "finish_reason": delivery.finish_reason}
    elif isinstance(event, ev.Answer) and event.request_id == own and event.name in (ev.LOOKUP, ev.REQUEST_FINISHED):
        yield {"event": event.name, "value": event.fields.get("value")}
    elif isinstance(event, ev.Note) and (event.name, event.request_id) == (ev.CLIENT_ENDED, own) and event.fields:
        yield {**event.fields, "event": ev.CLIENT_ENDED}
    elif isinstance(event, ev.Crash) and event.request_id == own:
        yield {"event": "crash", "message": Raised.of(event).summary}


def _external_ids(trace: Trace) -> dict[str, str | None]:
    """Each request's `external_req_id`, in the order of arrival. One that never passed vLLM's frontend has none."""
    found: dict[str, str | None] = {}
    for _, _, event in trace.events():
        if isinstance(event, ev.Submit) or (isinstance(event, ev.Note) and event.name == ev.REJECTED):
            request_id = event.request_id or ""
            found[request_id] = event.fields.get("external_req_id") or found.get(request_id)
    return found


def engine_ids(trace: Trace, external_ids: dict[str, str | None], wanted: str) -> list[str]:
    """The requests that an id stands for: several if the client sent several prompts, n > 1, or the id again."""
    if wanted in external_ids:
        return [wanted]

    def names(own: str) -> tuple[str, ...]:
        return names_of(external_ids[own] or external_id_of(own))

    holding = [own for own, external in external_ids.items() if wanted in (external or own)]  # as each name does
    if ranks := {own: it.index(wanted) for own in holding if wanted in (it := names(own))}:
        surest = min(ranks.values())
        return [own for own, rank in ranks.items() if rank == surest]
    compared = [*list(external_ids)[-_MOST_COMPARED:], *holding[-_MOST_COMPARED:]]
    nearest = difflib.get_close_matches(wanted, {it for own in compared for it in (own, *names(own)[:2])}, n=1)
    nearest = nearest or (holding[-1:] if wanted else [])
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"`trace show {trace.path} --json` lists the ids."
    raise InputError(f"{trace.path} has no request {wanted!r}. {advice}")
