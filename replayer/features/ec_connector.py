"""The encoder-cache connector. Only recordings have one."""

from typing import Any

from vllm_trace.replayer.features.base import Feature, Question, RecordedAnswers
from vllm_trace.replayer.state.run_state import Observer
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life


class _Waiting(Observer):
    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        """An engine that waits for an encoder's output, or has yet to send one, has not stalled."""
        if (event.name, event.fields.get("value")) in _NOT_YET:
            self.state.quiet_turns = 0


_NOT_YET = [(f"{ev.EC_CONNECTOR}.ensure_cache_available", False), (f"{ev.EC_CONNECTOR}.has_pending_push_work", True)]


class _InTheirOrder(RecordedAnswers):
    def answer(self, question: Question, args: list[Any], *, diverged: bool) -> ev.Fields:
        if diverged:
            self.state.caveat("the encoder-cache connector's answers fit only the recorded run, and this one left it")
        return super().answer(question, args, diverged=diverged)


class EcConnector(Feature):
    answer_prefix, observers, recorded_answers = ev.EC_CONNECTOR, (_Waiting,), _InTheirOrder
