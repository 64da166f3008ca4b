"""Data parallelism: record what the other ranks made an engine decide. It can replay alone, and be told so."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import DPEngineCoreProc

from vllm_trace.engine.features.base import Feature
from vllm_trace.engine.interface import Replayed
from vllm_trace.engine.standins.link import Link, ours, subclass_with
from vllm_trace.engine.tap.answers import Question, wrap
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev

_DECIDED_WITH_PEERS = ("_should_throttle_prefills", "_pause_complete")


class DataParallel(Feature):
    @staticmethod
    def describe(core: Any) -> ev.Fields:
        rank = getattr(core, "engine_index", None)
        return {"data_parallel": isinstance(core, DPEngineCoreProc), "data_parallel_rank": rank}

    def attach(self, core: Any, header: ev.Fields) -> None:
        if (hold := _prefill_hold(core, header)) is not None:
            own = getattr(type(hold), "hold", None)
            read: Any = own.__get__ if isinstance(own, property) else lambda it: vars(it)["hold"]
            _read_hold_from(hold, self.recording(lambda: read(hold), lambda args: Question(ev.PREFILL_HOLD)))
        if not hasattr(core, "dp_group"):
            return
        if ev.MAY_RESUME in header.get("records", ()):
            wrap(core, calls.RESUME, self._resume_scheduler)
        wrap(core, "_has_global_unfinished_reqs", self._synchronize, core)
        for name in filter(functools.partial(hasattr, core), _DECIDED_WITH_PEERS):
            setattr(core, name, self.recording(getattr(core, name), functools.partial(_question, name)))

    def _synchronize(self, core: Any, method: Callable[..., Any], *args: Any) -> Any:
        self.log.emit(lambda: ev.Note(ev.DP_TURN, None, {"value": [core.current_wave, core.step_counter + 1]}))
        running = method(*args)
        if running != core.engines_running:
            self.log.emit(ev.Note, ev.ENGINES_RUNNING, None, {"value": running})
        return running

    def _resume_scheduler(self, method: Callable[[], Any]) -> Any:
        """An engine refuses to resume while its peers have yet to agree to the pause."""
        has_resumed = False
        try:
            result = method()
            has_resumed = True
            return result
        finally:
            if self.log.inside:
                self.log.emit(ev.Answer, ev.MAY_RESUME, None, {"value": has_resumed})

    @staticmethod
    def stand_in(core: Any, link: Link, header: ev.Fields) -> None:
        ask = ours(link.ask)

        def decide(name: str, alone: Callable[[], Any]) -> Any:
            answer = ask(*_question(name, ()))
            return answer["value"] if "value" in answer else alone()

        def resume_if_allowed(resume: Callable[[], Any]) -> Any:
            if not ask(ev.MAY_RESUME).get("value", True):
                raise Replayed("the recorded engine refused to resume")
            return resume()

        if header.get("data_parallel") and link.rank is None:
            core.dp_group = None
            for name in _DECIDED_WITH_PEERS:
                wrap(core, name, decide, name)
            if ev.MAY_RESUME in header.get("records", ()):
                wrap(core, calls.RESUME, resume_if_allowed)
        if (hold := _prefill_hold(core, header)) is not None:
            _read_hold_from(hold, lambda: bool(ask(ev.PREFILL_HOLD).get("value")))


def _question(method: str, args: tuple[Any, ...]) -> Question:
    return Question(f"data_parallel.{method}")


def _prefill_hold(core: Any, header: ev.Fields) -> Any:
    """The object through which the ranks agree to hold back prefills, if this release and this trace have it."""
    return getattr(core.scheduler, "prefill_hold", None) if ev.PREFILL_HOLD in header.get("records", ()) else None


def _read_hold_from(owner: Any, read: Callable[[], Any]) -> None:
    attribute = property(lambda it: read(), lambda it, value: vars(it).update(hold=value))
    owner.__class__ = subclass_with(type(owner), {"hold": attribute})
