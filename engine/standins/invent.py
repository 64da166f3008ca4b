"""Build the engine and the requests that a scenario describes, through vLLM's own argument parsing."""

import dataclasses
import inspect
import json
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

from vllm import PoolingParams, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

from vllm_trace.engine.seams.freeze import freeze
from vllm_trace.engine.seams.header import describe
from vllm_trace.engine.standins.connector import StandInConnector
from vllm_trace.engine.standins.core import Blueprint, build_core
from vllm_trace.engine.standins.link import Link, subclass_with
from vllm_trace.engine.standins.model import worker_answers, write_model
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import QUEUE, Fields, Submit
from vllm_trace.traces.scenario import ENGINE_DEFAULTS, EOS_TOKEN_ID, Image, Scenario, Send
from vllm_trace.traces.scenario_file import unknown_word

# With these keys refused, and strings held to single words, no setting can name a module, file or address.
_LOADS_OR_REACHES_OUT = re.compile(
    r"^(model|tokenizer|kv_connector|load_format|config_format|generation_config|model_impl|subfolder)$"
    r"|_cls$|plugin|trust_remote|^hf_|revision|_path$|_dir$|endpoint|addr|_ip$|_port|logits_processor|_loader"
    r"|executor_backend|^data_parallel|^(ec|weight)_transfer|events_config|^nnodes|parser$|tokenizer_|^ray_"
)
_WORD = re.compile(r"[\w-]*")
_NEEDS_NO_DRAFT_MODEL = ("ngram", "suffix", "mtp")

KVConnectorFactory.register_connector(StandInConnector.__name__, StandInConnector.__module__, StandInConnector.__name__)


def invent_core(scenario: Scenario, link: Link) -> tuple[Any, Fields]:
    """Returns the engine and its header."""
    _check_settings(scenario.engine, [it.name for it in dataclasses.fields(EngineArgs)], f"{scenario.name}, [engine]")
    settings = {**ENGINE_DEFAULTS, **scenario.engine}
    sends = scenario.sends()
    grammars = any("structured_outputs" in (send.sampling or {}) for send in sends)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), scenario.model, settings["max_model_len"], tokenizer=grammars)
        if any(send.pooling for send in sends):
            settings.setdefault("runner", "pooling")
        if any(send.lora for send in sends):
            settings.setdefault("enable_lora", True)
        if scenario.model.mamba and settings["enable_prefix_caching"] and hasattr(EngineArgs, "mamba_cache_mode"):
            settings.setdefault("mamba_cache_mode", "align")
        if drafter := settings.get("speculative_config"):
            supplied = not str(drafter.get("method")).startswith(_NEEDS_NO_DRAFT_MODEL)
            settings["speculative_config"] = {**drafter, **({"model": folder} if supplied else {})}
        if scenario.needs_connector:
            transfer = {"kv_role": "kv_both", **settings.get("kv_transfer_config", {})}
            settings["kv_transfer_config"] = KVTransferConfig(
                kv_connector=StandInConnector.__name__, engine_id="scenario", **transfer
            )
            settings.setdefault("disable_hybrid_kv_cache_manager", False)
        if hasattr(EngineArgs, "swap_space"):
            settings.setdefault("swap_space", 0)  # older releases refuse a machine with less memory than this
        settings = {"enforce_eager": True, "skip_tokenizer_init": not grammars, **settings}
        arguments = EngineArgs(model=folder, distributed_executor_backend="mp", **settings)
        config = arguments.create_engine_config()
        blueprint = Blueprint(config, worker_answers=worker_answers(scenario.model, config))
        if lengths := [image.length for send in sends for image in send.images]:
            blueprint.encoder_budget = (max(*lengths, settings["max_num_batched_tokens"]),) * 2
            sees = {"supports_multimodal_inputs": property(lambda self: True)}
            config.model_config.__class__ = subclass_with(type(config.model_config), sees)
        core = build_core(blueprint, link)
        header: Fields = json.loads(json.dumps(describe(core)).replace(folder, "stand-in"))
    worker: Fields = {"reorder_batch_threshold": scenario.model.reorder_batch_threshold}
    if size := scenario.model.kernel_block_size:
        if settings["block_size"] % size:
            raise InputError(f"{scenario.name}, [model]: kernel_block_size must divide block_size.")
        worker["kernel_block_sizes"] = [size] * len(core.scheduler.kv_cache_config.kv_cache_groups)
    return core, {**header, "environment": {}, "title": scenario.title, "worker": worker}


def _check_settings(table: Any, valid: list[str] | None, place: str) -> None:
    if isinstance(table, str) and not _WORD.fullmatch(table):
        raise InputError(f"{place}: {table!r} could name code, a file or an address. A scenario may not do that.")
    for item in table if isinstance(table, list) else ():
        _check_settings(item, None, place)
    for key, value in table.items() if isinstance(table, dict) else ():
        if valid is not None and key not in valid:
            raise unknown_word(place, "key", key, valid)
        if _LOADS_OR_REACHES_OUT.search(key):
            raise InputError(f"{place}: {key!r} loads code or reaches out. A scenario may not set it.")
        _check_settings(value, _keys_of(key) if valid is not None else None, f"{place}.{key}")


def _keys_of(section: str) -> list[str] | None:
    """The valid keys of a nested table such as speculative_config."""
    import vllm.config

    classes = {name.lower(): cls for name, cls in vars(vllm.config).items() if dataclasses.is_dataclass(cls)}
    cls = classes.get(section.replace("_", ""))
    return None if cls is None else [field.name for field in dataclasses.fields(cls)]


def submit_for(send: Send, arrival_time: float) -> Submit:
    """What the frontend would make of this line, short of compiling its grammar."""
    fields: Fields = {"arrival_time": arrival_time, "priority": send.priority, "max_tokens": send.max_tokens}
    if send.do == "update" or send.resumable:
        fields["resumable"] = True
    if send.lora is not None:
        fields["lora_request"] = freeze(LoRARequest(send.lora, zlib.crc32(send.lora.encode()) % 2**30 + 1, "stand-in"))
    if send.images:
        fields["mm_features"] = freeze([_feature(send, it) for it in sorted(send.images, key=lambda it: it.at)])
    if send.pooling:
        fields["pooling_params"] = freeze(PoolingParams(task="embed"))
    else:
        fields["sampling_params"] = freeze(_sampling_params(send))
    return Submit(send.id, list(send.prompt), QUEUE, False, fields)


def _feature(send: Send, image: Image) -> Any:
    if image.at + image.length > len(send.prompt):
        raise InputError(f"{send.place}: the image {image.name!r} ends beyond the prompt. Shorten it.")
    place = PlaceholderRange(offset=image.at, length=image.length)
    return MultiModalFeatureSpec(data=None, modality="image", identifier=image.name, mm_position=place)


def _sampling_params(send: Send) -> Any:
    place = f"{send.place}: sampling"
    given = _known(send.sampling or {}, SamplingParams, place)
    try:
        if "structured_outputs" in given:
            grammar = _known(given["structured_outputs"], StructuredOutputsParams, f"{place}.structured_outputs")
            given["structured_outputs"] = StructuredOutputsParams(**grammar)
            given["structured_outputs"]._backend = "xgrammar"
        params = SamplingParams(**{"max_tokens": send.max_tokens, **given})
        if params.structured_outputs and params.structured_outputs.choice:
            validate_xgrammar_grammar(params)  # turns the choices into a grammar
    except Exception as error:
        raise InputError(f"{place}: vLLM refuses this: {' '.join(str(error).split())}") from error
    params.update_from_generation_config({}, EOS_TOKEN_ID)
    return params


def _known(table: Any, cls: Any, place: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{place} must be a table, not {table!r}.")
    valid = [name for name in inspect.signature(cls).parameters if not name.startswith("_")]
    for key in table:
        if key not in valid:
            raise unknown_word(place, "key", key, valid)
    return dict(table)
