"""Grammars and the reasoning parser: record their answers, and stand in for them in a replay.

vLLM's own StructuredOutputManager runs on top of the stand-ins. A scenario compiles real grammars, and only the
moment at which one is ready is the driver's. A recording has no tokenizer, so there every answer is the driver's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from vllm.reasoning import ReasoningParser
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from vllm_trace.engine.features.base import Feature
from vllm_trace.engine.interface import Replayed
from vllm_trace.engine.serde.revive import SavedGrammar
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.tap.answers import Question, raised, wrap
from vllm_trace.traces.events import GRAMMAR_READY, Answer, Fields

_GRAMMAR_METHODS = ("accept_tokens", "validate_tokens", "is_terminated", "rollback")


class StructuredOutput(Feature):
    @staticmethod
    def describe(core: Any) -> Fields:
        manager = core.structured_output_manager
        return {"reasoner": bool(getattr(manager, "reasoner", None) or getattr(manager, "reasoner_cls", None))}

    def attach(self, core: Any, header: Fields) -> None:
        """Older releases share one reasoning parser between requests; newer ones build one for each."""
        manager = core.structured_output_manager
        if getattr(manager, "reasoner", None) is not None:
            manager.reasoner = _TappedReasoner(manager.reasoner, self)
        elif (build := getattr(manager, "reasoner_cls", None)) is not None:
            manager.reasoner_cls = lambda *args, **kwargs: _TappedReasoner(build(*args, **kwargs), self)

    def on_submit(self, request: Any) -> None:
        structured = request.structured_output_request
        grammar = structured and structured._grammar
        if isinstance(grammar, Future):
            wrap(structured, "_check_grammar_completion", self._check_completion, request.request_id, structured)
        elif grammar is not None and not isinstance(grammar, Exception):
            self._tap_grammar(request.request_id, grammar)

    def _check_completion(self, request_id: str, structured: Any, check: Callable[[], bool]) -> bool:
        """Compilation runs on another thread, so the step at which a grammar is ready is an input."""
        if not isinstance(structured._grammar, Future) or not self.log.inside:
            return check()
        try:
            done = check()
        except Exception as error:
            self.log.emit(Answer, GRAMMAR_READY, request_id, raised(error))
            raise
        grammar: Any = structured._grammar
        failed = isinstance(grammar, Exception)
        self.log.emit(Answer, GRAMMAR_READY, request_id, raised(grammar) if failed else {"value": done})
        if done and not failed:
            self.log.attempt(self._tap_grammar, request_id, grammar)
        return done

    def _tap_grammar(self, request_id: str, grammar: Any) -> None:
        for name in _GRAMMAR_METHODS:
            question = functools.partial(_question, name, request_id)
            setattr(grammar, name, self.recording(getattr(grammar, name), question))

    def resume(self, core: Any, pending: Sequence[Answer]) -> None:
        for request in core.scheduler.requests.values():
            self.on_submit(request)

    @staticmethod
    def stand_in(core: Any, link: Link, header: Fields) -> None:
        manager = core.structured_output_manager
        manager.executor = _Compiler(link)
        if not header:
            return
        backend = RecordedBackend(link, manager.executor)
        setattr(manager, "backends" if hasattr(manager, "backends") else "backend", backend)
        if header["reasoner"] and hasattr(manager, "reasoner_cls"):
            manager.tokenizer, manager.reasoner_cls = None, lambda *args, **kwargs: RecordedReasoner(link)
        elif header["reasoner"]:
            manager.reasoner = RecordedReasoner(link)

    @staticmethod
    def restore(core: Any, link: Link) -> None:
        for request in core.scheduler.requests.values():
            structured = request.structured_output_request
            saved = structured and structured._grammar
            if isinstance(saved, SavedGrammar) and saved.is_compiling:
                core.structured_output_manager.grammar_init(request)
            elif isinstance(saved, SavedGrammar) and saved.error is not None:
                structured._grammar = type(str(saved.error), (Replayed,), {})()
            elif saved is not None:
                structured._grammar = RecordedGrammar(link, request.request_id)


def _question(method: str, request_id: str, args: tuple[Any, ...]) -> Question:
    """Its argument is the tokens in question, or how many to roll back."""
    return Question(f"grammar.{method}", request_id, [it if isinstance(it, int) else list(it) for it in args[-1:]])


class _TappedReasoner:
    """Passes everything on to the reasoning parser, and records what comes back."""

    def __init__(self, parser: Any, tap: Feature) -> None:
        self._parser, self._tap = parser, tap

    def __getattr__(self, name: str) -> Any:
        member, question = getattr(self._parser, name), Question(f"reasoner.{name}")
        if callable(member):
            return self._tap.recording(member, lambda args: question)
        return self._tap.recording(lambda: member, lambda args: question)()


class _Compiler:
    """Replaces the manager's thread pool: a grammar is compiled when the driver says that it is ready."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.request_id = ""
        self.error: dict[str, str] | None = None

    def submit(self, function: Callable[..., Any], request: Any, *args: Any) -> Future[Any]:
        def resolve(future: Future[Any]) -> None:
            answer = ours(self._link.ask)(GRAMMAR_READY, request.request_id, [])
            if answer.get("value", self._link.tap is not None and self._link.tap.log.inside):
                self.request_id, self.error = request.request_id, answer.get("raised")
                try:
                    future.set_result(function(request, *args))
                except Exception as error:
                    future.set_exception(error)

        return _Compiling(resolve)


class _Compiling(Future[Any]):
    def __init__(self, resolve: Callable[[Future[Any]], None]) -> None:
        super().__init__()
        self._resolve = resolve

    def done(self) -> bool:
        if not super().done():
            self._resolve(self)
        return super().done()

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            raise TimeoutError
        return super().result()


class RecordedBackend:
    """Every backend at once, for a replay that has no tokenizer."""

    def __init__(self, link: Link, compiler: _Compiler) -> None:
        self._link, self._compiler = link, compiler

    def get(self, name: str) -> RecordedBackend:
        """Newer releases look their backend up by name."""
        return self

    def compile_grammar(self, *args: Any, **kwargs: Any) -> Any:
        if error := self._compiler.error:
            # Only the name and the message are the recorded exception's. Its class is never imported.
            raise type(str(error["type"]), (Replayed,), {})(error["message"])
        return RecordedGrammar(self._link, self._compiler.request_id)

    def allocate_token_bitmask(self, rows: int) -> Any:
        return torch.full((rows, 1), -1, dtype=torch.int32)


class RecordedGrammar(StructuredOutputGrammar):
    def __init__(self, link: Link, request_id: str) -> None:
        self._link, self._request_id = link, request_id

    @ours
    def _verdict(self, method: str, args: tuple[Any, ...], neutral: Any) -> Any:
        return thaw(self._link.ask(*_question(method, self._request_id, args)).get("value", neutral))

    def accept_tokens(self, request_id: str, tokens: list[int]) -> Any:
        return self._verdict("accept_tokens", (tokens,), True)

    def validate_tokens(self, tokens: list[int]) -> Any:
        return self._verdict("validate_tokens", (tokens,), list(tokens))

    def is_terminated(self) -> Any:
        return self._verdict("is_terminated", (), False)

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        bitmask[batch_index].fill_(-1)

    def rollback(self, num_tokens: int) -> None:
        self._verdict("rollback", (num_tokens,), None)

    def reset(self) -> None:
        """The verdicts come from the recording, so there is no state to reset."""


class RecordedReasoner:
    def __init__(self, link: Link) -> None:
        self._link = link

    def __getattr__(self, name: str) -> Any:
        @ours
        def answer(*args: Any, **kwargs: Any) -> Any:
            return thaw(self._link.ask(f"reasoner.{name}", None, []).get("value"))

        return answer if callable(getattr(ReasoningParser, name, None)) else answer()
