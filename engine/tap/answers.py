"""Record what the outside world tells the engine, as `Answer` events. Each feature says which methods to watch."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from vllm_trace.engine.serde.freeze import freeze
from vllm_trace.engine.tap.crash import message_of
from vllm_trace.engine.tap.log import Log
from vllm_trace.traces.events import Answer, Fields


class Question(NamedTuple):
    name: str
    request_id: str | None = None
    args: Sequence[Any] = ()
    """The arguments that are worth recording."""


class FeatureTap:
    """The part of a feature that runs in a live server. There is one for each tapped engine."""

    def __init__(self, log: Log, pins: Counter[int]) -> None:
        self.log, self.pins = log, pins

    def attach(self, core: Any, header: Fields) -> None:
        """Wrap the methods through which this feature's answers reach the engine."""

    def on_submit(self, request: Any) -> None:
        """A request is about to reach the scheduler."""

    def pending_answers(self, request_id: str) -> Iterable[Answer]:
        """For a checkpoint: the answers that started work for this request which is still under way."""
        return ()

    def resume(self, core: Any, pending: Sequence[Answer]) -> None:
        """The engine was restored from a checkpoint with these `pending_answers`, and has just been tapped."""

    def recording(self, method: Callable[..., Any], question: Callable[[tuple[Any, ...]], Question]) -> Any:
        """Wrap `method` so that each call by the engine is recorded. `question` gets the call's arguments."""
        log = self.log

        def recorded(*args: Any, **kwargs: Any) -> Any:
            if log.is_answering or not log.inside:
                return method(*args, **kwargs)
            arguments = (*args, *kwargs.values())
            asked, before = log.attempt(question, arguments), log.attempt(self.before_answer, arguments)
            log.is_answering = True
            try:
                value = method(*args, **kwargs)
            except Exception as error:
                log.emit(lambda it: Answer(asked.name, asked.request_id, raised(it)), error)
                raise
            finally:
                log.is_answering = False
            if answer := log.attempt(self.answer_event, asked, value, arguments, before):
                log.emit(lambda: answer)
            return value

        return recorded

    def before_answer(self, arguments: tuple[Any, ...]) -> Any:
        """Returns what `answer_event` needs to know of the time before the call."""

    def answer_event(self, question: Question, value: Any, arguments: tuple[Any, ...], before: Any) -> Answer:
        fields: Fields = {"args": question.args} if question.args else {}
        if value is not None:
            fields["value"] = freeze(value)
        return Answer(question.name, question.request_id, fields)


def raised(error: BaseException) -> Fields:
    """The fields of an answer that was an exception."""
    return {"raised": {"type": type(error).__name__, "message": message_of(error)}}


def wrap(owner: Any, name: str, handler: Callable[..., Any], *bound: Any) -> None:
    """Have `handler(*bound, method, ...)` take the calls of one object's method, if this release has that method."""
    method = getattr(owner, name, None)
    if method is not None:
        tapped = functools.partial(handler, *bound, method)
        # vLLM reads a utility method's signature to convert its arguments.
        tapped.__wrapped__, tapped.__name__ = method, name  # type: ignore[attr-defined]
        setattr(owner, name, tapped)
