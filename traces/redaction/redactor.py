"""Take all text out of a stream's events, one at a time and in order. docs/redact.md says what is left.

Only listed fields are kept, so one that we have never heard of is dropped. In those, `masking.py` replaces every
string and number that is not known to be harmless.
"""

import functools
import hashlib
import math
import os
import re
from collections.abc import Iterable
from typing import Any

from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.redaction.harmless import is_measure
from vllm_trace.traces.redaction.masking import Masker, emptied
from vllm_trace.traces.redaction.pseudotokens import EOS, STOP, Context, Pseudotokens
from vllm_trace.traces.redaction.scheduler_state import Replacements, redact_state
from vllm_trace.traces.requests import Lives, sampling_fields
from vllm_trace.traces.scenario import connectors, recorded_connector

_HEADER = (
    *("platform", "executor", "scheduler", "encoder_cache", "other_connectors", "worker", "reasoner"),
    *("has_loop", "data_parallel", "data_parallel_rank", "collects_stats", "reports_finished", "batch_queue_size"),
    *("encoder_budget", "config", "kv_cache_config", "steps_before", "vocab_size", ev.EC_CONNECTOR),
    ev.HAS_REPLAY_TIMES,
)
_OF_COPIES = ("value", "being_saved", "in_flight", "writes_in_flight", "has_a_peer", "after_faults", "unordered")
_SUBMIT = (
    *("max_tokens", "arrival_time", "priority", "resumable", "client_index", "current_wave", "abort_immediately"),
    *("reasoning_ended", "cache_salt", "lora_request", "mm_features", "pooling_params", "prompt_is_token_ids"),
    *("data_parallel_rank", "external_req_id", ev.INHERITED, ev.INHERITED_IDLE),
)
_SAMPLING = (
    *("n", "max_tokens", "min_tokens", "ignore_eos", "logprobs", "prompt_logprobs", "skip_reading_prefix_cache"),
    *("output_kind", "temperature", "repetition_detection"),
)
_MODEL_OUTPUT = (
    *("logprobs", "prompt_logprobs_dict", "pooler_output", "req_id_to_index", "num_nans_in_logits"),
    *("num_drafted_tokens_per_req", "num_verified_tokens_per_req"),
)
_REPORT = ("invalid_block_ids", "failed_recving", "expected_finished_count", "kv_connector_worker_meta")
_CRASH_PLACE: tuple[str, ...] = ("step", "file", "line", "function")
_CALL_WORDS = ("abort", "keep", "wait", "weights", "kv_cache", "scheduling")
_COUNTING_ANSWERS = (ev.LOOKUP, ev.ALLOCATED, ev.REQUEST_FINISHED)
"""Their arguments and values are numbers of tokens and ids of blocks."""
_DEVICE_ERRORS = re.compile(
    "device-side assert|index out of range in self|illegal memory access|out of memory|NCCL error|timed out"
)


class Redactor:
    """Redacts one stream. It forgets requests soon after their end, so it can run beside a server for ever."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or os.urandom(16)
        self._hash_size: int | None = None
        """Known once a checkpoint was redacted. Only a replay from one needs the server's block hashes."""
        self._tokens = Pseudotokens(self._key, 2**15, 1)
        self._lives, self._contexts = Lives(), dict[str, Context]()
        self._over: dict[str, None] = {}
        masker = Masker(self._key)
        self._name, self._only, self._masked = masker.pseudonym, masker.only, masker.masked

    def _names(self, ids: list[str]) -> list[str]:
        return list(map(self._name, ids))

    def _context(self, request_id: str | None) -> Context:
        return self._contexts.get(request_id or "") or Context(os.urandom(16))

    def redact_checkpoint(self, checkpoint: ev.Checkpoint) -> tuple[ev.Checkpoint, "Redactor"]:
        """A server's checkpoint, redacted, and the redactor for the events after it. Raises `UnknownState`."""
        successor = Redactor(self._key)
        return successor._begin_with(checkpoint), successor

    def _begin_with(self, checkpoint: ev.Checkpoint) -> ev.Checkpoint:
        header = self._header(checkpoint.header)
        header[ev.AT_CHECKPOINT] = self._at_checkpoint(checkpoint.header[ev.AT_CHECKPOINT])
        self._hash_size = len(header["none_hash"]) // 2 or 32
        inherited = [it._replace(event=self.redact(it.event)) for it in checkpoint.inherited]
        submits: dict[str | None, list[tuple[ev.Submit, ev.Submit]]] = {}
        for (_, _, real), (_, _, made) in zip(checkpoint.inherited, inherited, strict=True):
            if isinstance(real, ev.Submit) and isinstance(made, ev.Submit):
                submits.setdefault(real.request_id, []).append((real, made))

        def tokens(request_id: str | None, name: str, real: list[int]) -> list[int]:
            found = _among_inherited(submits.get(request_id, []), real, is_the_end="output" in name)
            return self._tokens.next_tokens(self._context(request_id), real) if found is None else found

        def embeddings(request_id: str | None) -> Any:
            return submits[request_id][0][1].fields.get("prompt_embeds") if request_id in submits else None

        state = redact_state(checkpoint.state, Replacements(self._in_the_state, self._block_hash, tokens, embeddings))
        return checkpoint._replace(header=header, inherited=inherited, state=state)

    def _at_checkpoint(self, extras: ev.Fields) -> ev.Fields:
        waiting = [
            {"name": it["name"], "queued": it["queued"], **self._call(ev.Call(it["name"], ev.QUEUE, it))}
            for it in extras["waiting_calls"]
        ]
        asleep = [it for it in extras["sleeping_tags"] if it in _CALL_WORDS]
        return {"waiting_calls": waiting, "sleeping_tags": asleep, ev.BLOCK_HASHES: ev.ALL_HASHES}

    def _in_the_state(self, data: Any, name: str) -> Any:
        cls = data.get("class", "") if isinstance(data, dict) else ""
        if cls.endswith(":SamplingParams"):
            return self._sampling(data, data["fields"], _stops(data["fields"]))
        return self._grammar(data) if cls.endswith(":StructuredOutputsParams") else self._masked(data, name)

    def _block_hash(self, value: bytes) -> bytes:
        """vLLM appends the number of a KV cache group to a hash, in four bytes."""
        size = self._hash_size if len(value) - 4 == self._hash_size else len(value)
        return hashlib.shake_256(self._key + value[:size]).digest(size) + value[size:]

    def _note(self, event: ev.Note) -> ev.Fields:
        if event.name == ev.BLOCK_HASHES and self._hash_size is not None:
            hashes = [self._block_hash(bytes.fromhex(it)).hex() for it in event.fields["hashes"]]
            return {"first": event.fields["first"], "hashes": hashes}
        if event.name in (ev.START_DP_WAVE, ev.ENGINES_RUNNING, ev.DP_TURN):
            return {"value": self._masked(event.fields.get("value"), "counts")}
        return self._only(event.fields, ("rank", "finished_recving", "finished_sending"))

    def redact(self, event: ev.Event) -> ev.Event:
        names, tokens = self._names, self._tokens
        match event:
            case ev.Start():
                return ev.Start(self._header(event.fields))
            case ev.Submit():
                return self._submit(event)
            case ev.Abort():
                for request_id in event.req_ids:
                    self._lives.end(request_id, "abort")
                    self._retire(request_id)
                return event._replace(req_ids=names(event.req_ids))
            case ev.Call():
                return event._replace(fields=self._call(event))
            case ev.Schedule():
                return self._schedule(event)
            case ev.Rewrite() | ev.Drafts():
                known = tokens.next_tokens if isinstance(event, ev.Drafts) else tokens.repeated
                drafts = list(map(known, map(self._context, event.req_ids), event.draft_token_ids))
                return event._replace(req_ids=names(event.req_ids), draft_token_ids=drafts)
            case ev.ModelOutput():
                return self._model_output(event)
            case ev.Output():
                return self._output(event)
            case ev.Answer():
                return ev.Answer(event.name, event.request_id and self._name(event.request_id), self._answer(event))
            case ev.Reply():
                return event._replace(message=event.message and "")
            case ev.Note():
                return ev.Note(event.name, event.request_id and self._name(event.request_id), self._note(event))
            case ev.Crash():
                return self._crash(event)
            case ev.Gap():
                return ev.Gap(event.message.partition(":")[0])
        return event

    def _header(self, header: ev.Fields) -> ev.Fields:
        sizes = [it for name, it in header.get("settings", {}).items() if name.endswith("block_size")]
        self._tokens = Pseudotokens(self._key, ev.vocab_size_of(header), math.gcd(*sizes) or 1)
        return {
            **self._only(header, _HEADER),
            **{name: header[name] for name in ("vllm", "fingerprint") if name in header},
            "connector": self._connector(header.get("connector")),
            "records": [it for it in header.get("records", ()) if it in ev.OPTIONAL],
            "unrecorded": _names_in_code(header.get("unrecorded", ())),
            "settings": _measures(header.get("settings", {})),
            "derived": {section: self._derived(it) for section, it in header.get("derived", {}).items()},
            "environment": _switches(header.get("environment", {})),
            "foreign_code": {name: self._name(module) for name, module in header.get("foreign_code", {}).items()},
            "none_hash": "00" * (len(header.get("none_hash", "")) // 2),
            "redacted": True,
        }

    def _connector(self, connector: ev.Fields | None) -> ev.Fields | None:
        if connector is None:
            return None
        kept = self._only(connector, ("class", "traits", "tells_copies"))
        # Other connectors go by the requests' kv_transfer_params, which are not kept.
        if (config := recorded_connector.for_a_header(connector.get("config"))) and connectors.only_offloads(config):
            kept["config"] = config
        if "methods" in connector:
            kept["methods"] = _names_in_code(connector["methods"])
        return kept

    def _derived(self, values: ev.Fields) -> ev.Fields:
        """A property that is left out is computed again in a replay."""
        kept = [name for name, it in values.items() if not isinstance(it, int | float) or is_measure(name, it)]
        return self._only(values, kept)

    def _submit(self, event: ev.Submit) -> ev.Submit:
        open_before = self._lives.open.get(event.request_id)
        was_idle = open_before is not None and open_before.idle
        what, life = self._lives.submit(event._replace(prompt_token_ids=None))
        self._over.pop(event.request_id, None)
        if what == "submit":
            self._contexts[event.request_id] = self._tokens.new_text()
        text = self._context(event.request_id)
        if was_idle and what == "update":  # vLLM drops the last token that it sampled
            text.digest, text.length = text.before_last, text.length - 1
        elif what != "submit":  # where it will go is not known yet
            text = Context(text.digest, text.length)
        params, fields = sampling_fields(event), self._only(event.fields, _SUBMIT)
        stops = _stops(params)
        own = self._context(event.request_id)
        own.stops = {**own.stops, **stops}
        if "sampling_params" in event.fields:
            fields["sampling_params"] = self._sampling(event.fields["sampling_params"], params, stops)
        if embeds := event.fields.get("prompt_embeds"):
            rows = self._tokens.extend(text, [it % 2**15 for it in embeds["crc32"]])
            fields["prompt_embeds"] = {"$": "rows", "crc32": rows}
        prompt = event.prompt_token_ids and self._tokens.extend(text, event.prompt_token_ids)
        if life.ended:
            self._retire(event.request_id)
        return event._replace(request_id=self._name(event.request_id), prompt_token_ids=prompt, fields=fields)

    def _sampling(self, record: ev.Fields, params: ev.Fields, stops: dict[int, int]) -> ev.Fields:
        kept = self._only(params, _SAMPLING)
        if EOS in stops.values():
            kept["_eos_token_id"] = EOS
        if params.get("stop_token_ids"):
            kept["stop_token_ids"] = sorted({stops[it] for it in params["stop_token_ids"]})
        if params.get("seed") is not None:
            kept["seed"] = 0
        if grammar := params.get("structured_outputs"):
            kept["structured_outputs"] = self._grammar(grammar)
        return {**self._masked({**record, "fields": {}}), "fields": kept}

    def _grammar(self, record: ev.Fields) -> ev.Fields:
        backend = self._only(record["fields"], ["_backend"])
        return {**self._masked({**record, "fields": {}}), "fields": {"regex": "x", **backend}}

    def _retire(self, request_id: str) -> None:
        """Forget an ended request, but not at once: batches in flight may still bring it tokens."""
        self._over[request_id] = None
        while len(self._over) > 4096:
            del self._over[oldest := next(iter(self._over))]
            self._contexts.pop(oldest, None)
            self._lives.latest.pop(oldest, None)

    def _call(self, event: ev.Call) -> ev.Fields:
        def own(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(own, value))
            is_sleep_level = value == 2
            return value if value in _CALL_WORDS or is_sleep_level else self._masked(value)

        fields = self._only(event.fields, ["client"]) | {"args": own(event.fields.get("args", []))}
        kwargs = event.fields.get("kwargs", {}) if event.name in (*calls.SCHEDULING_CALLS, *calls.CHORES) else {}
        return fields | {"kwargs": {name: own(value) for name, value in kwargs.items()}}

    def _schedule(self, event: ev.Schedule) -> ev.Schedule:
        texts = map(self._context, event.req_ids)
        drafts = event.draft_token_ids and list(map(self._tokens.repeated, texts, event.draft_token_ids))
        unordered = ("resumed_req_ids", "finished_req_ids", "preempted_req_ids")
        sets = {name: sorted(self._names(getattr(event, name))) for name in unordered}
        ids = {"req_ids": self._names(event.req_ids), "new_req_ids": self._names(event.new_req_ids), **sets}
        return event._replace(**ids, draft_token_ids=drafts, fields={})  # type: ignore[arg-type]

    def _model_output(self, event: ev.ModelOutput) -> ev.ModelOutput:
        rows = event.fields.get("req_id_to_index", {})
        owners = {row: it for it, row in rows.items()} or dict(enumerate(event.req_ids))
        tokens = self._tokens
        sampled = [it and tokens.next_tokens(self._context(owners.get(n)), it) for n, it in enumerate(event.token_ids)]
        fields = self._only(event.fields, _MODEL_OUTPUT)
        fields |= {name: _zeroed(fields[name]) for name in _MODEL_OUTPUT[:3] if name in fields}
        if "kv_connector_output" in event.fields:
            fields["kv_connector_output"] = self._only(event.fields["kv_connector_output"], _REPORT)
        if shape := event.fields.get(ev.REWRITTEN):
            counts = self._only(shape, ("total_num_scheduled_tokens", "num_scheduled_tokens"))
            real = shape["scheduled_spec_decode_tokens"]
            drafts = {self._name(key): tokens.repeated(self._context(key), it) for key, it in real.items()}
            fields[ev.REWRITTEN] = {**counts, "scheduled_spec_decode_tokens": drafts}
        loaded, saved = self._names(event.finished_recving), self._names(event.finished_sending)
        return ev.ModelOutput(event.batch, self._names(event.req_ids), sampled, loaded, saved, fields)

    def _output(self, event: ev.Output) -> ev.Output:
        delivered = []
        for text, tokens in zip(map(self._context, event.req_ids), event.token_ids, strict=True):
            delivered.append(tokens and self._tokens.repeated(text, tokens))
            self._tokens.extend(text, tokens)
        for delivery in self._lives.output(event):
            delivery.life.output.clear()
            if delivery.finish_reason and delivery.life.ended:
                self._retire(delivery.life.request_id)
        return ev.Output(self._names(event.req_ids), delivered, event.finish_reasons, {})

    def _answer(self, event: ev.Answer) -> ev.Fields:
        fields, value = event.fields, event.fields.get("value")
        kept: ev.Fields = {}
        if event.name == ev.COPIED:
            return {name: self._masked(it, "counts") for name, it in fields.items() if name in _OF_COPIES}
        if event.name in _COUNTING_ANSWERS and "args" in fields:
            kept["args"] = self._masked(fields["args"], "counts")
        if event.name.startswith("grammar."):
            own = functools.partial(self._tokens.repeated, self._context(event.request_id))
            kept["args"] = [own(it) if isinstance(it, list) else it for it in fields.get("args", ())]
            if isinstance(value, list):
                return kept | {"value": kept["args"][0][: len(value)]}
        if event.name == ev.REQUEST_FINISHED and value:
            kept["value"] = [value[0], None]
        elif event.name in _COUNTING_ANSWERS and "value" in fields:
            kept["value"] = self._masked(value, "counts")
        elif "value" in fields:
            is_tokens = event.name.startswith("reasoner.") and isinstance(value, list | dict)
            kept["value"] = emptied(value) if is_tokens else self._masked(value, event.name.rpartition(".")[2])
        if "raised" in fields:
            kept["raised"] = {"type": fields["raised"]["type"], "message": ""}
        if "edits" in fields:
            kept["edits"] = self._only(fields["edits"], fields["edits"])
        if "effects" in fields:
            kept["effects"] = [[name, *self._masked(arguments, "block_ids")] for name, *arguments in fields["effects"]]
        return kept

    def _crash(self, event: ev.Crash) -> ev.Crash:
        """vLLM's own source is public. Of a message only the device's stock phrases stay."""
        frames = [
            {key: it[key] for key in ("file", "line", "function", "source")}
            if it["file"].startswith("vllm/")
            else {"file": self._name(it["file"]), "line": 0, "function": "", "source": ""}
            for it in event.fields.get("traceback", ())
        ]
        place = {key: event.fields[key] for key in _CRASH_PLACE if key in event.fields}
        message = ", ".join(dict.fromkeys(_DEVICE_ERRORS.findall(event.message)))
        request_id = event.request_id and self._name(event.request_id)
        return ev.Crash(event.name, message, request_id, {**place, "traceback": frames})


def _stops(params: ev.Fields) -> dict[int, int]:
    """The tokens that stop a request, with their stand-ins."""
    stops = dict.fromkeys(params.get("stop_token_ids") or (), STOP)
    if params.get("_eos_token_id") is not None:
        stops[params["_eos_token_id"]] = EOS
    return stops


def _among_inherited(
    submits: list[tuple[ev.Submit, ev.Submit]], tokens: list[int], *, is_the_end: bool
) -> list[int] | None:
    """The stand-ins of tokens that begin, or end, one of a request's inherited submits: the real and the redacted."""
    for real, made in submits:
        whole = real.prompt_token_ids or []
        start = max(len(whole) - len(tokens), 0) if is_the_end else 0
        if whole[start : start + len(tokens)] == tokens:
            return (made.prompt_token_ids or [])[start : start + len(tokens)]
    return None


def _names_in_code(names: Iterable[str]) -> list[str]:
    """Keep only what looks like an identifier, in a list of names that was read from vLLM's classes."""
    return [it for it in names if re.fullmatch(r"[\w.()]{1,100}", it)]


def _measures(settings: ev.Fields) -> ev.Fields:
    return {name: it for name, it in settings.items() if is_measure(name.rpartition(".")[2], it)}


def _switches(environment: ev.Fields) -> ev.Fields:
    numbers = {name: it for name, it in environment.items() if re.fullmatch("[0-9]{1,12}", it)}
    return {name: it for name, it in numbers.items() if is_measure(name, int(it))}


def _zeroed(data: Any) -> Any:
    """Logprobs name tokens. vLLM has them in tensors, of which only the shape is known, but a fork may use lists."""
    if isinstance(data, dict):
        return {key: it if key == "shape" or key.startswith("cu_num") else _zeroed(it) for key, it in data.items()}
    return list(map(_zeroed, data)) if isinstance(data, list) else 0 if type(data) in (int, float) else data
