"""Make a VllmConfig for the stand-in model from a `Setup`, through this release's own EngineArgs."""

import dataclasses
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import vllm.config
from vllm.engine.arg_utils import EngineArgs

from vllm_trace.engine.config.core import EngineSpec
from vllm_trace.engine.config.model import worker_answers, write_model
from vllm_trace.engine.features import FEATURES
from vllm_trace.engine.interface import Setup
from vllm_trace.engine.source import has_v1_runner
from vllm_trace.engine.standins.link import replaced, subclass_with
from vllm_trace.traces.errors import InputError, UnknownSetting
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario.reader import unknown_word
from vllm_trace.traces.scenario.schema import RANKS

ARGUMENTS = [it.name for it in dataclasses.fields(EngineArgs)]
RUNNER_SWITCH = "VLLM_USE_V2_MODEL_RUNNER"

# With these keys refused, and strings held to single words, no setting can name a module, file or address.
LOADS_OR_REACHES_OUT = re.compile(
    r"^(model|tokenizer|kv_connector|load_format|config_format|generation_config|model_impl|subfolder)$"
    r"|_cls$|plugin|trust_remote|^hf_|revision|_path$|_dir$|endpoint|addr|_ip$|_port|logits_processor|_loader"
    r"|executor_backend|^data_parallel|^(ec|weight)_transfer|events_config|^nnodes|(?<!^reasoning_)parser$|tokenizer_|^ray_"
)
_REASONING_PARSERS = ("deepseek_r1", "minimax_m2_append_think", "qwen3")
"""Those whose markers the stand-in's tokenizer has."""
_WORD = re.compile(r"[\w-]*")
_NEEDS_NO_DRAFT_MODEL = ("ngram", "suffix", "mtp")


def configure(setup: Setup, place: str) -> EngineSpec:
    """The choice of runner stays in the environment, where vLLM reads it again and again. The caller restores that."""
    check_settings(setup.settings, place)
    settings = {"enforce_eager": True, "skip_tokenizer_init": not setup.tokenizer, **setup.settings}
    os.environ[RUNNER_SWITCH] = str(int(setup.runner == "V2" or not has_v1_runner()))
    with tempfile.TemporaryDirectory(prefix="stand-in-") as folder:
        write_model(Path(folder), setup, settings["max_model_len"])
        if drafter := settings.get("speculative_config"):
            supplied = not str(drafter.get("method")).startswith(_NEEDS_NO_DRAFT_MODEL)
            settings["speculative_config"] = {**drafter, **({"model": folder} if supplied else {})}
        for feature in FEATURES:
            feature.adapt_arguments(settings)
        caches_mamba = settings["enable_prefix_caching"] and any(layer.kind == "mamba" for layer in setup.layers)
        if caches_mamba and "mamba_cache_mode" in ARGUMENTS:
            settings.setdefault("mamba_cache_mode", "align")
        if "swap_space" in ARGUMENTS:
            settings.setdefault("swap_space", 0)  # older releases refuse a machine with less memory than this
        settings |= {RANKS: setup.ranks} if setup.ranks > 1 else {}
        # The replayed V2 runner has its kernels without Triton, and ranks need no ports to find each other.
        with (
            replaced(vllm.config.vllm, "HAS_TRITON", setup.runner == "V2"),
            replaced(vllm.config.parallel, "get_open_ports_list", lambda count: list(range(1, count + 1))),
        ):
            config = EngineArgs(model=folder, distributed_executor_backend="mp", **settings).create_engine_config()
        tokenizer = _tokenizer(config) if setup.tokenizer else None
        renderer = _renderer(config) if setup.frontend else None
    if caches_mamba and getattr(config.cache_config, "mamba_cache_mode", None) == "none":
        config.cache_config.mamba_cache_mode = "align"  # some releases leave this to the real model's class
    if any(setup.encoder_budget):
        sees = {"supports_multimodal_inputs": property(lambda self: True)}
        config.model_config.__class__ = subclass_with(type(config.model_config), sees)
    answers = worker_answers(setup.layers, config)
    return EngineSpec(
        config, encoder_budget=setup.encoder_budget, worker_answers=answers, tokenizer=tokenizer, renderer=renderer
    )


def check_settings(settings: dict[str, Any], place: str) -> None:
    """Raises `InputError` for a key that this release lacks, or one that could load code or reach out."""
    _check_settings(_without_the_connector(settings), ARGUMENTS, place)


def _without_the_connector(settings: dict[str, Any]) -> dict[str, Any]:
    """A scenario may name one of a few connectors, though not a class in general. Its reader has checked their keys."""
    config, named = settings.get("kv_transfer_config"), ("kv_connector", connectors.EXTRA_CONFIG)
    if isinstance(config, dict) and config.get("kv_connector") in connectors.NAMES:
        return settings | {"kv_transfer_config": {key: it for key, it in config.items() if key not in named}}
    return settings


def lacking(settings: list[str]) -> list[str]:
    return [it for it in settings if it not in ARGUMENTS]


def _tokenizer(config: Any) -> Any:
    from vllm.v1.structured_output import cached_tokenizer_from_config

    return cached_tokenizer_from_config(model_config=config.model_config)


def _renderer(config: Any) -> Any:
    from vllm.renderers import renderer_from_config

    return renderer_from_config(config)


def _check_settings(table: Any, valid: list[str] | None, place: str) -> None:
    if isinstance(table, str) and not _WORD.fullmatch(table):
        raise InputError(f"{place}: {table!r} could name code, a file or an address. A scenario may not do that.")
    for item in table if isinstance(table, list) else ():
        _check_settings(item, None, place)
    for key, value in table.items() if isinstance(table, dict) else ():
        if valid is not None and key not in valid:
            raise UnknownSetting(str(unknown_word(place, "key", key, valid)))
        if LOADS_OR_REACHES_OUT.search(key):
            raise InputError(f"{place}: {key!r} loads code or reaches out. A scenario may not set it.")
        if key == "reasoning_parser" and (valid is not ARGUMENTS or value not in _REASONING_PARSERS):
            raise InputError(
                f"{place}: [engine] itself takes a reasoning_parser, one of {', '.join(_REASONING_PARSERS)}."
            )
        _check_settings(value, keys_of(key) if valid is not None else None, f"{place}.{key}")


def keys_of(section: str) -> list[str] | None:
    """The valid keys of a nested table such as speculative_config."""
    classes = {name.lower(): cls for name, cls in vars(vllm.config).items() if dataclasses.is_dataclass(cls)}
    cls = classes.get(section.replace("_", ""))
    return None if cls is None else [field.name for field in dataclasses.fields(cls) if field.init]
