"""Our own records as msgpack, for the cache. They are rebuilt from a list of classes: nothing is unpickled."""

import dataclasses
from types import ModuleType
from typing import Any

import msgpack

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "frozenset": frozenset, "dict": dict}


class Codec:
    def __init__(self, *homes: ModuleType) -> None:
        classes = (it for home in homes for it in vars(home).values() if isinstance(it, type))
        self._records = {_name(cls): cls for cls in classes if cls.__module__ in {home.__name__ for home in homes}}

    def pack(self, value: Any) -> bytes:
        return bytes(msgpack.packb(self._encode(value), unicode_errors="backslashreplace"))

    def unpack(self, data: bytes) -> Any:
        """Raises ValueError, TypeError or KeyError if the data is not what `pack` makes of known records."""
        return self._decode(msgpack.unpackb(data, use_list=False))

    def _encode(self, value: Any) -> Any:
        """A container or a record becomes a list: the name of its type, then its parts."""
        name = _name(type(value))
        if name in self._records and dataclasses.is_dataclass(value):
            return [name, *(self._encode(getattr(value, it.name)) for it in dataclasses.fields(value))]
        if name in self._records:
            return [name, *map(self._encode, value.args if isinstance(value, BaseException) else value)]
        if isinstance(value, dict):
            return ["dict", *map(self._encode, value.items())]
        if isinstance(value, frozenset):
            return ["frozenset", *sorted(map(self._encode, value), key=repr)]
        if isinstance(value, list | tuple):
            return [type(value).__name__, *map(self._encode, value)]
        return value if isinstance(value, bool | int | float | str | bytes | None) else ["unknown", repr(value)]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, tuple):
            return data
        name, *parts = data
        if name in _CONTAINERS:
            return _CONTAINERS[name](map(self._decode, parts))
        return self._records[name](*map(self._decode, parts))


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"
