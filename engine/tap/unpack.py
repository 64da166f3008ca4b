"""Turn the raw msgpack frames that are captured in an engine into a trace's events, away from the hot path.

It runs in the packer, and in a replay, on decoded msgpack. It needs only the standard library.
"""

import json
import sys
import zlib
from array import array
from typing import Any

from vllm_trace.traces.events import KINDS, Checkpoint, Event, Fields, Output, Schedule, Stamped

SCHEDULE, OUTPUT, CHECKPOINT = "SchedulerOutput", "EngineCoreOutputs", "checkpoint"
"""The kinds of frame that are not yet events."""
WANTS_CHECKPOINT, IN_A_TURN, REDACTS = range(3)
"""The flags in shared memory between an engine and the process that stores its events."""


class Full(Exception):
    """There is no room for a frame. Its message is for the operator."""


def unpack(kind: str, values: list[Any]) -> Event:
    if kind == SCHEDULE:
        return _schedule(values)
    return _output(*values) if kind == OUTPUT else KINDS[kind](*values)


def unpack_checkpoint(step: int, time_us: int, values: list[Any]) -> Checkpoint:
    header, frames, state = values
    inherited = [Stamped(at, time_us, unpack(kind, own)) for kind, at, own in frames]
    return Checkpoint(step, time_us, {**header, "steps_before": step}, inherited, state)


def _digest(tokens: list[int]) -> Fields:
    """A length and a checksum, in place of a token list that the trace holds elsewhere."""
    data = array("q", tokens)
    if sys.byteorder == "big":
        data.byteswap()
    return {"$": "tokens", "length": len(data), "crc32": zlib.crc32(data)}


def _schedule(values: list[Any]) -> Schedule:
    req_ids, counts, total, cached_ids, computed, produced, blocks, resumed, histories, extras = values[:10]
    new, drafts, finished, preempted, fields = values[10:]
    if isinstance(cached_ids, int):
        cached_ids = req_ids[:cached_ids]
    if total:
        fields = {"total_num_scheduled_tokens": total, **fields}
    if histories:
        extras["all_token_ids"] = {key: _digest(tokens) for key, tokens in histories.items()}
    if extras:
        fields["cached"] = extras
    if new:
        fields["new"] = {req_id: _new_request(own) for req_id, _, _, own in new}
    is_in_order = len(cached_ids) == len(computed) == len(produced) == len(blocks)
    if new and is_in_order and req_ids == cached_ids + [row[0] for row in new]:
        computed, produced = computed + [row[1] for row in new], produced + [0] * len(new)
        blocks = blocks + [row[2] for row in new]
    elif new or cached_ids != req_ids:
        rows = dict(zip(cached_ids, zip(computed, produced, blocks, strict=False), strict=False))
        if [req_id for req_id in req_ids if req_id in rows] != cached_ids:
            fields["cached_req_ids"] = cached_ids
        rows.update({req_id: (start, 0, tables) for req_id, start, tables, _ in new})
        ordered = [rows.get(req_id, (-1, -1, None)) for req_id in req_ids]
        computed, produced, blocks = ([row[column] for row in ordered] for column in range(3))
    scheduled_drafts = [drafts.get(req_id, []) for req_id in req_ids] if drafts else None
    changes = [row[0] for row in new], sorted(resumed), sorted(finished), sorted(preempted or ())
    return Schedule(req_ids, counts, computed, produced, blocks, scheduled_drafts, *changes, fields)


def _new_request(fields: Fields) -> Fields:
    """Tokens and parameters repeat the submit, so a digest is enough to compare them."""
    for name in fields.keys() & ("prompt_token_ids", "prefill_token_ids"):
        fields[name] = _digest(fields[name])
    if "sampling_params" in fields:
        params = fields["sampling_params"].get("fields", {})
        params.pop("extra_args", None)  # connectors keep their own notes in here
        fields["sampling_params"] = {"$": "digest", "crc32": zlib.crc32(json.dumps(params, sort_keys=True).encode())}
    return fields


def _output(req_ids: list[str], tokens: list[list[int]], special: list[Any], fields: Fields) -> Output:
    reasons: list[str | None] = [None] * len(req_ids)
    for number, reason, extras in special:
        reasons[number] = reason
        if extras:
            fields.setdefault("requests", {})[req_ids[number]] = extras
    return Output(req_ids, tokens, reasons, fields)
