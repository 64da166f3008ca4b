"""Check the order of the worker's streams, events and host: enough for each buffer, and no more than is needed.

A race between the host and a copy is judged by its effect, in `replayer/run/races.py`.
"""

from itertools import islice

from vllm_trace.engine.interface import Access, Race, Sighting
from vllm_trace.replayer.failure import Finding, Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import max_tokens_of

ORDERED = Rule("order", "Of two accesses to a buffer, one of them a write, one waits for the other")
KEPT_ALIVE = Rule("order", "No buffer is freed while a stream may use it without the allocator knowing")
RACE = Rule("warning", "A change brings no new race between the host and a copy, not even a harmless one")
OWN_WAIT = Rule("waste", "A batch's output does not wait for a later batch")
STAGES_OVERLAP = Rule("waste", "The first pipeline stage does not wait for a batch that samples nothing")
NEEDED = Rule("waste", "The last pipeline stage broadcasts a batch's tokens only if a request goes on from one")


class Order(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._seen = 0

    def on_rest(self, *, crashed: bool) -> None:
        if len(races := self.state.probe.worker_races()) > self._seen:
            for race, sighting in islice(races.items(), self._seen, None):
                if not sighting.copies:
                    rule = KEPT_ALIVE if race.is_a_free else ORDERED
                    found = finding_of(rule, race, sighting)
                    self.state.report(rule.broken_as(found.form), None, found.message, step=found.step)
            self._seen = len(races)

    def on_model_input(self, batch: Batch) -> None:
        earlier = batch.given and self.state.batches.in_flight.get(batch.given.started_after)
        if earlier and self.state.probe.is_predictable and not any(row.samples for row in earlier.rows.values()):
            message = f"it begins batch {batch.step} only when the last stage has computed batch {earlier.step}"
            self.state.report(STAGES_OVERLAP, None, message, step=batch.step)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if batch.given is not None and batch.given.output_after > batch.step:
            message = f"that of batch {batch.step} is ready only when batch {batch.given.output_after} is computed"
            self.state.report(OWN_WAIT, None, message, step=batch.step)
        is_broadcast = batch.given is not None and batch.given.is_broadcast_by_choice
        if is_broadcast and self.state.probe.is_predictable and all(map(_needs_no_token, batch.rows.values())):
            message = f"each row of batch {batch.step} is in the middle of its prompt, or ends with its first token"
            self.state.report(NEEDED, None, message, step=batch.step)


def _needs_no_token(row: Row) -> bool:
    submit = row.track.life.submit
    is_the_only = max_tokens_of(submit) == 1 and row.start < row.context.sent and not row.track.life.resumable
    return is_the_only or not row.samples


def finding_of(rule: Rule, race: Race, sighting: Sighting, effect: str = "") -> Finding:
    second = _in_words(race.second, "it", "frees" if race.is_a_free else None)
    message = f"{_in_words(race.first, 'a buffer')}, and with no wait for that {second}{effect}"
    return Finding(rule.kind, rule.words, max(sighting.batch, 1), None, message, form=form_of(race))


def form_of(race: Race) -> str:
    return f"{race.first.function} and {race.second.function}"


def _in_words(access: Access, what: str, verb: str | None = None) -> str:
    verb = verb or ("writes" if access.is_write else "reads")
    return f"{access.by} {verb} {what} at {access.file}:{access.line} in {access.function}"
