"""What the tap knows about one engine beyond the engine's own objects. A checkpoint saves it, and a restore sets it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from vllm_trace.engine.tap import capture
from vllm_trace.engine.tap.answers import FeatureTap
from vllm_trace.engine.tap.hashes import HashNotes
from vllm_trace.engine.tap.log import Log, Sink
from vllm_trace.engine.tap.pauses import Pauses
from vllm_trace.traces.events import Fields


class TapState:
    def __init__(self, core: Any, sink: Sink, features: Sequence[type[FeatureTap]]) -> None:
        self.log = Log(sink)
        self.header: Fields = {}
        self.pins: Counter[int] = Counter()
        """By block id, the references that a KV connector holds."""
        self.features = [feature(self.log, self.pins) for feature in features]
        self.hashes = HashNotes(core.scheduler, self.log)
        self.pauses = Pauses(core, self.log)
        self._batches: dict[int, capture.Launched] = {}
        self._calls: dict[int, str] = {}

    def batch_of(self, scheduler_output: Any) -> int:
        return self._batches.get(id(scheduler_output), (0,))[0]

    def note_batch(self, number: int, scheduler_output: Any) -> None:
        self._batches[id(scheduler_output)] = capture.launched(number, scheduler_output)

    def expect_reply(self, call_id: int, name: str) -> None:
        self._calls[call_id] = name
