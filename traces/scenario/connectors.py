"""The real KV connectors that a scenario may name, and what it may ask of them."""

from collections.abc import Iterator
from typing import Any

from vllm_trace.traces.scenario import schema as s

OFFLOADING, SIMPLE_OFFLOADING = "OffloadingConnector", "SimpleCPUOffloadConnector"
EXTRA_CONFIG = "kv_connector_extra_config"
CAPACITY = "cpu_bytes_to_use"
TOKEN_BYTES = 128
"""What the stand-in model's keys and values take, with full attention alone."""
USUAL_CAPACITY, _MOST_CAPACITY = 2**20, 2**26

_SETTINGS: dict[str, dict[str, type]] = {
    OFFLOADING: {
        **dict.fromkeys([CAPACITY, "block_size", "blocks_per_chunk", "store_threshold"], int),
        "eviction_policy": str,
        "offload_prompt_only": bool,
    },
    SIMPLE_OFFLOADING: {CAPACITY: int, "lazy_offload": bool},
}
"""The keys of each one's extra config. Others would load code, open files or start threads."""
NAMES = tuple(_SETTINGS)
_KINDS = {int: "a whole number", str: "a word", bool: "true or false"}


def problems(scenario: s.Scenario) -> Iterator[str]:
    """Why this scenario's connector can't be run as it asks."""
    name, actions = scenario.connector, scenario.actions()
    if name is None:
        if any(isinstance(it, s.Land) for it in actions):
            yield "`land` is for a real KV connector. Name one in kv_transfer_config, or use `kv_done`"
    elif name not in NAMES:
        yield f"kv_connector is {name!r}. A scenario can run {' and '.join(_SETTINGS)}; leave it out for a stand-in"
    else:
        keys = [key for key in s.OPTIONS if key.startswith("kv_")]
        scripted = [key for key in keys for it in scenario.sends() if getattr(it, key) != s.OPTIONS[key]]
        for word in scripted + ["kv_done" for it in actions if isinstance(it, s.KvDone)]:
            yield f"`{word}` scripts the stand-in connector, but {name} decides for itself. Use `land` instead"
        yield from _of_settings(name, scenario.engine["kv_transfer_config"].get(EXTRA_CONFIG, {}))


def _of_settings(name: str, given: Any) -> Iterator[str]:
    if not isinstance(given, dict):
        yield f"{EXTRA_CONFIG} must be a table"
        return
    for key, value in given.items():
        if (kind := _SETTINGS[name].get(key)) is None:
            yield f"a scenario can't give {name} the setting {key!r}. It takes {', '.join(_SETTINGS[name])}"
        elif type(value) is not kind:
            yield f"{key} must be {_KINDS[kind]}, not {value!r}"
        elif isinstance(value, int) and not isinstance(value, bool) and not 0 < value <= _MOST_CAPACITY:
            yield f"{key} is {value:,}, and must be from 1 to {_MOST_CAPACITY:,}. A block takes only 2 KiB here"
