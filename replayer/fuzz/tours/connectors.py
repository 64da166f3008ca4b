"""Healthy scenarios that put a real KV connector into its rarer situations, with each layout of the KV cache.

A fault in a connector mostly shows only when what it has saved is asked for again, under one layout and one timing. A
search meets such a combination by chance. So `trace check` begins with these when a change touches a connector, and the
search goes on from those that ran the change.
"""

import random
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_trace.replayer.features.real_connectors.one_engine import Offloading, SimpleOffloading
from vllm_trace.replayer.features.real_connectors.two_engines import NixlPull, NixlPush
from vllm_trace.replayer.fuzz.generation import SHARES, CaseGenerator
from vllm_trace.replayer.fuzz.tours.engines import chosen, engine_with
from vllm_trace.replayer.fuzz.tours.script_text import DRAIN, ask, do, steps
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.reader import parse_scenario

_FORGET = '{do="call", method="reset_prefix_cache"},'
_FORGET_ALL = '{do="call", method="reset_prefix_cache", args=[true, true]},'
_LAND = do("land")


def _one_by_one(*prompts: str, name: str = "r") -> str:
    """Each finds nothing in the GPU's cache."""
    return "".join(f"{DRAIN}{_FORGET}{ask(f'{name}{number}', it)}" for number, it in enumerate(prompts))


def _limited(name: str, key: str) -> str:
    """Its prompt leaves no partial block to save, which vLLM 0.36 can't square with a limit."""
    return ask(name, "100-165", 1, f"sampling.extra_args.kv_transfer_params.{key}=36")


_A, _B = "100-170", "300-370"
_SAVED = ask("a", _A) + DRAIN + _FORGET
_ANSWERED = ask("a", "100-129", 24, 'says="130-153"')

_OF_AN_OFFLOADER = {
    "": (
        _one_by_one(_A, "100-170 7", "100-163", "100-164", "100-137"),
        _one_by_one("100-122", "100-122 7 8", "100-154", "100-154", "100-122", "100-109", "100-109 7"),
        _one_by_one(_A, "100-135 300-330", "100-135 400-430", "100-151 500-510", "100-151 600-610"),
        _SAVED + ask("b", "100-117") + DRAIN + ask("c", "100-151 7-20") + _one_by_one("100-151 21-30", _A),
        _SAVED + ask("b", "100-154") + ask("c", _A) + steps(3) + ask("d", "100-190") + _one_by_one("100-190"),
        ask("a", _A) + steps(3) + _FORGET + ask("b", "100-170 7") + steps(3) + _one_by_one(_A),
        _SAVED + ask("b", _A) + steps(2) + do("abort", id="b") + ask("c", _B) + steps(3) + _one_by_one(_B, _A),
        ask("a", _A, 6) + steps(3) + _FORGET_ALL + ask("b", _B) + steps(3) + _one_by_one(_A, _B, _A),
        _one_by_one(_A, _B) + DRAIN + _FORGET + ask("b", _A) + ask("c", _B) + steps(2) + do("abort", id="c"),
        _SAVED + ask("b", _A) + steps(2) + do("abort", id="b") + _FORGET_ALL + steps(2) + _one_by_one(_A, _A),
        _ANSWERED + _one_by_one("100-153 7", "100-131"),
        _limited("a", connectors.MOST_TO_SAVE)
        + _one_by_one(_A)
        + DRAIN
        + _FORGET
        + _limited("b", connectors.MOST_TO_LOAD),
    ),
    "tight-pool": (
        ask("a", _A) + steps(2) + ask("b", _B) + steps(5) + _one_by_one(_A, _B),
        ask("a", _A, 6) + steps(3) + do("abort", id="a") + ask("b", _B) + steps(5) + _one_by_one(_A),
        ask("a", "100-130", 20) + ask("b", "300-331", 40) + steps(44) + _one_by_one("300-331 7", "100-130"),
        _SAVED + ask("b", _B) + steps(2) + ask("c", _A) + steps(3) + do("land", copies="loads") + _one_by_one(_B),
    ),
    "small-tier": (
        _one_by_one("100-132", "200-232", "100-132", "300-332", "100-132", "400-480", "400-480"),
        _one_by_one("100-148", "200-248", "100-148", "300-348", "100-148"),
        ask("a", _A) + ask("b", _B, 4) + ask("c", "500-570") + steps(4) + _one_by_one("500-570", _B, _A),
    ),
}
"""By the variant of the engine that they need."""

_SHORT, _NEXT = ask("a", "100-139", 3), DRAIN + ask("next", "200-233", 2)
_LAST = ask("last", "400-420", 1)
_OTHER = ask("other", "300-370", 1, 'on="prefiller"') + do("step", times=3, on="prefiller")
_LAPSE = do("wait", seconds=31) + do("step", times=2, on="prefiller") + _OTHER
_A_BUSY_MINUTE = (do("wait", seconds=4) + steps(2)) * 15

_OF_TWO_ENGINES = {
    "": (
        DRAIN.join(ask(f"r{n}", it, 2) for n, it in enumerate(["100-132", "100-132", "100-131", "100-170", "7"])),
        ask("p", _A, 2, 'on="prefiller"') + ask("d", "100-148", 2, 'on="decoder"') + DRAIN + ask("a", _A) + _NEXT,
        _SHORT + ask("b", "100-150") + ask("c", _B, 2, "sampling={prompt_logprobs=1}") + _NEXT,
        *(_SHORT + steps(times) + do("abort", id="a") + _NEXT for times in (1, 3)),
        _SHORT + do("step", times=2, on="prefiller") + do("abort", id="a", on="decoder") + _NEXT,
        _SHORT + steps(5) + do("fail") + steps(2) + DRAIN + ask("d", "7", 2, 'on="decoder"') + _NEXT,
        _SHORT + steps(5) + do("kill", engine="prefiller") + steps(3),
        _SHORT + steps(5) + _A_BUSY_MINUTE + _LAND + _NEXT,
        _SHORT + steps(5) + _LAND + steps(3) + _A_BUSY_MINUTE + _NEXT,
    ),
    "tight-pool": (
        _SHORT + do("step", times=2, on="prefiller") + _LAPSE + _NEXT,
        _SHORT + steps(5) + _LAPSE + _LAND + _NEXT,
        ask("d", _A, 8, 'on="decoder"') + steps(1) + ask("a", _B) + _A_BUSY_MINUTE + _NEXT,
    ),
    "idle-limit": (
        _SHORT + DRAIN + do("wait", seconds=16) + ask("b", _B) + steps(5) + _A_BUSY_MINUTE + _NEXT + DRAIN + _LAST,
    ),
}
_TURNS = ask("a", "100-119", 5, 'says="120-124"') + (steps(4) + _LAND) * 2 + steps(8)
_OF_A_PULL = {
    **_OF_TWO_ENGINES,
    "both-ways": (
        _TURNS + ask("b", "100-140", 2) + _NEXT,
        _TURNS + do("wait", seconds=100) + steps(2) + ask("b", "100-126", 2) + _NEXT,
        _SHORT + steps(2) + do("network", notifications="lost") + steps(3) + _LAND + steps(3) + _NEXT,
    ),
}

_LAYOUTS = ("", "async drafts chunked", "sliding-window", "async sliding-window small-blocks chunked", "mamba")
_FOR_OFFLOADERS = (*_LAYOUTS, "mamba tails", "async mamba tails drafts", "sliding-window retention", "workers")
_UNEVEN = ("workers fewer-to-prefill", "workers more-to-prefill sliding-window")
_TOURS = (
    (
        Offloading(),
        _OF_AN_OFFLOADER,
        (
            *_FOR_OFFLOADERS,
            "large-chunks answers",
            "sync-loads",
            "sliding-window sync-loads answers",
            "mamba answers",
            "selective",
        ),
    ),
    (SimpleOffloading(), _OF_AN_OFFLOADER, (*_FOR_OFFLOADERS, "lazy")),
    (NixlPull(), _OF_A_PULL, ("", "async drafts clock", "sliding-window chunked", "mamba backoff", *_UNEVEN)),
    (NixlPush(), _OF_TWO_ENGINES, ("", "async sliding-window drafts clock", "mamba", *_UNEVEN)),
)
"""Each connector runs each of its scripts on each of its engines."""

_EXTRA_CONFIGS: dict[str, dict[str, Any]] = {
    "small-tier": {connectors.CAPACITY: 128 * connectors.TOKEN_BYTES},
    "large-chunks": {"block_size": 32},
    "answers": {"offload_prompt_only": False},
    "sync-loads": {"sync_load_budget_bytes": 80 * connectors.TOKEN_BYTES},
    "selective": {"store_threshold": 2, "eviction_policy": "arc"},
    "lazy": {connectors.LAZY: True},
    "backoff": {connectors.BACKOFF: True},
    "idle-limit": {connectors.IDLE_LIMIT: 15},
    "both-ways": {connectors.BIDIRECTIONAL: True, connectors.DECODERS_LEASE: 90, connectors.THRESHOLD: 8},
}


def connector_tour(files: Collection[str], rng: random.Random) -> Iterator[tuple[s.Scenario, CaseGenerator]]:
    """For the connectors that run one of these files of vLLM's: each scenario, with a generator that can vary it."""
    for feature, scripts, layouts in _TOURS:
        for variant, layout in ((it, layout) for layout in layouts for it in scripts if feature.runs_one_of(files)):
            has = [*layout.split(), *variant.split()]
            engine = _engine(feature.connector, has)
            features = {*has, feature.name, "aborts", "shared-prefixes"}.intersection(SHARES)
            generator = CaseGenerator(rng, features, engine)
            for text in scripts[variant]:
                table = f'engine.kv_transfer_config.kv_connector = "{feature.connector}"'
                script = parse_scenario(f"script = [{text.removeprefix(DRAIN + _FORGET)}]\n{table}", Path()).script
                yield replace(engine, script=script), generator


def _engine(connector: str, has: Collection[str]) -> s.Scenario:
    config = {"kv_connector": connector, connectors.EXTRA_CONFIG: chosen(_EXTRA_CONFIGS, has)}
    return engine_with(connector, has, kv_transfer_config=config | {"kv_load_failure_policy": "recompute"})
