"""Redact nested JSON data, such as a recorded config: keep what `harmless.py` allows, and replace the rest."""

import functools
import hashlib
import re
from collections.abc import Collection
from typing import Any

from vllm_trace.traces.events import LENGTHS, Fields
from vllm_trace.traces.redaction.harmless import is_free_form, is_measure, is_word

_CLASS = re.compile(r"vllm(_trace)?\.[\w.]+:[\w.]+")
_HOLDING_A_CLASS = ("class", "runner", "platform", "executor", "scheduler", "encoder_cache", "other_connectors")
_RECORDS = ("fields", "traits", "worker", "ec_connector")
"""Tables whose keys are the names of fields. The keys of any other table are data."""


class Masker:
    """A string becomes a keyed pseudonym, which keeps what equalled what. A number becomes 0."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.pseudonym = functools.lru_cache(8192)(self._pseudonym)

    def _pseudonym(self, text: str) -> str:
        return "x" + hashlib.blake2s(text.encode(errors="replace"), key=self._key, digest_size=6).hexdigest()

    def only(self, fields: Fields, kept: Collection[str]) -> Fields:
        """The fields that are named in `kept`, masked."""
        return {name: self.masked(value, name) for name, value in fields.items() if name in kept}

    def masked(self, data: Any, name: str = "", *, in_a_container: bool = False) -> Any:
        """A redacted copy of `data`, the value of a field with this name."""
        if data is None or isinstance(data, bool):
            return data
        if isinstance(data, int | float):
            return data if is_measure(name, data, in_a_container=in_a_container) else type(data)()
        if isinstance(data, str):
            is_class = name in _HOLDING_A_CLASS and _CLASS.fullmatch(data)
            return data if is_class or is_word(name, data) else self.pseudonym(data)
        if isinstance(data, list):
            return [self.masked(item, name, in_a_container=True) for item in data]
        if not isinstance(data, dict):
            return None
        if "$" in data:
            return self._tagged(data, name)
        if name == LENGTHS:
            return {key: self.masked(it, "length") for key, it in data.items()}
        if name in _RECORDS:
            return {key: self._field(it, key) for key, it in data.items()}
        return {self.pseudonym(key): self._table_value(it, name) for key, it in data.items()}

    def _field(self, value: Any, name: str) -> Any:
        """An array of token ids keeps its shape, since vLLM cuts rows out of it. Its values are never kept."""
        is_an_array = isinstance(value, dict) and value.get("$") in ("tensor", "ndarray")
        if is_free_form(name) and not (is_an_array and name.endswith("token_ids")):
            return emptied(value)
        return self.masked(value, name)

    def _table_value(self, value: Any, name: str) -> Any:
        if isinstance(value, str):
            return self.pseudonym(value)
        return self.masked(value, name, in_a_container=True)

    def _tagged(self, data: Fields, name: str) -> Any:
        tag = data["$"]
        if tag == "bytes":
            return {"$": tag, "hex": self.pseudonym(data["hex"])[1:]}
        if tag == "int":
            return 0
        if tag == "float":
            return data if data["value"] in ("inf", "-inf", "nan") else 0.0
        masked = {"$": tag, **self.only(data, ("class", "name", "fields", "dtype", "shape"))}
        if str(data.get("class")).endswith(":IrOpPriorityConfig"):  # for each kernel, the providers to try
            masked["fields"] = {kernel: self.masked(it, "backend") for kernel, it in data["fields"].items()}
        if tag == "fraction":
            is_kept = all(is_measure(name, it) for it in data["items"])
            masked["items"] = data["items"] if is_kept else [0, 1]
        elif "items" in data:
            masked["items"] = self.masked(data["items"], name)
        if data.get("dtype") == "bool" and "values" in data:
            masked["values"] = list(map(bool, data["values"]))
        return masked


def emptied(value: Any) -> Any:
    """An empty value of the same type, or None."""
    if not isinstance(value, dict):
        return type(value)() if isinstance(value, list | str | int) else None
    if "$" not in value:
        return {}
    return {"$": value["$"], "items": []} if value["$"] in ("set", "tuple", "dict") else None
