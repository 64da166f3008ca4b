"""Copy what a trace needs from requests, SchedulerOutputs and model outputs, on the engine's hot path.

What is returned shares lists with vLLM, which changes them later. So it must be encoded at once.
Differences between releases are settled here by what each object offers.
"""

from functools import cache
from operator import attrgetter, is_
from typing import Any, NamedTuple

import msgspec

from vllm_trace.engine.serde.freeze import digest_rows, freeze, freeze_fields, opaque, record_fields
from vllm_trace.engine.serde.secrets import disguise
from vllm_trace.traces.events import PACKED_LOGPROBS, REWRITTEN, UNCOMPARED, Fields, Submit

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
_ROWS, _FEW = list(range(4096)), 8
_MOST_PARAMS, _LONGEST_PARAMS = 1024, 2048
_params: dict[bytes, Any] = {}
_encode, _new_tuple = msgspec.msgpack.Encoder().encode, tuple.__new__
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
    """The event for a new request. `original` is its EngineCoreRequest, unless a script built the Request by hand."""
    if original is not None:
        fields = dict(record_fields(original))
    else:
        from vllm.v1.engine import EngineCoreRequest

        fields = {name: getattr(request, name, None) for name in EngineCoreRequest.__struct_fields__}
    fields = {name: it for name, it in fields.items() if it is not None and name not in _SUBMIT_SKIPPED}
    embeds, salt = fields.pop("prompt_embeds", None), fields.pop("cache_salt", None)
    params = fields.pop("sampling_params", None)
    frozen = freeze_fields(fields, contents=True)
    if params is not None:
        frozen["sampling_params"] = _frozen_params(params)
    if embeds is not None:
        frozen["prompt_embeds"] = digest_rows(embeds)
    if salt:
        frozen["cache_salt"] = disguise(salt)
    frozen["max_tokens"] = request.max_tokens
    return Submit(request.request_id, request.prompt_token_ids, via, in_step, frozen)


def encoded_submit(request: Any, original: Any) -> tuple[Any, Any]:
    """The prompt and the fields of its event, as msgpack. Any thread may call this."""
    event = submit(request, original, "", False)
    prompt, fields = (msgspec.msgpack.encode(it, enc_hook=plain) for it in (event.prompt_token_ids, event.fields))
    return msgspec.Raw(prompt), msgspec.Raw(fields)


class _OtherFields:
    """Serialises a record's fields that have no column. They rarely change, so the last result is reused."""

    def __init__(self, columns: set[str], payload_suffix: str = " ") -> None:
        self._columns, self._payload_suffix = columns, payload_suffix
        self._values_of: Any = type
        self._values: Any = None
        self._size = 0
        self._frozen: Fields = {}

    def of(self, record: Any) -> Fields:
        """The result is shared between calls, so the caller must not change it."""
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
        """Keep the values to compare next time, but only plain ones, so that no comparison reaches into a tensor."""
        names = [name for name, _ in record_fields(record) if _is_kept(name, self._columns)]
        self._values_of = attrgetter("__class__", "__class__", *names)
        self._size, values = len(getattr(record, "__dict__", ())), self._values_of(record)
        self._values = None
        if all(type(it) in _SCALARS or (type(it) in (list, dict, set) and _is_flat(it)) for it in values[2:]):
            self._values = (*values[:2], *(it if type(it) in _SCALARS else it.copy() for it in values[2:]))


def _is_flat(container: Any) -> bool:
    return not container or (type(container) is list and set(map(type, container)) == {int})


class Launched(NamedTuple):
    """A batch in flight."""

    number: int
    scheduler_output: Any
    shape: tuple[int, int]
    ids: list[str]
    encoded_ids: Any
    """The ids are written three times a step, and are most of what there is to encode."""


class Capture:
    """Captures the objects of every step. Each method gives a frame's values, for `unpack.py`."""

    def __init__(self, *, with_packed_logprobs: bool = False) -> None:
        self._with_packed_logprobs = with_packed_logprobs
        self._schedule = _OtherFields(_SCHEDULE_COLUMNS, "_metadata").of
        self._cached = _OtherFields(_CACHED_COLUMNS).of
        self._model_output = _OtherFields(_MODEL_OUTPUT_COLUMNS).of
        self._last_applied: tuple[list[str], Any] = [], []
        self._has_more_than_tokens = True

    def schedule(self, batch: Launched) -> tuple[Any, ...]:
        output, ids = batch.scheduler_output, batch.ids
        cached, new = output.scheduled_cached_reqs, output.scheduled_new_reqs
        cached_ids = cached.req_ids
        return (
            batch.encoded_ids,
            list(output.num_scheduled_tokens.values()),
            output.total_num_scheduled_tokens,
            len(cached_ids) if cached_ids == (ids[: len(cached_ids)] if new else ids) else cached_ids,
            cached.num_computed_tokens,
            cached.num_output_tokens,
            cached.new_block_ids,
            getattr(cached, "resumed_req_ids", ()),
            getattr(cached, "all_token_ids", None),
            self._cached(cached),
            new and [(it.req_id, it.num_computed_tokens, it.block_ids, _new_request(it)) for it in new],
            output.scheduled_spec_decode_tokens,
            output.finished_req_ids,
            output.preempted_req_ids,
            self._schedule(output),
        )

    def model_output(self, batch: Launched, output: Any) -> tuple[Any, ...]:
        fields, ids, rows = self._model_output(output), output.req_ids, getattr(output, "req_id_to_index", None)
        self._has_more_than_tokens = bool(fields)
        in_order = not rows or (list(rows) == ids and list(rows.values()) == _ROWS[: len(ids)])
        if rows and not in_order and list(map(rows.get, ids)) != list(range(len(rows))):
            fields = {**fields, "req_id_to_index": freeze(rows)}
        loaded: list[str] = []
        saved: list[str] = []
        if (transfers := output.kv_connector_output) is not None:
            # The scheduler walks these sets in hash order, which decides the order in which blocks are freed.
            loaded, saved = list(transfers.finished_recving or ()), list(transfers.finished_sending or ())
            rest = _others(transfers, {"finished_recving", "finished_sending"}).items()
            report = {
                name: _worker_meta(it) if name.endswith("_meta") else freeze(it, contents=True) for name, it in rest
            }
            fields = {**fields, "kv_connector_output": report}
        number, scheduled, shape, own_ids, encoded_ids = batch
        if batch_shape(scheduled) != shape:  # a worker that shares the object has changed it
            names = ("total_num_scheduled_tokens", "num_scheduled_tokens", "scheduled_spec_decode_tokens")
            fields = {**fields, REWRITTEN: {name: freeze(getattr(scheduled, name)) for name in names}}
        self._last_applied = own_ids, encoded_ids
        return number, encoded_ids if ids == own_ids else ids, output.sampled_token_ids or [], loaded, saved, fields

    def output(self, client: int, message: Any) -> tuple[Any, ...] | None:
        """The frame of an EngineCoreOutputs, or None if it holds only statistics.

        A row's further fields are looked at only if it stops, or if the model returned more than tokens.
        """
        rows = message.outputs
        fields: Fields = {"client": client} if client else {}
        if message.finished_requests:
            fields["finished_requests"] = sorted(message.finished_requests)
        elif not rows:
            return None
        ids, (applied_ids, encoded_ids) = [row.request_id for row in rows], self._last_applied
        if self._has_more_than_tokens:
            special = rows
            if self._with_packed_logprobs and (logprobs := getattr(message, PACKED_LOGPROBS, None)) is not None:
                fields[PACKED_LOGPROBS] = freeze(logprobs)
        else:
            special = [it for it in rows if it.finish_reason is not None or it.stop_reason is not None]
        tokens = [row.new_token_ids for row in rows]
        return encoded_ids if ids == applied_ids else ids, tokens, special and _describe(special, rows, ids), fields


def _worker_meta(meta: Any) -> Any:
    """That of vLLM's offloaders says which copies have landed. Another connector's may hold anything."""
    parts = [it for it in getattr(meta, "metadata", (meta,)) if it is not None] if _is_an_offloaders(meta) else [meta]
    return freeze(meta) if all(map(_is_an_offloaders, parts)) else opaque(meta)


def _is_an_offloaders(meta: Any) -> bool:
    module = type(meta).__module__
    return module.startswith("vllm.") and ("offload" in module or module.endswith(".multi_connector"))


def launched(number: int, output: Any) -> Launched:
    ids = list(output.num_scheduled_tokens)
    encoded = msgspec.Raw(_encode(ids)) if len(ids) > _FEW else ids
    return _new_tuple(Launched, (number, output, batch_shape(output), ids, encoded))


def _describe(special: list[Any], rows: list[Any], ids: list[str]) -> list[tuple[int, str | None, Fields]]:
    """Each row's number, finish reason and further fields."""
    names, extras_of, defaults = _output_extras(rows[0].__class__)
    described, number = [], -1
    for row in special:
        number = ids.index(row.request_id, number + 1)
        while rows[number] is not row:
            number = ids.index(row.request_id, number + 1)
        values, extras = extras_of(row), {}
        if not all(map(is_, values, defaults)):
            extras = {name: it for name, it in zip(names, values, strict=True) if _is_set(it)}
        if extras or row.finish_reason is not None:
            reason = None if row.finish_reason is None else str(row.finish_reason)
            described.append((number, reason, extras and freeze_fields(extras)))
    return described


def _frozen_params(params: Any) -> Any:
    """SamplingParams as JSON data, cached by their encoding: they are written twice, and many requests share them."""
    if params.structured_outputs is not None or params.extra_args is not None:
        return freeze(params)
    try:
        key = _encode(params)
    except (TypeError, OverflowError):
        return freeze(params)
    if (frozen := _params.get(key)) is None:
        if len(_params) >= _MOST_PARAMS:
            _params.clear()
        frozen = freeze(params)
        if len(key) < _LONGEST_PARAMS:
            _params[key] = frozen
    return frozen


def _new_request(data: Any) -> Fields:
    fields = _others(data, _NEW_COLUMNS)
    for name in fields.keys() - ("prompt_token_ids", "prefill_token_ids"):
        if type(value := fields[name]) not in (int, bool):
            fields[name] = {"prompt_embeds": len, "sampling_params": _frozen_params}.get(name, freeze)(value)
    return fields


def batch_shape(output: Any) -> tuple[int, int]:
    drafts = output.scheduled_spec_decode_tokens
    return output.total_num_scheduled_tokens, sum(map(len, drafts.values())) if drafts else 0


@cache
def _output_extras(cls: Any) -> tuple[tuple[str, ...], Any, tuple[Any, ...]]:
    """The compared fields of EngineCoreOutput that have no column, a getter for them and their defaults."""
    fields = [it for it in msgspec.structs.fields(cls) if _is_kept(it.name, _OUTPUT_COLUMNS | _REQUEST_STATISTICS)]
    names = tuple(it.name for it in fields)
    return names, attrgetter(*names), tuple(it.default for it in fields)


def plain(value: Any) -> Any:
    """msgspec's hook for the integer containers that releases and executors use in place of lists."""
    if getattr(getattr(value, "device", None), "type", "cpu") != "cpu":
        raise TypeError("a token list is on the device")
    return value.tolist() if hasattr(value, "tolist") else list(value)
