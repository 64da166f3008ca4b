"""Take a checkpoint of an engine at rest: in a replay, or as a last resort in the server itself."""

from __future__ import annotations

import copy
import gc
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from vllm_trace.engine.serde import graph
from vllm_trace.engine.serde.freeze import freeze
from vllm_trace.engine.tap import capture, unpack
from vllm_trace.engine.tap.log import describe_failure
from vllm_trace.engine.tap.state import TapState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev

CORE_STATE = ("num_executed_steps", "reject_new_requests", "_kv_cache_reclaimable")
CLIENT_ID = "_vllm_trace_client_id"
_FIRST_PAUSE, _LONGEST_PAUSE, _RATION = 0.5, 600.0, 50
"""Seconds between two checkpoints in the server, doubled after each that fails; and at least so many times its cost."""


def can_take(core: Any, tap: TapState) -> bool:
    """Not during a shutdown, nor while vLLM saves or restores its whole process."""
    states = (getattr(core, name, None) for name in ("shutdown_state", "_checkpoint_state"))
    return all(it is None or it.name == "RUNNING" for it in states) and tap.pauses.can_describe()


def take(core: Any, tap: TapState) -> tuple[Any, ...]:
    """Returns the values of a checkpoint frame: the header, the inherited events and the scheduler's objects."""
    deferred = getattr(core, "deferred_step", None)
    launched = [*(entry[1] for entry in reversed(core.batch_queue or ())), *(deferred or ())[:1]]
    batches = [(tap.batch_of(it), it) for it in launched]
    via = ev.QUEUE if hasattr(core, "input_queue") else ev.DIRECT
    was_collecting = gc.isenabled()
    gc.disable()  # the walk makes a great many lists and no garbage
    try:
        counters = {name: getattr(core, name) for name in CORE_STATE if hasattr(core, name)}
        root = (core.scheduler, batches, deferred is not None, counters, dict(tap.pins))
        state = graph.serialise(root, core.scheduler, core.request_block_hasher)
        frames = [(ev.KIND_OF[type(it)], tap.log.steps, it) for it in _inherited(core.scheduler, tap, via)]
    finally:
        if was_collecting:
            gc.enable()
    return (
        {**tap.header, ev.AT_CHECKPOINT: {**tap.pauses.describe(), ev.BLOCK_HASHES: tap.hashes.scope}},
        [*frames, *((unpack.SCHEDULE, n, capture.Capture().schedule(capture.launched(n, it))) for n, it in batches)],
        state,
    )


class Fallback:
    """Checkpoints in the server itself, after a gap or when the follower makes none. They stall it, so are rationed."""

    def __init__(self, core: Any, tap: TapState) -> None:
        self._core, self._tap = core, tap
        self._next, self._pause = 0.0, _FIRST_PAUSE

    def take(self) -> None:
        log, began = self._tap.log, time.monotonic()
        if log.is_closed or began < self._next or not log.attempt(can_take, self._core, self._tap):
            return
        try:
            self._tap.hashes.start(ev.ALL_HASHES if log.sink.flags[unpack.REDACTS] else ev.SALTED_HASHES)
            log.write(log.encode((unpack.CHECKPOINT, log.steps, time.monotonic_ns(), take(self._core, self._tap))))
        except Exception as error:
            log.sink.report(f"no checkpoint could be taken: {describe_failure(error)}", is_a_gap=False)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        else:
            log.is_on, self._pause, log.sink.flags[unpack.WANTS_CHECKPOINT] = True, _FIRST_PAUSE, 0
            log.sink.took_checkpoint(log.steps, time.monotonic() - began)
        self._next = began + max(self._pause, _RATION * (time.monotonic() - began))


def _inherited(scheduler: Any, tap: TapState, via: str) -> Iterator[ev.Event]:
    """Each request as if it came now, with what it has generated as a part of its prompt."""
    for request in scheduler.requests.values():
        generated, request_id = request.num_output_tokens, request.request_id
        left = max(request.max_tokens - generated, 1)
        submit = _submit(request, via, request.sampling_params, left, list(request.all_token_ids), generated)
        submit.fields[ev.INHERITED] = generated
        if client_id := getattr(request, CLIENT_ID, None):
            submit.fields["external_req_id"] = client_id
        if request.status.name == "WAITING_FOR_STREAMING_REQ":
            submit.fields[ev.INHERITED_IDLE] = True
        yield submit
        for update in () if request.is_finished() else request.streaming_queue or ():
            turn = update or SimpleNamespace(
                sampling_params=request.sampling_params, max_tokens=1, prompt_token_ids=[0]
            )
            queued = _submit(request, via, turn.sampling_params, turn.max_tokens, turn.prompt_token_ids, 0)
            yield queued._replace(fields={**queued.fields, "resumable": update is not None})
        for feature in tap.features:
            yield from feature.pending_answers(request_id)
        if request.is_finished():
            yield ev.Abort([request_id], via, False)
    pause = scheduler.pause_state.name
    if pause == "PAUSED_ALL" or (pause != "UNPAUSED" and not scheduler.running):
        yield ev.Call(calls.PAUSE, via, {"args": ["keep", False]})


def _submit(request: Any, via: str, params: Any, max_tokens: int, prompt: Any, generated: int) -> ev.Submit:
    submit = capture.submit(request, None, via, False)
    if params is not None:
        params = copy.copy(params)
        params.max_tokens, params.min_tokens = max_tokens, max(params.min_tokens - generated, 0)
        submit.fields["sampling_params"] = freeze(params)
    submit.fields["max_tokens"] = max_tokens
    return submit if request.prompt_token_ids is None else submit._replace(prompt_token_ids=prompt)
