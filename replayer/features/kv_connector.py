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
OFFERED = Rule("content", "Only the tokens that a connector offered count as loaded")
LOAD_UNDER_A_BATCH = Rule("lifetime", "No load lands in a block that a batch in flight still writes")
COLLECTED = Rule("stall", "An engine does not sleep on a transfer that it has yet to collect")
UNPINNED = Rule("ledger", "A connector releases the blocks that it pinned once their copies have landed")
RAISES_NOTHING = Rule("ledger", "While nothing fails, a connector neither catches an exception nor logs an error")
UNLOCKED = Rule("ledger", "A connector releases the locks that its lookups took in the store")
SAVED_BLOCKS = Rule("content", "A connector that saves a request is given the blocks of all its computed tokens")
ANNOUNCED = Rule(
    "content", "A SchedulerOutput gives the workers the connector's metadata, and says that transfers are due"
)
_ENDED_WELL = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
ACTED_ALONE = "the connector acted on blocks or reports of its own, which can't be carried over"


class TransferChecks(Observer):
    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        value, changed = event.fields.get("value"), event.fields.get("edits", {})
        # An engine that waits for a lookup has not stalled, unless we see all that the lookup could be waiting for.
        if event.name == ev.LOOKUP and value and value[0] is None and not self.state.transfers.are_followed:
            self.state.quiet_turns = 0
        if event.name == ev.COPIED and not event.fields.get("after_faults"):
            for error in event.fields.get("errors", ()):
                self.state.report(RAISES_NOTHING.broken_as(str(error)), None, f"it meets {error}, and goes on")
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
        if transfer.direction == "save":
            self._check_saved_blocks(transfer)

    def _check_saved_blocks(self, save: Transfer) -> None:
        """Only the prompt is judged, since drafts and batches in flight leave it open how much more is computed."""
        probe, request_id = self.state.probe, save.life.request_id
        if (request := probe.state(request_id)) is None or not probe.is_made_up:
            return
        computed = min(request.num_computed_tokens, len(save.life.prompt))
        has_an_answer = request.num_tokens > request.num_prompt_tokens and request.status in _ENDED_WELL
        if probe.must_deliver_kv and has_an_answer and not (save.life.resumable or all(probe.tables(request_id))):
            self.state.report(SAVED_BLOCKS.broken_as("it was preempted"), request_id, "it ends with no blocks to send")
        for group, table in zip(self.state.limits.groups, probe.tables(request_id), strict=True):
            needed = table[: -(-computed // group.block_size)] if group.is_full_attention else []
            if missing := sorted(set(needed) - save.blocks):
                self.state.report(SAVED_BLOCKS, request_id, f"it is not given the blocks {missing[:8]}")

    def on_blocks_freed(self, blocks: list[int]) -> None:
        for (direction, request_id), transfer in self.state.transfers.pending.items():
            if used := sorted(transfer.blocks.intersection(blocks)):
                shown = f"{used[:8]}{' and more' * (len(used) > 8)}"
                message = f"blocks {shown} were freed, but the connector has not yet reported their {direction}"
                self.state.report(BLOCKS_IN_USE.broken_as(f"under a {direction}"), request_id, message)


class LoadChecks(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._loaded: dict[str, Transfer] = {}
        """The loads whose request has not been scheduled or looked up since."""

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        if event.name in (ev.LOOKUP, ev.REQUEST_FINISHED):
            self._loaded.pop(event.request_id or "", None)

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction != "load":
            return
        request_id, offered = transfer.life.request_id, len(transfer.span)
        self._loaded[request_id] = transfer
        if transfer.excess:
            message = f"the connector offered {offered} tokens, and is asked for {offered + transfer.excess}"
            self.state.report(OFFERED, request_id, message)
        if transfer.asynchronous and self.state.probe.loads_are_unordered:
            for batch in self.state.batches.in_flight.values():
                self._check_overlap(transfer, batch)

    def _check_overlap(self, load: Transfer, batch: Batch) -> None:
        """A block can only have changed hands if the request that writes it has lost its place since."""
        sizes, running = [it.block_size for it in self.state.limits.groups], set(self.state.probe.running())
        for writer, row in batch.rows.items():
            if writer in running and row.is_wanted and row.context is row.track.context:
                continue
            for table, size in zip(row.context.tables, sizes, strict=True):
                written = table[max(row.start, 0) // size : -(-(row.start + row.count) // size)]
                if shared := sorted(load.blocks.intersection(written) - {0}):
                    message = (
                        f"its load starts into blocks {shared[:8]}, which batch {batch.step} writes for {writer!r}"
                    )
                    self.state.report(LOAD_UNDER_A_BATCH, load.life.request_id, message, others=(writer,))

    def on_schedule(self, batch: Batch) -> None:
        for request_id in [it for it in self._loaded if it in batch.rows]:
            load, row = self._loaded.pop(request_id), batch.rows[request_id]
            if row.track.life is load.life and row.start > load.span.stop:
                message = (
                    f"it goes on from position {row.start}, but the connector offered only {load.span.stop} tokens"
                )
                self.state.report(OFFERED, request_id, message)


class _Collection(Observer):
    """Reports come only with a model output, so an engine has to keep stepping until it has them all."""

    _is_asleep = False

    def on_rest(self, *, crashed: bool) -> None:
        state = self.state
        is_waited_for = state.transfers.pending or state.transfers.are_followed
        self._is_asleep = bool(is_waited_for) and not (crashed or state.probe.has_work or state.probe.paused)

    def on_end(self) -> None:
        state = self.state
        if self._is_asleep and state.transfers.are_followed and not state.transfers.pending:
            if count := state.transfers.copies_in_flight:
                state.report(COLLECTED.broken_as("a copy"), None, f"it has stopped stepping with {count} in flight")
            elif pinned := sorted(state.probe.pins):
                state.report(UNPINNED, None, f"no copy is in flight, and the blocks {pinned[:8]} are still pinned")
            for request_id in state.transfers.locked:
                state.report(UNLOCKED, request_id, "it has ended, and chunks that its lookup found are still locked")
        for direction, request_id in self.state.transfers.pending if self._is_asleep else ():
            if request_id not in self.state.probe.held:
                continue  # nothing waits for this report
            message = f"its {direction} is pending, but the engine has stopped stepping and will not hear of its end"
            self.state.report_at_the_end(COLLECTED.broken_as(f"a {direction}"), request_id, message)


class _Announcements(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._is_on = state.probe.is_predictable and state.probe.has_connector
        self._has_sync_loads = False

    def on_transfer_start(self, transfer: Transfer) -> None:
        self._has_sync_loads |= not transfer.asynchronous

    def on_schedule(self, batch: Batch) -> None:
        if not self._is_on:
            return
        fields, probe = batch.event.fields, self.state.probe
        due = {
            "kv_connector_metadata": True,
            "has_sync_kv_loads": self._has_sync_loads,
            "has_pending_kv_transfers": any(it in probe.held for _, it in self.state.transfers.pending),
        }
        self._has_sync_loads = False
        for name, is_due in due.items():
            if (
                is_due
                and name in probe.output_fields
                and name not in fields
                and name not in fields.get(ev.UNCOMPARED, ())
            ):
                self.state.report(ANNOUNCED.broken_as(name), None, f"batch {batch.step} has no {name}")


class _RecordedConnector(RecordedAnswers):
    def answer(self, question: Question, args: list[Any], *, diverged: bool) -> ev.Fields:
        name, answers = question.name, self.recorded.get(question, [])
        is_one_more = self.asked[question] >= len(answers)
        if name == ev.COPIED:  # other code's connector may not make the copies that the recorded one made
            self.state.caveat(ACTED_ALONE)
            return {}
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


def _on_one_engine(scenario: s.Scenario) -> s.Scenario:
    alone = edits.with_actions(scenario, lambda it: replace(it, on=None) if getattr(it, "on", None) else it)
    return replace(alone, prefiller={})


def _no_save(send: s.Send) -> s.Send:
    """A `kv_load` of 0 keeps the connector attached."""
    return replace(send, kv_save=False, kv_load=send.kv_load or 0) if send.kv_save else send


class KvConnector(Feature):
    name, share, answer_prefix = "connector", 0.3, "connector"
    observers = (TransferChecks, LoadChecks, _Collection, _Announcements)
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
            _on_one_engine,
            no_actions(lambda it: isinstance(it, s.KvDone | s.Land | s.Fail | s.BetweenEngines)),
        ),
        "a KV load": sends_changed(lambda it: it.kv_load, kv_load=0),
        "a failed KV load": lambda it: edits.with_actions(it, _no_failure),
        "a synchronous KV load": no_options("kv_load_sync"),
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
        # Nor can it be computed again after a synchronous load, or from a Mamba state that has absorbed it.
        most = length - (send.kv_load_sync or bool(state.probe.state_groups))
        stored = 0 if is_futile else min(send.kv_load or 0, most)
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
        role = rng.choice([{}, {}, {"kv_role": "kv_producer"}])
        return {"kv_transfer_config": {"kv_load_failure_policy": rng.choice(["recompute", "fail"]), **role}}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        block = engine.setting("block_size")
        load = rng.choice([0, block, 2 * block, len(send.prompt) // block * block, len(send.prompt)])
        saves = rng.random() < 0.4
        if engine.engine.get("kv_transfer_config", {}).get("kv_role") == "kv_producer":
            load, saves = 0, True
        return {
            "kv_load": load,
            "kv_load_sync": bool(load) and rng.random() < 0.25,
            "kv_save": saves,
            "kv_save_on_abort": not saves or rng.random() < 0.6,
            "kv_lookup_delay": rng.choice([0, 0, 0, 2]),
        }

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
