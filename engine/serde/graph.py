"""Serialise the scheduler's objects for a checkpoint, by a walk that knows no release. `revive.py` is the inverse.

Every mutable object is a numbered node, so what was shared is shared again. What belongs to the engine's set-up,
such as configs, functions and the connector, is only marked: a restored engine has its own. Any other type is
refused, since leaving it out would lose state without a word.

A value is a msgpack scalar, [node], or [tag, ...]. A node is [kind, class, content].
"""

import enum
import functools
import types
import weakref
from array import array
from collections import OrderedDict, defaultdict, deque
from concurrent.futures import Future
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import torch

from vllm_trace.engine.serde.freeze import Opaque, class_name, digest_rows, freeze_fields, is_record_class
from vllm_trace.engine.serde.secrets import disguise, is_secret
from vllm_trace.traces.format import state_tags as tags

STATE_MODULES = (
    *("vllm.v1.core.", "vllm.v1.request", "vllm.v1.structured_output.request", "vllm.v1.token_buffer"),
    *("vllm.v1.utils", "vllm.v1.metrics.stats", "vllm.v1.spec_decode.metrics"),
    "vllm.distributed.kv_transfer.kv_checksum.",
)
"""The only classes that a checkpoint can name are defined in these."""
CONTAINERS = {it.__name__: it for it in (defaultdict, OrderedDict, dict, list, deque, set, array)}
WEAK_TABLES = {it.__name__: it for it in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)}
FACTORIES = {it.__name__: it for it in (list, dict, set, int, deque)}

_SCALARS = {type(None), bool, int, float, str, bytes}
_SET_UP_MODULES = (
    *("vllm.config", "vllm.v1.kv_cache_interface", "vllm.v1.structured_output", "vllm.v1.metrics"),
    *("vllm.multimodal.registry", "vllm.multimodal.encoder_budget", "logging", "_thread", "threading"),
)
_SET_UP_NAMES = ("connector", "publisher", "mm_budget", "mm_registry", "_config")
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, functools.partial)


def is_state_class(cls: type) -> bool:
    return cls.__module__.startswith(STATE_MODULES)


@functools.cache
def slots_of(cls: Any) -> tuple[str, ...]:
    members = (it for base in cls.__mro__[:-1] for it in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def is_set_up(name: str, value: Any) -> bool:
    """Whether an attribute is part of the engine's set-up, so that a restored engine keeps its own."""
    if type(value) in _SCALARS or isinstance(value, (list, dict, set, deque, tuple, enum.Enum)):
        return False
    module = type(value).__module__
    is_fixed = module.startswith(_SET_UP_MODULES) and not module.startswith(STATE_MODULES)
    return is_fixed or isinstance(value, _CODE) or name.endswith(_SET_UP_NAMES)


def can_hold(name: str, value: Any) -> bool:
    """Whether a checkpoint knows what to do with an attribute. What the value holds in turn is not looked at."""
    cls = type(value)
    containers = (*CONTAINERS.values(), *WEAK_TABLES.values(), tuple, frozenset, np.ndarray)
    is_data = cls in _SCALARS or isinstance(value, (*containers, enum.Enum))
    return is_data or is_state_class(cls) or is_record_class(cls) or is_set_up(name, value)


class _Walk:
    def __init__(self, scheduler: Any, hasher: Any) -> None:
        self._scheduler, self._hasher = scheduler, hasher
        self._references: dict[int, list[int]] = {}
        self._found: list[Any] = []
        self._layouts: dict[tuple[type, tuple[str, ...]], tuple[int, Any, list[int]]] = {}

    def run(self, root: Any) -> list[Any]:
        for unread in _never_read(self._scheduler):
            self._references[id(unread)] = self._value([])
        top = self._value(root)
        nodes = [self._node(it) for it in self._found]  # the list grows as it is walked
        return [top, [[class_name(cls), names] for cls, names in self._layouts], nodes]

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value if kind is not int or -(2**63) <= value < 2**64 else [tags.INTEGER, hex(value)]
        if (known := self._references.get(id(value))) is not None:
            return known
        if isinstance(value, (tuple, frozenset)):
            tag = tags.TUPLE if isinstance(value, tuple) else tags.FROZEN_SET
            if kind in (tuple, frozenset) or is_state_class(kind):
                return [tag, class_name(kind), self._values(value)]
        elif isinstance(value, enum.Enum):
            return [tags.ENUM, class_name(kind), value.name]
        elif kind is weakref.ref:
            return [tags.WEAK, self._value(value())]
        elif isinstance(value, np.generic):
            return value.item()
        elif value is self._hasher:
            return [tags.HASHER]
        elif not is_state_class(kind) and value is not self._scheduler and is_set_up("", value):
            return [tags.KEPT]
        known = self._references[id(value)] = [len(self._found)]
        self._found.append(value)
        return known

    def _values(self, items: Any) -> list[Any]:
        if set(map(type, items)) <= _SCALARS:
            return list(items)
        known = self._references.get
        return [it if it is None or type(it) is bytes else known(id(it)) or self._value(it) for it in items]

    def _node(self, value: Any) -> list[Any]:
        cls = type(value)
        if is_state_class(cls) or cls in CONTAINERS.values() or value is self._scheduler:
            if not isinstance(value, (list, dict, set, deque, array, msgspec.Struct, tuple)):
                return self._object(value)
            if not isinstance(value, (msgspec.Struct, tuple)):
                return self._container(value)
        if cls in WEAK_TABLES.values():
            table = dict(value)
            return [cls.__name__, None, [self._values(table), self._values(table.values())]]
        if cls is np.ndarray and value.dtype.kind in "biuf":
            return [tags.NUMPY, value.dtype.str, [value.shape, value.tobytes()]]
        if is_record_class(cls) or cls is Opaque or isinstance(value, torch.Tensor):
            return [tags.FROZEN, None, freeze_fields({"": value}, contents=True)[""]]
        raise TypeError(f"the scheduler holds a {class_name(cls)}, which a checkpoint can't")

    def _container(self, value: Any) -> list[Any]:
        base = next(name for name, it in CONTAINERS.items() if isinstance(value, it))
        if isinstance(value, dict):
            factory = getattr(value, "default_factory", None)
            name = factory and (factory.__name__ if factory in FACTORIES.values() else tags.KEPT)
            content = [name, self._values(value), self._values(value.values())]
        elif isinstance(value, array):
            content = [value.typecode, value.tobytes()]
        else:
            content = [getattr(value, "maxlen", None), self._values(value)]
        attributes = self._object(value) if getattr(value, "__dict__", None) else None
        return [base, class_name(type(value)), [*content, attributes]]

    def _object(self, value: Any) -> list[Any]:
        cls: Any = type(value)
        names = (*slots_of(cls), *value.__dict__) if hasattr(value, "__dict__") else slots_of(cls)
        if (layout := self._layouts.get((cls, names))) is None:
            special = [n for n, name in enumerate(names) if _special(name, None) is not NotImplemented]
            layout = self._layouts[cls, names] = len(self._layouts), attrgetter("__class__", *names), special
        number, values_of, special = layout
        values = list(values_of(value)[1:]) if names else []
        replaced = [(n, _special(names[n], values[n]) if values[n] is not None else None) for n in special]
        for n, _ in replaced:
            values[n] = None if type(values[n]) not in _SCALARS else values[n]
        known = self._references.get
        encoded = [it if type(it) in _SCALARS else known(id(it)) or self._value(it) for it in values]
        for n, replacement in replaced:
            encoded[n] = replacement
        return [tags.OBJECT, number, encoded]


def _never_read(scheduler: Any) -> list[list[int]]:
    """Some releases note every block that they hand out, and empty the list only if the model's blocks are zeroed."""
    if getattr(scheduler, "needs_kv_cache_zeroing", True):
        return []
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return [it.new_block_ids for it in managers if getattr(it, "new_block_ids", None)]


def _special(name: str, value: Any) -> Any:
    """What an attribute of this name is stored as, if it isn't walked."""
    if name == "_grammar":
        failure = [type(value).__name__] if isinstance(value, Exception) else []
        return [tags.GRAMMAR, isinstance(value, Future), *failure]
    if name == "reasoner":
        return None  # the manager builds it again
    if name.endswith(_SET_UP_NAMES) and type(value) not in (bool, int):
        return [tags.KEPT]
    if name.endswith("connector_metadata"):
        return None
    if name == "cache_salt":
        return value and disguise(value)
    if name == "prompt_embeds":
        return [tags.FROZEN, None if value is None else digest_rows(value)]
    if is_secret(name) or name.endswith(("transfer_params", "_kwargs", *_SET_UP_NAMES)):
        if type(value) in (bool, int):
            return value  # the scheduler's own count, whatever it is called
        return [tags.FROZEN, freeze_fields({name: value})[name]]
    return NotImplemented


def serialise(root: Any, scheduler: Any, hasher: Any) -> bytes:
    """Serialise `root` as msgpack. It holds the scheduler, which may be of any class."""
    return bytes(msgspec.msgpack.encode(_Walk(scheduler, hasher).run(root)))
