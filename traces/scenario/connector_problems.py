"""Say why a scenario asks something of its KV connector that can't be run, or that is not safe to run."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.connectors import (
    BETWEEN_ENGINES,
    CAPACITY,
    CHILDREN,
    EXTRA_CONFIG,
    LMCACHE,
    MOST_CAPACITY,
    MOST_SECONDS,
    MULTI,
    NAMES,
    NIXL,
    NIXL_PUSH,
    OFFLOADING,
    SETTINGS,
    SIMPLE_OFFLOADING,
    THRESHOLD,
    TIERING,
    TIERS,
    TIMES,
    WORKER_COUNTS,
    WORKERS,
    has_two_engines,
    names,
    only_offloads,
    workers,
)

_KEYS = ("kv_connector", "kv_role", "kv_load_failure_policy", EXTRA_CONFIG)
_KINDS = {int: "a whole number", str: "a word", bool: "true or false", list: "a list of tables"}
_SUFFIXED = re.compile(r"-[0-9a-f]{8}$", re.IGNORECASE)


def problems(scenario: s.Scenario) -> Iterator[str]:
    """Why this scenario's connector can't be run as it asks. Take only the first."""
    name, actions = scenario.connector, scenario.actions()
    if name is None:
        for verb, record in (("land", s.Land), ("fail", s.Fail)):
            if any(isinstance(it, record) for it in actions):
                yield f"`{verb}` is for a real KV connector. Name one in kv_transfer_config, or use `kv_done`"
    else:
        yield from _of_config(scenario.engine["kv_transfer_config"])
        yield from _of_workers(scenario)
        keys = [key for key in s.OPTIONS if key.startswith("kv_")]
        scripted = [key for key in keys for it in scenario.sends() if getattr(it, key) != s.OPTIONS[key]]
        for word in scripted + ["kv_done" for it in actions if isinstance(it, s.KvDone)]:
            yield f"`{word}` scripts the stand-in connector, but {name} decides for itself. Use `land` instead"
        if only_offloads(scenario.engine["kv_transfer_config"]) and any(isinstance(it, s.Fail) for it in actions):
            yield "`fail` is for a store, a disk or the network. A copy to or from the CPU's memory does not fail"
    yield from _of_two_engines(scenario) if has_two_engines(scenario) else _of_one_engine(scenario)


def _of_workers(scenario: s.Scenario) -> Iterator[str]:
    counts = list(workers(scenario).values())
    for count in (it for it in counts if it not in WORKER_COUNTS or type(it) is not int):
        yield f"with a real KV connector, {WORKERS} must be one of {', '.join(map(str, WORKER_COUNTS))}, not {count!r}"
    if scenario.model.mamba and len(set(counts)) > 1:
        yield f"with Mamba state, the two engines share their {WORKERS}. Move it from [{s.PREFILLER}] to [engine]"
    if LMCACHE in names(scenario) and max(counts) > 1:
        yield f"{LMCACHE} is run with one worker only. Drop {WORKERS}"


def _of_one_engine(scenario: s.Scenario) -> Iterator[str]:
    actions = scenario.actions()
    words = [f"[{s.PREFILLER}]"] * bool(scenario.prefiller) + ["`on`" for it in actions if getattr(it, "on", None)]
    only_theirs = s.BetweenEngines if scenario.ranks == 1 else s.Network | s.Kill
    words += [f"`{type(it).__name__.lower()}`" for it in actions if isinstance(it, only_theirs)]
    for word in words:
        yield f"{word} is for a prefiller and a decoder. Name {NIXL} or {NIXL_PUSH} in kv_transfer_config"


def _of_two_engines(scenario: s.Scenario) -> Iterator[str]:
    for key in ("kv_transfer_config", "block_size", "max_model_len", *["enable_prefix_caching"] * scenario.model.mamba):
        if key in scenario.prefiller:
            yield f"the two engines share their {key}. Move it from [{s.PREFILLER}] to [engine]"
    if any(isinstance(it, s.Load) for it in scenario.script):
        yield "`load` plays a workload on one engine. With a prefiller and a decoder, use `submit`"
    ids = Counter(it.id for it in scenario.sends())
    for send in scenario.sends():
        if send.do != "submit" or send.resumable or send.pooling:
            yield f"the router takes neither streaming input nor pooling, which {send.id!r} asks for"
        if not isinstance((send.sampling or {}).get("extra_args", {}), dict):
            yield f"the extra_args of {send.id!r} must be a table, since the router adds to it"
        if ids[send.id] > 1:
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
            NIXL if it["kv_connector"] in BETWEEN_ENGINES else it["kv_connector"] for it in given.get(CHILDREN, ())
        ]
        if not kinds or len(set(kinds)) < len(kinds):
            yield f"{MULTI} needs `{CHILDREN}` in its {EXTRA_CONFIG}: a list of connectors, each of another kind"


def _of_setting(name: str, key: str, value: Any) -> Iterator[str]:
    lowest, highest = int(key != THRESHOLD), MOST_SECONDS if key in TIMES else MOST_CAPACITY
    if (kind := SETTINGS[name].get(key)) is None:
        yield f"a scenario can't give {name} the setting {key!r}. It takes {', '.join(SETTINGS[name]) or 'none'}"
    elif type(value) is not kind or (isinstance(value, str) and not re.fullmatch(r"\w+", value)):
        yield f"{key} must be {_KINDS[kind]}, not {value!r}"
    elif type(value) is int and not lowest <= value <= highest:
        hint = ". A block takes only 2 KiB here" * (key == CAPACITY)
        yield f"{key} is {value:,}, and must be from {lowest} to {highest:,}{hint}"
