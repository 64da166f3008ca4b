"""Grammars and the reasoning parser. vLLM's own StructuredOutputManager runs on top of these."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from vllm.reasoning import ReasoningParser
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.standins.blame import Replayed
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.tap.outside import grammar_args
from vllm_trace.traces.events import GRAMMAR_READY


class Compiler:
    """Replaces the manager's thread pool: a grammar is compiled when the world says that it is ready."""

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

    def __init__(self, link: Link, compiler: Compiler) -> None:
        self._link, self._compiler = link, compiler

    def get(self, name: str) -> "RecordedBackend":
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
        return thaw(self._link.ask(f"grammar.{method}", self._request_id, grammar_args(args)).get("value", neutral))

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
