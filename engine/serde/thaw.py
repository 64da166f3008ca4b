"""Rebuild vLLM's configs and requests from the JSON data of `freeze.py`, with their recorded values as they are.

A trace is untrusted. The only classes that it can name are the engine's own records and enums, whose
constructors are not run (a msgspec Struct's validation apart), and the classes of its scheduling core.
Anything else comes back as an inert `Opaque`.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
from collections.abc import Collection
from fractions import Fraction
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import torch
from transformers import PretrainedConfig
from vllm.v1.engine import EngineCoreRequest

from vllm_trace.engine.serde.freeze import TAG, Opaque, class_name, is_record_class
from vllm_trace.traces.events import Submit

_NEVER_IMPORTED = ("__main__", "third_party", "entrypoints", "benchmarks", "plugins", "usage", "vllm.ray")


@lru_cache(maxsize=1024)
def vllm_class(name: str) -> type | None:
    """The class of this name, if the engine itself defines it."""
    module, _, qualname = name.partition(":")
    if not module.startswith("vllm.") or any(word in module for word in _NEVER_IMPORTED):
        return None
    try:
        found: Any = importlib.import_module(module)
        for part in qualname.split("."):
            found = vars(found)[part]
    except Exception:  # a module for other hardware can raise anything
        return None
    return found if isinstance(found, type) and class_name(found) == name else None


def thaw(data: Any) -> Any:
    if isinstance(data, list):
        return [thaw(item) for item in data]
    if not isinstance(data, dict):
        return data
    if TAG not in data:
        return {key: thaw(item) for key, item in data.items()}
    value = _thaw_tagged(data)
    return Opaque(data) if value is None else value


@functools.cache
def _required_of_a_request() -> list[str]:
    return [field.name for field in msgspec.structs.fields(EngineCoreRequest) if field.required]


def engine_core_request(submit: Submit) -> Any:
    prompt = submit.prompt_token_ids
    fields = {**dict.fromkeys(_required_of_a_request()), **thaw(submit.fields)}
    fields.update(request_id=submit.request_id, prompt_token_ids=None if prompt is None else list(prompt))
    return build_record(EngineCoreRequest, fields)


def lacking_in(submit: Submit, meaningful: Collection[str] | None) -> str | None:
    """A field of the request, or the class of one, that this vLLM doesn't have."""
    pending: list[tuple[Any, Any]] = [(EngineCoreRequest, {**submit.fields, "max_tokens": None, "prompt_token_ids": 1})]
    for cls, fields in pending:
        for name, value in fields.items():
            if not value or not (meaningful is None or name in meaningful):
                continue
            if issubclass(cls, msgspec.Struct) and not hasattr(cls, name):
                return f"{cls.__name__}.{name}"
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict) and item.get(TAG) == "object" and item["class"].startswith("vllm."):
                    if (inner := vllm_class(item["class"])) is None:
                        return str(item["class"])
                    pending.append((inner, item["fields"]))
    return None


def build_record(cls: Any, fields: dict[str, Any]) -> Any:
    if issubclass(cls, tuple):
        return cls(**fields)
    if issubclass(cls, msgspec.Struct):
        fields = {name: value for name, value in fields.items() if name in cls.__struct_fields__}
        record = cls(**fields)
        for name, value in fields.items():
            msgspec.structs.force_setattr(record, name, value)  # as recorded, whatever validation made of it
        return record
    record = object.__new__(cls)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        # A field that the recorded code didn't have. Plain defaults are the class's own.
        if field.name not in fields and field.default_factory in (list, dict, set, tuple):
            fields = {**fields, field.name: field.default_factory()}
    for name, value in fields.items():
        if hasattr(record, "__dict__") and not hasattr(getattr(cls, name, None), "__set__"):
            vars(record)[name] = value
        elif not name.startswith("__") and not isinstance(getattr(cls, name, None), property):
            with contextlib.suppress(AttributeError):
                object.__setattr__(record, name, value)
    return record


def _thaw_tagged(data: dict[str, Any]) -> Any:
    match data[TAG]:
        case "tuple":
            return tuple(thaw(data["items"]))
        case "set":
            return set(thaw(data["items"]))
        case "dict":
            return dict(thaw(data["items"]))
        case "fraction":
            return Fraction(*map(int, data["items"]))
        case "bytes":
            return bytes.fromhex(data["hex"])
        case "int":
            return int(data["value"], 16)
        case "float":
            return float(data["value"])
        case "dtype":
            return _dtype(data["name"])
        case "tensor" | "ndarray":
            return _tensor(data)
        case "rows":
            return torch.tensor(data["crc32"], dtype=torch.int64).view(torch.float64).unsqueeze(1)
        case "hf_config":
            return build_record(PretrainedConfig, thaw(data["fields"]))
        case "object" | "enum" | "class":
            return _thaw_named(data)
    return None


def _thaw_named(data: dict[str, Any]) -> Any:
    cls = vllm_class(data["class"])
    if cls is None:
        return None
    if data[TAG] == "enum":
        return cls.__members__.get(data["name"]) if issubclass(cls, enum.Enum) else None
    if data[TAG] == "class":
        return cls if any(base.__module__.startswith("vllm.v1.core.") for base in cls.__mro__) else None
    return build_record(cls, thaw(data["fields"])) if is_record_class(cls) else None


def _dtype(name: str) -> Any:
    dtype = vars(torch).get(name)
    return dtype if isinstance(dtype, torch.dtype) else None


def _tensor(data: dict[str, Any]) -> Any:
    """Without recorded values, zeros of the recorded shape, which take no memory."""
    values, shape = data.get("values"), data["shape"]
    if data[TAG] == "ndarray":
        dtype = np.dtype(data["dtype"])
        return np.broadcast_to(np.zeros((), dtype), shape) if values is None else np.array(values, dtype).reshape(shape)
    dtype = _dtype(data["dtype"])
    if values is None:
        return torch.zeros((), dtype=dtype).expand(shape)
    return torch.tensor(values, dtype=dtype).reshape(shape)
