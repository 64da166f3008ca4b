"""Healthy scenarios that take the model runner through its optional parts, in the combinations that share code.

A search reaches such a combination only by chance. So `trace check` begins with these when a change touches the runner,
and the search goes on from those that ran the change.
"""

import random
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.fuzz.generation import SHARES, VOCABULARY, CaseGenerator
from vllm_trace.traces import calls
from vllm_trace.traces.scenario import schema as s

_STOPS = (
    "async images mrope lora padding warm-up logprobs",
    "async late-outputs drafts structured sampling logprobs connector",
    "drafts structured images padding lora",
    "async late-outputs embeddings padding warm-up tight-pool",
    "async embeddings images mrope drafts connector",
    "async pipeline drafts structured padding warm-up connector",
    "async late-outputs pipeline images mrope embeddings lora tight-pool",
    "async pipeline three-stages mamba drafts",
    "pipeline padding sampling sliding-window",
    "async mamba padding warm-up drafts",
    "async mamba gdn padding drafts no-cache",
    "mamba drafts right-drafts",
    "mamba gdn padding images connector",
    "async mamba state-checkpoints tight-pool logprobs",
    "async sliding-window drafts tight-pool padding",
    "async pooling connector",
    "async pipeline pooling connector",
    "async long-prompt images mrope sliding-window",
    "padding warm-up lora tight-length connector",
)
"""The features of each. Those that `trace fuzz` doesn't name are variants of one that it does."""
_BUDGET = 30
"""Tokens in a step."""
_LONG = 17_000
"""Tokens. The runner's kernels take a request's tokens, and its blocks, in pieces of 1,024."""


def tour(runner: str | None, rng: random.Random) -> Iterator[tuple[s.Scenario, CaseGenerator]]:
    """Each scenario, with a generator that can vary it."""
    for stop in _STOPS:
        has = stop.split()
        engine = s.Scenario(f"a runner with {stop}", (), engine=_settings(has), model=_model(has, runner))
        features = {*has, "aborts", "shared-prefixes"}.intersection(SHARES)
        yield replace(engine, script=_script(has)), CaseGenerator(rng, features, engine)


def is_large(scenario: s.Scenario) -> bool:
    """Its variations would take too much of a search's time."""
    return bool(scenario.setting("max_model_len") > _LONG)


def _settings(has: Collection[str]) -> dict[str, Any]:
    has_two_groups = "mamba" in has or "sliding-window" in has
    sizes = [6, 12] if "drafts" in has else [1, 4]
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
    by_feature: dict[str, dict[str, Any]] = {
        "drafts": {"speculative_config": {"method": "eagle", "num_speculative_tokens": 2}},
        "padding": {"enforce_eager": False, "compilation_config": graphs},
        "lora": {"enable_lora": True, "max_loras": 2},
        "embeddings": {"enable_prompt_embeds": True},
        "pipeline": {"pipeline_parallel_size": 2},
        "three-stages": {"pipeline_parallel_size": 3},
        "no-cache": {"enable_prefix_caching": False},
        "tight-pool": {"max_model_len": 64, "num_gpu_blocks_override": 12 if has_two_groups else 7},
        "tight-length": {"max_model_len": 48, "max_num_batched_tokens": 256},
        "long-prompt": {"max_model_len": _LONG + 8, "max_num_batched_tokens": _LONG + 64},
    }
    settings: dict[str, Any] = {
        "async_scheduling": "async" in has,
        "max_num_batched_tokens": _BUDGET,
        "max_num_seqs": 4,
    }
    settings["num_gpu_blocks_override"] = _LONG // 4 if "long-prompt" in has else 128
    return settings | {name: it for feature in has for name, it in by_feature.get(feature, {}).items()}


def _model(has: Collection[str], runner: str | None) -> s.Model:
    return s.Model(
        VOCABULARY,
        sliding_window=24 if "sliding-window" in has else None,
        mamba="mamba" in has,
        mamba_type=s.GDN if "gdn" in has else None,
        mamba_checkpoint_alignment=1 if "state-checkpoints" in has else None,
        mrope="mrope" in has,
        drafter_sees_images="images" in has and "drafts" in has,
        late_outputs="late-outputs" in has,
        reuses_memory=True,
        warms_up="warm-up" in has,
        wrong_draft_every=5 if "drafts" in has and "right-drafts" not in has else None,
        runner=runner,
    )


def _script(has: Collection[str]) -> tuple[s.Line, ...]:
    """Prompts are chunked and hit the cache, rows come and go beside others, and the runner's slots are reused."""

    def submit(name: str, first: int, length: int, max_tokens: int, **by_feature: dict[str, Any]) -> s.Send:
        own = [it for feature, it in by_feature.items() if feature in has]
        keys = {key: value for it in own for key, value in it.items()}
        keys["sampling"] = {key: value for it in own for key, value in it.get("sampling", {}).items()} or None
        prompt = tuple(first + it % 100 for it in range(length))
        return s.Send("", "submit", name, prompt, max_tokens, pooling="pooling" in has, **keys)

    pictures = {"images": (s.Image("x8", 2, 8), s.Image("y16", 15, 16))}
    grammar = {"sampling": {"structured_outputs": {"regex": "[a-f]+"}}}
    penalties = {"sampling": {"temperature": 0.5, "seed": 1, "frequency_penalty": 0.25, "repetition_penalty": 1.25}}
    logprobs = {"sampling": {"logprobs": 1, "prompt_logprobs": 1}}
    embedded, adapter = {"embeddings": "x"}, {"lora": "x"}
    chat = submit("b", 100, 40, 12, images=pictures, lora=adapter, sampling=penalties, connector={"kv_save": True})
    idle = [s.Utility(calls.DUMMY_BATCH)] * ("padding" in has)
    return (
        *[submit("long", 700, _LONG, 2)] * ("long-prompt" in has),
        submit("a", 200, 5, 30, structured=grammar, embeddings=embedded),
        chat if chat.pooling else replace(chat, says=tuple(range(140, 152))),
        s.Step(4),
        submit("c", 300, 35, 1, embeddings=embedded, lora={"lora": "y"}),
        submit("d", 400, 14, 12, images={"images": (s.Image("z8", 5, 8),)}, logprobs=logprobs, structured=grammar),
        s.Step(6),
        *idle,
        submit("e", 100, 33, 6, images=pictures, lora=adapter),
        submit("f", 500, 20, 9, embeddings=embedded, sampling=penalties),
        s.Step(2),
        s.Cancel("a"),
        submit("g", 600, 20, 3, connector={"kv_load": 16}),
        s.Drain(),
        *idle,
        *[submit("next-turn", 100, 54, 2, images=pictures, lora=adapter)] * ("tight-length" not in has),
        submit("h", 800, 20, 3, connector={"kv_load": 16, "kv_load_sync": True}, lora=adapter),
        submit("i", 300, 44, 2, embeddings=embedded),
        s.Step(2),
        s.Cancel("i"),
        submit("j", 900, 3, 4),
        s.Drain(),
        *[s.Utility("reset_encoder_cache")] * ("images" in has),
        submit("l", 50, 36, 2, images={"images": (s.Image("w2", _BUDGET, 2),)}),
        s.Drain(),
        submit("k", 100, 35, 1),
    )
