"""Sampling parameters and logprobs: the state that a worker keeps for each request's sampler."""

import random
from collections.abc import Callable
from typing import Any

from vllm_trace.replayer.features.base import Feature
from vllm_trace.replayer.features.sampling.checks import SamplingState
from vllm_trace.replayer.features.sampling.logprob_checks import HandedOnLogprobs, WorkerLogprobs
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import no_sampling, no_settings

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_TOKEN_RULES = ("logit_bias", "allowed_token_ids", "bad_words")
_LOGPROBS = ("logprobs", "logprob_token_ids")
_PROMPT_LOGPROBS = ("prompt_logprobs", "prompt_logprob_start")
_FIRST_SAID = 900
_COUNTS = (0, 0, 1, 1, 2, 2, 5, 5, -1)
"""Of logprobs. -1 asks for the whole vocabulary."""


class Sampling(Feature):
    name, share = "sampling", 0.35
    observers = (SamplingState,)
    ingredients = {
        "penalties": no_sampling(_PENALTIES.__contains__),
        "biased or banned tokens": no_sampling(_TOKEN_RULES.__contains__),
    }

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        """Requests with and without each parameter share batches, and follow each other in the worker's slots."""
        if send.pooling or rng.random() < 0.2:
            return {}
        has_grammar = "structured_outputs" in (send.sampling or {})
        # Few tokens, so that they repeat, and so that a bad word's beginning comes up.
        few = range(_FIRST_SAID, _FIRST_SAID + 3)
        says = send.says or (() if has_grammar else tuple(rng.choice(few) for _ in range(send.max_tokens)))
        room = engine.setting("max_model_len") - len(send.prompt)
        values: dict[str, Callable[[], Any]] = {
            "temperature": lambda: rng.choice([0.0, 0.0, 0.5, 0.8, 2.0]),
            "top_k": lambda: rng.choice([1, 3, 50, 10**6]),
            "top_p": lambda: rng.choice([0.5, 0.9]),
            "seed": lambda: rng.randrange(100),
            "repetition_penalty": lambda: rng.choice([0.8, 1.25, 2.0]),
            "frequency_penalty": lambda: rng.choice([-0.5, 0.25, 1.0]),
            "presence_penalty": lambda: rng.choice([-0.5, 0.375, 1.0]),
        }
        if not has_grammar:
            values["min_tokens"] = lambda: rng.randint(1, max(min(send.max_tokens, room), 1))
            values["allowed_token_ids"] = lambda: sorted({s.EOS_TOKEN_ID, rng.randrange(3, 800), *few, *says})
            values["bad_words"] = lambda: [_word(rng, few) for _ in range(rng.randint(1, 3))]
        if "speculative_config" not in engine.engine:  # vLLM's frontend refuses these with drafts
            values["min_p"] = lambda: rng.choice([0.02, 0.2, 0.5])
            values["logit_bias"] = lambda: {str(rng.randrange(3, 999)): rng.choice([-2.0, 1.5]) for _ in range(2)}
        # One parameter alone must be enough to make the sampler leave its fast path.
        sampling = {name: values[name]() for name in rng.sample(list(values), rng.choice([1, 1, 1, 2, 4, 7]))}
        return {"sampling": sampling | (send.sampling or {}), "says": says}


def _word(rng: random.Random, few: range) -> str:
    """Its last token is one that the model doesn't say."""
    return " ".join(f"w{it}" for it in (*rng.choices(few, k=rng.randrange(4)), rng.randrange(800, 810)))


class Logprobs(Feature):
    name, share = "logprobs", 0.2
    observers = (WorkerLogprobs, HandedOnLogprobs)
    ingredients = {
        "logprobs": no_sampling(_LOGPROBS.__contains__),
        "prompt logprobs": no_sampling(_PROMPT_LOGPROBS.__contains__),
        "a logprobs mode": no_settings("logprobs_mode"),
    }

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {"logprobs_mode": "processed_logprobs"} if rng.random() < 0.25 else {}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        chances = {"logprobs": 0.6, "prompt_logprobs": 0.35}
        sampling = {name: rng.choice(_COUNTS) for name, chance in chances.items() if rng.random() < chance}
        return {"sampling": sampling | (send.sampling or {})} if sampling and not send.pooling else {}


class ChosenLogprobs(Feature):
    """These have a feature of their own because older releases lack them, and can't run a case that has one."""

    name, share = "chosen-logprobs", 0.04

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        tokens, count = rng.sample(range(3, 999), rng.randint(1, 3)), rng.choice([0, 2])
        from_a_position = {"prompt_logprobs": count, "prompt_logprob_start": rng.randrange(len(send.prompt))}
        from_a_position |= {"skip_reading_prefix_cache": False} if rng.random() < 0.6 else {}
        choices: list[ev.Fields] = [{"logprob_token_ids": tokens}, {"logprobs": count}, from_a_position]
        others = {name: it for name, it in (send.sampling or {}).items() if name not in _LOGPROBS}
        return {} if send.pooling else {"sampling": others | rng.choice(choices)}
