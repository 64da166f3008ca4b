"""Replace a scenario's tokens and names, so that it can be shared. Lengths, shared prefixes and stops are kept."""

import bisect
import itertools
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import with_actions, with_ids, with_sends
from vllm_trace.traces.scenario.text_tokens import FIRST_WORD, spelling

_ROUND = 100
"""Runs of new tokens start at multiples of this."""
_CALL_WORDS = ("abort", "wait", "keep", "weights", "kv_cache", "scheduling")
"""The pause modes and wake-up tags that vLLM knows. Any other word in a call is the user's."""


def tokens_of(scenario: s.Scenario) -> set[int]:
    return {token for send in scenario.sends() if send.do != "close" for token in send.prompt + send.says}


def renamed(scenario: s.Scenario, avoid: Set[int]) -> s.Scenario:
    """A new token depends only on where its text parts from others. None is in `avoid`, if the vocabulary has room."""
    ids, images, words = (defaultdict[str, str](_names().__next__) for _ in range(3))
    names = {key: defaultdict[str, str](_names().__next__) for key in s.options_of(s.Name)}
    texts = _Texts(scenario.model.vocab_size, avoid, has_text=scenario.frontend)

    def change(send: s.Send) -> s.Send:
        keys: dict[str, Any] = {key: new[old] for key, new in names.items() if (old := getattr(send, key))}
        keys["images"] = tuple(replace(it, name=images[it.name]) for it in send.images)
        return replace(texts.rewritten(send), **keys)

    def argument(value: Any) -> Any:
        if isinstance(value, dict):
            return {argument(key): argument(it) for key, it in value.items()}
        if isinstance(value, list):
            return [argument(it) for it in value]
        return value if _is_a_number(value) or value in _CALL_WORDS else words[str(value)]

    def change_call(line: s.Line) -> s.Line:
        return replace(line, args=tuple(map(argument, line.args))) if isinstance(line, s.Utility) else line

    return with_ids(with_actions(with_sends(scenario, change), change_call), ids.__getitem__)


def _is_a_number(value: Any) -> bool:
    return isinstance(value, bool | int | float)


def _harmless(sampling: dict[str, Any]) -> dict[str, Any]:
    """Numbers and flags, but no token id and no seed of the user's. `shrink/private_text.py` replaces grammars."""
    kept = {key: it for key, it in sampling.items() if _is_a_number(it) and "token_id" not in key}
    if "seed" in kept:
        kept["seed"] = 1
    if "structured_outputs" in sampling:
        kept["structured_outputs"] = sampling["structured_outputs"]
    if sampling.get("output_kind") in s.OUTPUT_KINDS:
        kept["output_kind"] = sampling["output_kind"]
    return kept


def _stop_strings(old: Sequence[Any], said: Sequence[int], says: Sequence[int]) -> list[str]:
    """Each spans the same tokens of the new answer as it did of the old. One that was never said never is."""
    ends = list(itertools.accumulate(len(spelling(it)) for it in said))
    text, new = b"".join(map(spelling, said)), []
    for stop in (str(it).encode(errors="replace") for it in old):
        start = text.find(stop)
        spanned = says[bisect.bisect(ends, start) : bisect.bisect_left(ends, start + len(stop)) + 1]
        new.append((b"".join(map(spelling, spanned)).decode(errors="replace") if start >= 0 else "") or "never")
    return new


def _names() -> Iterator[str]:
    letters = string.ascii_lowercase
    return ("".join(it) for length in itertools.count(1) for it in itertools.product(letters, repeat=length))


@dataclass(slots=True)
class _Node:
    """A prefix, with the new id of its last token."""

    token: int = 0
    after: dict[int, "_Node"] = field(default_factory=dict)


class _Texts:
    def __init__(self, vocab_size: int, avoid: Set[int], *, has_text: bool) -> None:
        """With `has_text` the new tokens are words, since a run of bytes is seldom whole characters."""
        self._vocab_size, self._avoid, self._has_text = vocab_size, avoid, has_text
        self._root, self._next_start = _Node(), -(-FIRST_WORD // _ROUND) * _ROUND if has_text else _ROUND
        self._sessions: dict[str, _Node] = {}
        """Where each one's next update goes on."""

    def rewritten(self, send: s.Send) -> s.Send:
        if send.do == "close":
            return send
        sampling = _harmless(send.sampling or {})
        stops = set((send.sampling or {}).get("stop_token_ids", ()))
        if not sampling.pop("ignore_eos", False):
            stops.add(s.EOS_TOKEN_ID)
        start = self._sessions.get(send.id, self._root) if send.do == "update" else self._root
        prompt = self._walk(start, send.prompt, len(send.says))
        # Under a grammar the tokens are its bytes, and the stand-in finds others that obey it.
        said = () if "structured_outputs" in sampling else send.says
        answer = self._walk(prompt[-1], said, 0)
        says = [s.EOS_TOKEN_ID if old in stops else new.token for old, new in zip(said, answer, strict=True)]
        if self._has_text and (strings := (send.sampling or {}).get("stop")):
            sampling["stop"] = _stop_strings([strings] if isinstance(strings, str) else strings, said, says)
        if send.resumable or send.do == "update":
            # An update follows its turn's tokens, all but the last. Made-up ones are shared with nobody.
            turn = says.index(s.EOS_TOKEN_ID) + 1 if s.EOS_TOKEN_ID in says[: send.max_tokens] else send.max_tokens
            self._sessions[send.id] = [prompt[-1], *answer, _Node()][min(turn - 1, len(answer) + 1)]
        return replace(send, prompt=tuple(it.token for it in prompt), says=tuple(says), sampling=sampling or None)

    def _walk(self, node: _Node, tokens: Sequence[int], to_follow: int) -> list[_Node]:
        path = []
        for number, token in enumerate(tokens):
            if token not in node.after:
                node.after[token] = _Node(self._new_token(node, len(tokens) - number + to_follow))
            path.append(node := node.after[token])
        return path

    def _new_token(self, node: _Node, run: int) -> int:
        """The next id, unless that is another text's way on from here."""
        taken, following = {it.token for it in node.after.values()}, node.token + 1
        if (
            node.token
            and not taken
            and following < self._vocab_size
            and self._is_free(node.token) <= self._is_free(following)
        ):
            return following
        starts = range(self._next_start, self._vocab_size - run, _ROUND)
        spaced = (it for it in starts if self._avoid.isdisjoint(range(it, it + run)))
        anywhere = range(s.EOS_TOKEN_ID + 1, self._vocab_size)
        start = next(it for it in itertools.chain(spaced, filter(self._is_free, anywhere), anywhere) if it not in taken)
        self._next_start = max(self._next_start, (start + run) // _ROUND * _ROUND + _ROUND)
        return start

    def _is_free(self, token: int) -> bool:
        return token not in self._avoid
