"""Healthy scenarios that take the scheduler and the KV cache manager to their edges, with each layout of the KV cache.

A search gives few engines a rare feature, and seldom the two requests that differ in just that. So `trace check` begins
with these when a change touches the engine core, and the search goes on from those that ran the change.
"""

import random
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from vllm_trace.engine.replayed_code import is_replayed
from vllm_trace.replayer.fuzz.generation import SHARES, CaseGenerator
from vllm_trace.replayer.fuzz.tours.engines import engine_with
from vllm_trace.replayer.fuzz.tours.script_text import DRAIN, ask, do, steps
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.reader import parse_scenario

_A, _B = "100-170", "300-370"
_PAUSE, _RESUME = do("call", method="pause_scheduler", args=["keep", False]), do("call", method="resume_scheduler")


def _alike_but(*keys: str) -> str:
    """The same tokens with each of these keys, one after the other. Then the first again, which is due a hit."""
    return DRAIN.join(ask(f"r{number}", "100-150", 2, it) for number, it in enumerate([*keys, keys[0]]))


def _images(*places: tuple[str, int, int]) -> str:
    return "images=[" + ", ".join(f'{{name="{name}{size}", at={at}, length={size}}}' for name, at, size in places) + "]"


def _up_to(*lengths: int) -> str:
    return DRAIN.join(ask(f"r{number}", f"100-{99 + it}") for number, it in enumerate(lengths))


_SCRIPTS = {
    "": (
        _up_to(71, 65, 64, 49, 48, 33, 32, 17, 16, 81),
        _up_to(16, 17, 33, 48, 49, 65),
        ask("a", _A, 3) + ask("b", _A, 3) + ask("c", "100-132 7", 3) + steps(1) + ask("d", "100-180", 3),
        ask("a", "100-129", 24, 'says="130-153"') + DRAIN + ask("b", "100-153 7") + ask("c", "100-147"),
        ask("a", _A, 9) + steps(2) + _PAUSE + ask("b", _B, 2) + steps(3) + _RESUME,
    ),
    "salts": (_alike_but('salt="x"', 'salt="y"', ""),),
    "lora": (
        _alike_but('lora="x"', 'lora="y"', "", 'salt="x"'),
        "".join(ask(it, _A, 3, f'lora="{it}"') for it in "xyz") + ask("a", _B, 3),
    ),
    "embeddings": (_alike_but('embeddings="x"', 'embeddings="y"', ""),),
    "images": (
        _alike_but(_images(("x", 2, 8)), _images(("y", 2, 8)), _images(("x", 3, 8)), ""),
        _alike_but(*(_images(("x", 2, 4), (it, 8, 4)) for it in "xy")),
        _alike_but(*(_images(("x", 8, 8), (it, 16, 20), (last, 40, 2)) for it, last in ("xx", "yx", "xy"))),
        _alike_but(*(_images(("x", 10, 12), (it, 24, 4)) for it in "xy")),
        ask("a", _A, 3, _images(("x", 30, 20), ("y", 55, 8))) + steps(1) + do("abort", id="a") + _alike_but(""),
    ),
    "connector": (
        DRAIN.join(ask(f"r{it}", f"{it}00-{it}70", 3, f"kv_load={16 * it}, kv_save=true") for it in (1, 2, 3, 4)),
        ask("a", "100-132") + DRAIN + ask("b", _A, 3, "kv_load=64") + ask("c", _B, 3, "kv_load=48, kv_load_sync=true"),
        ask("a", _A, 9) + steps(2) + _PAUSE + ask("b", _B, 2, "kv_load=32") + steps(3) + _RESUME,
        ask("a", _A, 3, "kv_load=48") + steps(2) + do("abort", id="a") + ask("b", _B, 3, "kv_save=true") + steps(3),
    ),
    "tight-pool": (
        ask("a", "100-130", 20) + ask("b", "300-331", 40) + DRAIN + ask("c", "100-130") + DRAIN + ask("d", _A, 8),
        ask("a", _A, 8) + ask("b", _B, 8) + ask("c", _A, 8),
    ),
    "unchunked": (ask("a", "100-139", 4) + ask("b", "300-339", 4) + ask("c", "500-578"),),
}
"""By the variant of the engine that they need."""
_LAYOUTS = ("", "async drafts chunked", "sliding-window", "async sliding-window small-blocks chunked", "mamba chunked")


def core_tour(files: Collection[str], rng: random.Random) -> Iterator[tuple[s.Scenario, CaseGenerator]]:
    """If one of these files of vLLM's is the engine core's: each scenario, with a generator that can vary it."""
    for layout in _LAYOUTS if any(map(is_replayed, files)) else ():
        for variant, scripts in _SCRIPTS.items():
            if variant == "unchunked" and layout:
                continue
            has = [*layout.split(), *variant.split()]
            engine = engine_with("an engine", has)
            generator = CaseGenerator(rng, {*has, "aborts", "shared-prefixes"}.intersection(SHARES), engine)
            for text in scripts:
                yield replace(engine, script=parse_scenario(f"script = [{text}]", Path()).script), generator
