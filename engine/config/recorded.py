"""Rebuild a recorded engine from its header: no model files, no tokenizer, no network, no named code."""

import inspect
import re
from dataclasses import replace
from typing import Any

from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched import scheduler as vllm_scheduler
from vllm.v1.engine import core as vllm_core

from vllm_trace.engine import source
from vllm_trace.engine.config.core import EngineSpec, build_core
from vllm_trace.engine.serde.thaw import thaw, vllm_class
from vllm_trace.engine.standins import user_code
from vllm_trace.engine.standins.link import Link, subclass_with
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.events import EC_CONNECTOR, Fields

# Settings that would load code, read model files or talk to other processes, and don't bear on scheduling.
_TURNED_OFF = {
    "model_config": ("enable_return_routed_experts", "checkpoint_prepare_on_startup", "trust_remote_code"),
    "observability_config": ("enable_mfu_metrics",),
    "parallel_config": ("enable_fault_tolerance",),
    "structured_outputs_config": ("reasoning_parser", "reasoning_parser_plugin"),
    "ec_transfer_config": ("ec_connector_module_path",),
    "kv_transfer_config": ("kv_connector_module_path",),
}


def recorded_switches(header: Fields) -> dict[str, str]:
    """The recorded variables that the replayed code reads. Only flags and numbers: no paths, no modules."""
    read = {name for name in source.names_read() if name.startswith("VLLM_") and "ELASTIC" not in name}
    return {name: it for name, it in header["environment"].items() if name in read and re.fullmatch(r"\w{1,16}", it)}


def restore_core(header: Fields, link: Link, carried: EngineSpec | None = None) -> Any:
    """`carried` has the config of an engine on other code than was recorded."""
    recorded = header["config"]["fields"]
    if header["other_connectors"] or _field(recorded, "aux_output_config", "enabled"):
        raise CannotJudge(f"the engine used {header['other_connectors']}; its answers are not in this trace.")
    spec = replace(
        carried or _restored(header),
        has_loop=header["has_loop"],
        collects_stats=header["collects_stats"],
        reports_finished=header["reports_finished"],
        none_hash=bytes.fromhex(header["none_hash"]),
        header=header,
    )
    config = spec.config
    config.model_config.skip_tokenizer_init = _field(recorded, "model_config", "skip_tokenizer_init")
    if _field(recorded, "structured_outputs_config", "enable_in_reasoning"):
        config.structured_outputs_config.enable_in_reasoning = True
    if _field(recorded, "scheduler_config", "scheduler_cls") is not None:
        config.scheduler_config.scheduler_cls = _own_class(header["scheduler"], vllm_scheduler.Scheduler)
    if _field(recorded, "ec_manager_config", "encoder_cache_manager_cls") is not None:
        manager = _own_class(header["encoder_cache"], EncoderCacheManager)
        vars(config.ec_manager_config)["get_encoder_cache_manager_obj"] = lambda: manager
    core = build_core(spec, link)
    missing = header["foreign_code"].keys() - source.foreign_code(core).keys()
    if missing:
        named = ", ".join(f"{name} (by {header['foreign_code'][name]})" for name in sorted(missing))
        raise CannotJudge(
            f"the recorded vLLM had foreign code in place of {named}. If you trust it, pass a file that makes "
            "the same change with --code FILE."
        )
    return core


def _field(config: Fields, section: str, name: str) -> Any:
    return (config.get(section) or {}).get("fields", {}).get(name)


def _restored(header: Fields) -> EngineSpec:
    config = thaw(header["config"])
    for section, values in header["derived"].items():
        instance = getattr(config, section) if section else config
        pinned = {name: thaw(value) for name, value in values.items() if not name.startswith("__")}
        instance.__class__ = subclass_with(type(instance), pinned)
    for section, names in _TURNED_OFF.items():
        for name in names:
            if getattr(getattr(config, section, None), name, None):
                setattr(getattr(config, section), name, None)
    if EC_CONNECTOR not in header:
        config.ec_transfer_config = None
    return EngineSpec(
        config,
        batch_queue_size=header["batch_queue_size"],
        encoder_budget=tuple(header["encoder_budget"]),
        overrides={"_initialize_kv_caches": _recorded_kv_caches(thaw(header["kv_cache_config"]))},
    )


def _own_class(name: str, base: type) -> type:
    """A subclass of `base` that the engine defines, or else one that the user supplied."""
    supplied = [vars(module).get(name.rpartition(":")[2].rpartition(".")[2]) for module in user_code.modules]
    for cls in (vllm_class(name), *supplied):
        if isinstance(cls, type) and issubclass(cls, base):
            return cls
    raise CannotJudge(
        f"the recorded engine ran {name}, which is not part of vLLM, and a trace never chooses code to run. "
        "If you trust it, pass the file that defines it with --code FILE."
    )


def _recorded_kv_caches(kv_cache_config: Any) -> Any:
    returns = inspect.signature(vllm_core.EngineCore._initialize_kv_caches).return_annotation
    counts_too = "tuple" in str(returns)
    return lambda self, config: (kv_cache_config.num_blocks, 0, kv_cache_config) if counts_too else kv_cache_config
