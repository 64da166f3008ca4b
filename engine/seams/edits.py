"""Find what a connector changed in the request or report that it was given, by comparing before and after."""

from __future__ import annotations

import enum
from array import array
from typing import Any

import torch

from vllm_trace.engine.seams.freeze import freeze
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


def snapshot(subject: Any) -> Fields:
    """All that is compared. It is empty for anything but a request or a report."""
    if not hasattr(subject, "num_prompt_tokens"):
        return reports_in(subject)
    values: Fields = {}
    lengths: Fields = {}
    for name, value in vars(subject).items():
        if isinstance(value, SETTABLE):
            values[name] = value
        elif isinstance(value, CUTTABLE):
            lengths[name] = len(value)
    values[LENGTHS] = lengths
    return values


def edits_since(before: Fields, subject: Any) -> Fields:
    if not before or (after := snapshot(subject)) == before:
        return {}
    if LENGTHS not in before:
        return {name: it for name, it in after.items() if it != before[name]}
    lengths = {name: it for name, it in after.pop(LENGTHS).items() if it < before[LENGTHS].get(name, 0)}
    edits = {name: freeze(it) for name, it in after.items() if it != before.get(name, it)}
    return {**edits, LENGTHS: lengths} if edits or lengths else {}
