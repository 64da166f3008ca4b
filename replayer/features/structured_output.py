"""Structured output: when a request's grammar is ready, and which tokens it accepts."""

import json
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.features.base import Exercise, Feature, Question, RecordedAnswers, RequiredCall, StockValues
from vllm_trace.replayer.features.grammar_checks import GrammarChecks
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, LifeKey
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import all_of, no_options, no_sampling, no_settings

_PARAMETER = "structured_outputs"
_ANY_TEXT, _UNCOMPILABLE = {"regex": "[a-z ]*"}, {"regex": "("}
_PHASED = {"regex": "[a-f][0-9][g-m][.,][n-z]{2}[0-4][A-F]{0,6}"}
"""Each of its first positions has a mask of its own."""
_TAGGED = {
    "structural_tag": json.dumps({"type": "structural_tag", "format": {"type": "regex", "pattern": _PHASED["regex"]}})
}
_TOOL_CALL = {"regex": "<tool_call>[a-f][0-9][g-z]{0,6}"}
_OF_OTHER_KINDS = [
    _TAGGED,
    _TOOL_CALL,
    {"choice": ["yes", "no"]},
    {"json": '{"type": "boolean"}'},
    {"json_object": True},
]
_OF_FIXED_LENGTHS = [{"regex": f"[a-z]{{{length}}}"} for length in range(1, 33)]
_NO_REASONING = all_of(no_settings("reasoning_parser"), no_options("reasoning", "reasoning_ended"))

_Position = tuple[int, ...]
"""Where a grammar stands: how many tokens it has accepted, and the last of them."""
_LAST_TOKENS = 32
"""Two positions of one grammar that are equally far differ only in the drafts that it is trying out."""


def _position(accepted: Sequence[int]) -> _Position:
    return len(accepted), *accepted[-_LAST_TOKENS:]


def _after(position: _Position, more: Sequence[int]) -> _Position:
    return position[0] + len(more), *[*position[1:], *more][-_LAST_TOKENS:]


class _GrammarProgress(Observer):
    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        state, value = self.state, event.fields.get("value")
        if event.name == ev.GRAMMAR_READY and value is False:
            state.quiet_turns = 0  # an engine that waits for a grammar has not stalled
        if life is None:
            return
        accepted = state.batches.tracks[life.request_id].in_grammar
        if event.name == ev.GRAMMAR_ACCEPT and value:
            accepted += event.fields["args"][0]
            state.may_end_early.discard(life.request_id)  # what it turned down before was only a draft
        elif event.name == ev.GRAMMAR_ACCEPT:
            state.may_end_early.add(life.request_id)
        elif event.name == ev.GRAMMAR_ROLLBACK and "args" in event.fields:
            del accepted[len(accepted) - event.fields["args"][0] :]


class _RecordedGrammars(RecordedAnswers):
    """Other code asks other questions: it may validate drafts at once that the recorded code offered one by one.

    The answers must never contradict each other, or vLLM would raise because of us. So a token is allowed unless the
    recording shows that it was refused at that position.
    """

    def __init__(self, state: RunState, recorded: Mapping[Question, list[ev.Fields]]) -> None:
        super().__init__(state, recorded)
        self._refused: defaultdict[tuple[LifeKey | None, _Position], set[int]] = defaultdict(set)
        self._terminated: set[tuple[LifeKey | None, _Position]] = set()
        for (name, life, context), answers in recorded.items():
            for fields in answers if name.startswith("grammar.") and life else ():
                self._learn(name, life, context[: min(context[0], _LAST_TOKENS) + 1], fields)

    def _learn(self, name: str, life: LifeKey | None, position: _Position, fields: ev.Fields) -> None:
        value, (tokens, *_) = fields.get("value"), fields.get("args") or [[]]
        if name == ev.GRAMMAR_TERMINATED and value:
            self._terminated.add((life, position))
        elif name == ev.GRAMMAR_VALIDATE and isinstance(value, list) and len(value) < len(tokens):
            self._refused[life, _after(position, value)].add(tokens[len(value)])
        elif name == ev.GRAMMAR_ACCEPT and value is False and len(tokens) == 1:
            self._refused[life, position].add(tokens[0])

    def answer(self, question: Question, args: list[Any], *, diverged: bool) -> ev.Fields:
        name, life, _ = question
        answers, number = self.recorded.get(question, []), self.asked[question]
        if number < len(answers) or (answers and name != ev.GRAMMAR_READY):
            return answers[min(number, len(answers) - 1)]
        self.invented += name in (ev.GRAMMAR_READY, ev.GRAMMAR_ACCEPT)
        if life is None or name not in (ev.GRAMMAR_TERMINATED, ev.GRAMMAR_VALIDATE, ev.GRAMMAR_ACCEPT):
            return {}
        position = _position(self.state.batches.tracks[life[0]].in_grammar)
        if name == ev.GRAMMAR_TERMINATED:
            return {"value": (life, position) in self._terminated}
        valid: list[int] = []
        for token in args[0]:
            here = (life, _after(position, valid))
            if token < 0 or here in self._terminated or token in self._refused.get(here, ()):
                break
            valid.append(token)
        return {"value": valid if name == ev.GRAMMAR_VALIDATE else valid == args[0]}


class StructuredOutput(Feature):
    name, share, answer_prefix = "structured", 0.12, "grammar"
    observers = (_GrammarProgress, GrammarChecks)
    recorded_answers = _RecordedGrammars
    required_calls = (
        RequiredCall(ev.GRAMMAR_ACCEPT, lambda life, ran: life.delivered, "the grammar was never given the tokens of"),
    )
    exercise = Exercise(
        "structured output",
        '{do="submit", id="a", prompt="100-103", sampling={structured_outputs={regex="[0-9]{3}"}}},',
        ("grammar.",),
    )
    ingredients = {
        "structured output": all_of(
            no_sampling(lambda key: key == _PARAMETER), no_options("grammar_delay"), _NO_REASONING
        ),
        "reasoning": _NO_REASONING,
    }
    stock_sampling = {
        _PARAMETER: StockValues("grammar", [_ANY_TEXT, _UNCOMPILABLE, *_OF_FIXED_LENGTHS, _PHASED, *_OF_OTHER_KINDS])
    }

    def scripted_answer(self, name: str, args: list[Any], send: s.Send, asked: int, state: RunState) -> ev.Fields:
        return {"value": asked > send.grammar_delay} if name == ev.GRAMMAR_READY else {}

    def delay(self, name: str, send: s.Send) -> int | None:
        return send.grammar_delay if name == ev.GRAMMAR_READY else None

    def context(self, name: str, args: list[Any], request_id: str, state: RunState) -> tuple[int, ...]:
        """A grammar's answer depends on its position and on the tokens, or the count, that it is asked about."""
        asked = [token for it in args for token in (it if isinstance(it, list) else [it])]
        return *_position(state.batches.tracks[request_id].in_grammar), *asked

    def transcribe(self, send: s.Send, answers: Sequence[ev.Answer]) -> s.Send:
        """A recorded grammar was written for another tokenizer, so a stock one takes its place and ends as it did."""
        if _PARAMETER not in (sampling := send.sampling or {}):
            return send
        readiness = [it.fields for it in answers if it.name == ev.GRAMMAR_READY]
        return replace(
            send,
            sampling={**sampling, _PARAMETER: _UNCOMPILABLE if any("raised" in it for it in readiness) else _ANY_TEXT},
            grammar_delay=sum(it.get("value") is False for it in readiness),
            max_tokens=send.says.index(s.EOS_TOKEN_ID) + 1 if s.EOS_TOKEN_ID in send.says else send.max_tokens,
            says=(),
        )

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {"reasoning_parser": rng.choice([None, None, "deepseek_r1", "minimax_m2_append_think", "qwen3"])}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        if send.pooling or send.resumable or rng.random() >= 0.6:
            return {}
        grammar = rng.choice([_ANY_TEXT, *[_PHASED] * 4, _OF_FIXED_LENGTHS[1], _UNCOMPILABLE, *_OF_OTHER_KINDS])
        keys = {"sampling": {_PARAMETER: grammar}, "grammar_delay": rng.choice([0, 0, 2])}
        if engine.setting("reasoning_parser"):
            keys |= {"reasoning_ended": True} if rng.random() < 0.15 else {"reasoning": rng.randint(1, 6)}
        # Long enough to get past its reasoning and through a run of drafts.
        return keys | {"max_tokens": send.max_tokens + rng.choice([0, 6, 12])}
