"""Building blocks for functions that take one thing out of a scenario, such as its aborts or its priorities.

A remover returns an equal scenario if there is nothing to take out.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm_trace.traces.scenario import edits, recorded_connector
from vllm_trace.traces.scenario.schema import OPTIONS, KvDone, Land, Scenario, Send

Remover = Callable[[Scenario], Scenario]


def no_settings(*names: str) -> Remover:
    """Remove these keys of [engine]."""
    return lambda it: edits.with_settings(it, **dict.fromkeys(names)) if set(names) & set(it.engine) else it


def no_options(*names: str) -> Remover:
    """Remove these keys of every `submit`."""
    defaults: dict[str, Any] = {name: OPTIONS[name] for name in names}
    return sends_changed(lambda send: any(getattr(send, name) != it for name, it in defaults.items()), **defaults)


def sends_changed(needs_it: Callable[[Send], object], **keys: Any) -> Remover:
    return lambda it: edits.with_sends(it, lambda send: replace(send, **keys) if needs_it(send) else send)


def no_actions(is_one: Callable[[Any], bool]) -> Remover:
    return lambda it: edits.with_actions(it, lambda line: None if is_one(line) else line)


def no_sampling(is_one: Callable[[str], bool]) -> Remover:
    """Remove sampling parameters by their names."""

    def change(send: Send) -> Send:
        kept = {key: it for key, it in (send.sampling or {}).items() if not is_one(key)}
        return replace(send, sampling=kept or None) if send.sampling else send

    return lambda it: edits.with_sends(it, change)


def with_a_real_connector(scenario: Scenario, config: dict[str, Any]) -> Scenario:
    """In place of the stand-in. Copies land where the stand-in's transfers were reported."""
    unscripted = no_options(*(name for name in OPTIONS if name.startswith("kv_")))(scenario)
    landing = edits.with_actions(unscripted, lambda it: Land() if isinstance(it, KvDone) else it)
    return edits.with_settings(landing, kv_transfer_config=recorded_connector.within_limits(config))


def all_of(*removers: Remover) -> Remover:
    return lambda it: functools.reduce(lambda scenario, remove: remove(scenario), removers, it)
