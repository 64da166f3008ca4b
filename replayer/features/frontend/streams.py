"""Check one client's stream against what the core has sent for its request."""

from dataclasses import dataclass, field

from vllm_trace.engine.frontend.records import Piece, Read, Taken
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.frontend.answer import UNFINISHED, Answer, Decode
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces.scenario.schema import CUMULATIVE, DELTA, FINAL_ONLY, Send

TEXT = Rule("content", "A client's text is that of its tokens, cut at the first stop string")
TOKENS = Rule("content", "A client gets its own request's tokens from the frontend, each with its logprobs if it asked")
HIDES_STOPS = Rule("content", "A stream shows no part of a stop string")
ENDS_ONCE = Rule("ends", "A stream and each of its choices end exactly once, with the right reason")
STREAMS = Rule("waste", "A stream holds back no more text than could become a stop string")
PROMPT_COUNTS = Rule("metrics", "A client is told its prompt's length, and no more cached tokens than that")
TEXT_IS_UNCHECKED = Rule("warning", "A client's text is checked")


@dataclass
class Choice:
    answer: Answer
    request_id: str | None = None
    """In the core."""
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    num_logprobs: int = 0
    end: Piece | None = None


class Stream:
    def __init__(self, state: RunState, send: Send, decode: Decode) -> None:
        self._state, self.send, self._sampling = state, send, send.sampling or {}
        self._kind = self._sampling.get("output_kind", DELTA)
        self._has_text = self._sampling.get("detokenize", True)
        own = decode if self._has_text else lambda tokens: ""
        self.choices = [Choice(Answer(self._sampling, own)) for _ in range(self._sampling.get("n", 1))]
        self.is_open, self.takes_input = True, send.resumable
        self.has_left = self._has_read_the_last = False
        self.is_predictable = not (send.resumable or decode(list(send.prompt[-4:])).endswith(UNFINISHED))
        """The checks can tell its text, and so where a stop string ends it."""
        if not (self.is_predictable or send.resumable):
            message = "its text is not checked, since its prompt ends inside a character. Use ids from 259 on, or text"
            state.report(TEXT_IS_UNCHECKED, send.id, message)

    def _report(self, rule: Rule, choice: Choice | None, message: str) -> None:
        which = f"its choice {self.choices.index(choice)}: " if choice and len(self.choices) > 1 else ""
        self._state.report(rule, (choice or self.choices[0]).request_id or self.send.id, which + message)

    def take(self, choice: Choice, output: Taken) -> None:
        if not self.send.resumable:
            choice.answer.add(output)
        elif not self.has_left:
            choice.answer.tokens += output.token_ids

    def read(self, read: Read) -> None:
        if self._has_read_the_last or read.request_id != self.send.id:
            what = "after the last" if self._has_read_the_last else f"for {read.request_id!r}"
            self._report(ENDS_ONCE.broken_as("an output is not its own"), None, f"it gets an output {what}")
        self._has_read_the_last = read.is_last
        length, cached = read.num_prompt_tokens, read.num_cached_tokens
        if not self.send.resumable and not 0 <= cached <= length == len(self.send.prompt):
            message = f"it is told of {cached} cached tokens in a prompt of {length}, and sent {len(self.send.prompt)}"
            self._report(PROMPT_COUNTS, None, message)
        for piece in read.pieces:
            if piece.choice in range(len(self.choices)):
                self._add(self.choices[piece.choice], piece)
            else:
                self._report(TOKENS.broken_as("a choice too many"), None, f"it gets a choice {piece.choice}")
        if not self.send.resumable and read.is_last != all(it.end for it in self.choices):
            message = f"{sum(bool(it.end) for it in self.choices)} of its {len(self.choices)} choices have ended"
            self._report(ENDS_ONCE.broken_as("the last output"), None, f"{message}, and `finished` is {read.is_last}")

    def _add(self, choice: Choice, piece: Piece) -> None:
        if choice.end and not self.send.resumable:
            self._report(ENDS_ONCE.broken_as("it goes on"), choice, f"it goes on after {choice.end.finish_reason!r}")
        if self._kind == DELTA:
            choice.text, choice.tokens = choice.text + piece.text, choice.tokens + piece.token_ids
            choice.num_logprobs += piece.num_logprobs or 0
        else:
            if self._kind == CUMULATIVE and not piece.text.startswith(choice.text):
                self._report(HIDES_STOPS, choice, f"{choice.text[-40:]!r} is shown, and then taken back")
            choice.text, choice.tokens, choice.num_logprobs = piece.text, piece.token_ids, piece.num_logprobs or 0
        if self._kind == FINAL_ONLY and piece.finish_reason is None:
            self._report(ENDS_ONCE.broken_as("it streams"), choice, "it asked for the end alone, and gets a part")
        choice.end = piece if piece.finish_reason is not None else choice.end
        self._check_the_tokens(choice)

    def _check_the_tokens(self, choice: Choice) -> None:
        own = choice.answer.tokens
        if choice.tokens != own[: len(choice.tokens)]:
            self._report(TOKENS, choice, f"it has got {choice.tokens[-8:]}, and the core has sent {own[-8:]}")
        elif "logprobs" in self._sampling and choice.num_logprobs != len(choice.tokens) and not self.send.resumable:
            message = f"it has got {len(choice.tokens)} tokens, and logprobs for {choice.num_logprobs}"
            self._report(TOKENS.broken_as("logprobs"), choice, message)

    def judge(self) -> None:
        """When the frontend is at rest, and the client has read all that there is."""
        is_due = self._kind != FINAL_ONLY or all(it.answer.finish_reason for it in self.choices)
        for choice in self.choices if self.is_predictable and not self.has_left else ():
            if choice.end or (is_due and choice.answer.finish_reason):
                self._judge_the_end(choice)
            elif self._kind != FINAL_ONLY:
                self._judge_so_far(choice)

    def _judge_the_end(self, choice: Choice) -> None:
        answer, end = choice.answer, choice.end
        reasons = f"{answer.finish_reason!r} ({answer.stop_reasons[0]!r})" if answer.finish_reason else None
        if answer.finish_reason == "error":
            return
        if end is None:
            self._report(ENDS_ONCE.broken_as("it does not end"), choice, f"it should have ended with {reasons}")
        elif reasons and choice.text != (text := answer.final_text(end.stop_reason)):
            self._report(TEXT, choice, f"its text ends in {choice.text[-40:]!r}, not in {text[-40:]!r}")
        elif end.finish_reason != answer.finish_reason or end.stop_reason not in answer.stop_reasons:
            message = f"it ends with {end.finish_reason!r} ({end.stop_reason!r}), and should {reasons or 'go on'}"
            self._report(ENDS_ONCE.broken_as("another reason"), choice, message.replace("should '", "should with '"))
        elif len(choice.tokens) < answer.num_needed:
            message = f"it has got {len(choice.tokens)} of its {answer.num_needed} tokens"
            self._report(TOKENS.broken_as("some are missing"), choice, message)

    def _judge_so_far(self, choice: Choice) -> None:
        answer, shown = choice.answer, len(choice.text)
        interval = max(self._state.probe.setting("stream_interval") or 1, self._sampling.get("stream_interval") or 1)
        if not answer.text.startswith(choice.text):
            self._report(TEXT, choice, f"its text ends in {choice.text[-40:]!r}, not in {answer.text[:shown][-40:]!r}")
        elif shown > answer.most_shown:
            self._report(HIDES_STOPS, choice, f"it is shown {choice.text[answer.most_shown :]!r}, which may become one")
        elif shown < answer.least_shown and interval == 1:
            self._report(STREAMS, choice, f"it is not shown {answer.text[shown:][:40]!r}")
        elif (behind := len(answer.tokens) - len(choice.tokens)) >= interval or (answer.tokens and not choice.tokens):
            self._report(STREAMS.broken_as("tokens"), choice, f"it is {behind} tokens behind the core")

    def close(self, *, with_an_error: bool) -> None:
        self.is_open = False
        if self.send.resumable and not with_an_error:
            choice = self.choices[0]
            if self.takes_input and not (choice.end and choice.end.finish_reason in ("abort", "error")):
                self._report(ENDS_ONCE.broken_as("a session"), None, "its stream ends while its input is still open")
        elif not (with_an_error or self._has_read_the_last):
            self._report(ENDS_ONCE.broken_as("it breaks off"), None, "its stream ends with no last output")
