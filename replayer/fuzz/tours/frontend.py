"""Healthy scenarios that put the frontend, or data-parallel ranks, into their rarer situations.

A fault there mostly shows under one combination, such as a prefix hit with two choices, or a stop string at the very
token at which `min_tokens` is reached. `trace check` begins with these when a change touches that code.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_trace.engine.provision.changes import Change
from vllm_trace.replayer.features.frontend.feature import Frontend
from vllm_trace.replayer.features.ranks import DataParallel
from vllm_trace.replayer.fuzz.generation import VOCABULARY, CaseGenerator
from vllm_trace.replayer.fuzz.tours.script_text import DRAIN, ask, do, steps
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.reader import parse_scenario

_EOS = s.EOS_TOKEN_ID


def _saying(name: str, text: str, sampling: str, tokens: int = 12) -> str:
    return ask(name, "300-307", tokens, f'says={{text="{text}"}}, sampling={{{sampling}}}')


def _in_each_kind(text: str, sampling: str) -> str:
    return "".join(_saying(kind, text, f'{sampling}, output_kind="{kind}"') for kind in s.OUTPUT_KINDS)


def _session(*between: str) -> str:
    first, update = ask("s", "300-307", 2, "resumable=true"), do("update", id="s", prompt="400-403", max_tokens=2)
    return first + update.join(between) + do("close", id="s")


_SLOW_READER, _LATE = do("hold", queues=["reads"]), do("hold", queues=["outputs"])
_REFUSING = do("call", method="pause_scheduler", args=["abort", False]) + steps(1)
_PAUSE, _RESUME = do("call", method="pause_scheduler", args=["keep", False]), do("call", method="resume_scheduler")
_IMAGE = 'images=[{name="cat", at=2, length=8}]'
_CLIENTS = (
    _in_each_kind("né€, two. three", 'stop=["three", "o. ", "wo. t"], logprobs=2'),
    _SLOW_READER + _in_each_kind("ab€c", 'stop=["c"], logprobs=1, prompt_logprobs=1, n=2') + steps(9),
    _in_each_kind("abcabc", 'stop=["abc", "bc", "c"], include_stop_str_in_output=true'),
    "".join(_saying(f"m{n}", "abababab", f'stop=["ab"], min_tokens={n}') for n in (1, 2, 3, 4)),
    "".join(
        ask(f"e{n}", "300-307", 6, f'says="900 901 {_EOS} 902", sampling={{{it}}}')
        for n, it in enumerate(
            (
                "include_stop_str_in_output=true, skip_special_tokens=false",
                "include_stop_str_in_output=true, stop_token_ids=[901]",
                "stop_token_ids=[901], logprobs=0",
                "ignore_eos=true, skip_special_tokens=false",
                "ignore_eos=true, detokenize=false, logprobs=1",
            )
        )
    ),
    ask("a", "300-339", 2) + DRAIN + ask("hit", "300-355", 3, "sampling={n=2}") + DRAIN + ask("all", "300-331", 1),
    ask("a", "300-339", 3, "sampling={prompt_logprobs=2}") + ask("b", "400-419", 3, "sampling={prompt_logprobs=0}"),
    _LATE + _saying("a", "ab.cdefgh", 'stop=["."], n=3') + steps(8) + ask("b", "400-403") + steps(2),
    _saying("a", "abcdef", "n=2") + steps(3) + do("abort", id="a") + _saying("a", "xyz", "logprobs=1", 3),
    ask("a", "300-307", 9) + steps(2) + do("abort", id="a", by_the_server=True) + ask("b", "400-403", 2),
    _session(steps(4), steps(1), DRAIN),
    _SLOW_READER + _session("", "", steps(9)),
    _REFUSING + _saying("a", "ab", "n=2") + ask("s", "400-403", 2, "resumable=true") + steps(2) + _RESUME,
    ask("i", "300-319", 1, _IMAGE) + DRAIN + ask("j", "400-419", 1, _IMAGE) + DRAIN + ask("k", "300-319", 1, _IMAGE),
    ask("a", "300-307", 4, 'lora="x"') + ask("b", "400-407", 2, 'lora="y"') + ask("c", "500-507", 3, 'lora="x"'),
)
_CROWDED = (
    ask("a", "300-319", 30) + ask("b", "400-419", 30, "sampling={logprobs=1}") + ask("c", "500-503", 2),
    ask("a", "300-335", 2, "kv_load=16") + DRAIN + ask("b", "300-351", 2, "kv_load=48, kv_load_sync=true"),
)

_SECOND = do("wait", seconds=1)
_LONG = "".join(ask(f"l{n}", "100-119", 12, "rank=1") for n in range(2))
_NEXT = DRAIN + ask("next", "300-303", 2, "rank=1") + DRAIN + ask("last", "400-403", 2, "rank=0")
_RANKS = (
    "".join(ask(f"r{n}", "100-119", 2 + n) for n in range(5)) + (steps(2) + _SECOND) * 3 + _NEXT,
    _LONG + steps(2) + _SECOND + ask("a", "200-203", 9) + steps(2) + _SECOND + ask("b", "300-303") + _NEXT,
    _LONG + steps(2) + do("abort", id="l0") + _PAUSE + DRAIN + ask("a", "200-203") + do("collective") + _RESUME + _NEXT,
    *(
        ask("a", "100-103") + do("hold", queues=[it]) + steps(40) + ask("b", "200-203", 1, "rank=1") + steps(40) + _NEXT
        for it in (s.REPORTS, s.WAKEUPS, s.STATS, s.OUTPUTS)
    ),
    do("call", method="sleep", args=[1, "keep"]) + DRAIN + ask("a", "100-103") + DRAIN + do("call", method="wake_up"),
    ask("a", "100-103", 1, "rank=0") + _session(DRAIN, steps(1), DRAIN) + _NEXT,
)
_OFFLINE = ask("a", "100-119", 3) + steps(1) + _PAUSE + ask("b", "200-203") + DRAIN + _RESUME

_ASYNC = {"async_scheduling": True}
_DRAFTS = {**_ASYNC, "speculative_config": {"method": "eagle", "num_speculative_tokens": 3}}


def frontend_tour(change: Change, rng: random.Random) -> Iterator[tuple[s.Scenario, CaseGenerator]]:
    """Each scenario, with a generator that can vary it."""
    if Frontend().runs_a_part_of(change):
        for settings in ({}, _DRAFTS, {**_ASYNC, "stream_interval": 2}):
            yield from _stops(_CLIENTS, "frontend = true", settings, Frontend.name, rng)
        tight = {"num_gpu_blocks_override": 6, "max_model_len": 64, "max_num_seqs": 2}
        yield from _stops(_CROWDED, "frontend = true", tight, Frontend.name, rng)
    if DataParallel().runs_a_part_of(change):
        for settings in ({s.RANKS: 2}, {s.RANKS: 3, **_ASYNC, "max_num_seqs": 2}):
            yield from _stops(_RANKS, f"engine.{s.RANKS} = 2", settings, DataParallel.name, rng)
        yield from _stops([_OFFLINE], f"offline = true\nengine.{s.RANKS} = 2", {s.RANKS: 2}, DataParallel.name, rng)


def _stops(
    scripts: Sequence[str], top: str, settings: dict[str, Any], feature: str, rng: random.Random
) -> Iterator[tuple[s.Scenario, CaseGenerator]]:
    for text in scripts:
        parsed = parse_scenario(f"script = [{text}]\n{top}", Path(f"a tour of the {feature}"))
        scenario = replace(parsed, engine=settings, model=s.Model(VOCABULARY))
        yield scenario, CaseGenerator(rng, {feature, "aborts", "shared-prefixes"}, replace(scenario, script=()))
