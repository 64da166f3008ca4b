"""The real KV connectors that a scenario may name, with their settings."""

import os
from collections.abc import Iterator
from typing import Any

from vllm_trace.traces.scenario import schema as s

OFFLOADING, SIMPLE_OFFLOADING = "OffloadingConnector", "SimpleCPUOffloadConnector"
NIXL, NIXL_PUSH = "NixlConnector", "NixlPushConnector"
MULTI, LMCACHE, MOONCAKE_STORE = "MultiConnector", "LMCacheMPConnector", "MooncakeStoreConnector"
OFFLOADERS = (OFFLOADING, SIMPLE_OFFLOADING)
BETWEEN_ENGINES = (NIXL, "NixlPullConnector", NIXL_PUSH)

TIERING, TIERS = "TieringOffloadingSpec", "secondary_tiers"
_FILES = {"type": "fs", "root_dir": os.devnull, "n_read_threads": 1, "n_write_threads": 1}
EXTRA_CONFIG, CHILDREN = "kv_connector_extra_config", "connectors"
CAPACITY, LEASE, BIDIRECTIONAL = "cpu_bytes_to_use", "kv_lease_duration", "bidirectional_kv_xfer"
DECODERS_LEASE, IDLE_LIMIT, BACKOFF = "decoder_kv_blocks_ttl", "engine_ttl", "mamba_checkpoint_backoff"
LAZY, THRESHOLD = "lazy_offload", "kv_recompute_threshold"
SELECTIVE = (LAZY, "store_threshold", "store_trigger")
"""With one of these settings, an offloading connector may not save a block as soon as it is computed."""
MOST_TO_LOAD, MOST_TO_SAVE = "max_load_tokens", "max_offload_tokens"
"""Keys of a request's kv_transfer_params, for OffloadingConnector."""
TOKEN_BYTES = 128
"""What the stand-in model's keys and values take, with full attention alone."""
LMCACHE_CHUNK_BLOCKS = 2
HOST = "localhost"
WORKERS, WORKER_COUNTS = "tensor_parallel_size", (1, 2, 4, 8)
MOST_SECONDS = 10_000
_USUAL_CAPACITY, MOST_CAPACITY = 2**20, 2**26

_PREFILL_SUFFIX = "-00000001"
"""The prefiller knows a request by its id and this. vLLM's frontends add such a suffix, which push mode takes off."""

TIMES = (LEASE, DECODERS_LEASE, IDLE_LIMIT, "push_registration_timeout")
_OF_NIXL: dict[str, type] = {
    **dict.fromkeys([*TIMES, THRESHOLD], int),
    **dict.fromkeys([BIDIRECTIONAL, BACKOFF], bool),
}
SETTINGS: dict[str, dict[str, type]] = {
    OFFLOADING: {
        **dict.fromkeys([CAPACITY, "block_size", "blocks_per_chunk", "store_threshold"], int),
        "sync_load_budget_bytes": int,
        **dict.fromkeys(["eviction_policy", "store_trigger"], str),
        "offload_prompt_only": bool,
        "spec_name": str,
        TIERS: list,
    },
    SIMPLE_OFFLOADING: {CAPACITY: int, LAZY: bool},
    **dict.fromkeys(BETWEEN_ENGINES, _OF_NIXL),
    MULTI: {CHILDREN: list, "load_policy": str},
    LMCACHE: {},
    MOONCAKE_STORE: {"save_decode_cache": bool, "lookup_async": bool},
}
"""The keys of each one's extra config. Others would load code, open files or need a device."""
NAMES = tuple(SETTINGS)


def extra_configs(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, the extra config of the connector in a kv_transfer_config, and of those inside a MultiConnector."""
    configs = config, *config.get(EXTRA_CONFIG, {}).get(CHILDREN, ())
    return {it.get("kv_connector", ""): it.get(EXTRA_CONFIG, {}) for it in configs}


def names(scenario: s.Scenario) -> list[str]:
    return names_in(scenario.engine["kv_transfer_config"]) if scenario.connector else []


def engine_names(scenario: s.Scenario) -> list[str]:
    """Empty if it has only one."""
    if has_two_engines(scenario):
        return list(s.ENGINES)
    return list(map(s.rank_name, range(scenario.ranks))) if scenario.ranks > 1 else []


def has_two_engines(scenario: s.Scenario) -> bool:
    return any(it in BETWEEN_ENGINES for it in names(scenario))


def workers(scenario: s.Scenario) -> dict[str, int]:
    """How many tensor-parallel workers each engine has. One that is alone counts as the decoder."""
    count = scenario.engine.get(WORKERS, 1)
    return {s.PREFILLER: scenario.prefiller.get(WORKERS, count), s.DECODER: count}


def setting(scenario: s.Scenario, key: str) -> Any:
    """From the first extra config that has it."""
    extras = extra_configs(scenario.engine["kv_transfer_config"]) if scenario.connector else {}
    return next((it[key] for it in extras.values() if key in it), None)


def id_on(engine: str, request_id: str) -> str:
    return request_id + _PREFILL_SUFFIX * (engine == s.PREFILLER)


def clients_id(request_id: str) -> str:
    return request_id.removesuffix(_PREFILL_SUFFIX)


def with_defaults(config: dict[str, Any], engine: str | None) -> dict[str, Any]:
    """The kv_transfer_config for the prefiller, the decoder or an engine that is alone."""
    name, extra = config["kv_connector"], dict(config.get(EXTRA_CONFIG, {}))
    defaults = {"kv_role": "kv_both"}
    if CAPACITY in SETTINGS[name]:
        extra.setdefault(CAPACITY, _USUAL_CAPACITY)
    if TIERS in extra:
        extra[TIERS] = [dict(_FILES)]
    if CHILDREN in extra:
        # They inherit the engine's id, and older releases raise if they are given it too.
        children = (with_defaults(it, engine) for it in extra[CHILDREN])
        extra[CHILDREN] = [{key: it for key, it in child.items() if key != "engine_id"} for child in children]
    if engine is not None:
        defaults["engine_id"] = engine
    if name in BETWEEN_ENGINES:
        defaults["kv_buffer_device"] = "cpu"  # that is the replay's device, so there is no buffer in between
        if not extra.get(BIDIRECTIONAL):
            defaults["kv_role"] = "kv_producer" if engine == s.PREFILLER else "kv_consumer"
    return {**defaults, **config, EXTRA_CONFIG: extra}


def names_in(config: dict[str, Any]) -> list[str]:
    """Lower tiers count as a connector."""
    extras = extra_configs(config)
    return [*extras, *(TIERING for it in extras.values() if TIERS in it)]


def only_offloads(config: dict[str, Any]) -> bool:
    """It needs nothing outside its own engine."""
    return {MULTI, *OFFLOADERS}.issuperset(names_in(config))


def plainer(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """For `trace shrink`: this kv_transfer_config with one of its extra keys, or all but one child, taken out."""
    extra, rest = config.get(EXTRA_CONFIG, {}), {key: it for key, it in config.items() if key != EXTRA_CONFIG}
    for number, child in enumerate(children := extra.get(CHILDREN, [])):
        yield rest | child
        for less in plainer(child):
            yield rest | {EXTRA_CONFIG: extra | {CHILDREN: [*children[:number], less, *children[number + 1 :]]}}
    for key in (it for it in extra if it not in (CHILDREN, "spec_name")):
        left = {k: it for k, it in extra.items() if k != key and (key, k) != (TIERS, "spec_name")}
        yield rest | ({EXTRA_CONFIG: left} if left else {})
