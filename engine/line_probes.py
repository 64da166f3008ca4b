"""Measure which statements of chosen vLLM files run, by a call before each that is added when the file is compiled.

The call only adds a number to a set. Files that are not measured cost nothing, which is why this is not coverage.py:
before Python 3.12 that has to trace every call of the process.
"""

import ast
import builtins
import zlib
from collections.abc import Iterator
from types import CodeType

_LINE_BITS = 20
_RAN, _RAN_ONCE = "_vllm_trace_ran", "_vllm_trace_ran_once"
_Function = ast.FunctionDef | ast.AsyncFunctionDef

_ran: set[int] = set()
_ran_once: set[int] = set()
"""Statements that a process runs only once, at import or behind a cache. They count for each run after that."""


def number_of(file: str, line: int) -> int:
    """Names the statement that begins on that line. `file` is relative to the repository, as in vllm/v1/request.py."""
    return zlib.crc32(file.encode(errors="replace")) << _LINE_BITS | line


def blocks_of(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements directly inside it, such as the two branches of an `if`. Empty ones are included."""
    for name in ("body", "handlers", "cases", "orelse", "finalbody"):
        block = getattr(statement, name, None)
        if block is not None:
            yield from (it.body for it in block) if name in ("handlers", "cases") else [block]


def is_inert(statement: ast.stmt) -> bool:
    """A docstring, or another statement that does nothing when it runs."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def compile_with_probes(text: bytes, path: str, file: str) -> CodeType:
    """Each statement keeps its line, so tracebacks and the debugger show the file as it is."""

    def add_probes(parent: ast.AST, call: str) -> None:
        if isinstance(parent, _Function):
            decorators = " ".join(map(ast.unparse, parent.decorator_list)).replace("cached_property", "")
            call = _RAN_ONCE if "cache" in decorators else _RAN
        for block in blocks_of(parent):
            statements, block[:] = block[:], []
            for it in statements:
                add_probes(it, call)
                if not is_inert(it):
                    block.append(_probe(call, number_of(file, it.lineno), it.lineno))
                block.append(it)
        if isinstance(parent, _Function) and all(map(is_inert, parent.body)):
            parent.body.append(_probe(call, number_of(file, parent.body[-1].lineno), parent.body[-1].lineno))

    tree = ast.parse(text, path)
    add_probes(tree, _RAN_ONCE)
    return compile(tree, path, "exec", dont_inherit=True)


def _probe(call: str, number: int, line: int) -> ast.stmt:
    at = {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0}
    return ast.Expr(ast.Call(ast.Name(call, ast.Load(), **at), [ast.Constant(number, None, **at)], [], **at), **at)


def install() -> None:
    vars(builtins).update({_RAN: _ran.add, _RAN_ONCE: _ran_once.add})


def keep() -> None:
    """What has run so far, such as a decorator during the import, counts for each later run."""
    _ran_once.update(_ran)


def start() -> None:
    _ran.clear()


def lines_run() -> frozenset[int]:
    """Since `start`, by `number_of`."""
    return frozenset(_ran | _ran_once)


def note_whole(file: str, code: CodeType) -> None:
    """For a Triton kernel that is launched. The interpreter reads its source again, and so loses the probes."""
    _ran.update(number_of(file, line) for _, _, line in code.co_lines() if line)
