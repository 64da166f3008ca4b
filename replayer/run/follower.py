"""The follower: replay a stream as it is recorded, run the checks, and take the checkpoints that the server is spared.

Each checkpoint is proven by going on from it, in a new engine. That also frees the old one's state. It runs on the
server's own Python and vLLM, between two pipes of the packer (`recorder/following.py`), and says:

    ["checkpoint", segment, step, time_us, values]
    ["finding", segment, {...}]
    ["lost", why, for good]      until the server takes a checkpoint
    ["retired"]                  start another
"""

import dataclasses
import gc
import itertools
import os
import resource
import struct
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from vllm_trace.engine.process.spawn import importing_vllm
from vllm_trace.engine.tap.unpack import unpack_checkpoint
from vllm_trace.replayer.drivers.exact import ExactDriver
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import TraceError

if TYPE_CHECKING:
    from vllm_trace.engine.running import RunningEngine
    from vllm_trace.replayer.checks.content import Content

_LENGTH = struct.Struct("<I")
_WARM_UP, _MOST_GROWTH = 8, 1.3
"""Engine after engine fragments the heap. Past this growth since its first few, it makes way for a new process."""
_LEAST_SECONDS, _RATION = 1.5, 4
"""Inside a window a checkpoint is taken after so much replaying, and at least so many times what one costs."""


class _Follower:
    def __init__(self) -> None:
        self._to_packer = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._frames = self._read()
        self._next: ev.Checkpoint | ev.Fields | None = None
        """Where the next engine starts: a checkpoint, or the header."""
        self._content: Content | None = None
        self._begins_a_window = False
        self._due = self._cost = 0.0
        self.segment = self._time_us = 0
        self._content_holds = False

    def _read(self) -> Iterator[Any]:
        pipe = sys.stdin.buffer
        while len(header := pipe.read(_LENGTH.size)) == _LENGTH.size:
            yield msgspec.msgpack.decode(pipe.read(*_LENGTH.unpack(header)))
        os._exit(0)

    def send(self, *message: Any) -> None:
        data = msgspec.msgpack.encode(message)
        self._to_packer.write(_LENGTH.pack(len(data)) + data)
        self._to_packer.flush()

    def _events(self) -> Iterator[ev.Stamped | None]:
        """None between two segments. They end where an engine has to start anew."""
        for kind, step, time_us, values in self._frames:
            if kind == "segment":
                is_next, self._begins_a_window = step == self.segment + 1, values[0]
                if is_next:
                    yield None
                self.segment = step
                if self._next is not None or not is_next:
                    return
            elif kind in ("checkpoint", "start"):
                self._next = unpack_checkpoint(step, time_us, values) if kind == "checkpoint" else values[0]
                self._content = None
                return
            else:
                self._time_us = time_us
                yield ev.Stamped(step, time_us, ev.KINDS[kind](*values))

    def run(self) -> None:
        usual = 0
        for number in itertools.count():
            while self._next is None:
                for _ in self._events():
                    pass
            start, self._next = self._next, None
            try:
                self._follow(start)
            except TraceError as error:
                self.send("lost", str(error), not isinstance(start, ev.Checkpoint))
            gc.collect()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            usual = peak if number < _WARM_UP else usual
            if peak > _MOST_GROWTH * usual:
                self.send("retired")
                os._exit(0)

    def _follow(self, start: ev.Checkpoint | ev.Fields) -> None:
        from vllm_trace.engine.build import restored_engine
        from vllm_trace.replayer.run.loop import Runner, run_engines

        header, began = start.header if isinstance(start, ev.Checkpoint) else start, time.process_time()
        engine = restored_engine(header, verify=True)
        if isinstance(start, ev.Checkpoint):
            engine.restore(start)
        state = RunState(engine.probe, header.get("steps_before", 0))
        driver = ExactDriver(self._until_a_checkpoint(engine, state), header, knows_rows=False)
        runner = Runner(engine, state, driver, [_Reporter(state, self)])
        if self._content is not None:
            runner.content.take_over(self._content)
        self._due = time.process_time() + max(_LEAST_SECONDS, _RATION * (self._cost + time.process_time() - began))
        (run,) = run_engines(runner)
        self._content = runner.content if self._next is not None and self._content_holds else None
        if run.fidelity.crash is None and run.fidelity.divergence:
            self.send("lost", f"its replay {run.fidelity.divergence}", False)
        elif run.fidelity.crash is None and run.obstacle:
            self.send("lost", run.obstacle.message, False)

    def _until_a_checkpoint(self, engine: "RunningEngine", state: RunState) -> Iterator[ev.Stamped]:
        self._content_holds = False
        for stamped in self._events():
            if stamped is not None:
                yield stamped
                continue
            yield ev.Stamped(state.step, 0, ev.Resume())  # has the engine finish what it was given
            began = time.process_time()
            if (self._begins_a_window or began > self._due) and (values := engine.checkpoint()) is not None:
                self.send("checkpoint", self.segment + 1, state.step, self._time_us, values)
                self._next, self._content_holds = unpack_checkpoint(state.step, self._time_us, values), True
                self._cost = time.process_time() - began


class _Reporter(Observer):
    def __init__(self, state: RunState, follower: _Follower) -> None:
        super().__init__(state)
        self._follower, self._told = follower, 0

    def on_rest(self, *, crashed: bool) -> None:
        for finding in self.state.findings[self._told :]:
            self._follower.send("finding", self._follower.segment, dataclasses.asdict(finding))
            self._told += 1


def main() -> None:
    os.nice(10)
    follower = _Follower()
    with importing_vllm():
        from vllm_trace.engine.standins import platform

        platform.install()
        import vllm_trace.replayer.run.loop  # noqa: F401
    follower.run()


if __name__ == "__main__":
    main()
