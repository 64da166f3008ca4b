"""Compare two events, and say in which field and for which request they differ."""

from typing import Any

from vllm_trace.replayer.results import Change
from vllm_trace.traces import events as ev
from vllm_trace.traces.raised import Raised

OUTPUTS = (ev.Schedule, ev.Rewrite, ev.Output, ev.Crash)
"""What the engine decides. All other events are its inputs."""

_NAMES: dict[type, str] = {
    ev.Schedule: "SchedulerOutput",
    ev.Rewrite: "SchedulerOutput",
    ev.ModelOutput: "ModelRunnerOutput",
    ev.Output: "EngineCoreOutputs",
}
_PER_REQUEST = {"num_scheduled_tokens", "num_computed_tokens", "num_output_tokens", "block_ids", "draft_token_ids"}
_PER_REQUEST |= {"token_ids", "finish_reasons"}


def describe(event: ev.Event | None) -> str:
    match event:
        case None:
            return "nothing"
        case ev.Crash():
            return Raised.of(event).summary
        case ev.Answer():
            return f"asks {event.name}" + (f" about {event.request_id!r}" if event.request_id else "")
        case ev.Output():
            return f"EngineCoreOutputs {dict(zip(event.req_ids[:4], event.token_ids, strict=False))}"
        case ev.Schedule():
            return f"SchedulerOutput {dict(zip(event.req_ids[:4], event.num_scheduled_tokens, strict=False))}"
        case ev.Reply():
            return f"{event.name} {'returns' if event.message is None else 'raises'}"
    return _NAMES.get(type(event), ev.KIND_OF[type(event)])


def without(event: ev.Event, names: frozenset[str]) -> ev.Event:
    """Drop the fields that a patch adds to vLLM's outputs: having them is no difference in behaviour."""
    if not names or not isinstance(event, ev.Schedule | ev.Output):
        return event

    def strip(fields: ev.Fields) -> ev.Fields:
        nested = {key: strip(it) if isinstance(it, dict) and "$" not in it else it for key, it in fields.items()}
        return {key: it for key, it in nested.items() if key not in names and (it != {} or fields[key] == {})}

    return event._replace(fields=strip(event.fields))


def with_fields_of(recorded: ev.Event, event: ev.Schedule | ev.Output) -> ev.Event:
    """Redaction drops an output's `fields`, so those can't be compared."""
    return event._replace(fields=getattr(recorded, "fields", {}))


def in_common(event: ev.Event) -> ev.Event:
    """What means the same in all releases. Some send a resumed request as a new one."""
    if isinstance(event, ev.Schedule):
        return event._replace(num_output_tokens=[], new_req_ids=[], resumed_req_ids=[], preempted_req_ids=[], fields={})
    return event._replace(fields={}) if isinstance(event, ev.Output) else event


def comparable(event: ev.Event) -> tuple[Any, ...]:
    """Inputs were supplied from the recording, so all that counts is that they were taken at the right point."""
    match event:
        case ev.Schedule() if ev.UNCOMPARED in event.fields:
            return tuple(event._replace(fields={k: v for k, v in event.fields.items() if k != ev.UNCOMPARED}))
        case ev.Output():
            # Aborted and failed requests are listed in hash order, and each client sees only its own.
            rows = sorted(zip(event.req_ids, event.token_ids, event.finish_reasons, strict=False), key=_first)
            return (*([row[column] for row in rows] for column in range(3)), event.fields)
        case ev.Schedule() | ev.Rewrite():
            return tuple(event)
        case ev.ModelOutput():
            return (event.batch,)
        case ev.Submit():
            return (event.request_id,)
        case ev.Answer():
            return (event.name, event.request_id)
    return (describe(event),)


def _first(row: tuple[Any, ...]) -> Any:
    return row[0]


def difference(one: ev.Event | None, other: ev.Event | None) -> Change | None:
    if one is None or other is None or type(one) is not type(other):
        return Change(None, "next event", describe(one), describe(other))
    if one == other:
        return None
    left, right = comparable(one), comparable(other)
    if left == right:
        return None
    if not isinstance(one, ev.Schedule | ev.Rewrite | ev.Output):
        return Change(None, "next event", describe(one), describe(other))
    before, after = (dict(zip(one._fields, values, strict=True)) for values in (left, right))
    name = next(name for name in before if before[name] != after[name])
    label = _NAMES[type(one)]
    if name == "fields":
        return _within(label, before[name], after[name])
    if name in _PER_REQUEST and before[name] and after[name]:
        for request_id, mine, theirs in zip(before["req_ids"], before[name], after[name], strict=False):
            if mine != theirs:
                return Change(request_id, f"{label}.{name}", mine, theirs)
    return Change(None, f"{label}.{name}", before[name], after[name])


def worker_difference(recorded: ev.ModelOutput, own: ev.ModelOutput, *, ordered: bool) -> Change | None:
    """The tokens were forced, so what counts is which rows the worker has, and for which it returns them."""
    if (recorded.req_ids, recorded.token_ids) == (own.req_ids, own.token_ids):
        return None
    if ordered and recorded.req_ids != own.req_ids:
        return Change(None, "ModelRunnerOutput.req_ids", recorded.req_ids, own.req_ids)
    one, other = recorded.sampled(), own.sampled()
    odd = next((it for it in {**one, **other} if one.get(it, []) != other.get(it, [])), None)
    return Change(odd, "ModelRunnerOutput.token_ids", one.get(odd), other.get(odd)) if odd else None


def _within(path: str, one: Any, other: Any) -> Change:
    if isinstance(one, dict) and isinstance(other, dict) and "$" not in one:
        key = next(key for key in {**one, **other} if one.get(key, ...) != other.get(key, ...))
        return _within(f"{path}.{key}", one.get(key), other.get(key))
    return Change(None, path, one, other)
