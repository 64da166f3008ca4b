"""Find the statements that a change to vLLM touches, and tell from a run's measured lines which of them ran.

Files are compared as syntax trees, so comments, docstrings, layout and the types of parameters are no change.
"""

import ast
import copy
import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from vllm_trace.engine.line_probes import blocks_of, is_inert, number_of
from vllm_trace.traces.errors import CannotJudge

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_MOST_NAMED = 4


@dataclass(frozen=True, order=True)
class ChangedLine:
    """The first line of a changed statement. It is 0 for a file that is not Python."""

    file: str
    line: int = 0
    function: str = ""
    """As in `Scheduler.schedule`. Outside functions it is the class, or empty."""


@dataclass(frozen=True)
class Evidence:
    """What shows that a changed statement ran. Statements are numbered as by `line_probes.number_of`."""

    approach: tuple[int, ...] = ()
    """The statement itself, then those that lead to it, back to the first of its function."""
    in_a_function: bool = False
    names: frozenset[str] = frozenset()
    """In a function, the names that it mentions. Outside, those that it binds."""
    users: frozenset[int] | None = None
    """Being imported is not being used. Outside functions, one of these statements must have run too."""


@dataclass(frozen=True)
class Change:
    lines: Mapping[ChangedLine, Evidence] = field(default_factory=dict)

    @property
    def files(self) -> set[str]:
        return {it.file for it, evidence in self.lines.items() if evidence.approach}

    def not_run(self, ran: Set[int]) -> list[ChangedLine]:
        """A constant or a field counts once a function of its file has run, or a changed line that mentions it."""
        reached = {it: own for it, own in self.lines.items() if own.approach and own.approach[0] in ran}
        mentioned = {name for own in reached.values() if own.in_a_function for name in own.names}
        unused = [it for it, own in reached.items() if own.users is not None and own.users.isdisjoint(ran)]
        idle = {it for it in unused if mentioned.isdisjoint(self.lines[it].names)}
        return sorted(it for it in self.lines if it not in reached or it in idle)

    def never_ran(self, ran: Set[int]) -> list[ChangedLine]:
        """The changed lines of each function in which none of them ran. No verdict can speak of such a change."""
        missed = self.not_run(ran)
        judged = {(it.file, it.function) for it in self.lines.keys() - missed}
        return [it for it in missed if (it.file, it.function) not in judged]

    def may_bear_on(self, ran: Set[int]) -> bool:
        """False if a run that ran these lines must go the same way without the change."""
        return any(not it.in_a_function or it.approach[0] in ran for it in self.lines.values())


def in_words(lines: Iterable[ChangedLine]) -> str:
    """As in `Scheduler.schedule (vllm/v1/core/sched/scheduler.py:412, 415)`."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for it in lines:
        numbers.setdefault((it.file, it.function), []).extend([str(it.line)] * bool(it.line))
    places = {key: f"{key[0]}:{_some(own, ', ')}".rstrip(":") for key, own in numbers.items()}
    return _some([f"{function} ({it})" if function else it for (_, function), it in places.items()], "; ")


def _some(words: Sequence[str], separator: str) -> str:
    more = len(words) - _MOST_NAMED
    return separator.join(words[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def change_of(texts: Mapping[str, tuple[str | None, str | None]], compiled: Iterable[str] = ()) -> Change:
    """`texts` has each file before and after, or None where it doesn't exist. `compiled` are changed C++ sources."""
    lines = {ChangedLine(file): Evidence() for file in compiled}
    for file, (old, new) in texts.items():
        if old == new or file.endswith((".md", ".pyi")):
            continue
        if not file.endswith(".py"):
            lines[ChangedLine(file)] = Evidence()
        elif new is not None:  # whatever still imports a deleted module fails, or has changed too
            lines |= _FileChange(file, old or "", new).lines
    return Change(lines)


class _FileChange:
    def __init__(self, file: str, old: str, new: str) -> None:
        self._file, self.lines = file, dict[ChangedLine, Evidence]()
        try:
            self._tree = ast.parse(new.encode(errors="surrogateescape"), file)
        except (SyntaxError, ValueError) as error:
            raise CannotJudge(f"the change leaves {file} with a syntax error: {error}. Correct it.") from error
        try:
            before = ast.parse(old.encode(errors="surrogateescape")).body
        except (SyntaxError, ValueError):
            before = []
        self._compare(before, self._tree.body, (), ())

    def _compare(
        self, old: list[ast.stmt], new: list[ast.stmt], around: tuple[ast.stmt, ...], before: tuple[ast.stmt, ...]
    ) -> None:
        """Two blocks. `around` are the statements that hold the new one, and `before` those that lead to it."""
        old, new = ([it for it in block if not is_inert(it)] for block in (old, new))
        if old and not new and around:
            self._mark(around[-1], around[:-1], before[:-1])
        matcher = difflib.SequenceMatcher(None, list(map(_head, old)), list(map(_head, new)), autojunk=False)
        for kind, old_start, old_end, start, end in matcher.get_opcodes():
            gone = old[old_start:old_end]
            for place in range(start, end):
                statement, leading = new[place], (*before, *new[:place])
                if kind != "equal":
                    self._mark(statement, around, leading)
                twin = next((it for it in gone if _is_alike(it, statement)), None)
                gone = [it for it in gone if it is not twin]
                earlier = iter(blocks_of(twin) if twin else ())
                inside = () if isinstance(statement, _Function) else (*leading, statement)
                for block in blocks_of(statement):
                    self._compare(next(earlier, []), block, (*around, statement), inside)
            if kind == "delete" and new:
                # At the end of a block, the statement before it shows that the block was entered.
                place = min(start, len(new) - 1)
                self._mark(new[place], around, (*before, *new[:place]), is_deletion=True)

    def _mark(
        self, node: ast.stmt, around: tuple[ast.stmt, ...], before: tuple[ast.stmt, ...], *, is_deletion: bool = False
    ) -> None:
        if isinstance(node, _Function) and not is_deletion:  # its signature counts when it is called
            around, path = (*around, node), [next((it for it in node.body if not is_inert(it)), node.body[-1])]
        else:
            path = [node, *reversed(before)]
        approach = tuple(number_of(self._file, it.lineno) for it in path)
        scope = ".".join(it.name for it in around if isinstance(it, _Function | ast.ClassDef))
        if any(isinstance(it, _Function) for it in around):
            evidence = Evidence(approach, True, _names(node))
        elif any(isinstance(it, ast.If) and ast.unparse(it.test).endswith("TYPE_CHECKING") for it in (*around, node)):
            return
        elif isinstance(node, ast.Import | ast.ImportFrom) and not is_deletion:
            evidence = Evidence(approach[:1])
        else:
            bound = frozenset([node.name]) if isinstance(node, ast.ClassDef) else _names(node, ast.Store)
            evidence = Evidence(approach[:1], False, frozenset() if is_deletion else bound, self._in_functions)
        self.lines[ChangedLine(self._file, node.lineno, scope)] = evidence

    @functools.cached_property
    def _in_functions(self) -> frozenset[int]:
        bodies = (it.body for it in ast.walk(self._tree) if isinstance(it, _Function))
        return frozenset(number_of(self._file, it.lineno) for body in bodies for it in body)


def _head(statement: ast.stmt) -> str:
    """Its syntax, without the statements inside it."""
    return ast.dump(_without_blocks(statement))


def _without_blocks(node: ast.AST) -> ast.AST:
    own = copy.copy(node)
    fields = vars(own)
    fields.update({name: [] for name in ("body", "orelse", "finalbody") if name in fields})
    fields.update({name: list(map(_without_blocks, fields[name])) for name in ("handlers", "cases") if name in fields})
    if isinstance(own, _Function):
        own.returns, own.args = None, copy.deepcopy(own.args)
        for it in ast.walk(own.args):
            if isinstance(it, ast.arg):
                it.annotation = None
    return own


def _is_alike(old: ast.stmt, new: ast.stmt) -> bool:
    """Whether the one became the other, so that only what differs inside them is a change."""
    return type(old) is type(new) and getattr(old, "name", None) == getattr(new, "name", None)


def _names(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> frozenset[str]:
    nodes = list(ast.walk(_without_blocks(node) if isinstance(node, ast.stmt) else node))
    used = (it for it in nodes if isinstance(it, ast.Name | ast.Attribute) and isinstance(it.ctx, context))
    keywords = (it.arg for it in nodes if isinstance(it, ast.keyword) and it.arg and context is not ast.Store)
    return frozenset([*(it.id if isinstance(it, ast.Name) else it.attr for it in used), *keywords])
