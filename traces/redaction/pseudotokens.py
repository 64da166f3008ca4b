"""Replace token ids by pseudo-tokens, which keep shared prefixes, and so prefix cache hits, and nothing else.

A token's stand-in is a keyed hash of it and of all before it. So the same word gets another in every other context,
and frequencies say nothing. The key is never written. Two reserved ids stand for the tokens that stop a request.
"""

import hashlib
import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

EOS, STOP = 1, 2
_FIRST_ORDINARY = 3
_ROUNDS, _MOST_WALKS = 4, 64


@dataclass(slots=True)
class Context:
    """One request's tokens so far."""

    digest: bytes
    length: int = 0
    stops: Mapping[int, int] = field(default_factory=dict)
    before_last: bytes = b""
    recent: deque[tuple[list[int], list[int]]] = field(default_factory=lambda: deque(maxlen=4))
    """What was sampled or drafted for it lately, with the stand-ins. Outputs and grammars repeat those."""


class Pseudotokens:
    def __init__(self, key: bytes, vocab_size: int, block_size: int) -> None:
        self._key, self._vocab_size, self._block_size = key, vocab_size, block_size

    def new_text(self) -> Context:
        return Context(self._key)

    def extend(self, text: Context, tokens: Iterable[int], stops: Mapping[int, int] | None = None) -> list[int]:
        """Append tokens to a context, and return their stand-ins. Placeholders and invalid ids stay what they are."""
        made, digest, span = [], text.digest, self._vocab_size - _FIRST_ORDINARY
        for token in tokens:
            text.before_last, text.length = digest, text.length + 1
            digest = hashlib.blake2s(b"%b%d" % (digest, token), digest_size=16).digest()
            if not 0 <= token < self._vocab_size:
                made.append(token)
            elif stops and token in stops:
                made.append(stops[token])
            elif text.length % self._block_size:
                made.append(_FIRST_ORDINARY + int.from_bytes(digest, "little") % span)
            else:
                made.append(self._permuted(token, text.before_last))
        text.digest = digest
        return made

    def next_tokens(self, text: Context, tokens: list[int]) -> list[int]:
        """The stand-ins of sampled or drafted tokens. They may be rejected, so they are not appended."""
        made = self.extend(Context(text.digest, text.length), tokens, text.stops)
        text.recent.appendleft((tokens, made))
        return made

    def repeated(self, text: Context, tokens: list[int]) -> list[int]:
        for anywhere in (False, True):
            for real, made in text.recent:
                for start in range(len(real) if anywhere else 1):
                    if real[start : start + len(tokens)] == tokens:
                        return made[start : start + len(tokens)]
        return self.extend(Context(text.digest, text.length), tokens, text.stops)

    def _permuted(self, token: int, key: bytes) -> int:
        """Blocks that differ in their last token alone must still differ, so that one goes through a Feistel cipher."""
        side = math.isqrt(self._vocab_size) + 1
        for _ in range(_MOST_WALKS):
            left, right = divmod(token, side)
            for number in range(_ROUNDS):
                noise = hashlib.blake2s(b"%b/%d/%d" % (key, number, right), digest_size=8).digest()
                left, right = right, (left + int.from_bytes(noise, "little")) % side
            if _FIRST_ORDINARY <= (token := left * side + right) < self._vocab_size:
                return token
        return _FIRST_ORDINARY
