"""Short, healthy scenarios, one for each of the engine's features.

A failing run ends early, and a true fix changes what the engine does at the bug. So the input alone can't show that a
patch has kept a feature working, as opposed to switching it off. Before anything is called `fixed`, the baseline and
the candidate both run these, and the candidate must do all that the baseline does.
`trace engines verify` runs them too.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_trace.replayer.features import FEATURES
from vllm_trace.traces.scenario.reader import parse_scenario
from vllm_trace.traces.scenario.schema import EOS_TOKEN_ID, RANKS, Model, Scenario

_SWITCHES = ("async_scheduling", "enable_prefix_caching", "enable_chunked_prefill", "scheduling_policy")
"""The settings of the input's engine that every exercise takes over. Sizes stay small."""

_OF_FEATURES = [it.exercise for it in FEATURES if it.exercise]
_SCRIPTS = {
    "plain requests": f"""
        {{do="submit", id="a", prompt="100-139", max_tokens=6}}, {{do="submit", id="b", prompt="200-203"}},
        {{do="submit", id="eos", prompt="300-303", says=[7, {EOS_TOKEN_ID}, 8]}},
        {{do="submit", id="stop", prompt="400-403", says=[7, 9, 8], sampling={{stop_token_ids=[9]}}}},
        {{do="step", times=4}}, {{do="abort", id="b"}}, {{do="drain"}},
        {{do="submit", id="hit", prompt="100-131 5", max_tokens=2}},
    """,
    "preemption": """
        {do="submit", id="a", prompt="100-119", max_tokens=30}, {do="submit", id="b", prompt="200-219", max_tokens=30},
    """,
    "drafts": '{do="submit", id="a", prompt="100-107", max_tokens=12},',
    "streaming input": """
        {do="submit", id="a", prompt="100-107", max_tokens=3, resumable=true}, {do="drain"},
        {do="update", id="a", prompt="200-203", max_tokens=3}, {do="drain"}, {do="close", id="a"},
    """,
    **{it.title: it.script for it in _OF_FEATURES},
}
_CONNECTORS = {it.title: it.connector for it in _OF_FEATURES if it.connector}
_RANKS = {it.title: it.ranks for it in _OF_FEATURES if it.ranks > 1}
_WITH_THE_FRONTEND = {it.title for it in _OF_FEATURES if it.frontend}
ALL = tuple(it for it in _SCRIPTS if it not in _CONNECTORS)
"""Those that every release can run."""
WITH_CONNECTORS = tuple(_SCRIPTS)
_DRAFTER = {"method": "eagle", "num_speculative_tokens": 2}


def exercises(settings: Mapping[str, Any], runner: str | None, names: Collection[str] = ALL) -> Iterator[Scenario]:
    """For an engine with these arguments and this model runner. Each scenario's `name` says what it exercises."""
    shared = {name: settings[name] for name in _SWITCHES if name in settings}
    if shared.get("enable_chunked_prefill", True):
        shared["max_num_batched_tokens"] = 32
    special: dict[str, dict[str, Any]] = {
        "preemption": {"num_gpu_blocks_override": 6, "max_model_len": 64},
        "drafts": {"speculative_config": settings.get("speculative_config") or _DRAFTER},
    }
    for name in names:
        connector = f'engine.kv_transfer_config.kv_connector = "{_CONNECTORS[name]}"' if name in _CONNECTORS else ""
        ranks = f"engine.{RANKS} = {_RANKS[name]}" if name in _RANKS else ""
        scenario = parse_scenario(f"script = [{_SCRIPTS[name]}]\n{connector}{ranks}", Path(name))
        engine = shared | special.get(name, {}) | scenario.engine
        yield replace(
            scenario, name=name, engine=engine, model=Model(runner=runner), frontend=name in _WITH_THE_FRONTEND
        )


def relevant(settings: Mapping[str, Any], inputs: Collection[str]) -> list[str]:
    """The exercises of the features that a run used. `inputs` is its `Behaviour.inputs`."""
    used = {
        "drafts": bool(settings.get("speculative_config")),
        "streaming input": "resumable" in inputs,
        **{it.title: any(name.startswith(it.used_by) for name in inputs) for it in _OF_FEATURES},
    }
    return [name for name in _SCRIPTS if used.get(name, True)]
