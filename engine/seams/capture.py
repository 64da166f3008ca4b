"""Build events from vLLM's objects.

An event may share lists with vLLM, which changes them later. So a sink must encode it before it returns.
Differences between releases are settled here by what each object offers.
"""

from __future__ import annotations

import json
import zlib
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec

from vllm_trace.engine.seams.freeze import (
    TAG,
    digest_rows,
    digest_tokens,
    freeze,
    freeze_fields,
    opaque,
    record_fields,
)
from vllm_trace.engine.seams.secrets import disguise
from vllm_trace.traces.events import REWRITTEN, UNCOMPARED, Fields, ModelOutput, Output, Schedule, Submit

_SCHEDULE_COLUMNS = {
    "scheduled_new_reqs",
    "scheduled_cached_reqs",
    "num_scheduled_tokens",
    "scheduled_spec_decode_tokens",
    "finished_req_ids",
    "preempted_req_ids",
}
_CACHED_COLUMNS = {"req_ids", "new_block_ids", "num_computed_tokens", "num_output_tokens", "resumed_req_ids"}
_NEW_COLUMNS = {"req_id", "block_ids", "num_computed_tokens"}
_OUTPUT_COLUMNS = {"request_id", "new_token_ids", "finish_reason"}
_STATISTICS = ("_stats", "_metrics", "events", "timestamp", "iteration_details", "iteration_records")
_REQUEST_STATISTICS = {"num_cached_tokens", "num_external_computed_tokens", "trace_headers", "routed_experts"}
# The engine recomputes block hashes from the prompt, and they would give the cache salt away.
_SUBMIT_SKIPPED = {"request_id", "prompt_token_ids", "block_hashes"}


def _is_set(value: Any) -> bool:
    """Not None, False, zero or empty. Never asks a tensor for its truth, which would synchronise."""
    if isinstance(value, int | float | str | list | tuple | set | dict):
        return bool(value)
    return value is not None


def _others(record: Any, columns: set[str]) -> Fields:
    return {
        name: value
        for name, value in record_fields(record)
        if name not in columns and _is_set(value) and not name.endswith(_STATISTICS) and name[0] != "_"
    }


def submit(request: Any, original: Any, via: str, in_step: bool) -> Submit:
    """`original` is the EngineCoreRequest, unless a script built its Request by hand."""
    if original is not None:
        fields = dict(record_fields(original))
    else:
        from vllm.v1.engine import EngineCoreRequest

        fields = {name: getattr(request, name, None) for name in EngineCoreRequest.__struct_fields__}
    fields = {name: it for name, it in fields.items() if it is not None and name not in _SUBMIT_SKIPPED}
    embeds, salt = fields.pop("prompt_embeds", None), fields.pop("cache_salt", None)
    frozen = freeze_fields(fields, contents=True)
    if embeds is not None:
        frozen["prompt_embeds"] = digest_rows(embeds)
    if salt:
        frozen["cache_salt"] = disguise(salt)
    frozen["max_tokens"] = request.max_tokens
    return Submit(request.request_id, request.prompt_token_ids, via, in_step, frozen)


def schedule(output: Any) -> Schedule:
    cached, new = output.scheduled_cached_reqs, output.scheduled_new_reqs
    req_ids = list(output.num_scheduled_tokens)
    others = _others(output, _SCHEDULE_COLUMNS)
    # Connector metadata can hold a request's whole token list, so it is never walked.
    payloads = {name: opaque(others.pop(name)) for name in list(others) if name.endswith("_metadata")}
    fields = freeze_fields(others)
    if payloads:
        fields[UNCOMPARED] = payloads
    if extras := _others(cached, _CACHED_COLUMNS):
        histories = extras.pop("all_token_ids", None)
        fields["cached"] = freeze_fields(extras)
        if histories:
            fields["cached"]["all_token_ids"] = {key: digest_tokens(it) for key, it in histories.items()}
    if new:
        fields["new"] = {data.req_id: _new_request(data) for data in new}

    computed, produced, blocks = cached.num_computed_tokens, cached.num_output_tokens, cached.new_block_ids
    if new or cached.req_ids != req_ids:
        rows = dict(zip(cached.req_ids, zip(computed, produced, blocks, strict=False), strict=False))
        if [req_id for req_id in req_ids if req_id in rows] != cached.req_ids:
            fields["cached_req_ids"] = cached.req_ids
        rows.update({data.req_id: (data.num_computed_tokens, 0, data.block_ids) for data in new})
        ordered = [rows.get(req_id, (-1, -1, None)) for req_id in req_ids]
        computed, produced, blocks = ([row[column] for row in ordered] for column in range(3))
    drafts = output.scheduled_spec_decode_tokens
    return Schedule(
        req_ids,
        list(output.num_scheduled_tokens.values()),
        computed,
        produced,
        blocks,
        [drafts.get(req_id, []) for req_id in req_ids] if drafts else None,
        [data.req_id for data in new],
        sorted(getattr(cached, "resumed_req_ids", ())),
        sorted(output.finished_req_ids),
        sorted(output.preempted_req_ids or ()),
        fields,
    )


def _new_request(data: Any) -> Fields:
    """Tokens and parameters repeat the submit, so a digest is enough to compare them."""
    fields: Fields = {}
    for name, value in _others(data, _NEW_COLUMNS).items():
        if name in ("prompt_token_ids", "prefill_token_ids"):
            fields[name] = digest_tokens(value)
        elif name == "sampling_params":
            params = freeze(value).get("fields", {})
            params.pop("extra_args", None)  # connectors keep their own notes in here
            fields[name] = {TAG: "digest", "crc32": zlib.crc32(json.dumps(params, sort_keys=True).encode())}
        else:
            fields[name] = len(value) if name == "prompt_embeds" else freeze(value)
    return fields


def batch_shape(output: Any) -> tuple[int, int]:
    drafts = output.scheduled_spec_decode_tokens
    return output.total_num_scheduled_tokens, sum(map(len, drafts.values())) if drafts else 0


def model_output(batch: int, output: Any, rewritten: Any) -> ModelOutput:
    """`rewritten` is the batch's SchedulerOutput if its shape is no longer what the scheduler returned."""
    others = _others(output, {"req_ids", "sampled_token_ids", "kv_connector_output"})
    rows = others.get("req_id_to_index")
    if rows is not None and list(map(rows.get, output.req_ids)) == list(range(len(rows))):
        del others["req_id_to_index"]
    fields = freeze_fields(others)
    loaded: list[str] = []
    saved: list[str] = []
    if (transfers := output.kv_connector_output) is not None:
        # The scheduler walks these sets in hash order, which decides the order in which blocks are freed.
        loaded, saved = list(transfers.finished_recving or ()), list(transfers.finished_sending or ())
        rest = _others(transfers, {"finished_recving", "finished_sending"})
        fields["kv_connector_output"] = {
            name: opaque(value) if name.endswith("_meta") else freeze(value) for name, value in rest.items()
        }
    if rewritten is not None:
        names = ("total_num_scheduled_tokens", "num_scheduled_tokens", "scheduled_spec_decode_tokens")
        fields[REWRITTEN] = {name: freeze(getattr(rewritten, name)) for name in names}
    return ModelOutput(batch, output.req_ids, output.sampled_token_ids or [], loaded, saved, fields)


@cache
def _output_extras(cls: Any) -> tuple[tuple[str, ...], Any, tuple[Any, ...]]:
    """The compared fields of EngineCoreOutput that have no column, a getter for them and their defaults."""
    skipped = _OUTPUT_COLUMNS | _REQUEST_STATISTICS
    fields = [it for it in msgspec.structs.fields(cls) if it.name not in skipped]
    fields = [it for it in fields if not it.name.endswith(_STATISTICS)]
    names = tuple(it.name for it in fields)
    return names, attrgetter(*names), tuple(it.default for it in fields)


def output(client: int, message: Any) -> Output | None:
    """None for a message that holds only statistics."""
    rows = message.outputs
    if not rows and not message.finished_requests:
        return None
    fields: Fields = {"client": client} if client else {}
    if message.finished_requests:
        fields["finished_requests"] = sorted(message.finished_requests)
    if rows:
        names, extras_of, defaults = _output_extras(rows[0].__class__)
        for row in rows:
            values = extras_of(row)
            try:
                if values == defaults:
                    continue
            except ValueError:  # a numpy array has no truth value
                pass
            extras = {name: it for name, it in zip(names, values, strict=True) if _is_set(it)}
            if extras:
                fields.setdefault("requests", {})[row.request_id] = freeze_fields(extras)
    return Output(
        [row.request_id for row in rows],
        [row.new_token_ids for row in rows],
        [None if row.finish_reason is None else str(row.finish_reason) for row in rows],
        fields,
    )


def plain(value: Any) -> Any:
    """msgspec's hook for the integer containers that releases and executors use in place of lists."""
    if getattr(getattr(value, "device", None), "type", "cpu") != "cpu":
        raise TypeError("a token list is on the device")
    return value.tolist() if hasattr(value, "tolist") else list(value)
