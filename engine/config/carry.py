"""Carry a recorded engine's config to another release.

The recorded release says what it is in terms of its arguments: those that every engine needs, and those that bear
on scheduling and differ from what that release would have chosen by itself. The other release parses them as its own.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import vllm

from vllm_trace.engine import source
from vllm_trace.engine.config.arguments import ARGUMENTS, LOADS_OR_REACHES_OUT, configure, keys_of
from vllm_trace.engine.config.core import EngineSpec
from vllm_trace.engine.interface import Layer, Setup
from vllm_trace.engine.replayed_code import RUNNERS
from vllm_trace.engine.state_groups import checkpoint_alignment, kind_of, state_spec
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.events import EC_CONNECTOR, Fields
from vllm_trace.traces.scenario import connectors, recorded_connector
from vllm_trace.traces.scenario.schema import GDN

_SECTIONS = ("scheduler_config", "cache_config")
_KINDS = {"FullAttentionManager": "full", "SlidingWindowManager": "window", "MambaManager": "mamba"}
_RENAMED = (
    {"hash_block_size", "prefix_match_unit"},
    {"enable_mamba_fine_grained_prefix_cache", "enable_mamba_shared_prefix_checkpoint"},
)
# The layers, the number of blocks and the encoder's budget are carried themselves, so not what led to them.
_SETTLED_BY_THE_DEVICE = {
    *("disable_hybrid_kv_cache_manager", "enable_extensible_kv_cache", "mamba_block_size", "mamba_cache_mode"),
    *("encoder_cache_size", "kv_cache_memory_bytes", "gpu_memory_utilization", "kv_sharing_fast_prefill"),
}
_DRAFTER_SETTINGS = (
    *("num_speculative_tokens", "num_speculative_tokens_per_batch_size", "prompt_lookup_max", "prompt_lookup_min"),
    *("parallel_drafting", "disable_padded_drafter_batch", "disable_eagle_block_drop"),
)
_PLACE = "the recorded config"


def setup_of(core: Any, header: Fields, layers: list[tuple[str, int, int | None]]) -> Setup:
    """On the recorded release. `layers` has each KV cache group's manager, block size and window."""
    config = core.vllm_config
    model, scheduling, cache = config.model_config, config.scheduler_config, config.cache_config
    odd = [f"a KV cache with a {manager}" for manager, *_ in layers if manager not in _KINDS]
    odd += ["a diffusion model"] * getattr(model, "is_diffusion", False) + ["a model with no KV cache"] * (not layers)
    odd += ["an encoder-cache connector"] * (EC_CONNECTOR in header)
    if odd:
        raise CannotJudge(f"{odd[0]} can't be carried to other code")
    settings = {
        **{name: getattr(scheduling, name) for name in ("max_num_seqs", "max_num_batched_tokens", "async_scheduling")},
        "enable_chunked_prefill": scheduling.enable_chunked_prefill,
        "scheduling_policy": scheduling.policy,
        "enable_prefix_caching": cache.enable_prefix_caching,
        "block_size": cache.block_size,
        "num_gpu_blocks_override": core.scheduler.kv_cache_config.num_blocks,
        "max_model_len": model.max_model_len,
        "runner": model.runner_type,
        "enable_prompt_embeds": model.enable_prompt_embeds,
        "pipeline_parallel_size": config.parallel_config.pipeline_parallel_size,
        **_optional_parts(config),
    }
    runner = (header.get("worker") or {}).get("runner")
    uses_v2 = runner == RUNNERS["V2"] if runner else getattr(core.scheduler, "use_v2_model_runner", True)
    setup = Setup(
        settings,
        model.get_vocab_size(),
        tuple(map(_layer, layers, core.scheduler.kv_cache_config.kv_cache_groups)),
        encoder_budget=tuple(header["encoder_budget"]),
        mrope=bool(model.uses_mrope),
        runner="V2" if uses_v2 else "V1",
        names_read=tuple(sorted(source.names_read())),
        connector=_offloading(core, header),
    )
    return replace(setup, tuning=dict(_tuning(config, configure(setup, _PLACE).config, frozenset(setup.names_read))))


def _layer(described: tuple[str, int, int | None], group: Any) -> Layer:
    manager, block_size, window = described
    if (spec := state_spec(group)) is None:
        return Layer(_KINDS[manager], block_size, window)
    return Layer("mamba", block_size, None, GDN if kind_of(spec) == GDN else None, checkpoint_alignment(group))


def _offloading(core: Any, header: Fields) -> Fields | None:
    own = recorded_connector.from_a_header(header)
    if own is None or not connectors.only_offloads(own):
        return None
    from vllm_trace.engine.connectors.rerun import for_the_stand_in

    return for_the_stand_in(own, core.vllm_config, core.scheduler.kv_cache_config)


def _optional_parts(config: Any) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    if (drafter := config.speculative_config) is not None:
        # To the scheduler, a model's own heads for drafting are EAGLE.
        method = "eagle" if drafter.method == "eagle3" or drafter.method.endswith("mtp") else drafter.method
        given = {name: value for name in _DRAFTER_SETTINGS if (value := getattr(drafter, name, None))}
        parts["speculative_config"] = {"method": method, **given}
    if (transfer := config.kv_transfer_config) is not None:
        parts["kv_transfer_config"] = {name: getattr(transfer, name) for name in ("kv_role", "kv_load_failure_policy")}
    if config.lora_config is not None:
        parts |= {"enable_lora": True, "max_loras": config.lora_config.max_loras}
    return parts


def _tuning(recorded: Any, plain: Any, read: frozenset[str]) -> Iterator[tuple[str, Any]]:
    for section in _SECTIONS:
        for field in dataclasses.fields(getattr(plain, section)):
            name = field.name
            settable = field.init and (name in ARGUMENTS or any(name in it for it in _RENAMED))
            if settable and name in read - _SETTLED_BY_THE_DEVICE and not LOADS_OR_REACHES_OUT.search(name):
                value, usual = (getattr(getattr(it, section), name, None) for it in (recorded, plain))
                if value != usual and isinstance(value, bool | int | float | str) and name != "num_gpu_blocks_override":
                    yield name, value


def carried(setup: Setup, build: Callable[[EngineSpec], Any]) -> tuple[Any, list[str]]:
    """On the other release. Returns what `build` does, and how that differs from the recorded engine."""
    arguments, afterwards = dict(setup.settings), []
    for recorded, value in setup.tuning.items():
        names = next((it for it in _RENAMED if recorded in it), {recorded})
        places = [(section, name) for section in _SECTIONS for name in names if name in (keys_of(section) or ())]
        if not places:
            raise _refused(f"it has no setting {recorded}, which was {value!r} in the recording")
        if places[0][1] in ARGUMENTS:
            arguments[places[0][1]] = value
        else:
            afterwards.append((*places[0], value))
    refusal: Exception | None = None
    for attempt, note in _alternatives(replace(setup, settings=arguments)):
        try:
            spec = configure(attempt, _PLACE)
            for section, name, value in afterwards:
                setattr(getattr(spec.config, section), name, value)
            return build(spec), [note] * bool(note)
        except (InputError, ValueError, NotImplementedError, AssertionError) as error:
            refusal = refusal or error
    raise _refused(" ".join(str(refusal).split("[type=")[0].split())[:400])


def _refused(why: str) -> CannotJudge:
    return CannotJudge(f"vLLM {vllm.__version__} can't run the recorded engine: {why.rstrip('.')}.")


def _alternatives(setup: Setup) -> Iterator[tuple[Setup, str]]:
    """The recorded runner if it is no experiment here, else the other. Then the same drafter by its old name."""
    if setup.runner != "V2" or source.chooses_v2_runner():
        yield setup, ""
    on_v1, drafter = replace(setup, runner="V1"), setup.settings.get("speculative_config", {})
    yield on_v1, ""
    if drafter.get("method") == "ngram" and setup.settings["async_scheduling"]:
        yield replace(on_v1, settings={**setup.settings, "speculative_config": {**drafter, "method": "ngram_gpu"}}), ""
        note = "this vLLM has no async scheduling with n-gram drafts, so it scheduled synchronously"
        yield replace(on_v1, settings={**setup.settings, "async_scheduling": False}), note
