"""The scheduler's side of a KV connector. It moves nothing, and says what the world tells it to."""

import functools
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from vllm_trace.engine.serde.freeze import Opaque
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.standins.link import Link, ours, subclass_with
from vllm_trace.engine.tap import connector as seam
from vllm_trace.engine.tap.edits import CUTTABLE, REPORTS, SETTABLE
from vllm_trace.engine.tap.order import WalkOrder
from vllm_trace.engine.tap.outside import POOL_EFFECTS
from vllm_trace.traces.events import LENGTHS, LOOKUP, REQUEST_FINISHED, Fields

_NEUTRAL: dict[str, Any] = {
    "get_num_new_matched_tokens": (0, False),
    "request_finished": (False, None),
    "request_finished_all_groups": (False, None),
    "build_connector_meta": Opaque({"$": "opaque", "class": "vllm_trace:NoMetadata"}),
}


class StandInConnector(KVConnectorBase_V1, SupportsHMA):
    _is_replying = False

    def connect(self, link: Link, traits: Fields) -> None:
        """A trait that the recording lacks is left to vLLM's base class."""
        self._link = link
        values = {"requires_kv_delivery": False, **thaw(traits)}
        members = {name: values[name] for name in seam.traits() if name in values}
        members |= {name: functools.partialmethod(StandInConnector.reply, name) for name in seam.methods()}
        self.__class__ = subclass_with(type(self), members)

    def reply(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method that isn't recorded is vLLM's own default, which may forward to one that is."""
        tap = self._link.tap
        if self._is_replying or tap is None or method not in tap.outside.connector_methods:
            return self._default(method, args, kwargs)
        self._is_replying = True
        try:
            return self._recorded(method, args, kwargs)
        finally:
            self._is_replying = False

    def _default(self, method: str, args: tuple[Any, ...], kwargs: Fields) -> Any:
        if method in _NEUTRAL:
            return _NEUTRAL[method]
        return getattr(super(), method)(*args, **kwargs)

    @ours
    def _recorded(self, method: str, args: tuple[Any, ...], kwargs: Fields) -> Any:
        arguments = (*args, *kwargs.values())
        name, request_id, kept = seam.connector_question(method, arguments)
        fields = self._link.ask(name, request_id, kept)
        for effect in fields.get("effects", ()):
            self._affect_pool(*effect)
        if "edits" in fields:
            _edit(arguments[0], fields["edits"])
        if "value" not in fields:
            return self._default(method, args, kwargs)
        value = thaw(fields["value"])
        return tuple(value) if name in (LOOKUP, REQUEST_FINISHED) else value

    def _affect_pool(self, name: str, ids: Any, *flags: bool) -> None:
        if name not in POOL_EFFECTS:
            raise ValueError(f"{name!r} is nothing that a connector does to the block pool")
        pool = self._link.core.scheduler.kv_cache_manager.block_pool
        if name == "get_new_blocks":
            pool.get_new_blocks(ids)
        else:
            blocks = [pool.blocks[block_id] for block_id in ids]
            extra = [lambda block: None] if name == "unpin_blocks" else flags
            getattr(pool, name)(set(ids) if name == "evict_blocks" else blocks, *extra)


def _edit(subject: Any, edits: Fields) -> None:
    if not hasattr(subject, "num_prompt_tokens"):
        for name in edits.keys() & REPORTS:
            setattr(subject, name, WalkOrder(edits[name]) or None)
        return
    attributes = vars(subject)
    for name, length in _lengths(edits).items():
        if isinstance(attributes.get(name), CUTTABLE):
            attributes[name] = _cut(attributes[name], length)
    for name, value in thaw(edits).items():
        if name in attributes and isinstance(attributes[name], SETTABLE) and isinstance(value, SETTABLE):
            attributes[name] = value


def _lengths(edits: Fields) -> Fields:
    """Older traces tell of a cut prompt by its new number of tokens alone."""
    if LENGTHS in edits or "num_prompt_tokens" not in edits:
        return dict(edits.get(LENGTHS, {}))
    return dict.fromkeys(("prompt_token_ids", "prompt_embeds", "_all_token_ids"), edits["num_prompt_tokens"])


def _cut(value: Any, length: int) -> Any:
    """In place where that can be, since the request has views of its lists."""
    if isinstance(value, torch.Tensor):
        return value[:length]
    if not isinstance(value, dict):
        del value[length:]
    elif not length:
        value.clear()
    return value


StandInConnector.__abstractmethods__ = frozenset()
