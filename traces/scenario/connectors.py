"""The real KV connectors that a scenario may name, and what it may ask of them."""

import os
import re
from collections.abc import Iterator
from typing import Any

from vllm_trace.traces.scenario import schema as s

OFFLOADING, SIMPLE_OFFLOADING = "OffloadingConnector", "SimpleCPUOffloadConnector"
NIXL, NIXL_PUSH = "NixlConnector", "NixlPushConnector"
MULTI, LMCACHE, MOONCAKE_STORE = "MultiConnector", "LMCacheMPConnector", "MooncakeStoreConnector"
_BETWEEN_ENGINES = (NIXL, "NixlPullConnector", NIXL_PUSH)

TIERING, TIERS = "TieringOffloadingSpec", "secondary_tiers"
_FILES = {"type": "fs", "root_dir": os.devnull, "n_read_threads": 1, "n_write_threads": 1}
EXTRA_CONFIG, CHILDREN = "kv_connector_extra_config", "connectors"
CAPACITY, LEASE, BIDIRECTIONAL = "cpu_bytes_to_use", "kv_lease_duration", "bidirectional_kv_xfer"
TOKEN_BYTES = 128
"""What the stand-in model's keys and values take, with full attention alone."""
LMCACHE_CHUNK_BLOCKS = 2
HOST = "localhost"
MOST_SECONDS = 10_000
_USUAL_CAPACITY, _MOST_CAPACITY = 2**20, 2**26

_PREFILL_SUFFIX = "-00000001"
"""The prefiller knows a request by its id and this. vLLM's frontends add such a suffix, which push mode takes off."""
_SUFFIXED = re.compile(r"-[0-9a-f]{8}$", re.IGNORECASE)

_TIMES = (LEASE, "decoder_kv_blocks_ttl", "engine_ttl", "push_registration_timeout")
_OF_NIXL: dict[str, type] = {
    **dict.fromkeys([*_TIMES, "kv_recompute_threshold"], int),
    **dict.fromkeys([BIDIRECTIONAL, "mamba_checkpoint_backoff"], bool),
}
_SETTINGS: dict[str, dict[str, type]] = {
    OFFLOADING: {
        **dict.fromkeys([CAPACITY, "block_size", "blocks_per_chunk", "store_threshold"], int),
        "eviction_policy": str,
        "offload_prompt_only": bool,
        "spec_name": str,
        TIERS: list,
    },
    SIMPLE_OFFLOADING: {CAPACITY: int, "lazy_offload": bool},
    **dict.fromkeys(_BETWEEN_ENGINES, _OF_NIXL),
    MULTI: {CHILDREN: list, "load_policy": str},
    LMCACHE: {},
    MOONCAKE_STORE: {"save_decode_cache": bool, "lookup_async": bool},
}
"""The keys of each one's extra config. Others would load code, open files or need a device."""
NAMES = tuple(_SETTINGS)
_RUN_FOR_A_RECORDING = (OFFLOADING, SIMPLE_OFFLOADING, MULTI, *_BETWEEN_ENGINES)
_WORDS = ("lru", "arc", "range_aware", "kv_both", "kv_producer", "kv_consumer", "recompute", "fail")
_KEYS = ("kv_connector", "kv_role", "kv_load_failure_policy", EXTRA_CONFIG)
_KINDS = {int: "a whole number", str: "a word", bool: "true or false", list: "a list of tables"}


def _configs(scenario: s.Scenario) -> list[dict[str, Any]]:
    """The kv_transfer_config of a real connector, and those inside it."""
    if not scenario.connector:
        return []
    config = scenario.engine["kv_transfer_config"]
    return [config, *config.get(EXTRA_CONFIG, {}).get(CHILDREN, ())]


def names(scenario: s.Scenario) -> list[str]:
    return names_in(scenario.engine["kv_transfer_config"]) if scenario.connector else []


def has_two_engines(scenario: s.Scenario) -> bool:
    return any(it in _BETWEEN_ENGINES for it in names(scenario))


def setting(scenario: s.Scenario, key: str) -> Any:
    """From the first extra config that has it."""
    return next((it[EXTRA_CONFIG][key] for it in _configs(scenario) if key in it.get(EXTRA_CONFIG, ())), None)


def id_on(engine: str, request_id: str) -> str:
    return request_id + _PREFILL_SUFFIX * (engine == s.PREFILLER)


def clients_id(request_id: str) -> str:
    return request_id.removesuffix(_PREFILL_SUFFIX)


def with_defaults(config: dict[str, Any], engine: str | None) -> dict[str, Any]:
    """The kv_transfer_config for the prefiller, the decoder or an engine that is alone."""
    name, extra = config["kv_connector"], dict(config.get(EXTRA_CONFIG, {}))
    defaults = {"kv_role": "kv_both"}
    if CAPACITY in _SETTINGS[name]:
        extra.setdefault(CAPACITY, _USUAL_CAPACITY)
    if TIERS in extra:
        extra[TIERS] = [dict(_FILES)]
    if CHILDREN in extra:
        extra[CHILDREN] = [with_defaults(it, engine) for it in extra[CHILDREN]]
    if engine is not None:
        defaults["engine_id"] = engine
    if name in _BETWEEN_ENGINES:
        defaults["kv_buffer_device"] = "cpu"  # that is the replay's device, so there is no buffer in between
        if not extra.get(BIDIRECTIONAL):
            defaults["kv_role"] = "kv_producer" if engine == s.PREFILLER else "kv_consumer"
    return {**defaults, **config, EXTRA_CONFIG: extra}


def for_a_header(config: Any, *, is_a_child: bool = False) -> dict[str, Any] | None:
    """What a trace may hold of a kv_transfer_config. None if a replay can't run that connector.

    Only the listed keys are kept, with values of their kind. The others may hold credentials or name code.
    """
    if not isinstance(config, dict) or (name := config.get("kv_connector")) not in _RUN_FOR_A_RECORDING:
        return None
    if config.get("kv_connector_module_path") or not isinstance(given := config.get(EXTRA_CONFIG) or {}, dict):
        return None
    if TIERS in given or given.get("spec_name", "CPUOffloadingSpec") != "CPUOffloadingSpec":
        return None
    kinds = _SETTINGS[name]
    values = {key: int(it) if type(it) is float and it.is_integer() else it for key, it in given.items()}
    extra: dict[str, Any] = {
        key: it for key, it in values.items() if type(it) is kinds.get(key) and (type(it) is not str or it in _WORDS)
    }
    if name == MULTI:
        extra[CHILDREN] = [] if is_a_child else [for_a_header(it, is_a_child=True) for it in extra.get(CHILDREN, ())]
        if not extra[CHILDREN] or None in extra[CHILDREN]:
            return None
    words = {key: config[key] for key in ("kv_role", "kv_load_failure_policy") if config.get(key) in _WORDS}
    return {"kv_connector": name, "kv_role": "kv_both", **words, EXTRA_CONFIG: extra}


def from_a_header(header: dict[str, Any]) -> dict[str, Any] | None:
    """A trace is untrusted, so what it holds is filtered again."""
    return for_a_header((header.get("connector") or {}).get("config"))


def names_in(config: dict[str, Any]) -> list[str]:
    """Lower tiers count as a connector."""
    configs = config, *config.get(EXTRA_CONFIG, {}).get(CHILDREN, ())
    return [it["kv_connector"] for it in configs] + [TIERING for it in configs if TIERS in it.get(EXTRA_CONFIG, ())]


def only_offloads(config: dict[str, Any]) -> bool:
    """It needs nothing outside its own engine."""
    return {MULTI, OFFLOADING, SIMPLE_OFFLOADING}.issuperset(names_in(config))


def within_limits(config: dict[str, Any]) -> dict[str, Any]:
    """With no larger a CPU tier than a scenario may have."""
    extra = dict(config[EXTRA_CONFIG])
    extra |= {CAPACITY: min(extra[CAPACITY], _MOST_CAPACITY)} if CAPACITY in extra else {}
    extra |= {CHILDREN: list(map(within_limits, extra[CHILDREN]))} if CHILDREN in extra else {}
    return {**config, EXTRA_CONFIG: extra}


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


def problems(scenario: s.Scenario) -> Iterator[str]:
    """Why this scenario's connector can't be run as it asks. Take only the first."""
    name, actions = scenario.connector, scenario.actions()
    if name is None:
        for verb, record in (("land", s.Land), ("fail", s.Fail)):
            if any(isinstance(it, record) for it in actions):
                yield f"`{verb}` is for a real KV connector. Name one in kv_transfer_config, or use `kv_done`"
    else:
        yield from _of_config(scenario.engine["kv_transfer_config"])
        keys = [key for key in s.OPTIONS if key.startswith("kv_")]
        scripted = [key for key in keys for it in scenario.sends() if getattr(it, key) != s.OPTIONS[key]]
        for word in scripted + ["kv_done" for it in actions if isinstance(it, s.KvDone)]:
            yield f"`{word}` scripts the stand-in connector, but {name} decides for itself. Use `land` instead"
        if only_offloads(scenario.engine["kv_transfer_config"]) and any(isinstance(it, s.Fail) for it in actions):
            yield "`fail` is for a store, a disk or the network. A copy to or from the CPU's memory does not fail"
    yield from _of_two_engines(scenario) if has_two_engines(scenario) else _of_one_engine(scenario)


def _of_one_engine(scenario: s.Scenario) -> Iterator[str]:
    actions = scenario.actions()
    words = [f"[{s.PREFILLER}]"] * bool(scenario.prefiller) + ["`on`" for it in actions if getattr(it, "on", None)]
    words += [f"`{type(it).__name__.lower()}`" for it in actions if isinstance(it, s.BetweenEngines)]
    for word in words:
        yield f"{word} is for a prefiller and a decoder. Name {NIXL} or {NIXL_PUSH} in kv_transfer_config"


def _of_two_engines(scenario: s.Scenario) -> Iterator[str]:
    for key in ("kv_transfer_config", "block_size", "max_model_len", *["enable_prefix_caching"] * scenario.model.mamba):
        if key in scenario.prefiller:
            yield f"the two engines share their {key}. Move it from [{s.PREFILLER}] to [engine]"
    if any(isinstance(it, s.Load) for it in scenario.script):
        yield "`load` plays a workload on one engine. With a prefiller and a decoder, use `submit`"
    ids = [it.id for it in scenario.sends()]
    for send in scenario.sends():
        if send.do != "submit" or send.resumable or send.pooling:
            yield f"the router takes neither streaming input nor pooling, which {send.id!r} asks for"
        if ids.count(send.id) > 1:
            yield f"{send.id!r} is submitted twice, and the router knows a request by its id. Rename one"
        if _SUFFIXED.search(send.id):
            yield f"{send.id!r} ends as the ids do that the router gives the prefiller. Rename it"


def _of_config(config: Any, *, is_a_child: bool = False) -> Iterator[str]:
    name = config.get("kv_connector") if isinstance(config, dict) else None
    if name not in NAMES or (is_a_child and name == MULTI):
        allowed = ", ".join(it for it in NAMES if not (is_a_child and it == MULTI))
        yield f"kv_connector is {name!r}. A scenario can run {allowed}" + "; leave it out for a stand-in" * (
            not is_a_child
        )
    for key in config.keys() - _KEYS if is_a_child or name not in (OFFLOADING, SIMPLE_OFFLOADING) else ():
        yield f"a scenario can't give {name} the key {key!r}. It takes {', '.join(_KEYS[1:])}"
    if not isinstance(given := config.get(EXTRA_CONFIG, {}), dict):
        yield f"{EXTRA_CONFIG} must be a table"
    for key, value in given.items():
        yield from _of_setting(str(name), key, value)
    if (tiers := (given.get("spec_name"), given.get(TIERS))) not in ((None, None), (TIERING, [{"type": "fs"}])):
        yield f'the one lower tier that can be run is spec_name="{TIERING}", {TIERS}=[{{type="fs"}}], not {tiers}'
    if name == MULTI:
        for child in given.get(CHILDREN, ()):
            yield from _of_config(child, is_a_child=True)
        kinds = [
            NIXL if it["kv_connector"] in _BETWEEN_ENGINES else it["kv_connector"] for it in given.get(CHILDREN, ())
        ]
        if not kinds or len(set(kinds)) < len(kinds):
            yield f"{MULTI} needs `{CHILDREN}` in its {EXTRA_CONFIG}: a list of connectors, each of another kind"


def _of_setting(name: str, key: str, value: Any) -> Iterator[str]:
    lowest, highest = int(key != "kv_recompute_threshold"), MOST_SECONDS if key in _TIMES else _MOST_CAPACITY
    if (kind := _SETTINGS[name].get(key)) is None:
        yield f"a scenario can't give {name} the setting {key!r}. It takes {', '.join(_SETTINGS[name]) or 'none'}"
    elif type(value) is not kind or (isinstance(value, str) and not re.fullmatch(r"\w+", value)):
        yield f"{key} must be {_KINDS[kind]}, not {value!r}"
    elif type(value) is int and not lowest <= value <= highest:
        hint = ". A block takes only 2 KiB here" * (key == CAPACITY)
        yield f"{key} is {value:,}, and must be from {lowest} to {highest:,}{hint}"
