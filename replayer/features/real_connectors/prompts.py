"""Generate requests whose KV a connector may already hold."""

import random
from collections.abc import Sequence
from dataclasses import replace

from vllm_trace.traces.scenario import schema as s

_OTHER_TEXT = range(600, 700)


def request(rng: random.Random, prompt: Sequence[int], like: s.Send | None = None) -> s.Send:
    """For one token. Its KV depends on the same things, besides tokens, as that of `like`."""
    inputs = {key: getattr(like, key) for key in ("salt", "lora", "images", "embeddings", "pooling") if like}
    return s.Send("", "submit", f"r{rng.getrandbits(32)}", tuple(prompt), 1, **inputs)


def unrelated(rng: random.Random, length: int) -> s.Send:
    return request(rng, _OTHER_TEXT[:length])


def asked_again(rng: random.Random, submits: Sequence[s.Send]) -> list[s.Send]:
    """Some of the prompts: as they were, a token longer, or with their answers."""
    again = []
    for send in rng.sample(submits, min(len(submits), 3)):
        following = send.prompt[-1] + 1
        answer = len(send.says) * (send.says[:1] == (following,))
        again.append(request(rng, [*send.prompt, *range(following, following + rng.choice([0, 0, 1, answer]))], send))
    return again


def about_one_document(rng: random.Random, send: s.Send) -> list[s.Send]:
    """Two prompts that begin as this one does, and then each go their own way."""
    shared = rng.randrange(len(send.prompt))
    rest = len(send.prompt) - shared
    return [request(rng, [*send.prompt[:shared], *rng.choices(_OTHER_TEXT, k=rest)], send) for _ in range(2)]


def conversation(rng: random.Random, longest: int) -> tuple[s.Send, s.Send]:
    """A turn, and the next one, which repeats its prompt and its answer. Neither is longer than `longest`."""
    answer, question = rng.randint(1, 6), rng.choice([1, 2, 9])
    prompt = rng.randint(1, max(min(longest, 60) - answer - question - 1, 1))
    text = range(rng.choice([100, 500]), 1000)
    first = replace(request(rng, text[:prompt]), max_tokens=answer, says=tuple(text[prompt : prompt + answer]))
    return first, request(rng, text[: prompt + answer + question])
