"""The KV connector: lookups, loads and saves. `state/transfers.py` keeps track of the transfers that are under way."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.base import Exercise, Feature, Question, RecordedAnswers, RequiredCall
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer, failures
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life
from vllm_trace.traces.scenario import edits
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import all_of, no_actions, no_options, no_settings, sends_changed

OWN_TRANSFER = Rule("lifetime", "A transfer's completion affects only the request that it was started for")
BLOCKS_IN_USE = Rule("lifetime", "No block is freed while a KV transfer still uses it")
ACTED_ALONE = "the connector acted on blocks or reports of its own, which can't be carried over"


class TransferChecks(Observer):
    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        value, changed = event.fields.get("value"), event.fields.get("edits", {})
        if event.name == ev.LOOKUP and value and value[0] is None:
            self.state.quiet_turns = 0  # an engine that waits for a lookup has not stalled
        if life and "num_prompt_tokens" in changed:
            del life.prompt[changed["num_prompt_tokens"] :]
        if life and "max_tokens" in changed:
            life.submit = life.submit._replace(fields={**life.submit.fields, "max_tokens": changed["max_tokens"]})

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        state = self.state
        invalid, failed = failures(event)
        state.may_end_early |= failed
        if invalid:
            state.may_end_early.update(it for it in state.lives.open if invalid & set(state.probe.blocks_of(it)))

    def on_transfer_start(self, transfer: Transfer) -> None:
        earlier = transfer.displaces
        if earlier is not None and earlier.life is not transfer.life:
            message = f"its {transfer.direction} starts while that of an earlier request with its id is pending"
            self.state.report(OWN_TRANSFER, transfer.life.request_id, f"{message}; the report will fit both")

    def on_blocks_freed(self, blocks: list[int]) -> None:
        for (direction, request_id), transfer in self.state.transfers.pending.items():
            if used := sorted(transfer.blocks.intersection(blocks)):
                shown = f"{used[:8]}{' and more' * (len(used) > 8)}"
                message = f"blocks {shown} were freed, but the connector has not yet reported their {direction}"
                self.state.report(BLOCKS_IN_USE.broken_as(f"under a {direction}"), request_id, message)


class _RecordedConnector(RecordedAnswers):
    def answer(self, question: Question, args: list[Any], *, diverged: bool) -> ev.Fields:
        name, answers = question.name, self.recorded.get(question, [])
        is_one_more = self.asked[question] >= len(answers)
        if is_one_more and not self._last_lookup_still_holds(question, answers):
            self.invented += name in (ev.LOOKUP, ev.REQUEST_FINISHED)
            return {}
        fields = answers[-1 if is_one_more else self.asked[question]]
        if not (diverged or is_one_more):
            return fields
        if fields.get("effects") or (name == ev.CONNECTOR_OUTPUT and fields.get("edits")):
            self.state.caveat(ACTED_ALONE)
        if name == ev.CONNECTOR_OUTPUT:
            return {}
        adapted = {key: it for key, it in fields.items() if key != "effects" and not (key == "edits" and is_one_more)}
        if name == ev.LOOKUP and fields["value"][0]:
            # The connector holds a prefix of some length. How much of that is news depends on the local hit.
            more = max(fields["args"][0] + fields["value"][0] - args[0], 0)
            adapted["value"] = [more, bool(more and fields["value"][1])]
        return adapted

    def _last_lookup_still_holds(self, question: Question, answers: list[ev.Fields]) -> bool:
        """Code that looks a request up more often than the recorded code did, before it allocates its blocks."""
        is_allocated = self.asked[Question(ev.ALLOCATED, question.life)]
        return question.name == ev.LOOKUP and bool(answers) and answers[-1]["value"][0] is not None and not is_allocated


def _no_failure(line: s.Line) -> s.Line:
    return s.KvDone(line.loaded + line.failed, line.saved) if isinstance(line, s.KvDone) else line


def _no_save(send: s.Send) -> s.Send:
    """A `kv_load` of 0 keeps the connector attached."""
    return replace(send, kv_save=False, kv_load=send.kv_load or 0) if send.kv_save else send


class KvConnector(Feature):
    name, share, answer_prefix = "connector", 0.3, "connector"
    observers = (TransferChecks,)
    recorded_answers = _RecordedConnector
    required_calls = (
        RequiredCall(ev.LOOKUP, lambda it, ran: ran, "the KV connector was never asked what it holds for"),
        RequiredCall(ev.REQUEST_FINISHED, lambda it, ran: it.ended, "the KV connector was never told of the end of"),
    )
    exercise = Exercise(
        "KV transfers",
        """{do="submit", id="a", prompt="100-131 7", max_tokens=3, kv_load=32, kv_save=true},
        {do="submit", id="b", prompt="200-203", max_tokens=12},""",
        ("connector.",),
    )
    ingredients = {
        "a KV connector": all_of(
            no_settings("kv_transfer_config"),
            no_options(*(name for name in s.OPTIONS if name.startswith("kv_"))),
            no_actions(lambda it: isinstance(it, s.KvDone)),
        ),
        "a KV load": sends_changed(lambda it: it.kv_load, kv_load=0),
        "a failed KV load": lambda it: edits.with_actions(it, _no_failure),
        "a KV save": lambda it: edits.with_sends(it, _no_save),
    }

    def scripted_answer(self, name: str, args: list[Any], send: s.Send, asked: int, state: RunState) -> ev.Fields:
        if name == ev.REQUEST_FINISHED:
            is_aborted = state.lives.latest[send.id].finish_reason == "abort"
            return {"value": [send.kv_save and (send.kv_save_on_abort or not is_aborted), None]}
        if name != ev.LOOKUP:
            return {}
        if asked <= send.kv_lookup_delay:
            return {"value": [None, False]}
        local_hit, length = args[0], len(state.lives.latest[send.id].prompt)
        # A prompt's last token is always computed, so of a prompt with no other vLLM would ask again for ever.
        is_futile = send.id in state.transfers.failed_loads or length == 1
        stored = 0 if is_futile else min(send.kv_load or 0, length)
        return {"value": [max(stored - local_hit, 0), stored > local_hit and not send.kv_load_sync]}

    def delay(self, name: str, send: s.Send) -> int | None:
        return send.kv_lookup_delay if name == ev.LOOKUP else None

    def transcribe(self, send: s.Send, answers: Sequence[ev.Answer]) -> s.Send:
        for name, _, fields in answers:
            value = fields.get("value")
            if name == ev.LOOKUP and value and send.kv_load is None:
                if value[0] is None:
                    send = replace(send, kv_lookup_delay=send.kv_lookup_delay + 1)
                elif value[0]:
                    send = replace(send, kv_load=fields["args"][0] + value[0], kv_load_sync=not value[1])
            elif name == ev.REQUEST_FINISHED and value and value[0]:
                send = replace(send, kv_save=True)
        return send

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        return {"kv_transfer_config": {"kv_load_failure_policy": rng.choice(["recompute", "fail"])}}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        block = engine.setting("block_size")
        load = rng.choice([0, block, 2 * block, len(send.prompt) // block * block])
        return {"kv_load": load, "kv_save": rng.random() < 0.4, "kv_lookup_delay": rng.choice([0, 0, 0, 2])}

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        return 3 if any(it.kv_load or it.kv_save for it in submits) else 0

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        send = rng.choice([it for it in submits if it.kv_load or it.kv_save])
        reports = ["loaded", "loaded"] if send.kv_load else []
        if send.kv_load and not engine.model.sliding_window:
            reports.append("failed")
        if send.kv_save:
            reports += ["saved", "saved"]
        return s.KvDone(**{rng.choice(reports): (send.id,)})
