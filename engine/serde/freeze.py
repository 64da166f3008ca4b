"""Turn any vLLM object into JSON data, fields that we have never heard of included.

What JSON lacks becomes an object with the key "$" (docs/format.md). `thaw.py` is the inverse.
A tensor on a device is described by its metadata alone: reading it would synchronise with the GPU.
"""

import array
import dataclasses
import enum
import math
import zlib
from collections.abc import Mapping
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import msgspec
import numpy as np
import torch

from vllm_trace.engine.serde.secrets import CREDENTIAL, HIDDEN, PUBLIC, excluded_fields, scrub, secrecy

TAG = "$"
_MAX_DEPTH = 24
_MAX_KEPT_INTEGERS = 4096


class Opaque:
    """Stands for an object that a trace knows only by description, and freezes to that description."""

    def __init__(self, frozen: dict[str, Any]) -> None:
        self.frozen = frozen

    def __repr__(self) -> str:
        return f"<{self.frozen.get('class')}, not recorded>"


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def opaque(value: object) -> dict[str, Any]:
    return value.frozen if isinstance(value, Opaque) else {TAG: "opaque", "class": class_name(type(value))}


def freeze(value: Any, *, contents: bool = False) -> Any:
    """The value as JSON data. With `contents`, host tensors keep a digest, and small masks and indices their values."""
    return _freeze(value, contents, PUBLIC, ())


def freeze_fields(fields: Mapping[str, Any], *, contents: bool = False) -> dict[str, Any]:
    return {name: _freeze(value, contents, secrecy(name), ()) for name, value in fields.items()}


def digest_rows(tensor: Any) -> Any:
    """Prompt embeddings are hashed a block at a time, so a replay must know which rows were equal."""
    if tensor.device.type != "cpu":
        return freeze(tensor)
    return {TAG: "rows", "crc32": [zlib.crc32(row) for row in _bytes_of(tensor).reshape(len(tensor), -1)]}


def record_fields(value: Any) -> list[tuple[str, Any]]:
    """The fields of a dataclass, named tuple or msgspec Struct. A Struct leaves out its defaults."""
    if isinstance(value, msgspec.Struct):
        names, defaults = _struct_layout(value.__class__)
        fields = zip(names, msgspec.structs.astuple(value), defaults, strict=True)
        return [
            (name, it) for name, it, usual in fields if it is not usual and (type(it) is not type(usual) or it != usual)
        ]
    if isinstance(value, tuple):
        return list(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    attributes = getattr(value, "__dict__", {})
    slots = [name for name in _slots(value.__class__) if name not in attributes and hasattr(value, name)]
    return [*attributes.items(), *[(name, getattr(value, name)) for name in slots]]


@cache
def _struct_layout(cls: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    names, defaults = cls.__struct_fields__, cls.__struct_defaults__
    return names, (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults


@lru_cache(maxsize=512)
def _slots(cls: Any) -> list[str]:
    names = getattr(cls, "__dataclass_fields__", ())
    return [name for name in names if type(getattr(cls, name, None)).__name__ == "member_descriptor"]


def is_record_class(cls: type) -> bool:
    return (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, msgspec.Struct)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
        or (cls.__module__.startswith("vllm.config") and not issubclass(cls, Mapping))
    )


def _freeze(value: Any, contents: bool, secret: int, parents: tuple[int, ...]) -> Any:
    kind = type(value)
    if value is None or kind is bool:
        return value
    if secret == CREDENTIAL and kind in (int, float):
        return kind()
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {TAG: "int", "value": hex(value)}
    if kind is str:
        return HIDDEN if secret else scrub(value)
    if kind is float:
        return value if math.isfinite(value) else {TAG: "float", "value": repr(value)}
    if kind is list and not value:
        return []
    if isinstance(value, msgspec.Struct) and len(parents) < _MAX_DEPTH:  # every request has several
        parents = (*parents, id(value))
        fields = {name: _freeze(it, contents, max(secret, secrecy(name)), parents) for name, it in record_fields(value)}
        return {TAG: "object", "class": class_name(kind), "fields": fields}
    leaf = NotImplemented if kind in (list, dict, set, tuple) else _freeze_leaf(value, contents, secret)
    if leaf is not NotImplemented:
        return leaf
    if len(parents) >= _MAX_DEPTH or id(value) in parents:
        return opaque(value)
    parents = (*parents, id(value))

    def inner(item: Any, name: Any = None) -> Any:
        return _freeze(item, contents, max(secret, secrecy(name)) if isinstance(name, str) else secret, parents)

    if isinstance(value, (set, frozenset)):
        return {TAG: "set", "items": sorted(map(inner, value), key=repr)}
    if isinstance(value, (list, array.array)):
        return list(map(inner, value))
    if any(base.__name__.lower() == "pretrainedconfig" for base in kind.__mro__):
        fields = {name: inner(item, name) for name, item in vars(value).items()}
        aliases = dict(getattr(value, "attribute_map", {}))
        fields.update({alias: fields[name] for alias, name in aliases.items() if name in fields})
        fields.setdefault("model_type", inner(getattr(value, "model_type", "")))
        return {TAG: "hf_config", "class": class_name(kind), "fields": fields}
    if is_record_class(kind):
        excluded = excluded_fields(value.__class__)
        fields = {name: inner(item, "secret" if name in excluded else name) for name, item in record_fields(value)}
        return {TAG: "object", "class": class_name(kind), "fields": fields}
    if isinstance(value, Mapping):
        if all(type(key) is str and key != TAG for key in value):
            return {scrub(key): inner(item, key) for key, item in value.items()}
        return {TAG: "dict", "items": [[inner(key), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {TAG: "tuple", "items": [inner(item) for item in value]}
    return opaque(value)


def _freeze_leaf(value: Any, contents: bool, secret: int) -> Any:
    if isinstance(value, enum.Enum):
        return {TAG: "enum", "class": class_name(type(value)), "name": value.name}
    if isinstance(value, torch.Tensor | np.ndarray):
        return _freeze_tensor(value, contents and secret != CREDENTIAL)
    if isinstance(value, np.generic):
        return _freeze(value.item(), contents, secret, ())
    if isinstance(value, bytes):
        return {TAG: "bytes", "hex": "" if secret else value.hex()}
    if isinstance(value, torch.dtype):
        return {TAG: "dtype", "name": str(value).removeprefix("torch.")}
    if isinstance(value, Fraction):
        return {TAG: "fraction", "items": [value.numerator, value.denominator]}
    if isinstance(value, type):
        return {TAG: "class", "class": class_name(value)}
    if isinstance(value, Opaque):
        return value.frozen
    return NotImplemented


def _freeze_tensor(value: Any, contents: bool) -> dict[str, Any]:
    is_torch = isinstance(value, torch.Tensor)
    dtype = str(value.dtype).removeprefix("torch.")
    frozen: dict[str, Any] = {TAG: "tensor" if is_torch else "ndarray", "dtype": dtype, "shape": list(value.shape)}
    readable = (value.device.type == "cpu" and value.layout == torch.strided) if is_torch else dtype != "object"
    if contents and readable:
        # Only checksums of KV blocks are uint64.
        if dtype in ("bool", "uint64") or ("int" in dtype and math.prod(value.shape) <= _MAX_KEPT_INTEGERS):
            frozen["values"] = value.reshape(-1).tolist()
        else:
            frozen["crc32"] = zlib.crc32(_bytes_of(value) if is_torch else value.tobytes())
    return frozen


def _bytes_of(tensor: Any) -> Any:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
