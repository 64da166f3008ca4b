"""Pausing and resuming the scheduler, and sleep mode."""

import random
from collections.abc import Callable, Sequence

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.base import Exercise, Feature
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import no_actions

AWAKE = Rule("lifetime", "No batch runs while any memory is asleep")
STAYS_PAUSED = Rule("lifetime", "A paused engine starts no request, and in the mode keep computes nothing")
TAKES_EFFECT = Rule("lifetime", "A pause, resume, sleep or wake-up that is answered without an error has taken effect")

_SLEEP, _WAKE_UP = "sleep", "wake_up"
_CALLS = (calls.PAUSE, calls.RESUME, "pause_generation", _SLEEP, _WAKE_UP)
_WAYS_TO_WAKE = ([None], [["weights"], ["kv_cache"]], [["kv_cache"], ["weights"]], [["scheduling"], ["weights"], None])


class _SleepCheck(Observer):
    _is_overruled = False
    """The client itself has told an engine to go on that is asleep, or is about to be."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call):
            is_falling_asleep = any(it.name == _SLEEP for it in self.state.unanswered)
            sleeps = is_falling_asleep or bool(self.state.probe.asleep)
            self._is_overruled &= sleeps
            if event.name in _CALLS:
                # A pause that lets its requests finish sets them going too.
                self._is_overruled |= is_falling_asleep if event.name == _WAKE_UP else sleeps

    def on_schedule(self, batch: Batch) -> None:
        self._check(batch, "is launched")

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        self._check(batch, "is still in flight")

    def _check(self, batch: Batch, how: str) -> None:
        if batch.rows and (tags := self.state.probe.asleep) and not self._is_overruled:
            self.state.report(AWAKE, None, f"batch {batch.step} {how} with {' and '.join(sorted(tags))} asleep")


class _PauseCheck(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._keeps = False
        self._came_since: set[Life] = set()

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call) and event.name in _CALLS:
            self._keeps = event.name == calls.PAUSE and event.fields.get("args", [])[:1] == ["keep"]
            self._came_since.clear()

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        if what == "submit" and self.state.probe.paused:
            life = self.state.lives.latest[request_id]
            if ev.INHERITED not in life.submit.fields:  # a checkpoint's request may have started before the pause
                self._came_since.add(life)

    def on_schedule(self, batch: Batch) -> None:
        for request_id, row in batch.rows.items() if self._keeps or self._came_since else ():
            if (self._keeps or row.track.life in self._came_since) and self.state.probe.paused:
                self.state.report(STAYS_PAUSED, request_id, f"it is in batch {batch.step}")


class _EffectCheck(Observer):
    """Only a call that no other has overtaken is judged."""

    _alone: ev.Call | None = None
    _was_asleep = False

    def on_event(self, event: ev.Event) -> None:
        state = self.state
        if isinstance(event, ev.Call) and event.name in _CALLS and state.probe.is_predictable:
            self._alone, self._was_asleep = None if state.unanswered else event, bool(state.probe.asleep)
        elif isinstance(event, ev.Reply) and self._alone and event.name == self._alone.name:
            call, self._alone = self._alone, None
            if event.message is None and (missing := self._missing_effect(call)):
                state.report(TAKES_EFFECT.broken_as(call.name), None, f"after {call.name}, {missing}")

    def _missing_effect(self, call: ev.Call) -> str | None:
        probe, args = self.state.probe, call.fields.get("args", [])
        if call.name == _WAKE_UP:
            if still := sorted(it for it in probe.asleep if not args or args[0] is None or it in args[0]):
                return f"{' and '.join(still)} is still asleep"
            return "the scheduler is still paused" if probe.paused and not probe.asleep else None
        if probe.paused == (call.name == calls.RESUME):
            return f"the scheduler is {'still' if probe.paused else 'not'} paused"
        if call.name == _SLEEP and not self._was_asleep and bool(probe.asleep) != (args[:1] != [0]):
            return f"the memory is {'' if probe.asleep else 'not '}asleep"
        clears = args[1:2] == [True] if call.name == calls.PAUSE else call.name == _SLEEP and args[:1] != [0]
        return "the prefix cache is not empty" if clears and probe.has_cached_blocks else None


class Pauses(Feature):
    name, share = "pauses", 0.2
    observers = (_SleepCheck, _PauseCheck, _EffectCheck)
    exercise = Exercise(
        "a pause",
        """{do="submit", id="a", prompt="100-119", max_tokens=12}, {do="step", times=3},
        {do="call", method="pause_scheduler", args=["keep", false]}, {do="step", times=3},
        {do="call", method="resume_scheduler"},""",
        ("pause", "sleep"),
    )
    ingredients = {
        "a pause": no_actions(lambda it: isinstance(it, s.Utility) and it.method in _CALLS),
        "sleep mode": no_actions(lambda it: isinstance(it, s.Utility) and it.method in (_SLEEP, _WAKE_UP)),
    }

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        if rng.random() >= 0.25:
            return ()
        mode = rng.choice(["keep", "keep", "abort", "wait"])
        if rng.random() < 0.4:
            # A client waits for the answer to `sleep`, which comes once the engine has drained.
            lines: list[s.Line] = [s.Utility(_SLEEP, (rng.choice([0, 1, 1, 2]), mode)), s.Drain()]
            for tags in rng.choice(_WAYS_TO_WAKE):
                lines += [*actions()[: rng.randint(0, 1)], s.Step(), s.Utility(_WAKE_UP, (tags,) if tags else ())]
            return lines
        pause = s.Utility(calls.PAUSE, (mode, rng.random() < 0.3))
        return pause, *actions()[: rng.randint(0, 1)], s.Step(rng.randint(1, 3)), s.Utility(calls.RESUME)
