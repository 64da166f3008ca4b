"""The settings of a server's KV connector that a trace keeps, so that a replay can run that connector."""

from typing import Any

from vllm_trace.traces.scenario.connectors import (
    BETWEEN_ENGINES,
    CAPACITY,
    CHILDREN,
    EXTRA_CONFIG,
    MOST_CAPACITY,
    MULTI,
    OFFLOADING,
    SETTINGS,
    SIMPLE_OFFLOADING,
    TIERS,
)

_RUN_FOR_A_RECORDING = (OFFLOADING, SIMPLE_OFFLOADING, MULTI, *BETWEEN_ENGINES)
_WORDS = (
    *("lru", "arc", "range_aware", "on_compute", "on_preemption"),
    *("kv_both", "kv_producer", "kv_consumer", "recompute", "fail"),
)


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
    kinds = SETTINGS[name]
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


def within_limits(config: dict[str, Any]) -> dict[str, Any]:
    """With no larger a CPU tier than a scenario may have."""
    extra = dict(config[EXTRA_CONFIG])
    extra |= {CAPACITY: min(extra[CAPACITY], MOST_CAPACITY)} if CAPACITY in extra else {}
    extra |= {CHILDREN: list(map(within_limits, extra[CHILDREN]))} if CHILDREN in extra else {}
    return {**config, EXTRA_CONFIG: extra}
