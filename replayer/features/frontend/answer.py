"""Work out what one choice of a request must say, from the tokens that the core has sent for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm_trace.engine.frontend.records import Taken

Decode = Callable[[list[int]], str]
UNFINISHED = "\ufffd"
"""What a character decodes to while some of its bytes have yet to come. The detokenizer waits for them."""


class Answer:
    def __init__(self, sampling: Mapping[str, Any], decode: Decode) -> None:
        stop = sampling.get("stop") or []
        self.stops: Sequence[str] = [stop] if isinstance(stop, str) else stop
        self._keeps_the_stop = bool(sampling.get("include_stop_str_in_output"))
        self._min_tokens, self._decode = sampling.get("min_tokens", 0), decode
        self.text = ""
        self.tokens: list[int] = []
        """All that the core has sent, up to the output that ends the answer."""
        self.outputs: list[Taken] = []
        self.num_needed = 0
        """Of those, how many it takes to get to the end. A release may leave out the rest."""
        self.finish_reason: str | None = None
        self.stop_reasons: list[int | str | None] = []
        """Any of these is right."""
        self.has_ended_in_the_core = False
        self._undecoded: list[int] = []

    def add(self, output: Taken) -> None:
        self.has_ended_in_the_core |= output.finish_reason is not None
        if self.finish_reason is not None:
            return
        self.tokens += output.token_ids
        self.outputs.append(output)
        ends_with_a_stop_token = output.finish_reason == "stop" and not self._keeps_the_stop
        for token in output.token_ids[: len(output.token_ids) - ends_with_a_stop_token]:
            self._say(token)
            if self.finish_reason is not None:
                return
        self.num_needed = len(self.tokens)
        if output.finish_reason is not None:
            self.end(output.finish_reason, output.stop_reason)

    def end(self, reason: str, stop_reason: int | str | None = None) -> None:
        if self.finish_reason is None:
            self.finish_reason, self.stop_reasons = reason, [stop_reason]

    def _say(self, token: int) -> None:
        self.num_needed += 1
        self._undecoded.append(token)
        if (new := self._decode(self._undecoded)).endswith(UNFINISHED):
            return
        before, self._undecoded = len(self.text), []
        self.text += new
        for end in range(before + 1, len(self.text) + 1) if self.num_needed > self._min_tokens else ():
            if found := [it for it in self.stops if self.text.endswith(it, 0, end)]:
                self.finish_reason, self.stop_reasons = "stop", [*found]
                self.text = self.text[:end]
                return

    def final_text(self, stop_reason: int | str | None) -> str:
        """Of two stop strings that end together, the frontend may name either."""
        stop = stop_reason if stop_reason in self.stop_reasons else self.stop_reasons[0]
        return self.text.removesuffix(stop) if isinstance(stop, str) and not self._keeps_the_stop else self.text

    @property
    def least_shown(self) -> int:
        """Before the end, how many characters a stream must have given. The rest could become a stop string."""
        return len(self.text) if self._keeps_the_stop else len(self.text) + 1 - max(map(len, self.stops), default=1)

    @property
    def most_shown(self) -> int:
        """And how many it may have given: none of a stop string that has begun."""
        begun = (n for it in self.stops for n in range(1, len(it)) if self.text.endswith(it[:n]))
        return len(self.text) if self._keeps_the_stop else len(self.text) - max(begun, default=0)
