"""Text as tokens of the stand-in model's tokenizer, which has one for each byte."""

from collections.abc import Sequence

_FIRST = 3
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = [*_PRINTABLE, *(it for it in range(256) if it not in _PRINTABLE)]
"""In the order of their ids, which is that of the characters that stand for them in a byte-level vocabulary."""
_IDS = {byte: _FIRST + number for number, byte in enumerate(_BYTES)}
FIRST_WORD = _FIRST + len(_BYTES)
"""From here on a token is spelled as in `w300`."""


def tokens_of(text: str) -> tuple[int, ...]:
    return tuple(_IDS[it] for it in text.encode(errors="replace"))


def text_of(tokens: Sequence[int]) -> str | None:
    """None unless `tokens_of` makes just these of some text."""
    if not all(_FIRST <= it < FIRST_WORD for it in tokens):
        return None
    text = bytes(_BYTES[it - _FIRST] for it in tokens).decode(errors="replace")
    return text if tokens_of(text) == tuple(tokens) else None


def spelling(token: int) -> bytes:
    """A special token adds nothing to a text."""
    return b"" if token < _FIRST else bytes([_BYTES[token - _FIRST]]) if token < FIRST_WORD else b"w%d" % token
