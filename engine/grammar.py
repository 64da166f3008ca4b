"""Follow a request's grammar and reasoning apart from the engine, to know what the engine's own should say.

vLLM's backend compiles the grammar. From there on only xgrammar's matcher and the reasoning parser are asked, one token
at a time, with none of the scheduler's or the StructuredOutputManager's bookkeeping.
"""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgrammar
from vllm.reasoning import ReasoningParserManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.request import get_structured_output_key

from vllm_trace.engine.serde.thaw import engine_core_request
from vllm_trace.traces.events import Submit
from vllm_trace.traces.scenario.schema import REASONING_END

_latest: list[Any] = []


class ReferenceGrammar:
    def __init__(self, matcher: Any, vocab_size: int, parser: Any, prompt: list[int]) -> None:
        """`parser` is None if the request does not reason."""
        self._matcher, self._vocab_size, self._parser, self._tokens = matcher, vocab_size, parser, list(prompt)
        self._mask = xgrammar.allocate_token_bitmask(1, vocab_size)
        self.is_reasoning = parser is not None
        self.content: list[int] = []
        """The tokens that the grammar has taken."""
        # A token such as <tool_call> ends reasoning and is the first of the answer.
        openers = set(getattr(parser, "implicit_reasoning_end_token_ids", ()))
        self._openers = openers.intersection(self._by_the_grammar()) if openers else set()
        self._barred = openers - self._openers

    @property
    def is_over(self) -> bool:
        return bool(self._matcher.is_terminated())

    @property
    def end_of_reasoning(self) -> int:
        """A token that ends it."""
        return min(self._openers, default=REASONING_END)

    def allowed(self) -> Sequence[int]:
        """The tokens that may come next, in rising order."""
        if not self.is_reasoning:
            return self._by_the_grammar()
        everything = range(self._vocab_size)
        return [it for it in everything if it not in self._barred] if self._barred else everything

    def _by_the_grammar(self) -> list[int]:
        self._matcher.fill_next_token_bitmask(self._mask, 0)
        bits = np.unpackbits(self._mask.numpy()[0].view(np.uint8), bitorder="little")
        return list(np.flatnonzero(bits[: self._vocab_size]).tolist())

    def advance(self, token: int) -> bool:
        """Returns False if the grammar refuses the token."""
        if self.is_reasoning:
            self._tokens.append(token)
            is_content = token in self._openers or token in self._barred
            self.is_reasoning = not (is_content or self._parser.is_reasoning_end_streaming(self._tokens, [token]))
            if not is_content:
                return True
        self.content.append(token)
        return bool(self._matcher.accept_token(token))


def reference_grammar(config: Any, tokenizer: Any, submit: Submit) -> ReferenceGrammar | None:
    """None if its grammar does not compile."""
    request, settings = engine_core_request(submit), config.structured_outputs_config
    params, vocab_size = request.sampling_params, config.model_config.get_vocab_size()
    with contextlib.suppress(Exception):
        compile_grammar = _backend(config, tokenizer).compile_grammar
        knows_stops = "stop_token_ids" in inspect.signature(compile_grammar).parameters
        stops = {"stop_token_ids": params.all_stop_token_ids} if knows_stops else {}
        matcher = compile_grammar(*get_structured_output_key(params.structured_outputs), **stops).matcher
        parser, prompt = None, submit.prompt_token_ids or []
        if settings.reasoning_parser and not settings.enable_in_reasoning and not submit.fields.get("reasoning_ended"):
            parser = ReasoningParserManager.get_reasoning_parser(settings.reasoning_parser)(tokenizer=tokenizer)
        reasons = parser is not None and not parser.is_reasoning_end(prompt)
        return ReferenceGrammar(matcher, vocab_size, parser if reasons else None, prompt)
    return None


def _backend(config: Any, tokenizer: Any) -> Any:
    """The cases of a search share one config, and a backend takes longer to make than a case to run."""
    if not _latest or _latest[0].vllm_config is not config:
        _latest[:] = [XgrammarBackend(config, tokenizer=tokenizer, vocab_size=config.model_config.get_vocab_size())]
    return _latest[0]
