"""Take from vLLM's objects what a trace needs, in as little time as can be. `unpack.py` makes events of it.

What is returned shares lists with vLLM, which changes them later. So it must be encoded at once.
Differences between releases are settled here by what each object offers.
"""

from __future__ import annotations

from functools import cache
from operator import attrgetter
from typing import Any

import msgspec

from vllm_trace.engine.seams.freeze import digest_rows, freeze, freeze_fields, opaque, record_fields
from vllm_trace.engine.seams.secrets import disguise
from vllm_trace.traces.events import REWRITTEN, UNCOMPARED, Fields, Submit

_SCHEDULE_COLUMNS = {
    *("scheduled_new_reqs", "scheduled_cached_reqs", "num_scheduled_tokens", "total_num_scheduled_tokens"),
    *("scheduled_spec_decode_tokens", "finished_req_ids", "preempted_req_ids"),
}
_CACHED_COLUMNS = {
    *("req_ids", "new_block_ids", "num_computed_tokens", "num_output_tokens", "resumed_req_ids", "all_token_ids")
}
_NEW_COLUMNS = {"req_id", "block_ids", "num_computed_tokens"}
_MODEL_OUTPUT_COLUMNS = {"req_ids", "sampled_token_ids", "kv_connector_output", "req_id_to_index"}
_OUTPUT_COLUMNS = {"request_id", "new_token_ids", "finish_reason"}
_SCALARS = {type(None), bool, int, float, str}
_WITH_A_TRUTH = (int, float, str, list, tuple, set, dict)
_ROWS = list(range(4096))
_STATISTICS = ("_stats", "_metrics", "events", "timestamp", "iteration_details", "iteration_records")
_REQUEST_STATISTICS = {"num_cached_tokens", "num_external_computed_tokens", "trace_headers", "routed_experts"}
# The engine recomputes block hashes from the prompt, and they would give the cache salt away.
_SUBMIT_SKIPPED = {"request_id", "prompt_token_ids", "block_hashes"}


def _is_set(value: Any) -> bool:
    """Not None, False, zero or empty. Never asks a tensor for its truth, which would synchronise."""
    return value is not None and (not isinstance(value, _WITH_A_TRUTH) or bool(value))


def _is_kept(name: str, columns: set[str]) -> bool:
    return name not in columns and not name.endswith(_STATISTICS) and name[0] != "_"


def _others(record: Any, columns: set[str]) -> Fields:
    fields = record_fields(record)
    return {name: it for name, it in fields if it is not None and _is_kept(name, columns) and _is_set(it)}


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


class _Rest:
    """A record's fields that have no column, frozen. They are mostly what they were a step before."""

    def __init__(self, columns: set[str], payload_suffix: str = " ") -> None:
        self._columns, self._payload_suffix = columns, payload_suffix
        self._values_of: Any = type
        self._values: Any = None
        self._size = 0
        self._frozen: Fields = {}

    def of(self, record: Any) -> Fields:
        """The caller must not change it."""
        try:
            if self._values_of(record) == self._values and len(getattr(record, "__dict__", ())) == self._size:
                return self._frozen
        except (ValueError, AttributeError):  # a numpy array has no truth value
            pass
        others = _others(record, self._columns)
        # Connector metadata can hold a request's whole token list, so it is never walked, nor compared.
        payloads = {name: opaque(others.pop(name)) for name in list(others) if name.endswith(self._payload_suffix)}
        self._frozen = freeze_fields(others) | ({UNCOMPARED: payloads} if payloads else {})
        self._remember(record)
        return self._frozen

    def _remember(self, record: Any) -> None:
        """Only plain values, so that comparing them never reaches into a tensor."""
        names = [name for name, _ in record_fields(record) if _is_kept(name, self._columns)]
        self._values_of = attrgetter("__class__", "__class__", *names)
        self._size, values = len(getattr(record, "__dict__", ())), self._values_of(record)
        self._values = None
        if all(type(it) in _SCALARS or (type(it) in (list, dict, set) and _is_flat(it)) for it in values[2:]):
            self._values = (*values[:2], *(it if type(it) in _SCALARS else it.copy() for it in values[2:]))


def _is_flat(container: Any) -> bool:
    return not container or (type(container) is list and set(map(type, container)) == {int})


class Capture:
    """For what passes at every step. Each method gives the values of one frame."""

    def __init__(self) -> None:
        self._schedule = _Rest(_SCHEDULE_COLUMNS, "_metadata").of
        self._cached = _Rest(_CACHED_COLUMNS).of
        self._model_output = _Rest(_MODEL_OUTPUT_COLUMNS).of
        self._encode_plain = msgspec.msgpack.Encoder().encode

    def schedule(self, output: Any) -> tuple[Any, ...]:
        cached, new = output.scheduled_cached_reqs, output.scheduled_new_reqs
        return (
            output.num_scheduled_tokens,
            output.total_num_scheduled_tokens,
            (
                cached.req_ids,
                cached.num_computed_tokens,
                cached.num_output_tokens,
                cached.new_block_ids,
                getattr(cached, "resumed_req_ids", ()),
                getattr(cached, "all_token_ids", None),
                self._cached(cached),
            ),
            new and [(it.req_id, it.num_computed_tokens, it.block_ids, _new_request(it)) for it in new],
            output.scheduled_spec_decode_tokens,
            output.finished_req_ids,
            output.preempted_req_ids,
            self._schedule(output),
        )

    def model_output(self, batch: int, output: Any, rewritten: Any) -> tuple[Any, ...]:
        """`rewritten` is the batch's SchedulerOutput if its shape is no longer what the scheduler returned."""
        fields, ids, rows = self._model_output(output), output.req_ids, getattr(output, "req_id_to_index", None)
        in_order = not rows or (list(rows) == ids and list(rows.values()) == _ROWS[: len(ids)])
        if rows and not in_order and list(map(rows.get, ids)) != list(range(len(rows))):
            fields = {**fields, "req_id_to_index": freeze(rows)}
        loaded: list[str] = []
        saved: list[str] = []
        if (transfers := output.kv_connector_output) is not None:
            # The scheduler walks these sets in hash order, which decides the order in which blocks are freed.
            loaded, saved = list(transfers.finished_recving or ()), list(transfers.finished_sending or ())
            rest = _others(transfers, {"finished_recving", "finished_sending"}).items()
            report = {name: opaque(value) if name.endswith("_meta") else freeze(value) for name, value in rest}
            fields = {**fields, "kv_connector_output": report}
        if rewritten is not None:
            names = ("total_num_scheduled_tokens", "num_scheduled_tokens", "scheduled_spec_decode_tokens")
            fields = {**fields, REWRITTEN: {name: freeze(getattr(rewritten, name)) for name in names}}
        return batch, ids, output.sampled_token_ids or [], loaded, saved, fields

    def output(self, client: int, message: Any) -> tuple[Any, ...] | None:
        """None for a message that holds only statistics."""
        rows, fields = message.outputs, {"client": client} if client else {}
        if message.finished_requests:
            fields["finished_requests"] = sorted(message.finished_requests)  # type: ignore[assignment]
        if not rows:
            return ((), (), (), fields) if message.finished_requests else None
        places, names, extras_of = _output_extras(rows[0].__class__)
        try:
            encoded: Any = msgspec.Raw(self._encode_plain(rows))
            if not [row for row in rows if row.finish_reason is not None]:
                return encoded, places, (), fields
            special = [(number, row) for number, row in enumerate(rows) if row.finish_reason is not None]
        except (TypeError, OverflowError):  # some hold tensors
            encoded, special = [(row.request_id, row.new_token_ids) for row in rows], list(enumerate(rows))
        described = [
            (
                number,
                None if row.finish_reason is None else str(row.finish_reason),
                freeze_fields({name: it for name, it in zip(names, extras_of(row), strict=True) if _is_set(it)}),
            )
            for number, row in special
        ]
        return encoded, places, described, fields


def _new_request(data: Any) -> Fields:
    fields = _others(data, _NEW_COLUMNS)
    for name in fields.keys() - ("prompt_token_ids", "prefill_token_ids"):
        fields[name] = len(fields[name]) if name == "prompt_embeds" else freeze(fields[name])
    return fields


def batch_shape(output: Any) -> tuple[int, int]:
    drafts = output.scheduled_spec_decode_tokens
    return output.total_num_scheduled_tokens, sum(map(len, drafts.values())) if drafts else 0


@cache
def _output_extras(cls: Any) -> tuple[Any, tuple[str, ...], Any]:
    """The compared fields of EngineCoreOutput that have no column: by their place in it, by name, and a getter."""
    fields = cls.__struct_fields__
    if fields[:2] != ("request_id", "new_token_ids") or not cls.__struct_config__.array_like:
        raise TypeError("this vLLM's EngineCoreOutput is laid out otherwise than any that we know")
    places = [name if _is_kept(name, _OUTPUT_COLUMNS | _REQUEST_STATISTICS) else None for name in fields]
    names = tuple(filter(None, places))
    return msgspec.Raw(msgspec.msgpack.encode(places)), names, attrgetter(*names)


def plain(value: Any) -> Any:
    """msgspec's hook for the integer containers that releases and executors use in place of lists."""
    if getattr(getattr(value, "device", None), "type", "cpu") != "cpu":
        raise TypeError("a token list is on the device")
    return value.tolist() if hasattr(value, "tolist") else list(value)
