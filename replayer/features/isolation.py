"""What keeps requests with equal tokens from sharing KV: cache salts, LoRA adapters and prompt embeddings.

The shadow cache of `checks/content.py` hashes each of them with the tokens, as it does images.
"""

import random

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.base import Feature
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import all_of, no_options, no_settings

ADAPTERS = Rule("bounds", "A step schedules requests of no more adapters than max_loras")

_NAMES = (None, "x", "x", "y")
"""A salt and an adapter may have the same name."""


class Salts(Feature):
    name, share = "salts", 0.08
    ingredients = {"a cache salt": no_options("salt")}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        return {"salt": rng.choice(_NAMES)}


class _AdapterLimit(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._adapters: dict[Life, object] = {}

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        life = self.state.lives.latest.get(request_id)
        if what == "submit" and life and (adapter := life.submit.fields.get("lora_request")):
            self._adapters[life] = adapter["fields"]["lora_int_id"]

    def on_retire(self, life: Life) -> None:
        self._adapters.pop(life, None)

    def on_schedule(self, batch: Batch) -> None:
        if self._adapters:
            count = len({self._adapters.get(row.track.life) for row in batch.rows.values()} - {None})
            if 0 < self.state.probe.max_loras < count:
                self.state.report(ADAPTERS, None, f"{count} are scheduled, limit {self.state.probe.max_loras}")


class Adapters(Feature):
    name, share = "lora", 0.08
    observers, files = (_AdapterLimit,), ("lora",)
    ingredients = {"LoRA": all_of(no_settings("enable_lora", "max_loras"), no_options("lora"))}

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {"enable_lora": True, "max_loras": rng.choice([1, 2])}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        return {"lora": rng.choice([*_NAMES, "z"])}


class Embeddings(Feature):
    name, share = "embeddings", 0.05
    files = ("prompt_embeds",)
    ingredients = {"prompt embeddings": all_of(no_settings("enable_prompt_embeds"), no_options("embeddings"))}

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {"enable_prompt_embeds": True}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        return {} if send.resumable or send.images or send.kv_load else {"embeddings": rng.choice(_NAMES)}
