"""Find what a KV connector changed in the Request or KVConnectorOutput that it was given, and redo that change."""

from __future__ import annotations

import enum
from array import array
from operator import is_, length_hint
from typing import Any

import torch

from vllm_trace.engine.serde.freeze import freeze
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.serde.walk_order import WalkOrder
from vllm_trace.traces.events import LENGTHS, Fields

REPORTS = ("finished_recving", "finished_sending")
_SETTABLE = (type(None), int, float, enum.Enum)
"""A request's attribute of one of these types is recorded when it gets another such value."""
_CUTTABLE = (list, array, dict, torch.Tensor)
"""One of these is recorded when it gets shorter."""


def reports_in(output: Any) -> Fields:
    """The requests whose transfers a KVConnectorOutput reports as finished."""
    if not hasattr(output, "finished_sending"):
        return {}
    return {name: list(getattr(output, name) or ()) for name in REPORTS}


def snapshot(subject: Any) -> Any:
    """Empty for anything but a request or a report. A pending lookup is asked at every step, so this must be quick."""
    if not hasattr(subject, "num_prompt_tokens"):
        return reports_in(subject)
    attributes = vars(subject)
    return attributes.copy(), list(map(length_hint, attributes.values()))


def edits_since(before: Any, subject: Any) -> Fields:
    if isinstance(before, dict):
        return {name: it for name, it in reports_in(subject).items() if it != before[name]}
    values, sizes = before
    now = vars(subject)
    if all(map(is_, values.values(), now.values())) and sizes == list(map(length_hint, now.values())):
        return {}
    edits: Fields = {}
    lengths: Fields = {}
    for (name, old), size in zip(values.items(), sizes, strict=True):
        new = now.get(name, old)
        if isinstance(old, _SETTABLE) and isinstance(new, _SETTABLE) and new != old:
            edits[name] = freeze(new)
        elif isinstance(new, _CUTTABLE) and length_hint(new) < size:
            lengths[name] = len(new)
    return {**edits, LENGTHS: lengths} if edits or lengths else {}


def apply_edits(subject: Any, edits: Fields) -> None:
    if not hasattr(subject, "num_prompt_tokens"):
        for name in edits.keys() & REPORTS:
            setattr(subject, name, WalkOrder(edits[name]) or None)
        return
    attributes = vars(subject)
    for name, length in _lengths(edits).items():
        if isinstance(attributes.get(name), _CUTTABLE):
            attributes[name] = _cut(attributes[name], length)
    for name, value in thaw(edits).items():
        if name in attributes and isinstance(attributes[name], _SETTABLE) and isinstance(value, _SETTABLE):
            attributes[name] = value


def _lengths(edits: Fields) -> Fields:
    """Older traces tell of a cut prompt by its new number of tokens alone."""
    if LENGTHS in edits or "num_prompt_tokens" not in edits:
        return dict(edits.get(LENGTHS, {}))
    return dict.fromkeys(("prompt_token_ids", "prompt_embeds", "_all_token_ids"), edits["num_prompt_tokens"])


def _cut(value: Any, length: int) -> Any:
    """In place where that can be, since the request has views of its lists."""
    if isinstance(value, torch.Tensor):
        return value[:length]
    if not isinstance(value, dict):
        del value[length:]
    elif not length:
        value.clear()
    return value
