"""Validate the shape of an event that is read from a trace, beyond its columns' types. A bad one counts as damage."""

from typing import Any

from vllm_trace.traces import events as ev
from vllm_trace.traces import limits

_NONE = type(None)
_FRAME = {"file!": str, "line!": int, "function!": str, "source!": str}
_EDITS = {ev.LENGTHS: {"*": int}}
_RECORD = {"fields": dict}
# A dict lists keys, which may be absent unless they end in "!"; "*" is any key. A list stands for a list of such.
_FIELDS: dict[type, Any] = {
    ev.Start: {
        "vllm!": str,
        "steps_before": int,
        "fingerprint": {"*": str},
        "config": _RECORD,
        "kv_cache_config": {"fields": {"num_blocks": int}},
        "worker": (dict, _NONE),
        "records": [str],
        ev.AT_CHECKPOINT: dict,
        "unrecorded": [str],
    },
    ev.Submit: {
        "max_tokens": (int, _NONE),
        "external_req_id": (str, _NONE),
        ev.INHERITED: int,
        "sampling_params": {"fields": {"stop_token_ids": (list, _NONE)}},
    },
    ev.ModelOutput: {"req_id_to_index": {"*": int}, "kv_connector_output": dict},
    ev.Note: {"first": int, "hashes": [str]},
    ev.Call: {"args": list, "kwargs": dict},
    ev.Answer: {"args": (list, tuple), "edits": _EDITS, "effects": [list], "raised": {"type!": str, "message!": str}},
    ev.Crash: {"step": int, "file": str, "line": int, "function": str, "traceback": [_FRAME]},
}


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    if not isinstance(value, dict):
        return False
    if "*" in shape:
        return all(_fits(item, shape["*"]) for item in value.values())
    for key, inner in shape.items():
        name = key.removesuffix("!")
        if not (_fits(value[name], inner) if name in value else name == key):
            return False
    return True


def check(event: ev.Event) -> None:
    """Raise ValueError if the event is malformed or past a limit."""
    fields, kind = getattr(event, "fields", {}), type(event)
    if type(fields) is not dict or (fields and limits.is_too_deep(fields)):
        raise ValueError(f"the fields of a {ev.KIND_OF[kind]} event are no table, or nested past {limits.NESTING}")
    fits = not (fields or kind is ev.Start) or _fits(fields, _FIELDS.get(kind, dict))
    if isinstance(event, ev.Schedule):
        lists: Any = (event.num_scheduled_tokens, event.num_computed_tokens, event.block_ids)
        fits &= {*map(len, lists), len(event.draft_token_ids or event.req_ids)} == {len(event.req_ids)}
    elif isinstance(event, ev.ModelOutput) and fits:
        fits = min(fields.get("req_id_to_index", {}).values(), default=0) >= 0
    if not fits:
        raise ValueError(f"a {ev.KIND_OF[kind]} event is malformed")
    if kind is ev.Start and (excess := limits.excessive_setting(fields)):
        raise ValueError(excess)
