"""Tap one EngineCore: wrap the methods at its boundary, on the instance, and emit what passes.

The same tap serves a live server and a replay, so a replay is exact when it emits what the server did.
Inputs are emitted before vLLM gets them and outputs as it returns them, because it rewrites both in place.

Futures are left alone. What `done()` and `poll()` answered shows in where the model output stands among the
other events, and a replay answers from that.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from time import monotonic_ns
from typing import Any

from vllm_trace.engine.replayed_code import is_worker
from vllm_trace.engine.serde.freeze import freeze
from vllm_trace.engine.serde.walk_order import walk_order
from vllm_trace.engine.tap import capture, checkpoint, unpack
from vllm_trace.engine.tap.answers import FeatureTap, wrap
from vllm_trace.engine.tap.crash import crash, message_of
from vllm_trace.engine.tap.log import Sink
from vllm_trace.engine.tap.state import TapState
from vllm_trace.engine.tap.unpack import IN_A_TURN, WANTS_CHECKPOINT
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev

# Without one of these the tap would miss events, and nobody could tell.
_CORE_SEAMS = ("add_request", "preprocess_add_request", "abort_requests", "_process_aborts_queue")
_LOOP_SEAMS = ("_process_engine_step", "_handle_client_request")
_SCHEDULER_SEAMS = ("schedule", "update_from_output", "finish_requests")

_FAULT_TOLERANCE = "vllm.v1.fault_tolerance"
_ORIGINAL = "_vllm_trace_original"
_TURN, _ACTION, _ABORTS = "turn", "action", "aborts"
_Method = Callable[..., Any]


class Tap(TapState):
    def __init__(
        self,
        core: Any,
        sink: Sink,
        features: Sequence[type[FeatureTap]],
        describe: Callable[[Any], ev.Fields],
        cause_of: Callable[[ev.Crash], ev.Crash] = lambda crash: crash,
    ) -> None:
        super().__init__(core, sink, features)
        self._core, self._flags, self._cause_of = core, sink.flags, cause_of
        self._scheduling = False
        self._crashed: Exception | None = None
        self._interrupted: str | None = None
        self._fallback = checkpoint.Fallback(core, self)
        self.header = self.log.attempt(describe, core) or {}
        self._capture = capture.Capture(with_packed_logprobs=ev.PACKED_LOGPROBS in self.header.get("records", ()))
        self.log.steps = self.header.get("steps_before", 0)
        self.log.emit(ev.Start, self.header)
        self.log.attempt(self._attach)
        if not self.log.is_on:
            self.log.end()

    def _attach(self) -> None:
        core, scheduler = self._core, self._core.scheduler
        needed = [(core, _CORE_SEAMS + _LOOP_SEAMS * hasattr(core, "output_queue")), (scheduler, _SCHEDULER_SEAMS)]
        for owner, name in ((owner, name) for owner, names in needed for name in names):
            if not hasattr(owner, name):
                raise AttributeError(f"this vLLM's {type(owner).__name__} has no method {name} to tap")
        for feature in self.features:
            feature.attach(core, self.header)
        for name in ("step", "step_with_batch_queue"):
            wrap(core, name, self._step, name)
        core.step_fn = getattr(core, core.step_fn.__name__)
        wrap(core, "_process_engine_step", self._turn, (ev.LOOP,))
        wrap(core, "preprocess_add_request", self._preprocess)
        wrap(core, "_handle_client_request", self._client_request)
        wrap(core, "add_request", self._add_request)
        wrap(core, "abort_requests", self._abort_requests)
        wrap(core, "_process_aborts_queue", self._aborts_queue)
        for name in (*calls.SCHEDULING_CALLS, *calls.CHORES):
            if name != calls.DUMMY_BATCH:
                wrap(core, name, self._call, name)
        for name in calls.PAUSING_CALLS:
            wrap(core, name, self.pauses.watch, name)
        wrap(core, "run_busy_loop", self._busy_loop)
        wrap(core, "shutdown", self._shutdown)
        if hasattr(core, "output_queue"):
            wrap(core.output_queue, "put_nowait", self._put_output)
        wrap(scheduler, "schedule", self._schedule)
        wrap(scheduler, "update_from_output", self._update_from_output)
        wrap(scheduler, "update_draft_token_ids_in_output", self._rewrite)
        wrap(scheduler, "finish_requests", self._finish_requests)
        wrap(scheduler, "add_request", self._guarded, "add_request")
        wrap(core.model_executor, "take_draft_token_ids", self._take_drafts)

    def _enter(self, kind: str, method: _Method, args: Any, kwargs: Any, fatal: bool = True) -> Any:
        log = self.log
        outermost = not log.stack
        if outermost:
            log.thread = get_ident()
            if self._interrupted:
                log.break_off(f"{self._interrupted} interrupted a step, and the engine was used again")
                log.end()
        log.stack.append(kind)
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if outermost and fatal:
                self.report_crash(error)
            raise
        except BaseException as error:
            self._interrupted = type(error).__name__
            raise
        finally:
            log.stack.pop()

    def report_crash(self, error: Exception) -> None:
        """Fault tolerance pauses an engine by raising, which is no crash unless it leaves the busy loop."""
        if not type(error).__module__.startswith(_FAULT_TOLERANCE):
            self._emit_crash(error)

    def _emit_crash(self, error: Exception) -> None:
        if error is not self._crashed:
            self._crashed = error
            self.log.emit_last(lambda: self._crash(error))

    def _crash(self, error: Exception) -> ev.Crash:
        """A model runner's exception belongs to the step of its batch, whenever the engine hears of it."""
        event = self._cause_of(crash(error, max(self.log.steps + self._scheduling, 1)))
        if is_worker(event.fields.get("file", "")):
            held = [frame.f_locals.get("scheduler_output") for frame, _ in traceback.walk_tb(error.__traceback__)]
            event.fields["step"] = next(filter(None, map(self.batch_of, reversed(held))), event.fields["step"])
        return event

    def _busy_loop(self, method: _Method) -> Any:
        """An engine gets its fault-tolerance sentinel only after it was tapped."""
        self.log.attempt(wrap, getattr(self._core, "ft_sentinel", None), "on_fault", self._fault)
        try:
            return method()
        except Exception as error:
            self._emit_crash(error)
            raise

    def _fault(self, method: _Method, error: Exception, *args: Any, **kwargs: Any) -> Any:
        """Recovery changes the scheduler from outside, on two threads. The trace goes on from a checkpoint after it."""
        self.report_crash(error)
        self._scheduling = False
        self.log.break_off(f"fault tolerance took over after {type(error).__name__}, which can't be replayed")
        return method(error, *args, **kwargs)

    def _shutdown(self, method: _Method, *args: Any, **kwargs: Any) -> Any:
        self.log.end()
        return method(*args, **kwargs)

    def _turn(self, via: tuple[str], method: _Method) -> Any:
        """This and the next three run at every step, so they spell out what `_enter` and `Log.put` do."""
        log, flags = self.log, self._flags
        if log.stack or self._interrupted:
            log.put("turn", tuple, via)
            return self._enter(_TURN, method, (), {})
        if flags[WANTS_CHECKPOINT]:
            self._fallback.take()
        try:
            if log.is_on:
                log.write(log.encode(("turn", log.steps, monotonic_ns(), via)))
        except Exception as error:
            log.fail(error)
        log.thread, flags[IN_A_TURN] = get_ident(), 1
        log.stack.append(_TURN)
        try:
            return method()
        except Exception as error:
            self.report_crash(error)
            raise
        except BaseException as error:
            self._interrupted = type(error).__name__
            raise
        finally:
            log.stack.pop()
            flags[IN_A_TURN] = 0

    def _schedule(self, method: _Method, *args: Any, **kwargs: Any) -> Any:
        log, self._scheduling = self.log, True
        output = method(*args, **kwargs) if log.stack else self._guarded("schedule", method, *args, **kwargs)
        self._scheduling = False
        log.steps += 1
        try:
            batch = self._batches[id(output)] = capture.launched(log.steps, output)
            if log.is_on:
                log.write(log.encode((unpack.SCHEDULE, log.steps, monotonic_ns(), self._capture.schedule(batch))))
        except Exception as error:
            self._batches.setdefault(id(output), capture.Launched(log.steps, output, (0, 0), [], []))
            log.fail(error)
        return output

    def _update_from_output(self, method: _Method, scheduler_output: Any, model_runner_output: Any) -> Any:
        log = self.log
        try:
            batch = self._batches.pop(id(scheduler_output))
            if log.is_on:
                values = self._capture.model_output(batch, model_runner_output)
                log.write(log.encode(("model_output", log.steps, monotonic_ns(), values)))
        except Exception as error:
            log.fail(error)
        if log.stack:
            return method(scheduler_output, model_runner_output)
        return self._guarded("update_from_output", method, scheduler_output, model_runner_output)

    def _put_output(self, method: _Method, item: Any) -> Any:
        log = self.log
        try:
            if type(item) is tuple and log.is_on:
                client, message = item
                if message.utility_output is not None or not log.stack or log.thread != get_ident():
                    log.emit(self._other_output, client, message)
                elif values := self._capture.output(client, message):
                    log.write(log.encode((unpack.OUTPUT, log.steps, monotonic_ns(), values)))
        except Exception as error:
            log.fail(error)
        return method(item)

    def _step(self, name: str, method: _Method, *args: Any, **kwargs: Any) -> Any:
        if self.log.stack:
            return method(*args, **kwargs)
        return self._turn((name,), functools.partial(self._step_and_emit, method, *args, **kwargs))

    def _step_and_emit(self, method: _Method, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        for client, message in self.log.attempt(lambda: list((result[0] or {}).items())) or ():
            self.log.put(unpack.OUTPUT, self._capture.output, client, message)
        return result

    def _preprocess(self, method: _Method, request: Any) -> Any:
        """Runs on the input thread, which encodes the request so that a burst of them does not hold up a step.

        Only the engine's thread knows where the event belongs. If the encoding fails here, that thread tries again.
        """
        result, encoded = method(request), None
        with contextlib.suppress(Exception):
            encoded = capture.encoded_submit(result[0], request) if self.log.is_on else None
        self.log.attempt(lambda: setattr(result[0], _ORIGINAL, (request, encoded)))
        return result

    def _submit(self, request: Any, via: str) -> None:
        """This runs during a gap too, since the request may outlive the gap."""
        for feature in self.features:
            feature.on_submit(request)
        original, encoded = vars(request).pop(_ORIGINAL, (None, None))
        vars(request)[checkpoint.CLIENT_ID] = getattr(original, "external_req_id", None)
        if encoded is None:
            self.log.put("submit", capture.submit, request, original, via, bool(self.log.stack))
        else:
            self.log.put("submit", tuple, (request.request_id, encoded[0], via, bool(self.log.stack), encoded[1]))

    def _abort(self, ids: Any, via: str) -> ev.Abort:
        return ev.Abort([ids] if isinstance(ids, str) else list(ids), via, bool(self.log.stack))

    def _client_request(self, method: _Method, request_type: Any, request: Any) -> Any:
        if self._flags[WANTS_CHECKPOINT] and not self.log.stack and not self._interrupted:
            self._fallback.take()  # a paused engine has no turns
        if self.log.stack[-1:] != [_ACTION]:
            if request_type.name == "ADD":
                self.log.attempt(lambda: self._submit(request[0], ev.QUEUE))
            else:
                self.log.emit(self._client_action, request_type.name, request)
        return self._enter(_ACTION, method, (request_type, request), {})

    def _client_action(self, kind: str, request: Any) -> ev.Event:
        if kind == "ABORT":
            return self._abort(request, ev.QUEUE)
        if kind != "UTILITY":
            return ev.Note(kind.lower(), None, {"value": freeze(request)})
        client, call_id, name, args = request
        if name not in calls.SCHEDULING_CALLS:
            # Its arguments may be code, weights or credentials, and the scheduler never sees them.
            return ev.Note("utility", None, {"method": freeze(name)})
        self.expect_reply(call_id, name)
        return ev.Call(name, ev.QUEUE, {"args": freeze(list(args)), "client": client})

    def _is_direct(self) -> bool:
        """Called by the engine's owner, between steps or from its own executor, and not by the engine."""
        return self.log.stack[-1:] in ([], [_TURN])

    def _add_request(self, method: _Method, request: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_direct():
            self.log.attempt(self._submit, request, ev.DIRECT)
        return self._enter(_ACTION, method, (request, *args), kwargs)

    def _abort_requests(self, method: _Method, request_ids: Any) -> Any:
        if isinstance(request_ids, Iterator):
            request_ids = list(request_ids)  # reading it for the trace would use it up
        if self.log.stack[-1:] == [_ABORTS]:
            self.log.emit(self._abort, request_ids, ev.ABORTS)
        elif self._is_direct():
            self.log.emit(self._abort, request_ids, ev.DIRECT)
        return self._enter(_ACTION, method, (request_ids,), {})

    def _aborts_queue(self, method: _Method) -> Any:
        stack = self.log.stack
        if not stack:
            return method()
        stack.append(_ABORTS)
        try:
            return method()
        finally:
            stack.pop()

    def _call(self, name: str, method: _Method, *args: Any, **kwargs: Any) -> Any:
        if self.log.stack or not self.log.attempt(self._has_effect, name):
            return method(*args, **kwargs)
        self.log.emit(lambda: ev.Call(name, ev.DIRECT, {"args": freeze(list(args)), "kwargs": freeze(kwargs)}))
        if name in calls.CHORES:
            return self._enter(_ACTION, method, args, kwargs)
        message = None
        try:
            return self._enter(_ACTION, method, args, kwargs, fatal=False)
        except Exception as error:
            message = message_of(error)
            raise
        finally:
            self.log.emit(ev.Reply, name, message)

    def _has_effect(self, name: str) -> bool:
        """The busy loop does its chores on every turn, and mostly finds nothing to do."""
        if name == calls.IDLE_CALLBACKS:
            return bool(self._core._idle_state_callbacks)
        if name == calls.SHUTDOWN_REQUESTED:
            return bool(self._core.shutdown_state.name == "REQUESTED")
        return True

    def _other_output(self, client: int, message: Any) -> ev.Event | None:
        if (utility := message.utility_output) is not None:
            name = self._calls.pop(utility.call_id, None)
            return None if name is None else ev.Reply(name, freeze(utility.failure_message))
        return ev.Note(ev.REJECTED, message.outputs[0].request_id, {}) if message.outputs else None

    def _guarded(self, name: str, method: _Method, *args: Any, **kwargs: Any) -> Any:
        if not self.log.stack:
            self.log.break_off(f"Scheduler.{name} was called from outside EngineCore, which can't be replayed")
        return method(*args, **kwargs)

    def _rewrite(self, method: _Method, draft_token_ids: Any, scheduler_output: Any) -> Any:
        result = method(draft_token_ids, scheduler_output)
        drafts = scheduler_output.scheduled_spec_decode_tokens
        self.log.emit(lambda: ev.Rewrite(self.batch_of(scheduler_output), list(drafts), list(drafts.values())))
        return result

    def _take_drafts(self, method: _Method) -> Any:
        drafts = method()
        if drafts is not None and self.log.inside:
            self.log.emit(lambda: ev.Drafts(drafts.req_ids, drafts.draft_token_ids))
        return drafts

    def _finish_requests(self, method: _Method, request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        self.log.emit(walk_order, request_ids)
        return self._guarded("finish_requests", method, request_ids, *args, **kwargs)
