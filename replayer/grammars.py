"""What a recording shows of a request's grammar, as one automaton.

Other code asks other questions: it may validate drafts that the recorded code offered one by one. The answers must
never contradict each other, or vLLM would raise for our sake. So a token is allowed unless it is known not to be.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_trace.traces import events as ev

State = tuple[int, ...]

_DRAFTS_AT_MOST = 32
"""Two states of one grammar differ only in the drafts that it is trying out."""


def state_of(accepted: Sequence[int], more: Sequence[int] = ()) -> State:
    return len(accepted) + len(more), *[*accepted[-_DRAFTS_AT_MOST:], *more][-_DRAFTS_AT_MOST:]


@dataclass
class Grammar:
    refused: dict[State, list[int]] = field(default_factory=dict)
    terminated: dict[State, bool] = field(default_factory=dict)

    def learn(self, event: ev.Answer, accepted: Sequence[int]) -> None:
        """`accepted` are the tokens that it had taken when it was asked."""
        value, (tokens, *_) = event.fields.get("value"), event.fields.get("args") or [[]]
        if event.name == ev.GRAMMAR_TERMINATED and value:
            self.terminated[state_of(accepted)] = True
        elif event.name == ev.GRAMMAR_VALIDATE and isinstance(value, list) and len(value) < len(tokens):
            self.refused.setdefault(state_of(accepted, value), []).append(tokens[len(value)])
        elif event.name == ev.GRAMMAR_ACCEPT and value is False and len(tokens) == 1:
            self.refused.setdefault(state_of(accepted), []).append(tokens[0])

    def answer(self, name: str, args: list[Any], accepted: Sequence[int]) -> ev.Fields:
        if name == ev.GRAMMAR_TERMINATED:
            return {"value": state_of(accepted) in self.terminated}
        if name not in (ev.GRAMMAR_VALIDATE, ev.GRAMMAR_ACCEPT):
            return {}
        valid: list[int] = []
        for token in args[0]:
            state = state_of(accepted, valid)
            if token < 0 or state in self.terminated or token in self.refused.get(state, ()):
                break
            valid.append(token)
        return {"value": valid if name == ev.GRAMMAR_VALIDATE else valid == args[0]}
