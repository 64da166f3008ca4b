"""Find what a connector changed in the request or report that it was given, by comparing before and after."""

from __future__ import annotations

import enum
from array import array
from operator import is_, length_hint
from typing import Any

import torch

from vllm_trace.engine.serde.freeze import freeze
from vllm_trace.traces.events import LENGTHS, Fields

REPORTS = ("finished_recving", "finished_sending")
SETTABLE = (type(None), int, float, enum.Enum)
"""A request's attribute of one of these types is recorded when it gets another such value."""
CUTTABLE = (list, array, dict, torch.Tensor)
"""One of these is recorded when it gets shorter."""


def reports_in(output: Any) -> Fields:
    """The requests whose transfers a KVConnectorOutput reports as finished."""
    if not hasattr(output, "finished_sending"):
        return {}
    return {name: list(getattr(output, name) or ()) for name in REPORTS}


def snapshot(subject: Any) -> Any:
    """For `edits_since`. A pending lookup is asked at every step, so this leaves all that it can to Python's C code."""
    if not hasattr(subject, "num_prompt_tokens"):
        return reports_in(subject)
    attributes = vars(subject)
    return attributes.copy(), list(map(length_hint, attributes.values()))


def edits_since(before: Any, subject: Any) -> Fields:
    """Empty for anything but a request or a report."""
    if not before:
        return {}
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
        if isinstance(old, SETTABLE) and isinstance(new, SETTABLE) and new != old:
            edits[name] = freeze(new)
        elif isinstance(new, CUTTABLE) and length_hint(new) < size:
            lengths[name] = len(new)
    return {**edits, LENGTHS: lengths} if edits or lengths else {}
