"""An engine that a replay can drive: vLLM's own EngineCore, tapped, with stand-ins around it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import vllm
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine import core as vllm_core

from vllm_trace.engine.probe import Probe
from vllm_trace.engine.records import ModelInput, StandInFailed, World
from vllm_trace.engine.seams import capture, source
from vllm_trace.engine.seams.header import settings
from vllm_trace.engine.seams.tap import Tap
from vllm_trace.engine.standins import invent, restore
from vllm_trace.engine.standins.core import force_walk_order
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.standins.thaw import engine_core_request, thaw
from vllm_trace.engine.worker.build import build_worker, default_facts
from vllm_trace.engine.worker.kernels import Kernel
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge, TraceError
from vllm_trace.traces.scenario import Scenario, Send

_STEPS = ("step", "step_with_batch_queue")


class Crashed(Exception):
    """vLLM raised. The tap has emitted the `Crash`."""


class _Copying:
    """A sink that passes on a copy of each event, just as it would come back from a file."""

    def __init__(self, listener: Callable[[int, ev.Event], None]) -> None:
        self._listener = listener
        self._encoder = msgspec.msgpack.Encoder(enc_hook=capture.plain)

    @ours
    def emit(self, step: int, event: ev.Event) -> None:
        self._listener(step, type(event)(*msgspec.msgpack.decode(self._encoder.encode(event))))

    def flush(self) -> None:
        """Each event was passed on as it came."""

    def close(self, problem: str | None) -> None:
        if problem is not None:
            raise StandInFailed(problem)


class RunningEngine:
    def __init__(self, core: Any, link: Link, header: ev.Fields) -> None:
        self._core, self._link = core, link
        self._call_ids = itertools.count(1)
        self.header = header
        self.probe = Probe(core)
        self.has_loop = hasattr(core, "input_queue")

    def add_worker(self, on_input: Callable[[int, ModelInput], None], triton: str | None) -> None:
        """Raises `NoWorker` if the model runner can't be replayed."""
        Kernel.triton = triton
        facts = {**default_facts(self._core), **(self.header.get("worker") or {})}
        worker = self._link.worker = self.probe.worker = build_worker(
            self._core, self._link, self.probe.limits.groups, facts
        )
        worker.on_input = on_input

    @property
    def runner(self) -> str | None:
        return self._link.worker.facts["runner"] if self._link.worker else None

    def start(self, world: World, listener: Callable[[int, ev.Event], None]) -> None:
        self._link.world, self._link.core, self._link.deliver = world, self._core, self.deliver
        header = {**self.header, "worker": self._link.worker.facts if self._link.worker else None}
        self._link.tap = Tap(self._core, _Copying(listener), lambda core: header)
        force_walk_order(self._core.scheduler, self._link)

    def submit_for(self, send: Send, arrival_time: float) -> ev.Submit:
        return invent.submit_for(send, arrival_time)

    def perform(self, entry: ev.Action | ev.Turn) -> None:
        """Enter the engine as the recording did."""
        with self._entering():
            if isinstance(entry, ev.Turn):
                self._turn(entry.via)
            elif entry.via == ev.DIRECT:
                self._call_directly(entry)
            else:
                self._core._handle_client_request(*self._client_request(entry))

    def deliver(self, action: ev.Action) -> None:
        """Bring an action to the engine as its input thread would. vLLM decides when to handle it."""
        if action.via == ev.DIRECT:
            self._call_directly(action)
        elif isinstance(action, ev.Abort) and action.via == ev.ABORTS:
            self._core.aborts_queue.put_nowait(list(action.req_ids))
        else:
            self._core.input_queue.put_nowait(self._client_request(action))

    def handle_inputs(self, actions: Sequence[ev.Action] = ()) -> None:
        """Deliver actions between two steps, and let the busy loop handle all that is queued."""
        with self._entering():
            for action in actions:
                self.deliver(action)
            if self.has_loop:
                self._core._process_input_queue()

    @contextlib.contextmanager
    def _entering(self) -> Iterator[None]:
        assert self._link.tap is not None
        try:
            yield
        except Exception as error:
            self._link.tap.report_crash(error)
            raise Crashed from error
        if self.has_loop:
            self._core.output_queue.queue.clear()

    def _turn(self, via: str) -> None:
        if via not in ((ev.LOOP, *_STEPS) if self.has_loop else _STEPS):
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
        return (
            getattr(self._core, call.name),
            thaw(call.fields.get("args", [])),
            thaw(call.fields.get("kwargs", {})),
        )

    def _client_request(self, action: ev.Action) -> tuple[Any, Any]:
        if not self.has_loop:
            raise StandInFailed("the trace queues an action for an engine that has no queue")
        if isinstance(action, ev.Submit):
            return EngineCoreRequestType.ADD, self._preprocess(action)
        if isinstance(action, ev.Abort):
            return EngineCoreRequestType.ABORT, list(action.req_ids)
        call = (action.fields.get("client", 0), next(self._call_ids), action.name, self._method(action)[1])
        return EngineCoreRequestType.UTILITY, call

    @ours
    def _preprocess(self, submit: ev.Submit) -> Any:
        """In a server a failure here only rejects the request, so it can't be told as the engine's."""
        return self._core.preprocess_add_request(engine_core_request(submit))


@contextlib.contextmanager
def restored_engine(header: ev.Fields, code: Sequence[Any], *, verify: bool) -> Iterator[RunningEngine]:
    """With `verify`, the scheduler must arrive at the settings that the recorded one had."""
    link = Link()
    with contextlib.ExitStack() as stack:
        with _explaining("can't rebuild the recorded engine"):
            stack.enter_context(restore.recorded_switches(header))
            core = restore.restore_core(header, link, code)
            now = settings(core)
            differing = [name for name, value in header["settings"].items() if now.get(name, value) != value]
            current = {"vllm": vllm.__version__, "fingerprint": source.fingerprint(), "settings": now}
            engine = RunningEngine(core, link, {**header, **current})
        if verify and differing:
            name = differing[0]
            raise CannotJudge(
                f"the recorded config was not restored faithfully: {name} was {header['settings'][name]} "
                f"and is now {now[name]}. Unless the trace was edited, this is a bug in vllm-trace."
            )
        yield engine


def scenario_engine(scenario: Scenario) -> RunningEngine:
    link = Link()
    with _explaining(f"can't run {scenario.name}"):
        core, header = invent.invent_core(scenario, link)
        return RunningEngine(core, link, header)


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except TraceError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split("For further information")[0].split())[:500]
        raise CannotJudge(f"vLLM {vllm.__version__} {what}: {type(error).__name__}: {cause}") from error
