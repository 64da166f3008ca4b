"""Write a scenario as a person would: one action a line, token ranges, and nothing that is the default."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.text_tokens import text_of
from vllm_trace.traces.text import printable

_VERBS = {record: verb for verb, record in s.VERBS.items()}


def scenario_text(scenario: s.Scenario, comments: Sequence[str] = ()) -> str:
    """It can't hold a `Load`, which has lost its file's name."""
    top = {"title": scenario.title, "vllm": scenario.vllm, "frontend": scenario.frontend, "offline": scenario.offline}
    lines = [f"{key} = {_value(it)}" for key, it in top.items() if it]
    lines += [f"# {printable(comment)}" for comment in comments]
    lines += ["script = [", *(f"  {_value(line)}," for line in scenario.script), "]"]
    for name, table in (
        ("engine", scenario.engine),
        (s.PREFILLER, scenario.prefiller),
        ("model", _chosen(scenario.model)),
    ):
        if table:
            lines += [f"[{name}]", *(f"{_key(key)} = {_value(it)}" for key, it in table.items())]
    return "\n".join(lines) + "\n"


def _chosen(record: Any) -> dict[str, Any]:
    pairs = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in pairs if value != field.default and field.name != "place"}


def _table(record: Any) -> dict[str, Any]:
    if not isinstance(record, s.Send):
        return {**({"do": _VERBS[type(record)]} if type(record) in _VERBS else {}), **_chosen(record)}
    table: dict[str, Any] = {"do": record.do, "id": record.id}
    if record.do == "close":
        return table
    table |= {"prompt": "", **_chosen(record)}
    table |= {key: " ".join(_ranges(tokens)) for key in ("prompt", "says") if (tokens := getattr(record, key))}
    said = text_of(record.says) if "stop" in (record.sampling or {}) else None
    return table | ({"says": {"text": said}} if said else {})


def _ranges(tokens: Sequence[int]) -> Iterator[str]:
    start = 0
    for end in range(1, len(tokens) + 1):
        if end == len(tokens) or tokens[end] != tokens[end - 1] + 1:
            yield f"{tokens[start]}" + f"-{tokens[end - 1]}" * (end - start > 1)
            start = end


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        return _value(_table(value))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)}={_value(it)}" for key, it in value.items() if it is not None) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, str):
        whole = value.encode(errors="replace").decode()  # TOML has no lone surrogates
        return '"' + re.sub(r'["\\]|[^ -~]', _escaped, whole) + '"'
    return repr(value) if isinstance(value, float) else json.dumps(value, default=str)


def _escaped(match: re.Match[str]) -> str:
    return f"\\{match[0]}" if match[0] in '"\\' else f"\\U{ord(match[0]):08x}"
