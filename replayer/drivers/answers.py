"""Write the answer of a request with a grammar in advance, so that its drafts can be right like any others."""

import zlib
from typing import TYPE_CHECKING

from vllm_trace.traces.requests import Life, stop_tokens_of
from vllm_trace.traces.scenario.schema import REASONING_WORDS, Send

if TYPE_CHECKING:
    from vllm_trace.engine.probe import Probe

_IN_ADVANCE = 64
"""So many tokens after its reasoning. Later ones are picked under the engine's mask, and their drafts are wrong."""


def answer_under_a_grammar(send: Send, life: Life, probe: "Probe") -> tuple[int, ...]:
    """Its `says`, then its reasoning up to the marker, then tokens that its grammar allows. Empty without a grammar."""
    if send.resumable or (grammar := probe.reference_grammar(life.submit)) is None:
        return ()
    stops, tokens = stop_tokens_of(life.submit), list(send.says)
    if not all(not grammar.is_over and grammar.advance(token) for token in tokens):
        return ()
    length = min(max(send.reasoning, len(tokens)) + _IN_ADVANCE, send.max_tokens, probe.limits.max_model_len)
    while len(tokens) < length and not grammar.is_over:
        if grammar.is_reasoning and send.reasoning and len(tokens) + 1 >= send.reasoning:
            token = grammar.end_of_reasoning
        else:
            words = range(max(REASONING_WORDS) + 1, probe.limits.vocab_size)
            if not (choices := words if grammar.is_reasoning else grammar.allowed()):
                break
            first = zlib.crc32(repr((life.key, len(tokens))).encode()) * 2654435761 >> 16
            tries = [choices[(first + n) % len(choices)] for n in range(len(stops) + 1)]
            token = next((it for it in tries if it not in stops), tries[0])
        grammar.advance(token)
        tokens.append(token)
    return tuple(tokens)
