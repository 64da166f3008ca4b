"""The statement at which a log's exception was raised, in the vLLM at hand, and whether a run fails there too."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_trace.engine.provision.changes import Change, change_of
from vllm_trace.engine.replayed_code import CORE, is_connector, is_fingerprinted
from vllm_trace.replayer.failure import Failure
from vllm_trace.replayer.triage.tracebacks import Traceback
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.raised import Frame, Raised

_HELPERS = ("vllm/utils/", "vllm/v1/utils.py")
_ALSO_REPLAYED = ("vllm/v1/worker/gpu/", "vllm/v1/sample/", "vllm/v1/structured_output/")
_SHORTENED = re.compile(r"^.*(?:\.\.\.|…)/")


def innermost(frames: Sequence[Frame]) -> Frame | None:
    """In vLLM, and not in one of its small helpers."""
    own = (it for it in reversed(frames) if it.file.startswith("vllm/") or _SHORTENED.match(it.file))
    return next((it for it in own if not it.file.startswith(_HELPERS)), None)


def is_in(file: str, frame: Frame) -> bool:
    """Whether the frame's path, which may be shortened, names that file."""
    return f"/{file}".endswith("/" + _SHORTENED.sub("", frame.file))


def is_a_replays(frame: Frame) -> bool:
    file = frame.file
    is_the_loop = file == CORE and re.search("socket|handshake|run_engine_core|__init__|_initialize", frame.function)
    is_replayed = is_fingerprinted(file) or is_connector(file) or file.startswith(_ALSO_REPLAYED)
    return bool(_SHORTENED.match(file)) or (is_replayed and not is_the_loop)


def has_the_source(frame: Frame, line: str) -> bool:
    """A pasted line may be cut short."""
    return "".join(line.split()).startswith("".join(frame.source.split()).removesuffix("...").removesuffix("…"))


@dataclass(frozen=True)
class Place:
    type: str
    """Empty for any."""
    file: str
    function: str
    lines: range

    def has(self, failure: Failure | None) -> bool:
        if not isinstance(failure, Raised) or self.type not in ("", failure.type):
            return False
        frame = innermost(failure.traceback)
        return (
            frame is not None
            and (frame.file, frame.function) == (self.file, self.function)
            and frame.line in self.lines
        )


def locate(crash: Traceback, source: Path, release: str) -> Place:
    """The logged build may have other line numbers, so the line's text counts first. Raises `CannotJudge`."""
    frame = innermost(crash.frames)
    assert frame is not None
    files = sorted(str(it.relative_to(source)) for it in (source / "vllm").rglob("*.py"))
    spans = []
    for file in (it for it in files if is_in(it, frame)):
        text = (source / file).read_text()
        lines = text.split("\n")
        for function in ast.walk(ast.parse(text)):
            if isinstance(function, ast.FunctionDef) and function.name == frame.function:
                spans += [(file, it) for it in _spans(function, frame, lambda number, lines=lines: lines[number - 1])]  # type: ignore[misc]
    if not spans:
        what = (
            f"the line `{frame.source}` in"
            if frame.source
            else f"line {frame.line} in"
            if frame.line
            else "the function"
        )
        advice = "The server ran other code. Name its release or checkout with --vllm."
        raise CannotJudge(f"vLLM {release} does not have {what} {frame.function} of {frame.file}. {advice}")
    file, span = min(spans, key=lambda it: 0 if frame.line in it[1] else abs(it[1].start - frame.line))
    return Place(crash.type, file, frame.function, span)


def _spans(function: ast.FunctionDef, frame: Frame, text_of: Callable[[int], str]) -> list[range]:
    """The lines of each statement that the frame may mean, without the statements inside it."""
    spans = list(map(_own_lines, _statements(function)))
    if frame.source:
        return [it for it in spans if any(has_the_source(frame, text_of(number)) for number in it)]
    if frame.line:
        return [it for it in spans if frame.line in it]
    return [range(function.lineno, (function.end_lineno or 0) + 1)]


def _statements(tree: ast.AST) -> list[ast.stmt]:
    return [it for it in ast.walk(tree) if isinstance(it, ast.stmt) and it is not tree]


def _own_lines(statement: ast.stmt) -> range:
    body = getattr(statement, "body", None)
    return range(
        statement.lineno, max(body[0].lineno, statement.lineno + 1) if body else (statement.end_lineno or 0) + 1
    )


def as_a_change(place: Place, text: str) -> Change:
    """As if a patch had added the statement, so that a search is steered at it."""
    tree = ast.parse(text)

    class Without(ast.NodeTransformer):
        def generic_visit(self, node: ast.AST) -> ast.AST:
            is_it = isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef) and node.lineno in place.lines
            return ast.Pass() if is_it else super().generic_visit(node)

    return change_of({place.file: (ast.unparse(Without().visit(tree)), text)})
