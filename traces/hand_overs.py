"""Join the recordings of a prefiller and a decoder by the requests whose KV one handed to the other.

The two machines' clocks are not compared. A request names its counterpart in its `kv_transfer_params`.
"""

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any

from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.inputs import open_trace
from vllm_trace.traces.requests import transfer_params
from vllm_trace.traces.summary import find_request


@dataclass
class Half:
    """A request on one of the two engines. Each step is None if that never happened."""

    side: int
    """0 for the first recording, and 1 for the second."""
    id: str
    submitted: int
    load_started: int | None = None
    load_ended: int | None = None
    tokens_loaded: int = 0
    offered: int | None = None
    """The step after which the engine kept its blocks for the other."""
    freed: int | None = None
    seconds_held: float | None = None


@dataclass(frozen=True)
class HandOver:
    source: Half
    target: Half
    first_difference: int | None
    """The first position that the target loaded and at which the two prompts differ."""


@dataclass
class _Requests:
    halves: dict[str, Half] = field(default_factory=dict)
    params: dict[str, dict[str, Any]] = field(default_factory=dict)
    prompts: dict[str, list[int]] = field(default_factory=dict)


def open_both(first: str | os.PathLike[str] | Trace, second: str | os.PathLike[str] | Trace) -> tuple[Trace, Trace]:
    """The same trace twice stands for its two streams, as a scenario with two engines saves them."""
    one, other = (it if isinstance(it, Trace) else open_trace(it) for it in (first, second))
    if (one.path.resolve(), one.stream) == (other.path.resolve(), other.stream) and len(one.streams) == 2:
        return Trace(one.path, one.streams[1]), Trace(one.path, one.streams[0])
    return one, other


def label(trace: Trace) -> str:
    return f"{trace.path}" + f" ({trace.stream})" * (len(trace.streams) > 1)


def hand_overs(first: str | os.PathLike[str] | Trace, second: str | os.PathLike[str] | Trace) -> list[HandOver]:
    """In either direction, in the order in which the targets were submitted. Empty if the two have none in common."""
    sides = [_requests(trace, side) for side, trace in enumerate(open_both(first, second))]
    found = []
    for own, other in (sides, sides[::-1]):
        offers = {it: params for it, params in other.params.items() if not params.get("do_remote_prefill")}
        by_transfer = {str(params["transfer_id"]): it for it, params in offers.items() if "transfer_id" in params}
        for request_id, params in own.params.items():
            by_id = by_transfer.get(str(params.get("transfer_id"))) if params.get("do_remote_prefill") else None
            if (source := by_id or str(params.get("remote_request_id"))) in other.halves:
                target, pairs = (
                    own.halves[request_id],
                    zip(own.prompts[request_id], other.prompts[source], strict=False),
                )
                differing = next((n for n, (a, b) in enumerate(pairs) if a != b), None)
                is_loaded = differing is not None and differing < target.tokens_loaded and target.load_ended is not None
                found.append(HandOver(other.halves[source], target, differing if is_loaded else None))
    return found


def required_hand_overs(first: Trace, second: Trace) -> list[HandOver]:
    if found := hand_overs(first, second):
        return found
    why = "Redaction removes what joins them. " * bool(first.header.get("redacted") or second.header.get("redacted"))
    raise InputError(
        f"{first.path} and {second.path} are no prefiller and its decoder: no request of one names a request of the "
        f"other in its kv_transfer_params. {why}Give one trace at a time."
    )


def of_a_request(found: list[HandOver], traces: tuple[Trace, Trace], request_id: str) -> list[HandOver]:
    """By any id that `trace show --request` takes, on either engine."""
    own = set()
    for side, trace in enumerate(traces):
        with contextlib.suppress(InputError):
            own.add((side, find_request(trace, request_id).id))
    if chosen := [it for it in found if own & {(half.side, half.id) for half in (it.source, it.target)}]:
        return chosen
    raise InputError(f"no hand-over is of a request {request_id!r}. Without --request, they are listed.")


def _requests(trace: Trace, side: int) -> _Requests:
    """Those that have kv_transfer_params."""
    found, offered_at, local_hits = _Requests(), dict[str, int](), dict[str, int]()
    for step, time_us, event in trace.events():
        if isinstance(event, ev.Submit):
            if (params := transfer_params(event)) is not None:
                found.halves[event.request_id] = Half(side, event.request_id, ev.step_of(event, step))
                found.params[event.request_id], found.prompts[event.request_id] = params, event.prompt_token_ids or []
        elif isinstance(event, ev.Answer) and (half := found.halves.get(event.request_id or "")):
            args = event.fields.get("args") or [0, 0]
            if event.name == ev.LOOKUP:
                local_hits[half.id] = args[0]
            elif event.name == ev.ALLOCATED and args[1] and half.load_started is None:
                half.load_started, half.tokens_loaded = step + 1, local_hits.get(half.id, 0) + args[1]
            elif event.name == ev.REQUEST_FINISHED and (event.fields.get("value") or [False])[0]:
                half.offered, offered_at[half.id] = step, time_us
        elif isinstance(event, ev.ModelOutput):
            for loaded in filter(None, map(found.halves.get, event.finished_recving)):
                loaded.load_ended = loaded.load_ended or step
            for sent in (found.halves[it] for it in event.finished_sending if it in offered_at):
                sent.freed, sent.seconds_held = step, (time_us - offered_at[sent.id]) / 1e6
    return found
