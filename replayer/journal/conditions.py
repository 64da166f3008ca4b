"""The viewer's filter on a request's state, such as `num_output_placeholders < 0`. It is parsed, and never run."""

import ast
import difflib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from vllm_trace.replayer.journal.changes import Chunk, State
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.requests import LifeKey

_Value = Callable[[State], Any]
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}
_FORMS = "Use fields, numbers and words with == != < <= > >= in + - and or not len()."


class Condition:
    def __init__(self, text: str, fields: Collection[str]) -> None:
        self.text, self._known = text.strip(), fields
        self.fields: list[str] = []
        """The fields that the condition reads."""
        try:
            self._value = self._compile(ast.parse(self.text, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(f"{self.text!r} is no condition. {_FORMS}") from None

    def holds(self, state: State) -> bool:
        """False also where a field is missing or of another type."""
        try:
            return bool(state) and bool(self._value(state))
        except (KeyError, TypeError):
            return False

    def beginnings(self, chunks: Iterable[tuple[LifeKey, Chunk]]) -> Iterator[tuple[int, LifeKey]]:
        """Each step at which the condition becomes true for a request."""
        for life, chunk in chunks:
            held = self.holds(chunk.start)
            for step, _, after in chunk.states():
                if (holds := self.holds(after)) and not held:
                    yield step, life
                held = holds

    def _compile(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(value):
                return lambda state: value
            case ast.Name() | ast.Attribute():
                return self._name(ast.unparse(node))
            case ast.List(items) | ast.Tuple(items):
                return self._applying(lambda *values: list(values), *items)
            case ast.Call(ast.Name("len"), [item], []):
                return self._applying(len, item)
            case ast.UnaryOp(sign, item) if type(sign) in _OPERATORS:
                return self._applying(_OPERATORS[type(sign)], item)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
                return self._applying(_OPERATORS[type(sign)], left, right)
            case ast.Compare(left, [first, *signs], [middle, *rest]) if signs:
                both: list[ast.expr] = [ast.Compare(left, [first], [middle]), ast.Compare(middle, signs, rest)]
                return self._compile(ast.BoolOp(ast.And(), both))
            case ast.BoolOp(word, items):
                parts, joined = list(map(self._compile, items)), all if isinstance(word, ast.And) else any
                return lambda state: joined(part(state) for part in parts)
        raise InputError(f"{ast.unparse(node)!r} can't be part of a condition. {_FORMS}")

    def _applying(self, function: Callable[..., Any], *nodes: ast.expr) -> _Value:
        parts = list(map(self._compile, nodes))
        return lambda state: function(*[part(state) for part in parts])

    def _name(self, name: str) -> _Value:
        if name in self._known:
            self.fields.append(name)
            return operator.itemgetter(name)
        if name.isupper() or name == "none":  # a status, and None as the panes write it
            return lambda state: None if name == "none" else name
        nearest = difflib.get_close_matches(name, self._known, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "Put a word in quotes."
        raise InputError(f"No request has a field {name!r}. {advice}")
