"""Redact the scheduler's objects in a checkpoint that the server took.

Every value is treated by the name of the attribute that holds it. An integer that is neither a token nor known to be
harmless can't be kept, and the engine wouldn't work without it. So then the whole checkpoint is refused.
"""

import re
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from vllm_trace.traces.format import state_tags as tags
from vllm_trace.traces.redaction.harmless import is_free_form, is_measure

_TOKENS = re.compile(r"token_ids$|^scheduled_spec_decode_tokens$|reasoning_end_ids$")
_MAYBE_TOKENS = re.compile(r"token_ids?$|(?<!^_cached_)tokens$")
_DROPPED = ("stop_reason", "trace_headers", "kv_hints", "session_id")
_BOOKKEEPING = re.compile(
    r"block|group|encoder|offload|checkpoint|queries|hits?$|requests|_reqs$|_lookup$|^(freeable|freed|cached|total)$"
    r"|^(deferred_(frees|loads)|finished_req_ids_dict|request_cached_ids|request_hash_refs|_parked_reservations)$"
    r"|^(_cached_tokens|_cache|_dup_ids|_req_tip|_pending|_reasons|_reuse_watchers|_num_ranks|_t_dec_rejects)$"
    r"|^(_mix_rejects|computed|external_kv_transfer|hits_by_source|histogram|residency_changes|step_counter|pins)$"
    r"|^(kv_cache_event_metadata|steps)$"
)
"""Names in vLLM's bookkeeping, beyond those of `harmless.py`, whose integers count or point to blocks and steps."""
_TABLES = ("dict", "defaultdict", "OrderedDict")
_OWN_CLASS = re.compile(r"(vllm\.[\w.]+|builtins|collections|array):[\w.]+")


class UnknownState(Exception):
    """A checkpoint holds a value that can't be redacted. The message names the attribute, never the value."""


@dataclass(frozen=True)
class Replacements:
    """How the events of the same stream are redacted."""

    frozen: Callable[[Any, str], Any]
    """For a string, or frozen data, under a name."""
    block_hash: Callable[[bytes], bytes]
    tokens: Callable[[str | None, str, list[int]], list[int]]
    """For a request's tokens under a name."""
    embeddings: Callable[[str | None], Any]


class _Place(NamedTuple):
    name: str
    request_id: str | None
    in_a_container: bool = False


def redact_state(state: bytes, replacements: Replacements) -> bytes:
    """Redact what `engine/serde/graph.py` wrote. Raises `UnknownState`."""
    top, layouts, nodes = msgpack.unpackb(state, strict_map_key=False)
    return bytes(msgpack.packb(_Walk(layouts, nodes, replacements).run(top)))


class _Walk:
    def __init__(self, layouts: list[Any], nodes: list[Any], replacements: Replacements) -> None:
        self._layouts, self._nodes, self._new = layouts, nodes, replacements
        self._redacted: list[Any] = [None] * len(nodes)
        self._seen: set[int] = set()
        self._queue: deque[tuple[int, _Place]] = deque()

    def run(self, top: list[Any]) -> list[Any]:
        """Requests go first, so that a list of tokens is met under its request's name for it, and not a view's."""
        for number, (kind, layout, _) in enumerate(self._nodes):
            if kind == tags.OBJECT and "_all_token_ids" in self._layouts[layout][1]:
                self._visit(number, _Place("", None))
        names = ("scheduler", "steps", "deferred", "counters", "pins")
        root = [self._value(it, _Place(name, None)) for name, it in zip(names, top[2], strict=True)]
        while self._queue:
            number, place = self._queue.popleft()
            self._redacted[number] = self._node(self._nodes[number], place)
        layouts = [[self._class(cls), attributes] for cls, attributes in self._layouts]
        return [[*top[:2], root], layouts, self._redacted]

    def _visit(self, number: int, place: _Place) -> None:
        if number not in self._seen:
            self._seen.add(number)
            self._queue.append((number, place))

    def _class(self, name: str) -> Any:
        return name if _OWN_CLASS.fullmatch(name) else self._new.frozen(name, "")

    def _node(self, node: list[Any], place: _Place) -> list[Any]:
        kind, cls, content = node
        if kind == tags.OBJECT:
            return self._object(node, place)
        if kind == tags.FROZEN:
            return [kind, None, self._frozen(content, place)]
        if kind == tags.NUMPY:
            self._require_harmless(2, place._replace(in_a_container=True))
            return node
        if place.name == "counters":  # by the names of the engine's attributes
            return node
        if cls is None:  # a weak table
            return [kind, None, self._table(content[0], content[1], place)]
        attributes = content[-1] and self._object(content[-1], place)
        if kind in _TABLES:
            return [kind, cls, [content[0], *self._table(content[1], content[2], place), attributes]]
        if kind == "array":
            numbers = self._items(array(content[0], content[1]).tolist(), place)
            return [kind, cls, [content[0], array(content[0], numbers).tobytes(), attributes]]
        return [kind, cls, [content[0], self._items(content[1], place), attributes]]

    def _object(self, node: list[Any], place: _Place) -> list[Any]:
        kind, layout, values = node
        attributes = dict(zip(self._layouts[layout][1], values, strict=True))
        owner = attributes.get("request_id") or attributes.get("req_id") or place.request_id
        values = [None if name in _DROPPED else self._value(it, _Place(name, owner)) for name, it in attributes.items()]
        return [kind, layout, values]

    def _table(self, keys: list[Any], values: list[Any], place: _Place) -> list[Any]:
        inside = place._replace(in_a_container=True)
        owners = [inside._replace(request_id=key) if isinstance(key, str) else inside for key in keys]
        return [[self._value(it, inside) for it in keys], list(map(self._value, values, owners))]

    def _items(self, items: list[Any], place: _Place) -> list[Any]:
        if _TOKENS.search(place.name) and all(type(it) is int for it in items):
            return self._new.tokens(place.request_id, place.name, items)
        inside = place._replace(in_a_container=True)
        return [self._value(it, inside) for it in items]

    def _value(self, value: Any, place: _Place) -> Any:
        if isinstance(value, list):
            return self._tagged(value, place)
        if isinstance(value, str):
            return self._new.frozen(value, place.name)
        if isinstance(value, bytes):
            return self._new.block_hash(value)
        if type(value) is int:
            self._require_harmless(value, place)
        return value

    def _tagged(self, value: list[Any], place: _Place) -> Any:
        tag = value[0]
        if isinstance(tag, int):
            self._visit(tag, place)
        elif tag in (tags.TUPLE, tags.FROZEN_SET):
            return [tag, value[1], self._items(value[2], place)]
        elif tag == tags.WEAK:
            return [tag, self._value(value[1], place)]
        elif tag == tags.FROZEN:
            return [tag, self._frozen(value[1], place)]
        elif tag not in (tags.KEPT, tags.HASHER, tags.ENUM, tags.GRAMMAR):
            raise UnknownState(place.name)
        return value

    def _frozen(self, data: Any, place: _Place) -> Any:
        if place.name == "prompt_embeds":
            return data and self._new.embeddings(place.request_id)
        return None if is_free_form(place.name) else self._new.frozen(data, place.name)

    def _require_harmless(self, number: int, place: _Place) -> None:
        if is_measure(place.name, number, in_a_container=place.in_a_container):
            return
        if _MAYBE_TOKENS.search(place.name) or not _BOOKKEEPING.search(place.name):
            raise UnknownState(place.name)
