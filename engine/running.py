"""An engine that a replay can drive: vLLM's own EngineCore, tapped, with stand-ins around it."""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import vllm
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine import core as vllm_core

from vllm_trace.engine.config import carry
from vllm_trace.engine.config.core import force_walk_order
from vllm_trace.engine.config.scenario import submit_for, tables_for
from vllm_trace.engine.features import FEATURES
from vllm_trace.engine.interface import (
    BusyLoop,
    Crashed,
    Deliver,
    LateCopies,
    ModelInput,
    Move,
    Setup,
    StandInFailed,
    World,
)
from vllm_trace.engine.probe import Probe
from vllm_trace.engine.restore import Restored
from vllm_trace.engine.serde.thaw import engine_core_request, lacking_in, thaw
from vllm_trace.engine.standins.blame import guard_utility_call, is_ours
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.tap import checkpoint
from vllm_trace.engine.tap.core import Tap
from vllm_trace.engine.tap.unpack import unpack
from vllm_trace.engine.worker.build import build_worker, default_facts
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge, Cause, Unsupported
from vllm_trace.traces.scenario.schema import Model, Send

if TYPE_CHECKING:
    from vllm_trace.engine.connectors.outside.machine import Machine
    from vllm_trace.engine.ranks.rank import Rank

_STEPS = ("step", "step_with_batch_queue", ev.OWN_STEP)


class _ListenerSink:
    """A sink that passes on each event at once, just as the packer would make it."""

    def __init__(self, listener: Callable[[int, ev.Event], None]) -> None:
        self._listener, self.flags = listener, [0, 0]
        self.write: Callable[[bytes], None] = self.write_last

    @ours
    def write_last(self, frame: bytes) -> None:
        kind, step, _, values = msgspec.msgpack.decode(frame)
        self._listener(step, unpack(kind, values))

    def report(self, problem: str, *, is_a_gap: bool = True) -> None:
        raise StandInFailed(problem)

    def took_checkpoint(self, step: int, seconds: float) -> None:
        """None is ever asked for."""

    def close(self) -> None:
        """Each event was passed on as it came."""


class RunningEngine:
    def __init__(self, core: Any, link: Link, header: ev.Fields) -> None:
        self._core, self._link = core, link
        self._call_ids = itertools.count(1)
        self.header = header
        self.machine: Machine | None = link.machine
        """Its stand-ins for the world outside, if it runs a real connector."""
        self.rank: Rank | None = link.rank
        self.probe = Probe(core)
        self.probe.is_made_up, self.probe.is_a_saved_run = "title" in header, bool(header.get(ev.HAS_REPLAY_TIMES))
        self._restored: Restored | None = None
        self.inherited: list[ev.Stamped] | None = None
        self.runner: str | None = None
        """The class of the replayed model runner."""
        self.late: LateCopies = {}
        """The worker's copies that are to be as late as their order allows."""
        self.notes: list[str] = []
        """How it differs from the recorded engine, because its release can't do otherwise."""
        self.switches: dict[str, str] = {}
        """The environment variables that it was built with, which vLLM reads again at every step."""
        self._none_hash = kv_cache_utils.NONE_HASH

    @contextlib.contextmanager
    def in_effect(self) -> Iterator[None]:
        """Give the process this engine's globals. Several engines share a process by taking turns in this context."""
        self._activate()
        # Not mock.patch.dict: it rewrites the whole environment, which takes a tenth of a small case's time.
        before = {name: old for name, it in self.switches.items() if (old := os.environ.get(name)) != it}
        for name in before:
            os.environ[name] = self.switches[name]
        try:
            yield
        finally:
            for name, old in before.items():
                if old is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = old

    def _activate(self) -> None:
        kv_cache_utils.NONE_HASH = self._none_hash
        if self.machine is not None:
            self.machine.activate()

    def setup(self) -> Setup:
        """This engine's config, in terms that any release takes. Raises `CannotJudge` if it can't be put so."""
        with self.in_effect():
            return carry.setup_of(self._core, self.header, self.probe.layers)

    def in_a_scenario(self) -> tuple[ev.Fields, Model]:
        """The nearest that a scenario's [engine] and [model] come to it. Raises `CannotJudge`."""
        return tables_for(self.setup(), self.header.get("worker") or {})

    def restore(self, saved: ev.Checkpoint) -> None:
        """Go on from a checkpoint. Call it before `start`."""
        try:
            with self.in_effect():
                self._restored = Restored(self._core, self._link, saved)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise CannotJudge(f"the checkpoint after step {saved.step} can't be restored ({cause}).") from error
        self.inherited, self.probe.is_restored = saved.inherited, True

    def checkpoint(self) -> list[Any] | None:
        """Take one at rest, as values for `unpack_checkpoint`. None during a shutdown. Raises `CannotJudge`."""
        if not checkpoint.can_take(self._core, self._tap):
            return None
        try:
            return list(msgspec.msgpack.decode(self._tap.log.encode(checkpoint.take(self._core, self._tap))))
        except (TypeError, AttributeError, ValueError, OverflowError) as error:
            raise CannotJudge(f"no checkpoint can be taken: {error}.") from error

    def add_worker(self, on_input: Callable[[int, ModelInput], None]) -> None:
        """Run vLLM's model runner too. Raises `StandInFailed` if it can't be replayed."""
        facts = {**default_facts(self._core), **(self.header.get("worker") or {})}
        kind = {"is_restored": self.probe.is_restored, "is_made_up": self.probe.is_made_up}
        worker = build_worker(self._core, self._link, self.probe.limits.groups, facts, self.late, **kind)
        worker.on_input = on_input
        self._link.worker = self.probe.worker = worker
        self.runner = facts["runner"]

    @property
    def left_out_of_the_worker(self) -> list[str]:
        return self.probe.worker.parts.left_out if self.probe.worker else []

    def start(self, world: World, listener: Callable[[int, ev.Event], None]) -> None:
        self._link.world, self._link.core, self._link.deliver = world, self._core, self.deliver
        header = {**self.header, "worker": self.probe.worker.facts if self.probe.worker else None}
        for name in calls.SCHEDULING_CALLS:
            if hasattr(self._core, name):
                setattr(self._core, name, guard_utility_call(getattr(self._core, name)))
        self._tap = self._link.tap = Tap(self._core, _ListenerSink(listener), FEATURES, lambda core: header)
        force_walk_order(self._core.scheduler, self._link)
        self.probe.pins = self._tap.pins
        if self._restored is not None:
            ours(self._restored.requeue_batches_in_flight)()

    def submit_for(self, send: Send, arrival_time: float) -> ev.Submit:
        submit = submit_for(send, arrival_time)
        self.require_fields_of(submit, None)
        return submit

    def require_fields_of(self, submit: ev.Submit, meaningful: Collection[str] | None) -> None:
        """Raise unless this release knows the request's fields: those in `meaningful`, or all if that is None."""
        if missing := lacking_in(submit, meaningful):
            raise Unsupported(f"vLLM {vllm.__version__} has no {missing}, which request {submit.request_id!r} uses.")

    def can_do_without(self, call: ev.Call) -> bool:
        """A release that lacks one of the loop's chores has no need of it. With no shutdown, its process just ends."""
        return call.name in calls.CHORES and not hasattr(self._core, call.name)

    def perform(self, move: Move) -> None:
        """Enter the engine, and return when it is at rest again. Raises `Crashed` if vLLM raises."""
        self._link.unanswered = False
        try:
            self._enter(move)
        except Exception as error:
            self._tap.report_crash(error)
            raise Crashed(ours=is_ours(error, unanswered=self._link.unanswered)) from error
        if self.probe.has_loop:
            outputs = self._core.output_queue.queue
            if (frontend := self._link.frontend) is not None:
                frontend.unread += [it for _, it in outputs]
            outputs.clear()

    def _enter(self, move: Move) -> None:
        if isinstance(move, ev.Turn):
            self._turn(move.via)
        elif isinstance(move, BusyLoop):
            assert self.rank is not None
            self.rank.run(ours(move.on_rest), self._activate)
        elif isinstance(move, Deliver):
            for action in move.actions:
                self.deliver(action)
            if self.probe.has_loop:
                self._core._process_input_queue()
        elif move.via == ev.DIRECT:
            self._call_directly(move)
        else:
            self._core._handle_client_request(*self._client_request(move))

    def deliver(self, action: ev.Action) -> None:
        """Bring an action to the engine as its input thread would. vLLM decides when to handle it."""
        if action.via == ev.DIRECT:
            self._call_directly(action)
        elif isinstance(action, ev.Abort) and action.via == ev.ABORTS:
            self._core.aborts_queue.put_nowait(list(action.req_ids))
        elif (request := self._client_request(action))[1] is not None:
            self._core.input_queue.put_nowait(request)

    def _turn(self, via: str) -> None:
        if via not in ((ev.LOOP, *_STEPS) if self.probe.has_loop else _STEPS):
            raise StandInFailed(f"the trace names an unknown kind of turn, {via!r}")
        getattr(self._core, "_process_engine_step" if via == ev.LOOP else via)()

    def _call_directly(self, action: ev.Action) -> None:
        if isinstance(action, ev.Submit):
            self._core.add_request(*self._core.preprocess_add_request(ours(engine_core_request)(action)))
        elif isinstance(action, ev.Abort):
            self._core.abort_requests(list(action.req_ids))
        else:
            method, args, kwargs = self._method(action)
            if action.name == calls.SHUTDOWN_REQUESTED:
                self._core.shutdown_state = vllm_core.EngineShutdownState.REQUESTED
            # A utility call's error goes to its caller, and the engine lives on.
            with contextlib.suppress(*([] if action.name in calls.CHORES else [Exception])):
                method(*args, **kwargs)

    @ours
    def _method(self, call: ev.Call) -> tuple[Any, list[Any], dict[str, Any]]:
        if call.name not in (*calls.SCHEDULING_CALLS, *calls.CHORES):
            raise ValueError(f"a replay never calls {call.name!r}")
        if not hasattr(self._core, call.name):
            raise StandInFailed(f"it has no utility call {call.name}", Cause.UNSUPPORTED)
        return getattr(self._core, call.name), thaw(call.fields.get("args", [])), thaw(call.fields.get("kwargs", {}))

    def _client_request(self, action: ev.Action) -> tuple[Any, Any]:
        if not self.probe.has_loop:
            raise StandInFailed("the trace queues an action for an engine that has no queue")
        if isinstance(action, ev.Submit):
            return EngineCoreRequestType.ADD, self._preprocess(action)
        if isinstance(action, ev.Abort):
            return EngineCoreRequestType.ABORT, list(action.req_ids)
        call_id = action.fields.get("call_id") or next(self._call_ids)
        call = (action.fields.get("client", 0), call_id, action.name, self._method(action)[1])
        return EngineCoreRequestType.UTILITY, call

    @ours
    def _preprocess(self, submit: ev.Submit) -> Any:
        """In a server a failure here only rejects the request, so it can't be told as the engine's.

        None if a frontend has been told of that.
        """
        request = None
        try:
            return self._core.preprocess_add_request(request := engine_core_request(submit))
        except Exception as error:
            if is_ours(error):
                raise
            if request is not None and (frontend := self._link.frontend) is not None:
                return frontend.turned_away(self._core, request, error)
            why = f"it turns the request {submit.request_id!r} away with {type(error).__name__}: {error}"
            raise StandInFailed(why, Cause.UNSUPPORTED) from error
