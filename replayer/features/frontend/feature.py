"""Generate and reduce what clients do: stop strings, several choices, aborts by the server, and late queues."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_trace.engine.replayed_code import FRONTEND
from vllm_trace.replayer.features.base import Exercise, Feature
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import edits
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import all_of, no_actions, no_sampling
from vllm_trace.traces.scenario.text_tokens import FIRST_WORD, tokens_of

_CLIENTS = """
{do="submit", id="stops", prompt="300-307", says={text="one, two. three"}, sampling={stop=["three", "o."]}},
{do="submit", id="two", prompt="400-407", max_tokens=5, says={text="née"}, sampling={n=2, logprobs=1}},
{do="submit", id="leaves", prompt="500-507"}, {do="step", times=4}, {do="abort", id="leaves"},
"""
_TO_WORDS = 300
"""Added to a prompt's ids if they are bytes, so that it ends with a whole character."""
_LETTERS = "aaabbc é€"

_NO_LATE_QUEUE = no_actions(lambda it: isinstance(it, s.Hold))


def _by_the_client(scenario: s.Scenario) -> s.Scenario:
    return edits.with_actions(scenario, lambda it: replace(it, by_the_server=False) if isinstance(it, s.Cancel) else it)


def _core_alone(scenario: s.Scenario) -> s.Scenario:
    less = all_of(_NO_LATE_QUEUE, _by_the_client, no_sampling(lambda key: key in ("stop", "n", "output_kind")))
    return replace(less(scenario), frontend=False) if scenario.frontend else scenario


class Frontend(Feature):
    name, is_on_request, files = "frontend", True, FRONTEND
    excludes = ("pooling", "embeddings", "nixl", "nixl-push")
    brings = ("aborts",)
    exercise = Exercise("clients of the frontend", _CLIENTS, (name,), frontend=True)
    ingredients = {
        "the frontend": _core_alone,
        "a late queue": _NO_LATE_QUEUE,
        "an abort by the server": _by_the_client,
    }

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        interval = {"stream_interval": rng.choice([2, 3])} if rng.random() < 0.2 else {}
        return {"max_logprobs": -1, **interval}  # or the frontend refuses requests that the core's search makes

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        """Its stop strings are parts of what it says, or differ from one in their last character."""
        shift = _TO_WORDS * (send.prompt[0] < FIRST_WORD)
        keys: ev.Fields = {"prompt": tuple(it + shift for it in send.prompt)}
        sampling = dict(send.sampling or {})
        kinds = s.OUTPUT_KINDS[: 2 if send.resumable else 3]
        sampling |= {"output_kind": rng.choice(kinds)} if rng.random() < 0.4 else {}
        sampling |= {"skip_special_tokens": False} if rng.random() < 0.1 else {}
        sampling |= {"include_stop_str_in_output": True} if rng.random() < 0.15 else {}
        if not (send.resumable or send.sampling) and rng.random() < 0.3:
            sampling |= {rng.choice(["logprobs", "logprobs", "prompt_logprobs"]): rng.randint(0, 3)}
        if not send.resumable and sampling.get("temperature", 1) and rng.random() < 0.3:
            sampling["n"] = rng.choice([2, 2, 3])
        if not (send.resumable or send.says or "structured_outputs" in sampling) and rng.random() < 0.7:
            text = "".join(rng.choices(_LETTERS, k=rng.randint(2, 8)))
            says = tokens_of(text) + rng.choice([(), (), (s.EOS_TOKEN_ID,), (1, 900, 901)])
            starts = rng.choices(range(len(text)), k=rng.choice([1, 1, 2, 3]))
            stops = [text[it : it + rng.randint(1, 3)] + rng.choice(["", "", "", "z"]) for it in starts]
            sampling["stop"] = [*stops, *["0w9"] * (rng.random() < 0.2)]
            keys |= {"says": says, "max_tokens": max(len(says) + rng.choice([-1, 0, 0, 3]), 1)}
            sampling |= (
                {"min_tokens": rng.randint(1, min(keys["max_tokens"], starts[0] + 3))} if rng.random() < 0.25 else {}
            )
        return keys | {"sampling": sampling or None}

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        """A client leaves, and another comes with its id while its batch is in flight."""
        new = [it for it in actions() if isinstance(it, s.Send) and it.do == "submit"] if rng.random() < 0.15 else []
        return [line for it in new for line in (it, s.Step(rng.randint(1, 2)), s.Cancel(it.id), replace(it))]

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        return 2 * bool(submits)

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        if rng.random() < 0.2:
            return s.Cancel(rng.choice(submits).id, by_the_server=True)
        return s.Hold(tuple(it for it in s.QUEUES if rng.random() < 0.35))
