"""Restore the scheduler's objects from a checkpoint into a fresh engine. `graph.py` is the inverse.

A checkpoint is untrusted. It can name only vLLM's bookkeeping classes, none of whose code is run here, and can't
replace anything of the engine's set-up. Objects that the fresh engine has in the same place are filled in place,
so whatever points to them, from closures to our probe, goes on doing so.
"""

import enum
import weakref
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from vllm_trace.engine.serde import graph
from vllm_trace.engine.serde.freeze import class_name
from vllm_trace.engine.serde.thaw import thaw, vllm_class
from vllm_trace.traces.format import state_tags as tags

_ABSENT = object()
_BUILT_IN = {class_name(it): it for it in (*graph.CONTAINERS.values(), tuple, frozenset)}


class SavedGrammar:
    """Takes the place of a restored request's grammar, until the replay has made a stand-in for it."""

    def __init__(self, is_compiling: bool, error: str | None = None) -> None:
        self.is_compiling, self.error = is_compiling, error


def revive(state: bytes, scheduler: Any, hasher: Any) -> Any:
    """Returns the root that was written down, whose first item is `scheduler`."""
    return _Restorer(msgspec.msgpack.decode(state), hasher).run(scheduler)


def _class(name: str) -> Any:
    cls = _BUILT_IN.get(name) or (vllm_class(name) if name.startswith(graph.STATE_MODULES) else None)
    if cls is None:
        raise ValueError(f"a checkpoint may not name {name}")
    return cls


class _Restorer:
    def __init__(self, data: list[Any], hasher: Any) -> None:
        (self._top, self._layouts, self._nodes), self._hasher = data, hasher
        self._objects: list[Any] = [_ABSENT] * len(self._nodes)

    def run(self, scheduler: Any) -> Any:
        self._reuse_fresh_objects(self._top[2][0][0], scheduler)
        for number, node in enumerate(self._nodes):
            if self._objects[number] is _ABSENT:
                self._objects[number] = self._empty_object(*node)
        # Objects first: a container may hash them by their attributes.
        for (kind, layout, content), target in zip(self._nodes, self._objects, strict=True):
            if kind == tags.OBJECT:
                self._fill_object(target, layout, content)
        for (kind, _, content), target in zip(self._nodes, self._objects, strict=True):
            if kind in graph.CONTAINERS:
                self._fill_container(target, content)
            elif kind in graph.WEAK_TABLES:
                target.update(zip(self._values(content[0], ()), self._values(content[1], ()), strict=True))
        return self._value(self._top, _ABSENT)

    def _reuse_fresh_objects(self, root: int, scheduler: Any) -> None:
        self._objects[root], taken, pending = scheduler, {id(scheduler)}, deque([root])
        while pending:
            number = pending.popleft()
            for saved, own in self._side_by_side(self._nodes[number], self._objects[number]):
                if id(own) not in taken and self._objects[saved] is _ABSENT:
                    kind, name, _ = self._nodes[saved]
                    name = self._layouts[name][0] if kind == tags.OBJECT else name
                    if name == class_name(type(own)) and _class(name) and kind != "array":
                        self._objects[saved] = own
                        taken.add(id(own))
                        pending.append(saved)

    def _side_by_side(self, node: list[Any], own: Any) -> Iterator[tuple[int, Any]]:
        kind, layout, content = node
        if kind == tags.OBJECT:
            pairs = [(it, getattr(own, name, None)) for name, it in zip(self._layouts[layout][1], content, strict=True)]
        elif isinstance(own, dict):
            pairs = [(it, own.get(key)) for key, it in zip(*content[1:3], strict=True) if type(key) is not list]
        else:
            pairs = list(zip(content[1], own, strict=False))
        for saved, mine in pairs:
            if type(saved) is list and type(saved[0]) is int:
                yield saved[0], mine
            elif type(saved) is list and saved[0] == tags.TUPLE and isinstance(mine, tuple):
                pairs += zip(saved[2], mine, strict=False)

    def _empty_object(self, kind: str, name: Any, content: Any) -> Any:
        if kind == tags.OBJECT:
            return object.__new__(_class(self._layouts[name][0]))
        if kind == tags.FROZEN:
            return thaw(content)
        if kind == tags.NUMPY:
            return np.frombuffer(content[1], np.dtype(name)).reshape(content[0]).copy()
        if kind in graph.WEAK_TABLES:
            return graph.WEAK_TABLES[kind]()
        base = graph.CONTAINERS[kind]
        shell: Any = array.__new__(_class(name), content[0]) if base is array else base.__new__(_class(name))  # type: ignore[call-overload]
        if base is deque:
            deque.__init__(shell, (), content[0])
        return shell

    def _fill_object(self, target: Any, layout: int, values: list[Any]) -> None:
        slots, attributes = graph.slots_of(target.__class__), getattr(target, "__dict__", {})
        for name, saved in zip(self._layouts[layout][1], values, strict=True):
            own = getattr(target, name, _ABSENT) if name in slots else attributes.get(name, _ABSENT)
            if saved != [tags.KEPT] and (own is _ABSENT or not graph.is_set_up(name, own)):
                value = self._value(saved, own)
                if name in slots:
                    object.__setattr__(target, name, value)
                else:
                    attributes[name] = value

    def _fill_container(self, target: Any, content: list[Any]) -> None:
        if isinstance(target, array):
            array.frombytes(target, content[1])
        elif isinstance(target, dict):
            keys = [self._value(it, _ABSENT) for it in content[1]]
            items = [(key, self._value(it, target.get(key, _ABSENT))) for key, it in zip(keys, content[2], strict=True)]
            target.clear()
            target.update(items)
            if content[0] == tags.KEPT and not getattr(target, "default_factory", None):
                raise ValueError("a fresh engine has no counterpart to a defaultdict of the checkpoint")
            if content[0] not in (None, tags.KEPT):
                target.default_factory = graph.FACTORIES[content[0]]  # type: ignore[attr-defined]
        else:
            values = self._values(content[1], list(target))
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(values)
        if content[-1] is not None:
            self._fill_object(target, *content[-1][1:])

    def _values(self, saved: list[Any], own: Any) -> list[Any]:
        if list not in set(map(type, saved)):
            return saved
        return [self._value(it, own[n] if n < len(own) else _ABSENT) for n, it in enumerate(saved)]

    def _value(self, saved: Any, own: Any) -> Any:
        if type(saved) is not list:
            return saved
        if type(tag := saved[0]) is int:
            return self._objects[tag]
        if tag in (tags.TUPLE, tags.FROZEN_SET):
            items = self._values(saved[2], own if isinstance(own, tuple) else ())
            return tuple.__new__(_class(saved[1]), items) if tag == tags.TUPLE else frozenset(items)
        if tag == tags.ENUM and (cls := vllm_class(saved[1])) and issubclass(cls, enum.Enum):
            return cls[saved[2]]
        if tag == tags.KEPT and own is not _ABSENT:
            return own
        if tag == tags.WEAK:
            return weakref.ref(self._value(saved[1], _ABSENT))
        if tag == tags.GRAMMAR:
            return SavedGrammar(*saved[1:])
        if tag == tags.HASHER:
            return self._hasher
        if tag == tags.FROZEN:
            return thaw(saved[1])
        if tag == tags.INTEGER:
            return int(saved[1], 16)
        raise ValueError(f"a fresh engine has no counterpart to a part of the checkpoint ({tag})")
