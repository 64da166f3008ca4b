"""Make up engines and scripts. Lengths gather at the edges of blocks, budgets and limits, where bookkeeping errs."""

import random
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.features import FEATURES
from vllm_trace.replayer.features.base import Feature
from vllm_trace.replayer.features.frontend.feature import Frontend
from vllm_trace.replayer.features.tuning import Tuning, tuned
from vllm_trace.traces.scenario import edits as edit
from vllm_trace.traces.scenario import schema as s

SHARES = {
    "async": 0.6,
    "drafts": 0.45,
    "streaming": 0.3,
    "overlong-sessions": 0.1,
    "aborts": 0.5,
    "priorities": 0.2,
    "tight-pool": 0.4,
    "tight-budget": 0.4,
    "tight-length": 0.4,
    "shared-prefixes": 0.7,
    **{it.name: it.share for it in FEATURES if it.share or it.is_on_request},
    "pooling": 0.04,
    "sliding-window": 0.1,
    "mamba": 0.15,
    "reused-ids": 0.25,
}
"""What share of the generated engines have each feature. A few at a time go deeper than all at once."""
ON_REQUEST = "reused-ids"
"""vLLM's own frontend makes ids unique, so only code that drives the core itself can reuse one."""

VOCABULARY, _TEXT = 1000, 100
"""A text is a run of ids from a multiple of `_TEXT`. Prompts and answers that follow one text share its blocks."""
_CROWD = 4
_NOT_WHEN_POOLING = {"drafts", "streaming"}


class CaseGenerator:
    """Makes scripts for one engine, which has a random subset of the features."""

    def __init__(self, rng: random.Random, features: Collection[str], engine: s.Scenario) -> None:
        self._rng, self.features, self.engine = rng, features, engine
        self._optional = [it for it in FEATURES if it.name in features]
        self._block: int = engine.setting("block_size")

    def script(self) -> s.Scenario:
        scenario = self.engine
        while not self.allows(scenario):
            scenario = replace(self.engine, script=(self._submit(self.engine),))
        for _ in range(self._rng.randint(1, 9)):
            if self.allows(longer := replace(scenario, script=(*scenario.script, *self.lines(scenario)))):
                scenario = longer
        for feature in self._optional:
            submits = [it for it in scenario.sends() if it.do == "submit"]
            ending = feature.generate_ending(self._rng, submits, self.engine)
            if ending and self.allows(longer := replace(scenario, script=(*scenario.script, *ending))):
                scenario = longer
        return scenario

    def allows(self, scenario: s.Scenario) -> bool:
        """A frontend checks each update against max_model_len, but not their sum."""
        if not edit.is_sound(scenario) or scenario.sends()[0].do != "submit":
            return False
        if any((it.sampling or {}).get("min_tokens", 0) > it.max_tokens for it in scenario.sends()):
            return False
        sessions = edit.with_sends(scenario, lambda it: it if it.resumable or it.do == "update" else None)
        longest = max(edit.lengths(sessions), default=0)
        return "overlong-sessions" in self.features or longest < scenario.setting("max_model_len")

    def lines(self, before: s.Scenario) -> tuple[s.Line, ...]:
        """What might come next."""
        rng = self._rng
        if self._chance(0.35):
            during = self._arrivals(before) if self._chance(0.25) else ()
            return (s.Step(rng.choice([1, 1, 1, 2, 2, 3, 5]), during, self._chance(0.1)),)
        if self._chance(0.08):
            return (s.Drain(),)
        for feature in self._optional:
            if lines := feature.generate_lines(rng, lambda: self._arrivals(before)):
                return tuple(lines)
        return self._arrivals(before)

    def _arrivals(self, before: s.Scenario) -> tuple[s.Arriving, ...]:
        rng, has = self._rng, self.features.__contains__
        submits = [it for it in before.sends() if it.do == "submit"]
        sessions = [it for it in submits if it.resumable]
        answered = [it for it in submits if it.says[:1] == (it.prompt[-1] + 1,)]
        weights: dict[str | Feature, float] = {
            "submit": 3 if len(submits) < 3 else 1,
            "update": 4 * bool(sessions),
            "close": 0.5 * bool(sessions),
            "abort": 1.5 * (has("aborts") and bool(submits)),
            "reuse": 2 * (has(ON_REQUEST) and bool(submits)),
            "follow-up": 2 * (has("shared-prefixes") and bool(answered)),
            "retry": 1.5 * (has("shared-prefixes") and bool(submits)),
            "crowd": 1.5 * (has("tight-pool") and not has("pooling") and len(submits) < _CROWD),
            **{it: it.action_weight(submits) for it in self._optional},
        }
        match rng.choices(list(weights), list(weights.values()))[0]:
            case Feature() as feature:
                return (feature.generate_action(rng, submits, self.engine),)
            case "update":
                session = rng.choice(sessions)
                update = self._turn(s.Send("", "update", session.id), rng.randrange(7, 9) * _TEXT)
                update = replace(update, prompt=update.prompt[: rng.choice([1, 2, 4, None, None])])
                return (update if self._chance(0.1) else replace(update, max_tokens=session.max_tokens),)
            case "close":
                return (s.Send("", "close", rng.choice(sessions).id),)
            case "abort":
                return (s.Cancel(rng.choice(submits).id),)
            case "reuse":
                return (s.Cancel(name := rng.choice(submits).id), replace(self._submit(before), id=name))
            case "follow-up":  # the next turn of a chat: an earlier prompt, its answer, and a little more
                earlier = rng.choice(answered)
                prompt = tuple(range(earlier.prompt[0], earlier.says[-1] + rng.choice([1, 2, 2, 5])))
                return (replace(self._submit(before), prompt=prompt, says=()),)
            case "retry":  # the same question again, as for a second opinion
                return (replace(self._submit(before), prompt=rng.choice(submits).prompt, says=()),)
            case "crowd":
                return self._crowd(before)
        return (self._submit(before),)

    def _crowd(self, before: s.Scenario) -> tuple[s.Send, ...]:
        """The pool admits these requests, but one is preempted once each has grown into its next block."""
        rng, crowd = self._rng, list[s.Send]()
        edge = self._block * rng.choice([1, 1, 2] if self.engine.setting("max_model_len") > 3 * self._block else [1])
        fit = (self.engine.setting("num_gpu_blocks_override") - 1) // edit.blocks_for(self.engine, edge + 1)
        for _ in range(min(max(fit + 1, 2), _CROWD)):
            room = rng.choice([0, 0, 1, 2])
            shape = self._fitted(edge - room), room + rng.choice([2, 2, 3, 5])
            crowd.append(self._submit(replace(before, script=(*before.script, *crowd)), shape))
        return tuple(crowd)

    def _submit(self, before: s.Scenario, shape: tuple[int, int] | None = None) -> s.Send:
        rng, has, taken = self._rng, self.features.__contains__, before.ids()
        text = rng.choice([1, 1, 2]) if has("shared-prefixes") else 1 + len(taken) % 6
        send = self._turn(s.Send("", "submit", f"r{rng.getrandbits(32)}"), text * _TEXT, shape)
        send = replace(send, pooling=has("pooling"), resumable=has("streaming") and self._chance(0.6))
        if has("priorities"):
            send = replace(send, priority=rng.randint(0, 2))
        for feature in self._optional:
            send = replace(send, **feature.generate_keys(rng, send, self.engine))
        if send.sampling or send.says:  # the feature that set it decides what the model may say
            return send
        if has("shared-prefixes") and not send.pooling and self._chance(0.5):
            return replace(send, says=tuple(range(send.prompt[-1] + 1, send.prompt[-1] + 1 + send.max_tokens)))
        if self._chance(0.1) and not send.pooling:
            return replace(send, says=(*range(900, 900 + rng.randrange(send.max_tokens)), s.EOS_TOKEN_ID))
        return send

    def _turn(self, send: s.Send, first: int, shape: tuple[int, int] | None = None) -> s.Send:
        """`shape` is the prompt's length and max_tokens."""
        length, most = shape or (own := self.length(), self.max_tokens(own))
        return replace(send, prompt=tuple(range(first, first + length)), max_tokens=most)

    def length(self) -> int:
        rng, longest = self._rng, self.engine.setting("max_model_len")
        edges = [0, self._block, self._block, 2 * self._block, 2 * self._block, 3 * self._block]
        edges += [self.engine.setting("max_num_batched_tokens")] * ("tight-budget" in self.features)
        edges += [longest // self._block * self._block] * ("tight-length" in self.features)
        length = rng.choice(edges) + rng.choice([-3, -2, -1, -1, 0, 0, 1, 1, 1, 2, 4, 8])
        if "tight-length" in self.features and self._chance(0.4):  # where a step with all its drafts just fits
            length = longest - edit.num_drafts(self.engine) + rng.choice([-2, -1, 0, 0, 0, 1])
        return self._fitted(length)

    def _fitted(self, length: int) -> int:
        return int(min(max(length, 1), self.engine.setting("max_model_len") - 1, _TEXT - 20))

    def max_tokens(self, prompt: int) -> int:
        to_the_edge = -prompt % self._block + self._rng.choice([0, 0, 1, 2])
        return self._rng.choice([1, 1, 2, 2, 3, 4, 6, 10, *[to_the_edge if 0 < to_the_edge < 8 else 3] * 4])

    def _chance(self, chance: float) -> bool:
        return self._rng.random() < chance


def random_generator(
    rng: random.Random,
    allowed: Collection[str],
    runner: str | None,
    like: Collection[str] = (),
    lacking: Collection[str] = (),
    wanted: str | None = None,
    given: Collection[str] = (),
    fixed: Mapping[str, Any] | None = None,
    *,
    is_strict: bool = False,
) -> CaseGenerator:
    """It has the `wanted` feature, those that are `given` and go with it, and most of those in `like`.

    `lacking` are settings that this vLLM doesn't have, and `fixed` take the place of those that are made up.
    With `is_strict`, the runner's freeing of memory and its warm-up are judged too.
    """
    shares = {name: max(share, 0.85) if name in like else share for name, share in SHARES.items() if share}
    features = {name for name, share in shares.items() if rng.random() < share and name in allowed}
    if given:
        features = {*features, *given} - {"pooling"}
    if wanted is not None:
        features -= {it.name for it in FEATURES if wanted in it.excludes} | {"pooling"}
        features.add(wanted)
        for feature in (it for it in FEATURES if it.name == wanted and it.is_on_request):
            features = features.union(set(feature.brings).intersection(allowed)).difference(feature.excludes)
    features -= _NOT_WHEN_POOLING if "pooling" in features else set()
    if real := [it for it in FEATURES if it.is_a_connector and it.name in features]:
        chosen = next((it for it in real if it.name == wanted), None) or rng.choice(real)
        features |= {name for name, share in chosen.favours.items() if rng.random() < share and name in allowed}
        features -= {*chosen.excludes, *(it.name for it in real if it is not chosen)}
        features |= set(chosen.brings).intersection(allowed)
    has, block = features.__contains__, s.ENGINE_DEFAULTS["block_size"]
    window = rng.choice([8, 16, 24]) if has("sliding-window") else None
    model = s.Model(VOCABULARY, runner=runner, sliding_window=window, mamba=has("mamba"))
    if window and rng.random() < 0.4:
        model = replace(model, window_block_size=rng.choice([block // 2, 2 * block]))
    if model.mamba:
        # The stand-in's states have the shapes of Mamba2, which NIXL would split as those of a gated delta net.
        model = replace(model, mamba_type=s.GDN if rng.random() < 0.4 and not real else None)
        if rng.random() < 0.4:
            model = replace(model, mamba_checkpoint_alignment=rng.choice([1, 4]))
    settings: dict[str, Any] = {"async_scheduling": has("async")}
    model = replace(model, late_outputs=has("async") and rng.random() < 0.5)
    if is_strict:
        model = replace(model, reuses_memory=True, warms_up=has("padding") and rng.random() < 0.5)
    if has("drafts"):
        method = rng.choice(["draft_model", "eagle", "ngram_gpu" if has("async") else "ngram"])
        lookup = {"prompt_lookup_max": 2} if method.startswith("ngram") else {}
        settings["speculative_config"] = {"method": method, "num_speculative_tokens": rng.randint(1, 4), **lookup}
        model = replace(model, wrong_draft_every=rng.choice([None, None, None, 1, 2, 3, 5]))
    if has("priorities"):
        settings["scheduling_policy"] = "priority"
    for feature in FEATURES:
        if has(feature.name):
            settings |= feature.generate_settings(rng)
            model = feature.generate_model(rng, model)
    fixed = {name: it for name, it in (fixed or {}).items() if name != "speculative_config" or has("drafts")}
    settings |= fixed
    if has("tight-budget"):
        settings |= {
            "max_num_batched_tokens": rng.choice([8, 16, 16, 20, 32]),
            "max_num_seqs": rng.choice([1, 2, 3, 8]),
        }
    if has("tight-length") or has("tight-pool"):
        blocks = rng.choice([2, 2, 3, 4])
        drafts = settings.get("speculative_config", {}).get("num_speculative_tokens")
        beyond = rng.choice([0, 1, 2, 3, 4, 5, *([drafts, drafts + 1] * 3 if drafts else [])])
        settings["max_model_len"] = blocks * block + beyond * has("tight-length")
    if has("tight-budget") and rng.random() < 0.25:
        settings["long_prefill_token_threshold"] = rng.choice([4, 12, 16])
    elif has("tight-budget") and "max_model_len" in settings and rng.random() < 0.2:
        settings |= {"enable_chunked_prefill": False, "max_num_batched_tokens": settings["max_model_len"]}
    if rng.random() < 0.1:
        settings["enable_prefix_caching"] = False
    if fixed.get("enable_chunked_prefill") is False:
        settings.pop("long_prefill_token_threshold", None)
        settings["max_num_batched_tokens"] = settings.get("max_model_len")
    settings |= fixed
    engine = edit.with_settings(
        s.Scenario("a generated case", (), model=model, frontend=has(Frontend.name)), **settings
    )
    if engine.ranks > 1 and rng.random() < 0.15:
        engine = replace(engine, offline=True)
    if has(Tuning.name):
        engine = tuned(engine, rng, lacking)
    if has("tight-pool"):
        pool = edit.blocks_for(engine, engine.setting("max_model_len")) + rng.choice([1, 1, 2, 3])
        engine = edit.with_settings(engine, num_gpu_blocks_override=pool)
    for feature in (it for it in FEATURES if has(it.name)):
        engine = replace(engine, prefiller=engine.prefiller | feature.generate_prefiller(rng, engine))
    return CaseGenerator(rng, features, engine)
