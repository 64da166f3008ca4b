"""What a prompt holds besides tokens, as the stand-in model embeds it. Importing this doesn't import vLLM.

An embedding holds no numbers of a model's, but a mark that says where it came from.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ROPE_AXES = 3
EMBEDDING_WIDTH = 3
"""A `Mark`, and the id of the token at its position."""


class Mark(NamedTuple):
    """Both numbers are exact as 32-bit floats."""

    source: int
    """Above 0 an image, below 0 half the checksum of a row of prompt embeddings. A token's is 0."""
    number: int
    """Which of the image's embeddings, or the checksum's other half."""

    @classmethod
    def of_a_row(cls, checksum: int) -> "Mark":
        return cls(-1 - (checksum >> 16), checksum & 0xFFFF)


UNREACHABLE = Mark(-(2**24), 0)
"""What a kernel reads at an address that is neither on the device nor pinned."""


def source_of(identifier: str) -> int:
    return 1 + zlib.crc32(identifier.encode()) % (2**24 - 1)


class ImageSpan(NamedTuple):
    name: str
    start: int
    end: int
    places: Sequence[int]
    """The positions that get its embeddings. Others in the span, such as line breaks, stay tokens."""

    @classmethod
    def of(cls, feature: Any) -> "ImageSpan":
        """From a MultiModalFeatureSpec."""
        at = feature.mm_position
        span = range(at.offset, at.offset + at.length)
        places = span if at.is_embed is None else [n for n, it in zip(span, at.is_embed.tolist(), strict=False) if it]
        return cls(feature.identifier, span.start, span.stop, places)


@dataclass(frozen=True)
class PromptParts:
    images: Sequence[ImageSpan] = ()
    rows: dict[int, Mark] = field(default_factory=dict)
    """Its prompt embeddings, by position."""
    adapter: int = 0
    """The id of its LoRA adapter."""

    def marks(self, start: int, end: int) -> dict[int, Mark]:
        """For those of these positions that get no token's embedding."""
        found = {it: self.rows[it] for it in range(start, end) if it in self.rows} if self.rows else {}
        for image in (it for it in self.images if it.start < end and start < it.end):
            source = source_of(image.name)
            found |= {it: Mark(source, number) for number, it in enumerate(image.places) if start <= it < end}
        return found


def rope_positions(images: Sequence[ImageSpan], start: int, end: int) -> Iterator[tuple[int, ...]]:
    """The stand-in model's M-RoPE. An image is one frame that is two patches wide, so the text after it moves up."""
    for position in range(start, end):
        before = position - sum((it.end - it.start) // 2 for it in images if it.end <= position)
        inside = next((position - it.start for it in images if it.start <= position < it.end), 0)
        yield before - inside, before - inside + inside // 2, before - inside + inside % 2
