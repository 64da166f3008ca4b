"""Take from a log's lines what terminals, containers, loggers and bug reports have put around them."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_LONGEST = 200_000
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|\ufffd)?\[[0-9;]{1,12}m|\x1b\[[0-9;]{0,12}[A-Za-z]")
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_PROCESS = r"\([\w:.-]{1,80},? pid=\d{1,10}[^()]{0,80}\)|\[rank\d{1,6}\]:"
_CONTAINER = r"\[pod/\S{1,200}\]|[\w.-]{1,80} {1,40}\|"
_PREFIX = re.compile(
    "|".join(
        [
            r">",  # a quotation in Markdown
            rf"\[?\d{{4}}-\d\d-\d\d[T ]{_TIME}\]?(?: std(?:out|err) [FP])?",
            rf" ?(?P<process>{_PROCESS}|{_CONTAINER})",
            rf" ?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d {_TIME} (?P<logger>\[?[\w./-]{{1,120}}:\d{{1,6}}\])",
        ]
    ).join(["(?:", ") ?"])
)


class Line(NamedTuple):
    writer: tuple[str, ...]
    """The process, and the place in vLLM that logged it. Lines of several writers may be interleaved."""
    text: str


def lines_of(log: str) -> Iterator[Line]:
    for whole in log.split("\n"):
        writer: tuple[str, ...] = ()
        for text in _unwrapped(whole[:_LONGEST]):
            text, place, own = _COLOUR.sub("", text).replace("\xa0", " ").rstrip(), 0, list[str]()
            while len(own) < 8 and (prefix := _PREFIX.match(text, place)):
                own.append(prefix["process"] or prefix["logger"])
                place = prefix.end()
            writer = tuple(filter(None, own)) or writer
            yield Line(writer, text[place:])


def _unwrapped(line: str) -> list[str]:
    """Docker and log collectors keep each message in a JSON object."""
    if line.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            texts = [it for key, it in json.loads(line).items() if key in ("log", "message", "msg", "exc_info")]
            return "\n".join(it.rstrip("\n") for it in texts if isinstance(it, str)).split("\n") if texts else [line]
    return [line]
