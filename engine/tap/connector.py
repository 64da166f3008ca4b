"""What the engine can ask a KV connector, read from this release's own base classes."""

from __future__ import annotations

import inspect
import re
from typing import Any

from vllm_trace.engine.serde.freeze import class_name, freeze
from vllm_trace.traces import events
from vllm_trace.traces.events import Fields

FIRST_METHODS = (
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "request_finished",
    "request_finished_all_groups",
    "register_finished_partial_tail",
    "build_connector_meta",
    "update_connector_output",
    "on_new_request",
    "may_load_async",
    "get_loaded_kv_cache_group_ids",
    "has_pending_block_frees",
    "has_pending_push_work",
    "reset_cache",
)
"""All that was recorded in a trace whose header lists no methods."""
_NOT_FOR_SCHEDULING = re.compile(r"^_|_stats$|_events$|_metrics$|handshake|^shutdown$|^role$")


def _members() -> dict[str, Any]:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

    classes = reversed((*KVConnectorBase_V1.__mro__, *SupportsHMA.__mro__))
    members = {name: member for cls in classes for name, member in vars(cls).items()}
    return {name: member for name, member in members.items() if not _NOT_FOR_SCHEDULING.search(name)}


def methods() -> list[str]:
    """An answer is recorded whenever the engine calls one of these. The workers' side is never called."""
    return [name for name, it in _members().items() if inspect.isfunction(it) or isinstance(it, classmethod)]


def traits() -> list[str]:
    """The properties, which are recorded once, at start-up."""
    return [name for name, it in _members().items() if isinstance(it, property)]


def describe_connector(connector: Any) -> Fields | None:
    if connector is None:
        return None
    values = {}
    for name in traits():
        try:
            values[name] = freeze(getattr(connector, name))
        except Exception:  # it may exist only on the workers' side
            continue
    return {"class": class_name(type(connector)), "traits": values, "methods": methods()}


def recorded_methods(header: Fields) -> list[str]:
    """Those of this release's methods whose answers the trace with this header holds."""
    listed = (header.get("connector") or {}).get("methods", FIRST_METHODS)
    return [name for name in methods() if name in listed]


def connector_question(method: str, args: tuple[Any, ...]) -> tuple[str, str | None, list[Any]]:
    """The answer's name, the request that it is about, and those arguments that are worth keeping."""
    name = f"connector.{method.removesuffix('_all_groups')}"
    request_id = getattr(args[0], "request_id", None) if args else None
    if name == events.LOOKUP:
        return name, request_id, [args[1]]
    if name == events.ALLOCATED:
        blocks = [list(group) for group in args[1].get_block_ids()] if args[2] else []
        return name, request_id, [blocks, args[2]]
    if name == events.REQUEST_FINISHED:
        groups = args[1] if method.endswith("_all_groups") else [args[1]]
        return name, request_id, [[list(group) for group in groups]]
    return name, request_id, []
