"""Build the engine and the requests that a scenario describes, through vLLM's own argument parsing."""

import functools
import inspect
import json
import os
import zlib
from dataclasses import replace
from typing import Any

import torch
import vllm
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind, StructuredOutputsParams
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

from vllm_trace.engine.config.arguments import ARGUMENTS, RUNNER_SWITCH, configure
from vllm_trace.engine.config.core import EngineSpec, build_core
from vllm_trace.engine.header import describe
from vllm_trace.engine.interface import Layer, Setup
from vllm_trace.engine.serde.freeze import digest_rows, freeze
from vllm_trace.engine.source import has_v1_runner
from vllm_trace.engine.standins import user_code
from vllm_trace.engine.standins.frontend import with_token_ids
from vllm_trace.engine.standins.link import Link
from vllm_trace.traces.errors import InputError, Unsupported
from vllm_trace.traces.events import QUEUE, Fields, Submit
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario.reader import unknown_word
from vllm_trace.traces.scenario.schema import (
    DELTA,
    ENGINE_DEFAULTS,
    EOS_TOKEN_ID,
    OUTPUT_KINDS,
    PREFILLER,
    RANKS,
    Image,
    Model,
    Scenario,
    Send,
)

_FLAGS_OF_THE_WORKER = ("drafter_sees_images", "late_outputs", "warms_up", "reuses_memory")
_MOST_KEPT = 16
_kept: dict[str, tuple[EngineSpec, str]] = {}
"""The latest configs of quick engines, each with its choice of runner. One takes longer to make than a small run."""


def scenario_core(scenario: Scenario, link: Link, *, quick: bool = False) -> tuple[Any, Fields, EngineSpec]:
    """Returns the engine, its header and its spec. A `quick` one may share that with others, and can't be saved."""
    name = link.machine and link.machine.name
    setup, model = _setup_of(scenario, name), scenario.model
    place = f"{scenario.name}, [{PREFILLER if name == PREFILLER and scenario.prefiller else 'engine'}]"
    if link.machine is not None:
        link.machine.worker_clock_ahead = model.worker_clock_ahead
    if model.runner == "V1" and not has_v1_runner():
        raise Unsupported(f"vLLM {vllm.__version__} has no V1 model runner, which {scenario.name} asks for.")
    spec = _kept_spec(setup, place) if quick else configure(setup, place)
    spec.collects_stats = True  # as a server does
    scheduling = spec.config.scheduler_config
    if own := user_code.scheduler_class(async_scheduling=bool(scheduling.async_scheduling)):
        scheduling.scheduler_cls = own
    core, folder = build_core(spec, link), spec.config.model_config.model
    header: Fields = {} if quick else json.loads(json.dumps(describe(core)).replace(folder, "stand-in"))
    worker: Fields = {"reorder_batch_threshold": model.reorder_batch_threshold}
    worker |= {name: True for name in _FLAGS_OF_THE_WORKER if getattr(model, name)}
    if size := model.kernel_block_size:
        if setup.settings["block_size"] % size or (model.window_block_size or size) % size:
            raise InputError(f"{scenario.name}, [model]: kernel_block_size must divide each block size.")
        worker["kernel_block_sizes"] = [size] * len(core.scheduler.kv_cache_config.kv_cache_groups)
    switches = {RUNNER_SWITCH: os.environ[RUNNER_SWITCH]}
    return core, {**header, "environment": switches, "title": scenario.title, "worker": worker}, spec


def _kept_spec(setup: Setup, place: str) -> EngineSpec:
    key = repr(setup)
    _kept[key] = _kept.pop(key) if key in _kept else (configure(setup, place), os.environ[RUNNER_SWITCH])
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    spec, os.environ[RUNNER_SWITCH] = _kept[key]
    return spec


def _setup_of(scenario: Scenario, name: str | None) -> Setup:
    sends, model = scenario.sends(), scenario.model
    implied: dict[str, Any] = {"kv_transfer_config": {}} if scenario.needs_connector else {}
    if scenario.connector:  # in older releases the real ones can't do with that manager
        implied["disable_hybrid_kv_cache_manager"] = not (model.sliding_window or model.mamba)
    if any(send.pooling for send in sends):
        implied["runner"] = "pooling"
    if any(send.lora for send in sends):
        implied["enable_lora"] = True
    if any(send.reasoning for send in sends):
        implied["reasoning_parser"] = "deepseek_r1"
    if any(send.embeddings for send in sends):
        implied["enable_prompt_embeds"] = True
    settings = {**ENGINE_DEFAULTS, **implied, **scenario.engine, **(scenario.prefiller if name == PREFILLER else {})}
    if name == PREFILLER and settings.get("speculative_config") == {}:
        del settings["speculative_config"]
    settings.pop(RANKS, None)
    if scenario.connector:
        settings["kv_transfer_config"] = connectors.with_defaults(settings["kv_transfer_config"], name)
    workers = connectors.workers(scenario)
    heads = max(workers.values()) // workers[name] if name else 1
    window = Layer("window", model.window_block_size, model.sliding_window, heads=heads)
    layers = [Layer("full", heads=heads), *[window] * bool(model.sliding_window)]
    states = Layer("mamba", mamba_type=model.mamba_type, checkpoint_alignment=model.mamba_checkpoint_alignment)
    lengths = [image.length for send in sends for image in send.images]
    return Setup(
        settings,
        model.vocab_size,
        (*layers, *[states] * model.mamba),
        frontend=scenario.frontend,
        tokenizer=scenario.frontend
        or "reasoning_parser" in settings
        or any("structured_outputs" in (send.sampling or {}) for send in sends),
        encoder_budget=(max(*lengths, settings["max_num_batched_tokens"]) if lengths else 0,) * 2,
        mrope=model.mrope,
        runner=model.runner,
        ranks=scenario.ranks,
    )


def tables_for(setup: Setup, worker: Fields) -> tuple[Fields, Model]:
    """A scenario's [engine] and [model] tables for this `Setup`. Whatever is the default is left out."""
    usual = {**ENGINE_DEFAULTS, "scheduling_policy": "fcfs", "enable_prompt_embeds": False, "pipeline_parallel_size": 1}
    given = {**setup.settings, **{name: it for name, it in setup.tuning.items() if name in ARGUMENTS}, "runner": None}
    block = given["block_size"]
    sizes = set(worker.get("kernel_block_sizes") or ()) - {block, *(it.block_size for it in setup.layers)}
    return {name: it for name, it in given.items() if it != usual.get(name)}, Model(
        vocab_size=setup.vocab_size,
        sliding_window=next((it.window for it in setup.layers if it.window), None),
        window_block_size=next((it.block_size for it in setup.layers if it.window and it.block_size != block), None),
        mamba=any(it.kind == "mamba" for it in setup.layers),
        mamba_type=next((it.mamba_type for it in setup.layers if it.mamba_type), None),
        mamba_checkpoint_alignment=next(
            (it.checkpoint_alignment for it in setup.layers if it.checkpoint_alignment), None
        ),
        mrope=setup.mrope,
        **{name: bool(worker.get(name)) for name in _FLAGS_OF_THE_WORKER},
        reorder_batch_threshold=worker.get("reorder_batch_threshold") or None,
        kernel_block_size=next((it for it in sizes if len(sizes) == 1 and block % it == 0), None),
        runner="V2" if setup.runner == "V2" and has_v1_runner() else None,
    )


def submit_for(send: Send, arrival_time: float) -> Submit:
    """What the frontend would make of this line, short of compiling its grammar."""
    fields: Fields = {"arrival_time": arrival_time, "priority": send.priority, "max_tokens": send.max_tokens}
    if send.do == "update" or send.resumable:
        fields["resumable"] = True
    if send.reasoning_ended:
        fields["reasoning_ended"] = True
    if send.salt is not None:
        fields["cache_salt"] = send.salt
    if send.lora is not None:
        fields["lora_request"] = freeze(adapter_of(send))
    if send.images:
        fields["mm_features"] = freeze([_feature(send, it) for it in sorted(send.images, key=lambda it: it.at)])
    if send.pooling:
        fields["pooling_params"] = freeze(PoolingParams(task="embed"))
    else:
        fields["sampling_params"] = freeze(_sampling_params(send))
    if send.embeddings:
        table = zlib.crc32(send.embeddings.encode())
        fields["prompt_embeds"] = digest_rows(torch.tensor([[table, token] for token in send.prompt]))
    return Submit(send.id, None if send.embeddings else list(send.prompt), QUEUE, False, fields)


def adapter_of(send: Send) -> Any:
    return None if send.lora is None else LoRARequest(send.lora, zlib.crc32(send.lora.encode()) % 2**30 + 1, "stand-in")


def _feature(send: Send, image: Image) -> Any:
    if image.at + image.length > len(send.prompt):
        raise InputError(f"{send.place}: the image {image.name!r} ends beyond the prompt. Shorten it.")
    place = PlaceholderRange(offset=image.at, length=image.length)
    return MultiModalFeatureSpec(data={}, modality="image", identifier=image.name, mm_position=place)


def client_params(send: Send) -> Any:
    """The SamplingParams that the API server would give the frontend. By default the client asks for a stream."""
    return _sampling_params(replace(send, sampling={"output_kind": DELTA, **(send.sampling or {})}), for_the_core=False)


def _sampling_params(send: Send, *, for_the_core: bool = True) -> Any:
    place = f"{send.place or 'a generated request'}: sampling"
    given = _known(send.sampling or {}, SamplingParams, place)
    if isinstance(kind := given.get("output_kind"), str) or not for_the_core:
        if kind not in OUTPUT_KINDS:
            raise unknown_word(place, "output_kind", kind, OUTPUT_KINDS)
        given["output_kind"] = RequestOutputKind[str(kind).upper()]
    try:
        if "structured_outputs" in given:
            grammar = _known(given["structured_outputs"], StructuredOutputsParams, f"{place}.structured_outputs")
            given["structured_outputs"] = StructuredOutputsParams(**grammar)
        if "repetition_detection" in given:
            pattern = _known(given["repetition_detection"], RepetitionDetectionParams, f"{place}.repetition_detection")
            given["repetition_detection"] = RepetitionDetectionParams(**pattern)
        params = SamplingParams(**{"max_tokens": send.max_tokens, **given})
        with_token_ids(params)
        if not for_the_core:
            return params
        if params.structured_outputs:
            params.structured_outputs._backend = "xgrammar"
        if params.structured_outputs and params.structured_outputs.choice:
            validate_xgrammar_grammar(params)  # turns the choices into a grammar
    except Exception as error:
        raise InputError(f"{place}: vLLM refuses this: {' '.join(str(error).split())}") from error
    params.update_from_generation_config({}, EOS_TOKEN_ID)
    return params


def _known(table: Any, cls: Any, place: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{place} must be a table, not {table!r}.")
    valid = _parameters(cls)
    for key in table:
        if key not in valid:
            raise unknown_word(place, "key", key, valid)
    return dict(table)


@functools.cache
def _parameters(cls: Any) -> list[str]:
    return [name for name in inspect.signature(cls).parameters if not name.startswith("_")]
