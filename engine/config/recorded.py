"""Rebuild a recorded engine from its header: no model files, no tokenizer, no network, no named code."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched import scheduler as vllm_scheduler
from vllm.v1.engine import core as vllm_core

from vllm_trace.engine import source
from vllm_trace.engine.config.core import EngineSpec, build_core
from vllm_trace.engine.serde.thaw import thaw, vllm_class
from vllm_trace.engine.standins.blame import Replayed
from vllm_trace.engine.standins.grammar import RecordedBackend, RecordedReasoner
from vllm_trace.engine.standins.link import Link, ours, subclass_with
from vllm_trace.engine.tap.core import DATA_PARALLEL_QUESTIONS
from vllm_trace.engine.tap.outside import read_through
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.events import MAY_RESUME, PREFILL_HOLD, Fields

# Settings that would load code, read model files or talk to other processes, and don't bear on scheduling.
_TURNED_OFF = {
    "model_config": ("enable_return_routed_experts", "checkpoint_prepare_on_startup", "trust_remote_code"),
    "observability_config": ("enable_mfu_metrics",),
    "parallel_config": ("enable_fault_tolerance",),
    "structured_outputs_config": ("reasoning_parser", "reasoning_parser_plugin"),
    "kv_transfer_config": ("kv_connector_module_path",),
}


def load_code(paths: Sequence[str]) -> list[ModuleType]:
    """Import the files that the user, and never a trace, has named."""
    modules = []
    for path in map(Path, paths):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        if spec is None or spec.loader is None:
            raise InputError(f"--code {path} is not a Python file.")
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            raise CannotJudge(f"--code {path} can't be imported: {type(error).__name__}: {error}") from error
        modules.append(module)
    return modules


def recorded_switches(header: Fields) -> dict[str, str]:
    """The recorded variables that the replayed code reads. Only flags and numbers: no paths, no modules."""
    read = source.names_read()
    return {
        name: value
        for name, value in header["environment"].items()
        if name.startswith("VLLM_") and name in read and "ELASTIC" not in name and re.fullmatch(r"\w{1,16}", value)
    }


def restore_core(header: Fields, link: Link, code: Sequence[ModuleType], carried: EngineSpec | None = None) -> Any:
    """`carried` has the config of an engine on other code than was recorded."""
    recorded = header["config"]["fields"]
    if header["other_connectors"] or _field(recorded, "aux_output_config", "enabled"):
        raise CannotJudge(f"the engine used {header['other_connectors']}; only KV connectors can be replayed.")
    spec = replace(
        carried or _restored(header),
        has_loop=header["has_loop"],
        collects_stats=header["collects_stats"],
        reports_finished=header["reports_finished"],
        none_hash=bytes.fromhex(header["none_hash"]),
        connector_traits=(header["connector"] or {}).get("traits", {}),
    )
    config = spec.config
    config.model_config.skip_tokenizer_init = _field(recorded, "model_config", "skip_tokenizer_init")
    if _field(recorded, "structured_outputs_config", "enable_in_reasoning"):
        config.structured_outputs_config.enable_in_reasoning = True
    if _field(recorded, "scheduler_config", "scheduler_cls") is not None:
        config.scheduler_config.scheduler_cls = _own_class(header["scheduler"], vllm_scheduler.Scheduler, code)
    if _field(recorded, "ec_manager_config", "encoder_cache_manager_cls") is not None:
        manager = _own_class(header["encoder_cache"], EncoderCacheManager, code)
        vars(config.ec_manager_config)["get_encoder_cache_manager_obj"] = lambda: manager
    core = build_core(spec, link)
    _stand_in_for_grammars(core.structured_output_manager, link, header["reasoner"])
    if header["data_parallel"]:
        _stand_in_for_other_engines(core, link)
    optional = header.get("records", ())
    if header["data_parallel"] and MAY_RESUME in optional:
        _resume_as_the_peers_allowed(core, link)
    if getattr(core.scheduler, "prefill_hold", None) is not None and PREFILL_HOLD in optional:
        _hold_prefills_as_the_peers_decided(core.scheduler.prefill_hold, link)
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
    config.ec_transfer_config = None
    return EngineSpec(
        config,
        batch_queue_size=header["batch_queue_size"],
        encoder_budget=tuple(header["encoder_budget"]),
        overrides={"_initialize_kv_caches": _recorded_kv_caches(thaw(header["kv_cache_config"]))},
    )


def _own_class(name: str, base: type, code: Sequence[ModuleType]) -> type:
    """A subclass of `base` that the engine defines, or else one that the user supplied."""
    supplied = [vars(module).get(name.rpartition(":")[2].rpartition(".")[2]) for module in code]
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


def _stand_in_for_grammars(manager: Any, link: Link, has_reasoner: bool) -> None:
    backend = RecordedBackend(link, manager.executor)
    setattr(manager, "backends" if hasattr(manager, "backends") else "backend", backend)
    if has_reasoner and hasattr(manager, "reasoner_cls"):
        manager.tokenizer, manager.reasoner_cls = None, lambda *args, **kwargs: RecordedReasoner(link)
    elif has_reasoner:
        manager.reasoner = RecordedReasoner(link)


def _stand_in_for_other_engines(core: Any, link: Link) -> None:
    """A data-parallel engine replays as a lone one that is told what its peers made it decide."""

    def asking(name: str, alone: Any) -> Any:
        def ask() -> Any:
            answer = ours(link.ask)(f"data_parallel.{name}", None, [])
            return answer["value"] if "value" in answer else alone()

        return ask

    core.dp_group = None
    for name in DATA_PARALLEL_QUESTIONS:
        if hasattr(core, name):
            setattr(core, name, asking(name, getattr(core, name)))


def _resume_as_the_peers_allowed(core: Any, link: Link) -> None:
    resume = core.resume_scheduler

    def resume_if_allowed() -> Any:
        if not ours(link.ask)(MAY_RESUME, None, []).get("value", True):
            raise Replayed("the recorded engine refused to resume")
        return resume()

    core.resume_scheduler = resume_if_allowed


def _hold_prefills_as_the_peers_decided(hold: Any, link: Link) -> None:
    read_through(hold, "hold", lambda: bool(ours(link.ask)(PREFILL_HOLD, None, []).get("value")))
