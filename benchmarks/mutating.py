"""Small edits of a Python file, made by rule: faults for `mutants.py` to plant, and rewrites that keep behaviour."""

import ast
import copy
import difflib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_BOUNDARY = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_MIRRORED = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_WAITS = ("synchronize", "wait", "wait_event", "wait_stream", "record")
Edits = Iterator[tuple[ast.stmt | ast.expr, ast.AST]]
"""A node, and what takes its place."""


@dataclass(frozen=True)
class Edit:
    file: str
    kind: str
    function: str
    statement: ast.stmt
    old: ast.stmt | ast.expr
    new: ast.AST

    @property
    def name(self) -> str:
        """It holds no line number, so that it names the same edit in the next release."""
        old, new = (ast.unparse(it).partition("\n")[0][:100] for it in (self.old, self.new))
        return f"{self.function}: {old} -> {new}"

    def patch(self, text: str) -> str:
        lines, old = text.encode().splitlines(keepends=True), self.old
        new = ast.unparse(self.new).replace("\n", "\n" + " " * old.col_offset)
        new = f"({new})" if isinstance(old, ast.expr) else new
        assert old.end_lineno is not None
        before = b"".join(lines[: old.lineno - 1]) + lines[old.lineno - 1][: old.col_offset]
        after = lines[old.end_lineno - 1][old.end_col_offset :] + b"".join(lines[old.end_lineno :])
        sides = text.splitlines(keepends=True), (before.decode() + new + after.decode()).splitlines(keepends=True)
        return "".join(difflib.unified_diff(*sides, f"a/{self.file}", f"b/{self.file}"))


def _expressions(statement: ast.stmt) -> Iterator[ast.AST]:
    """Its own, and not those of the statements inside it."""
    own = (it for it in ast.iter_child_nodes(statement) if isinstance(it, ast.expr))
    return (node for it in own if it is not getattr(statement, "annotation", None) for node in ast.walk(it))


def _not(test: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.Not(), test)


def dropped_statement(statement: ast.stmt) -> Edits:
    """Not the binding of a local name, whose loss any linter finds."""
    is_stored = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Attribute | ast.Subscript)
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    if is_stored or is_call or isinstance(statement, ast.AugAssign | ast.Delete | ast.Break | ast.Continue):
        yield statement, ast.Pass()


def dropped_wait(statement: ast.stmt) -> Edits:
    """Also the recording of an event, without which a wait for it is over at once."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in _WAITS:
        yield statement, ast.Pass()


def flipped_condition(statement: ast.stmt) -> Edits:
    for it in (statement, *_expressions(statement)):
        if isinstance(it, ast.If | ast.IfExp):
            yield it.test, _not(it.test)


def weakened_condition(statement: ast.stmt) -> Edits:
    for it in _expressions(statement):
        for place in range(len(it.values)) if isinstance(it, ast.BoolOp) else ():
            rest = it.values[:place] + it.values[place + 1 :]
            yield it, ast.BoolOp(it.op, rest) if len(rest) > 1 else rest[0]


def off_by_one(statement: ast.stmt) -> Edits:
    for it in _expressions(statement):
        if isinstance(it, ast.Compare) and len(it.ops) == 1 and type(it.ops[0]) in _BOUNDARY:
            yield it, ast.Compare(it.left, [_BOUNDARY[type(it.ops[0])]()], it.comparators)
        elif _is_a_sum(it) and isinstance(it.right, ast.Constant) and type(it.right.value) is int:
            yield it, ast.BinOp(it.left, it.op, ast.Constant(it.right.value + 1))


def dropped_term(statement: ast.stmt) -> Edits:
    for it in _expressions(statement):
        if _is_a_sum(it):
            yield it, it.left
        elif isinstance(it, ast.Call) and ast.unparse(it.func) in ("min", "max") and len(it.args) == 2:
            yield from ((it, argument) for argument in it.args)


def _is_a_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def swapped_branches(statement: ast.stmt) -> Edits:
    if isinstance(statement, ast.If) and statement.orelse:
        yield statement, ast.If(_not(statement.test), statement.orelse, statement.body)


def nested_conditions(statement: ast.stmt) -> Edits:
    test = getattr(statement, "test", None)
    if isinstance(statement, ast.If) and not statement.orelse and isinstance(getattr(test, "op", None), ast.And):
        inner = ast.If(test.values[-1], statement.body, [])
        yield statement, ast.If(ast.BoolOp(ast.And(), [ast.Constant(True), *test.values[:-1]]), [inner], [])


def de_morgan(statement: ast.stmt) -> Edits:
    if isinstance(statement, ast.If) and isinstance(test := statement.test, ast.BoolOp):
        other = ast.Or() if isinstance(test.op, ast.And) else ast.And()
        yield test, _not(ast.BoolOp(other, list(map(_not, test.values))))


def mirrored_comparison(statement: ast.stmt) -> Edits:
    for it in _expressions(statement):
        is_plain = not any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(it))
        if isinstance(it, ast.Compare) and len(it.ops) == 1 and type(it.ops[0]) in _MIRRORED and is_plain:
            yield it, ast.Compare(it.comparators[0], [_MIRRORED[type(it.ops[0])]()], [it.left])


def named_result(statement: ast.stmt) -> Edits:
    if isinstance(statement, ast.Return) and statement.value is not None:
        steps = ast.parse("the_result = 0\nreturn the_result")
        steps.body[0].value = copy.copy(statement.value)
        yield statement, steps


FAULTS = (dropped_statement, flipped_condition, weakened_condition, off_by_one, dropped_term)
REWRITES = (swapped_branches, nested_conditions, de_morgan, mirrored_comparison, named_result)


def statements_of(tree: ast.AST, function: str = "", scope: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Those in functions, each with its function's name. Constructors, assertions and logging are left out."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ClassDef):
            yield from statements_of(node, function, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            if node.name not in ("__init__", "__post_init__"):
                yield from statements_of(node, function or scope + node.name)
        elif not isinstance(node, ast.expr):
            is_inert = isinstance(node, ast.Expr) and ast.unparse(node).startswith(("logger.", "'", '"'))
            if function and isinstance(node, ast.stmt) and not (is_inert or isinstance(node, ast.Assert | ast.Raise)):
                yield function, node
            yield from statements_of(node, function, scope)


def edits_of(file: str, text: str, rule: Callable[[ast.stmt], Edits]) -> Iterator[Edit]:
    lines = text.split("\n")
    for function, statement in statements_of(ast.parse(text)):
        for old, new in rule(statement):
            if not (old is statement and lines[old.lineno - 1].lstrip().startswith("elif")):
                yield Edit(file, rule.__name__.replace("_", " "), function, statement, old, new)
