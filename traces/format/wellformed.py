"""Validate the shape of an event that is read from a trace, beyond its columns' types. A bad one counts as damage."""

from typing import Annotated, Any

import msgspec

from vllm_trace.traces import events as ev
from vllm_trace.traces import limits


def _table(required: dict[str, Any] | None = None, /, **optional: Any) -> Any:
    """The type of a table with these keys. It may have others too."""
    keys: list[Any] = [*(required or {}).items(), *((name, kind, None) for name, kind in optional.items())]
    return msgspec.defstruct("Table", keys)


_FRAME = _table({"file": str, "line": int, "function": str, "source": str})
_TRACEBACK: Any = list[_FRAME]  # type: ignore[valid-type]
_FIELDS: dict[type, Any] = {
    ev.Start: _table(
        {"vllm": str},
        steps_before=int,
        fingerprint=dict[str, str],
        config=_table(fields=dict),
        kv_cache_config=_table(fields=_table(num_blocks=int)),
        worker=dict | None,
        records=list[str],
        at_checkpoint=dict,
        unrecorded=list[str],
    ),
    ev.Submit: _table(
        max_tokens=int | None,
        external_req_id=str | None,
        inherited_tokens=int,
        sampling_params=_table(fields=_table(stop_token_ids=list | None)),
    ),
    ev.ModelOutput: _table(req_id_to_index=dict[str, Annotated[int, msgspec.Meta(ge=0)]], kv_connector_output=dict),
    ev.Note: _table(first=int, hashes=list[str], how=str, tokens=int, characters=int, n=int, traceback=_TRACEBACK),
    ev.Call: _table(args=list, kwargs=dict),
    ev.Answer: _table(
        args=list,
        edits=_table(lengths=dict[str, int]),
        effects=list[list[Any]],
        raised=_table({"type": str, "message": str}),
    ),
    ev.Crash: _table(step=int, file=str, line=int, function=str, traceback=_TRACEBACK),
}


def check(event: ev.Event) -> None:
    """Raise ValueError if the event is malformed or past a limit."""
    fields, kind = getattr(event, "fields", {}), type(event)
    if type(fields) is not dict or (fields and limits.is_too_deep(fields)):
        raise ValueError(f"the fields of a {ev.KIND_OF[kind]} event are no table, or nested past {limits.NESTING}")
    try:
        if kind in _FIELDS and (fields or kind is ev.Start):
            msgspec.convert(fields, _FIELDS[kind])
    except msgspec.ValidationError as error:
        raise ValueError(f"a {ev.KIND_OF[kind]} event is malformed") from error
    if isinstance(event, ev.Schedule):
        lists: Any = (event.num_scheduled_tokens, event.num_computed_tokens, event.block_ids)
        if {*map(len, lists), len(event.draft_token_ids or event.req_ids)} != {len(event.req_ids)}:
            raise ValueError("a schedule event is malformed")
    if kind is ev.Start and (excess := limits.excessive_setting(fields)):
        raise ValueError(excess)
