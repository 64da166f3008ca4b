"""The scheduler's side of a KV connector. It moves nothing, and says what the world tells it to."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from vllm_trace.engine.seams.freeze import Opaque
from vllm_trace.engine.seams.order import WalkOrder
from vllm_trace.engine.seams.outside import CONNECTOR_QUESTIONS, POOL_EFFECTS, REPORTS, connector_question
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.standins.thaw import thaw
from vllm_trace.traces.events import Fields

_NEUTRAL: dict[str, Any] = {
    "get_num_new_matched_tokens": (0, False),
    "request_finished": (False, None),
    "request_finished_all_groups": (False, None),
    "build_connector_meta": Opaque({"$": "opaque", "class": "vllm_trace:NoMetadata"}),
}


class StandInConnector(KVConnectorBase_V1, SupportsHMA):
    def connect(self, link: Link, traits: dict[str, bool]) -> None:
        self._link, self._traits = link, traits

    @property
    def requires_kv_delivery(self) -> bool:
        return self._traits.get("requires_kv_delivery", False)

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return self._traits.get("supports_divergent_local_hybrid_hits", False)

    @ours
    def reply(self, method: str, args: tuple[Any, ...]) -> Any:
        fields = self._link.ask(*connector_question(method, args))
        for name, *arguments in fields.get("effects", ()):
            self._affect_pool(name, *arguments)
        if "edits" in fields:
            _edit(args[0], fields["edits"])
        if "value" in fields:
            value = thaw(fields["value"])
            return tuple(value) if isinstance(value, list) else value
        if method in ("may_load_async", "get_loaded_kv_cache_group_ids"):
            return getattr(KVConnectorBase_V1, method)(self, *args)
        return _NEUTRAL.get(method)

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

    def _worker_side(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("the scheduler has no business with the worker's side of a connector")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _worker_side


def _edit(subject: Any, edits: Fields) -> None:
    for name in REPORTS:
        if name in edits:
            setattr(subject, name, WalkOrder(edits[name]) or None)
    if "num_prompt_tokens" in edits:
        length = edits["num_prompt_tokens"]
        del subject.prompt_token_ids[length:], subject._all_token_ids[length:]
        subject.num_prompt_tokens = length
    if "max_tokens" in edits:
        subject.max_tokens = edits["max_tokens"]


def _asking(method: str) -> Any:
    return lambda self, *args, **kwargs: self.reply(method, (*args, *kwargs.values()))


for _method in CONNECTOR_QUESTIONS:
    if hasattr(StandInConnector, _method):
        setattr(StandInConnector, _method, _asking(_method))
StandInConnector.__abstractmethods__ = frozenset()
