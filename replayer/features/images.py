"""Images in prompts: the scheduler has the encoder compute each, and tells the worker when to drop the result."""

import random
from dataclasses import replace

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.base import Feature
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import with_model
from vllm_trace.traces.scenario.removers import no_options

ENCODED = Rule("content", "A batch computes the positions of an image only while the worker has its embedding")
FITS = Rule("bounds", "The worker is never left with more image embeddings than the encoder cache holds")
DROPPED = Rule("mirror", "The worker drops an image's embeddings when it is told to")
ENCODER_BUDGET = Rule("bounds", "A step encodes no more than the encoder's budget")


class _EncoderCache(Observer):
    """Follows the worker's encoder cache from the SchedulerOutputs. It can't know what a checkpoint's holds."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._is_on = not state.probe.is_restored and all(it.positional for it in state.limits.groups)
        self._is_on &= not state.probe.has_ec_connector  # it fills the cache too
        self._features: dict[Life, list[ev.Fields]] = {}
        self._held: dict[str, int] = {}
        """The length of each image."""
        self._knows_all = state.probe.is_made_up
        self._is_reset = False

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Call) and event.name not in calls.CHORES:
            self._knows_all = False  # a call may empty the cache, and no SchedulerOutput says so
        if isinstance(event, ev.Call) and event.name == "reset_encoder_cache":
            self._is_reset = True

    def on_rest(self, *, crashed: bool) -> None:
        is_reset, self._is_reset = self._is_reset, False
        state = self.state
        is_judged = is_reset and state.probe.is_made_up and state.probe.worker_lives and not state.lives.open
        if is_judged and (kept := state.probe.images_in_the_worker()):
            state.report(DROPPED.broken_as("a reset"), None, f"after a reset it still has those of {min(kept)!r}")

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        life = self.state.lives.latest.get(request_id)
        if life and what in ("submit", "update"):
            features = (life.updates[-1] if life.updates else life.submit).fields.get("mm_features")
            if features and life.resumable:
                self._is_on = False  # a session moves and numbers its images anew
            elif features:
                self._features[life] = [it["fields"] for it in features]

    def on_model_input(self, batch: Batch) -> None:
        if self._is_on and (kept := set(self.state.probe.images_in_the_worker()).difference(self._held)):
            self.state.report(DROPPED, None, f"in batch {batch.step} it still has those of {min(kept)!r}")

    def on_retire(self, life: Life) -> None:
        self._features.pop(life, None)

    def on_schedule(self, batch: Batch) -> None:
        fields = batch.event.fields
        for name in fields.get("free_encoder_mm_hashes", ()):
            self._held.pop(name, None)
        if not (self._features and self._is_on):
            return
        rows = [(row, own) for row in batch.rows.values() if (own := self._features.get(row.track.life))]
        encoded = fields.get("scheduled_encoder_inputs", {})
        images = [own[number] for row, own in rows for number in encoded.get(row.track.life.request_id, ())]
        lengths = {it["identifier"]: it["mm_position"]["fields"]["length"] for it in images}
        self._held |= lengths
        total = sum(lengths.values())
        if self._knows_all and total > (budget := self.state.probe.encoder_budget):
            self.state.report(ENCODER_BUDGET, None, f"it encodes {total} tokens, limit {budget}")
        if self._knows_all and (total := sum(self._held.values())) > (size := self.state.probe.encoder_cache_size):
            self.state.report(FITS, None, f"it has {total}, limit {size}")
        for row, features in rows:
            for feature in features:
                place = feature["mm_position"]["fields"]
                start, end = place["offset"], place["offset"] + place["length"]
                is_computed = row.start < end and start < row.start + row.count and place.get("is_embed") is None
                if is_computed and feature["identifier"] not in self._held:
                    message = f"batch {batch.step} needs its image at positions {start} to {end - 1}"
                    self.state.report(ENCODED, row.track.life.request_id, message)


class Images(Feature):
    name, share = "images", 0.1
    observers = (_EncoderCache,)
    files = ("/mm/", "encoder", "multimodal/")
    ingredients = {
        "images": no_options("images"),
        "M-RoPE": lambda it: with_model(it, mrope=False),
        "a drafter that sees images": lambda it: with_model(it, drafter_sees_images=False),
    }

    def generate_model(self, rng: random.Random, model: s.Model) -> s.Model:
        return replace(model, mrope=rng.random() < 0.5, drafter_sees_images=rng.random() < 0.7)

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        """A few images that recur, at a few offsets. One name has one length."""
        images, at = [], 0
        for _ in range(0 if send.resumable else rng.choice([0, 1, 1, 2, 3])):
            at, length = at + rng.choice([0, 0, 1, 4, 14]), rng.choice([2, 8, 8, 16])
            if at + length <= len(send.prompt):
                images.append(s.Image(f"{rng.choice('xxy')}{length}", at, length))
                at += length
        return {"images": tuple(images)}
