"""Find the tracebacks in a log, and the one among them that ended the engine."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from vllm_trace.replayer.triage.lines import Line
from vllm_trace.traces.raised import Frame

# People shorten tracebacks by hand, and leave out the word "line", or the number.
_FRAME = re.compile(
    r"""File ["“'](?P<file>[^"”']{1,400})["”'],?(?: (?:line )?(?P<line>\d{1,9}),?)? in (?P<function>[\w<>.]+)"""
)
_EXCEPTION = re.compile(
    r"\s*(?:\w+\.){0,12}(?P<type>(?:[A-Z]\w{0,80})?(?:Error|Exception|Interrupt|Exit|StopIteration))(?::\s*(?P<message>.*))?$"
)
_NO_CODE = re.compile(r"[\s^~]*(?:\.\.\.|```\w*|\.\.\.<\d+ lines>\.\.\.)?\s*")
_OF_THE_ENGINE = re.compile(
    r"v1/(core|worker|executor|engine/core\.py|structured_output)|kv_(transfer|offload)|scheduler\.py"
)
_ECHOES = re.compile(
    r"EngineDeadError|CancelledError|KeyboardInterrupt|SystemExit|Worker failed with error|RPC call to"
)
_MOST_FRAMES = 200


@dataclass
class Traceback:
    frames: list[Frame] = field(default_factory=list)
    """A line that the log doesn't give is 0."""
    type: str = ""
    """Empty if the log ends before it."""
    message: str = ""


def tracebacks_in(lines: Iterable[Line]) -> list[Traceback]:
    """In the order in which they begin."""
    found: list[Traceback] = []
    unfinished: dict[tuple[str, ...], tuple[Traceback, str]] = {}
    """For each writer, also what stands before its frames, since that may be a prefix which we don't know."""
    loose: re.Match[str] | None = None
    for writer, text in lines:
        own, prefix = unfinished.get(writer, (None, ""))
        if "Traceback (most recent call last)" in text:
            unfinished.pop(writer, None)
        elif "File " in text and (frame := _FRAME.search(text[:2000])):
            if own is None:
                found.append(own := Traceback())
            unfinished[writer] = own, _shape(text[: frame.start()].rstrip())
            function = frame["function"].rpartition(".")[2]
            own.frames[:] = [
                *own.frames[-_MOST_FRAMES:],
                Frame(_in_vllm(frame["file"]), int(frame["line"] or 0), function, ""),
            ]
        elif own is None:
            loose = (not found and _EXCEPTION.match(text[:2000])) or loose
        elif exception := _EXCEPTION.match(text := _without(prefix, text[:2000])):
            own.type, own.message = exception["type"], exception["message"] or ""
            del unfinished[writer]
        elif not own.frames[-1].source and not _NO_CODE.fullmatch(text):
            own.frames[-1] = replace(own.frames[-1], source=text.strip())
    if loose and found and not found[0].type:  # a report may name the exception first
        found[0].type, found[0].message = loose["type"], loose["message"] or ""
    return found


def _shape(text: str) -> str:
    return re.sub(r"\d", "0", text)


def _without(prefix: str, text: str) -> str:
    return text[len(prefix) :] if _shape(text[: len(prefix)]) == prefix else text


def _in_vllm(path: str) -> str:
    """From `vllm/` on. A path that was shortened to a part of that keeps its `...`."""
    _, found, rest = f"/{path}".replace("\\", "/").rpartition("/vllm/")
    return f"vllm/{rest}" if found and "site-packages/" not in rest else path


def first_of_the_engine(tracebacks: list[Traceback]) -> Traceback | None:
    """The frontend logs errors that it survives, and every process logs the death of another."""
    own = [it for it in tracebacks if not _ECHOES.search(f"{it.type}: {it.message}")]
    engines = [it for it in own if any(_OF_THE_ENGINE.search(frame.file) for frame in it.frames)]
    return next(iter([it for it in engines if it.type] or engines or own or tracebacks), None)
