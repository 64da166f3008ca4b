"""A prefiller and a decoder, with NIXL between them. `drivers/router.py` plays such a scenario."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.features.base import Exercise
from vllm_trace.replayer.features.real_connectors import prompts
from vllm_trace.replayer.features.real_connectors.one_engine import Offloading, RealConnector, exercise_of
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import connectors, edits
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import no_actions

_LEASE = 30


def _hand_over(connector: str) -> Exercise:
    """The last one takes longer than a lease, so that it needs the decoder's heartbeats."""
    usual = exercise_of(connector, "a hand-over")
    slow = '{do="drain"}, {do="submit", id="slow", prompt="300-319", max_tokens=2}, {do="step", times=4},'
    return usual._replace(script=usual.script + slow + '{do="wait", seconds=4}, {do="step", times=3},' * 9)


def _in_step(scenario: s.Scenario) -> s.Scenario:
    return edits.with_actions(scenario, lambda it: replace(it, on=None) if isinstance(it, s.Step) else it)


class _TwoEngines(RealConnector):
    excludes = (*RealConnector.excludes, "streaming", "pooling", "reused-ids", "pauses")
    can_fail = True
    deliveries: tuple[str, ...] = (s.PROMPT, s.LATE)

    def generate_config(self, rng: random.Random) -> dict[str, Any]:
        own = super().generate_config(rng)
        if rng.random() < 0.85:
            return own
        children = [own, Offloading().generate_config(rng)]
        return {"kv_connector": connectors.MULTI, connectors.EXTRA_CONFIG: {connectors.CHILDREN: children}}

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        chances = {
            connectors.LEASE: (_LEASE, 0.4),
            connectors.IDLE_LIMIT: (_LEASE // 2, 0.2),
            connectors.BACKOFF: (True, 0.15),
        }
        return {key: value for key, (value, chance) in chances.items() if rng.random() < chance}

    def generate_model(self, rng: random.Random, model: s.Model) -> s.Model:
        return replace(model, worker_clock_ahead=rng.choice([0, 0, 2 * _LEASE]))

    def generate_prefiller(self, rng: random.Random, engine: s.Scenario) -> ev.Fields:
        """A prefiller often has no drafter. vLLM's handshake allows that if the drafter has no KV."""
        pool = edits.blocks_for(engine, engine.setting("max_model_len")) + 1
        may_lack_it = (engine.setting("speculative_config") or {}).get("method", "").startswith("ngram")
        differences: ev.Fields = {"speculative_config": {}} if may_lack_it else {}
        differences |= {"num_gpu_blocks_override": pool, "async_scheduling": not engine.setting("async_scheduling")}
        return {key: it for key, it in differences.items() if rng.random() < 0.12}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        return {"on": rng.choice(s.ENGINES)} if rng.random() < 0.2 else {}

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        """Time passes only where a lease is set, and there no notification is held back. vLLM allows one 5 s."""
        way = rng.random()
        if way < 0.5:
            return s.Land()
        if way < 0.6:
            return s.Fail()
        if way < 0.64:
            return s.Kill(rng.choice(s.ENGINES))
        if connectors.setting(engine, connectors.LEASE):
            return s.Wait(rng.choice([4, 6, 12, 18, _LEASE - 3, _LEASE + 1, 500]))
        return s.Network(rng.choice(self.deliveries))

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        way = rng.random()
        if way < 0.08:  # a busy decoder, whose heartbeats must keep the leases alive
            return [s.Network(s.PROMPT), *[it for _ in range(rng.choice([3, 8, 12])) for it in (s.Wait(5), s.Step())]]
        if way < 0.14:  # a decoder that falls behind, so that a lease lapses and its blocks go to another request
            other = replace(prompts.unrelated(rng, 31), on=s.PREFILLER)
            lapse = s.Network(s.PROMPT), s.Step(rng.randint(1, 5)), s.Wait(_LEASE + 1), s.Step(3, on=s.PREFILLER)
            return *lapse, other, s.Step(3, on=s.PREFILLER)
        return (s.Step(rng.choice([1, 1, 2, 3]), on=rng.choice(s.ENGINES)),) if way < 0.35 else ()

    def generate_ending(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> Sequence[s.Line]:
        """Whatever went wrong before, the next hand-over must work, and what the engines have cached must be right."""
        if connectors.setting(engine, connectors.BIDIRECTIONAL) and rng.random() < 0.6:
            # A drain between the turns would wait out the decoder's lease.
            first, second = prompts.conversation(rng, engine.setting("max_model_len"))
            return first, *(s.Step(4), s.Land()) * 2, s.Step(8), second
        return (s.Drain(), *prompts.asked_again(rng, submits)) if rng.random() < 0.3 else ()


class NixlPull(_TwoEngines):
    name, share, connector, deliveries = "nixl", 0.05, connectors.NIXL, s.DELIVERIES
    files = tuple(f"/nixl{it}" for it in ("_", "/base", "/pull", "/connector", "/metadata", "/scheduler", "/worker"))
    exercise = _hand_over(connector)
    ingredients = {
        "time that passes": no_actions(lambda it: isinstance(it, s.Wait)),
        "a late or lost notification": no_actions(lambda it: isinstance(it, s.Network)),
        "an engine that dies": no_actions(lambda it: isinstance(it, s.Kill)),
        "an engine that is behind the other": _in_step,
        "a worker's clock that is ahead": lambda it: edits.with_model(it, worker_clock_ahead=0),
    }

    def _extra_config(self, rng: random.Random) -> dict[str, Any]:
        both_ways = {
            connectors.BIDIRECTIONAL: True,
            connectors.DECODERS_LEASE: 3 * _LEASE,  # a drain may have to wait it out
            connectors.THRESHOLD: rng.choice([0, 0, 8]),
        }
        return super()._extra_config(rng) | (both_ways if rng.random() < 0.25 else {})


class NixlPush(_TwoEngines):
    name, share, connector = "nixl-push", 0.03, connectors.NIXL_PUSH
    files = ("/nixl/base", "/nixl/push")
    exercise = _hand_over(connector)
