"""Save a run as a new trace, with checkpoints. This runs in the engine's process."""

import time
from pathlib import Path

from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.tap.unpack import unpack_checkpoint
from vllm_trace.replayer.state.run_state import Rule, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.writer import StreamWriter

_HAS_CHECKPOINTS = Rule("warning", "A saved run has checkpoints")


class Saver:
    def __init__(
        self, trace: Path, engine: RunningEngine, state: RunState, origin: ev.Checkpoint | None, every: int
    ) -> None:
        self._writer, self._engine, self._state = StreamWriter(trace), engine, state
        self._origin, self._every, self._due = origin, every, state.step + every
        self._began = time.monotonic_ns()

    def _now(self) -> int:
        return (time.monotonic_ns() - self._began) // 1000

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.Start) and self._origin is not None:
            header = {**event.fields, ev.AT_CHECKPOINT: self._origin.header.get(ev.AT_CHECKPOINT, {})}
            self._writer.add_checkpoint(self._origin._replace(header=header, time_us=0))
        else:
            self._writer.add(ev.Stamped(self._state.step, self._now(), event))

    def at_rest(self) -> None:
        try:
            values = self._engine.checkpoint() if self._state.step >= self._due else None
        except CannotJudge as error:
            values, self._due = None, self._state.step + self._every
            self._state.report(_HAS_CHECKPOINTS, None, str(error))
        if values is not None:
            self._writer.add_checkpoint(unpack_checkpoint(self._state.step, self._now(), values))
            self._due = self._state.step + self._every

    def close(self) -> None:
        self._writer.close()
