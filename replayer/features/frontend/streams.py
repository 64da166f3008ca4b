"""Check one client's stream against what the core has sent for its request."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_trace.engine.frontend.records import Logprobs, Piece, Read, Taken, candidate
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.frontend.answer import UNFINISHED, Answer, Decode
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces.scenario.schema import CUMULATIVE, DELTA, FINAL_ONLY, Send

TEXT = Rule("content", "A client's text is that of its tokens, cut at the first stop string")
TOKENS = Rule("content", "A client gets its own request's tokens from the frontend, each with its logprobs if it asked")
LOGPROBS = Rule(
    "content", "A client's logprobs are the core's, with their ranks and their text, as many as it asked for"
)
HIDES_STOPS = Rule("content", "A stream shows no part of a stop string")
ENDS_ONCE = Rule("ends", "A stream and each of its choices end exactly once, with the right reason")
STREAMS = Rule("waste", "A stream holds back no more text than could become a stop string")
PROMPT_COUNTS = Rule("metrics", "A client is told its prompt's length, and how much of it was cached")
TEXT_IS_UNCHECKED = Rule("warning", "A client's text is checked")


@dataclass
class Choice:
    answer: Answer
    request_id: str | None = None
    """In the core."""
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    end: Piece | None = None


class Stream:
    def __init__(self, state: RunState, send: Send, decode: Decode) -> None:
        self._state, self.send, self._sampling = state, send, send.sampling or {}
        self._kind = self._sampling.get("output_kind", DELTA)
        self._has_text = self._sampling.get("detokenize", True)
        own = decode if self._has_text else lambda tokens: ""
        self.choices = [Choice(Answer(self._sampling, own)) for _ in range(self._sampling.get("n", 1))]
        self._decode, self._has_prompt_logprobs = decode, False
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
        if not self.send.resumable:
            self._check_the_prompt(read)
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
            choice.logprobs = choice.logprobs + (piece.logprobs or [])
        else:
            if self._kind == CUMULATIVE and not piece.text.startswith(choice.text):
                self._report(HIDES_STOPS, choice, f"{choice.text[-40:]!r} is shown, and then taken back")
            choice.text, choice.tokens, choice.logprobs = piece.text, piece.token_ids, piece.logprobs or []
        if self._kind == FINAL_ONLY and piece.finish_reason is None:
            self._report(ENDS_ONCE.broken_as("it streams"), choice, "it asked for the end alone, and gets a part")
        choice.end = piece if piece.finish_reason is not None else choice.end
        self._check_the_tokens(choice, piece)

    def _check_the_tokens(self, choice: Choice, piece: Piece) -> None:
        own = choice.answer.tokens
        if choice.tokens != own[: len(choice.tokens)]:
            self._report(TOKENS, choice, f"it has got {choice.tokens[-8:]}, and the core has sent {own[-8:]}")
        elif self.send.resumable:
            return
        elif piece.spans is not None and [0, *(end for _, end in piece.spans)] != [
            *(it for it, _ in piece.spans),
            len(choice.tokens),
        ]:
            message = f"the spans {piece.spans} of the weights' versions don't cover its {len(choice.tokens)} tokens"
            self._report(TOKENS.broken_as("spans"), choice, message)
        elif "logprobs" in self._sampling and len(choice.logprobs) != len(choice.tokens):
            message = f"it has got {len(choice.tokens)} tokens, and logprobs for {len(choice.logprobs)}"
            self._report(TOKENS.broken_as("logprobs"), choice, message)
        elif "logprobs" in self._sampling:
            new = slice(len(choice.tokens) - len(piece.token_ids), None)
            self._check_logprobs(choice, choice.tokens[new], choice.logprobs[new], self._sampling["logprobs"])
            total = sum(candidate(it, 0, 1)[1] for it in choice.tokens)
            if piece.cumulative_logprob != total:
                message = f"its cumulative_logprob is {piece.cumulative_logprob}, and its tokens' add up to {total}"
                self._report(LOGPROBS.broken_as("their sum"), choice, message)

    def _check_logprobs(
        self, choice: Choice | None, tokens: Sequence[int], got: Sequence[Logprobs | None], wanted: int
    ) -> None:
        """Of all of a vocabulary, the first few are looked at. So is the text only of whole characters."""
        is_counted = wanted >= 0 and "logprob_token_ids" not in self._sampling
        for token, own in zip(tokens, got, strict=False):
            if is_counted and len(own or ()) != wanted + 1:
                message = f"token {token} comes with {len(own or ())} logprobs, and it asked for {wanted} and its own"
                return self._report(LOGPROBS.broken_as("their number"), choice, message)
            for column in range(wanted + 1) if is_counted else (1,):
                other, value, rank = candidate(token, column, self._state.limits.vocab_size)
                text, given = self._decode([other]), (own or {}).get(other, (None, None, None))
                is_whole = self._has_text and text and UNFINISHED not in text
                if given[:2] != (value, rank) or (is_whole and given[2] != text):
                    message = f"beside token {token}, it is told {given} of {other}, and not {value, rank, text}"
                    return self._report(LOGPROBS, choice, message)
        return None

    def _check_the_prompt(self, read: Read) -> None:
        prompt, firsts = self.send.prompt, [it.answer.outputs[0] for it in self.choices if it.answer.outputs]
        length, cached = read.num_prompt_tokens, read.num_cached_tokens
        is_the_cores = cached in [it.cached[0] for it in firsts] or not (firsts and self._state.probe.is_made_up)
        if not (0 <= cached <= length == len(prompt) and (is_the_cores or len(firsts) < len(self.choices))):
            message = f"it is told of {cached} cached tokens in a prompt of {length}, and sent {len(prompt)}"
            self._report(PROMPT_COUNTS, None, message)
        if "prompt_logprobs" not in self._sampling or "prompt_logprob_start" in self._sampling or not firsts:
            return
        got, is_due = read.prompt_logprobs, all(it.has_prompt_logprobs for it in firsts)
        if len(got) > 1 and is_due and len(got) == len(prompt) and got[0] is None:
            self._check_logprobs(None, prompt[1:], got[1:], self._sampling["prompt_logprobs"])
        elif is_due and not self._has_prompt_logprobs and len(got) < len(prompt) and len(self.choices) == 1:
            message = f"it gets logprobs for {len(got)} positions of a prompt of {len(prompt)} tokens"
            self._report(LOGPROBS.broken_as("its prompt's"), None, message)
        self._has_prompt_logprobs = True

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
