"""The statement at which a log's exception was raised, in the vLLM at hand, and whether a run fails there too."""

import ast
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_trace.engine.provision.changes import Change, change_of
from vllm_trace.engine.replayed_code import CORE, is_connector, is_fingerprinted
from vllm_trace.replayer.failure import Failure
from vllm_trace.replayer.triage.tracebacks import Traceback
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.raised import Frame, Raised

_HELPERS = ("vllm/utils/", "vllm/v1/utils.py")
_ALSO_REPLAYED = ("vllm/v1/worker/gpu/", "vllm/v1/sample/", "vllm/v1/structured_output/")
_MOST_CALLERS = 4
_SHORTENED = re.compile(r"^.*(?:\.\.\.|…)/")


def innermost(frames: Sequence[Frame]) -> Frame | None:
    """In vLLM, and not in one of its small helpers."""
    own = (it for it in reversed(frames) if it.file.startswith("vllm/") or _SHORTENED.match(it.file))
    return next((it for it in own if not it.file.startswith(_HELPERS)), None)


def is_in(file: str, frame: Frame) -> bool:
    """Whether the frame's path, which may be shortened, names that file."""
    return f"/{file}".endswith("/" + _SHORTENED.sub("", frame.file))


def runs_in_a_replay(frame: Frame) -> bool:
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


class Sources:
    """The source of one vLLM. Its files are listed once, and each is parsed once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files = sorted(str(it.relative_to(root)) for it in (root / "vllm").rglob("*.py"))
        self._functions: dict[str, list[ast.FunctionDef]] = {}
        self._lines: dict[str, list[str]] = {}

    def lines(self, file: str) -> list[str]:
        if file not in self._lines:
            self._lines[file] = (self._root / file).read_text().split("\n")
        return self._lines[file]

    def functions(self, frame: Frame) -> Iterator[tuple[str, ast.FunctionDef]]:
        """Those that the frame may mean, each with its file."""
        for file in (it for it in self._files if is_in(it, frame)):
            if file not in self._functions:
                tree = ast.parse("\n".join(self.lines(file)))
                self._functions[file] = [it for it in ast.walk(tree) if isinstance(it, ast.FunctionDef)]
            yield from ((file, it) for it in self._functions[file] if it.name == frame.function)


def locate(crash: Traceback, source: Sources, release: str) -> Place:
    """The logged build may have other line numbers, so the line's text counts first. Raises `CannotJudge`."""
    frame = innermost(crash.frames)
    assert frame is not None
    spans = [(file, it) for file, own in source.functions(frame) for it in _spans(own, frame, source.lines(file))]
    if not spans:
        what = f"the line `{frame.source}`" if frame.source else f"line {frame.line}" if frame.line else "any line"
        advice = "The server ran other code. Name its release or checkout with --vllm."
        raise CannotJudge(f"vLLM {release} does not have {what} in {frame.function} of {frame.file}. {advice}")
    file, span = min(spans, key=lambda it: 0 if frame.line in it[1] else abs(it[1].start - frame.line))
    return Place(crash.type, file, frame.function, span)


def _spans(function: ast.FunctionDef, frame: Frame, lines: list[str]) -> list[range]:
    """The lines of each statement that the frame may mean, without the statements inside it."""
    spans = list(map(_own_lines, _statements(function)))
    if frame.source:
        return [it for it in spans if any(has_the_source(frame, lines[number - 1]) for number in it)]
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


def context_of(place: Place, frames: Sequence[Frame], source: Sources) -> str:
    """The failing statement, and in each of the last frames the conditions under which it leads there."""
    lines = source.lines(place.file)
    words = [place.file, *lines[place.lines.start - 1 : place.lines.stop - 1]]
    words += [f"{it.file} {it.function}" for it in frames]
    own = Frame(place.file, 0, place.function, "")
    words += _conditions(own, source, lambda it: it.lineno in place.lines)
    for caller, callee in itertools.pairwise(frames[-_MOST_CALLERS:]):
        words += _conditions(caller, source, lambda it, name=callee.function: getattr(it, "attr", None) == name)  # type: ignore[misc]
    return " ".join(words)


def _conditions(frame: Frame, source: Sources, leads_there: Callable[[Any], bool]) -> Iterator[str]:
    for _, function in source.functions(frame):
        for branch in (it for it in ast.walk(function) if isinstance(it, ast.If)):
            inside = (it for statement in branch.body for it in ast.walk(statement) if hasattr(it, "lineno"))
            if any(map(leads_there, inside)):
                yield ast.unparse(branch.test)


def as_a_change(place: Place, text: str) -> Change:
    """As if a patch had added the statement, so that a search is steered at it."""
    tree = ast.parse(text)

    class Without(ast.NodeTransformer):
        def generic_visit(self, node: ast.AST) -> ast.AST:
            is_it = isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef) and node.lineno in place.lines
            return ast.Pass() if is_it else super().generic_visit(node)

    return change_of({place.file: (ast.unparse(Without().visit(tree)), text)})
