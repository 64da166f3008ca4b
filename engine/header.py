"""Describe a live engine in a recording's header: all that a replay needs to build it again on another machine."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from typing import Any

import vllm
from vllm import envs

from vllm_trace.engine import source
from vllm_trace.engine.features import FEATURES
from vllm_trace.engine.serde.freeze import class_name, freeze, freeze_fields
from vllm_trace.engine.serde.secrets import HIDDEN, is_secret
from vllm_trace.engine.tap.unknown import unrecorded_inputs
from vllm_trace.traces.events import EC_CONNECTOR, OPTIONAL, Fields

_SCALAR = (bool, int, float, str, type(None))


def describe(core: Any, worker: Fields | None = None) -> Fields:
    from vllm.platforms import current_platform
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine.core import EngineCoreProc

    scheduler = core.scheduler
    encoder_cache = scheduler.encoder_cache_manager
    derived = _derived_values(core.vllm_config)
    return {
        "vllm": vllm.__version__,
        "fingerprint": source.fingerprint(),
        "foreign_code": source.foreign_code(core),
        "records": list(OPTIONAL),
        "unrecorded": unrecorded_inputs(core),
        "has_loop": isinstance(core, EngineCoreProc),
        "vocab_size": core.vllm_config.model_config.get_vocab_size(),
        "platform": class_name(type(current_platform)),
        "executor": class_name(type(core.model_executor)),
        "worker": worker,
        "scheduler": class_name(type(scheduler)),
        "encoder_cache": class_name(type(encoder_cache)),
        **{name: value for feature in FEATURES for name, value in feature.describe(core).items()},
        "other_connectors": [
            class_name(type(value))
            for name, value in vars(scheduler).items()
            if name.endswith("_connector") and name != EC_CONNECTOR and value is not None
        ],
        "collects_stats": bool(getattr(core, "collect_stats", getattr(core, "log_stats", False))),
        "reports_finished": scheduler.finished_req_ids_dict is not None,
        "batch_queue_size": core.batch_queue_size,
        "encoder_budget": [scheduler.max_num_encoder_input_tokens, encoder_cache.cache_size],
        "none_hash": bytes(getattr(kv_cache_utils, "NONE_HASH", b"")).hex(),
        "environment": _environment(),
        "config": freeze(core.vllm_config),
        "derived": derived,
        "kv_cache_config": freeze(scheduler.kv_cache_config),
        "settings": settings(core),
    }


def settings(core: Any) -> Fields:
    """What the scheduler made of its config. A replay verifies that it arrives at the same."""
    manager = core.scheduler.kv_cache_manager
    owners = {"scheduler": core.scheduler, "kv_cache_manager": manager, "block_pool": manager.block_pool}
    return {
        f"{owner}.{name}": value
        for owner, instance in owners.items()
        for name, value in vars(instance).items()
        if type(value) in (bool, int)
    }


def _environment() -> Fields:
    """A variable that vLLM neither defines nor reads is somebody else's, and may hold anything."""
    known = source.names_read().union(envs.environment_variables)
    own = {name: it for name, it in os.environ.items() if name.startswith("VLLM_")}
    return freeze_fields({name: it if name in known else HIDDEN for name, it in own.items()})


def _derived_values(config: Any) -> dict[str, Fields]:
    """The config's properties that the replayed code may read. They can depend on the GPU or on model files."""
    sections = {"": config, **{name: it for name, it in vars(config).items() if dataclasses.is_dataclass(it)}}
    read = source.names_read()
    derived: dict[str, Fields] = {}
    # A property that doesn't apply to this config may log or raise, and the server never asked for it.
    silenced = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        for section, instance in sections.items():
            for name in sorted(read.intersection(dir(type(instance)))):
                member = getattr(type(instance), name, None)
                if isinstance(member, property | functools.cached_property) and not is_secret(name):
                    getter: Any = member.fget if isinstance(member, property) else member.func
                    try:
                        value = vars(instance)[name] if name in vars(instance) else getter(instance)
                    except Exception:
                        continue
                    if type(value) in _SCALAR:
                        derived.setdefault(section, {})[name] = freeze(value)
    finally:
        logging.disable(silenced)
    return derived
