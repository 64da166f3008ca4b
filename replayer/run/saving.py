"""Save a run as a new trace, with checkpoints."""

import time
from collections.abc import Callable

from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.tap.unpack import unpack_checkpoint
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.writer import StreamWriter

_HAS_CHECKPOINTS = Rule("warning", "A saved run has checkpoints")


class Saver(Observer):
    def __init__(
        self,
        state: RunState,
        engine: RunningEngine,
        writer: StreamWriter,
        origin: ev.Checkpoint | None,
        every: int,
        clock: Callable[[], int | None],
    ) -> None:
        """Where `clock` gives None, events get the time at which they are replayed."""
        super().__init__(state)
        self._writer, self._engine, self._has_started = writer, engine, False
        self._origin, self._every, self._due = origin, every, state.step + every
        self._began, self._clock = time.monotonic_ns(), clock

    def _now(self) -> int:
        simulated = self._clock()
        return (time.monotonic_ns() - self._began) // 1000 if simulated is None else simulated

    def on_event(self, event: ev.Event) -> None:
        """What a restored engine inherits comes before its `Start`, and is in the checkpoint already."""
        self._has_started |= isinstance(event, ev.Start)
        if isinstance(event, ev.Start) and self._clock() is None:
            event = ev.Start({**event.fields, ev.HAS_REPLAY_TIMES: True})
        if isinstance(event, ev.Start) and self._origin is not None:
            header = {**event.fields, ev.AT_CHECKPOINT: self._origin.header.get(ev.AT_CHECKPOINT, {})}
            self._writer.add_checkpoint(self._origin._replace(header=header, time_us=0))
        elif self._has_started:
            self._writer.add(ev.Stamped(self.state.step, self._now(), event))

    def on_rest(self, *, crashed: bool) -> None:
        try:
            values = self._engine.checkpoint() if self.state.step >= self._due and not crashed else None
        except CannotJudge as error:
            values, self._due = None, self.state.step + self._every
            self.state.report(_HAS_CHECKPOINTS, None, str(error))
        if values is not None:
            self._writer.add_checkpoint(unpack_checkpoint(self.state.step, self._now(), values))
            self._due = self.state.step + self._every

    def end(self, *, is_whole: bool) -> None:
        last = ev.End() if is_whole else ev.Gap("the replay that wrote this trace could not go on")
        self._writer.add(ev.Stamped(self.state.step, self._now(), last))
