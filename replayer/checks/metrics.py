"""Check the statistics that the scheduler reports against what it did. Operators scale and bill by them."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.replayer.state.transfers import Transfer, failures
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, reads_the_cache, sampling_fields

if TYPE_CHECKING:
    from vllm_trace.engine.statistics import RequestStatistics, Statistics

GAUGES = Rule("metrics", "The gauges of running and waiting requests, KV usage and KV loads are the engine's own")
COUNTERS = Rule("metrics", "The counters of prefix hits, preemptions and drafts add up to what happened")
USAGE = Rule("metrics", "A request's events and its number of cached tokens are those that it had")

_LOCAL, _EXTERNAL = "prefix_cache_stats", "connector_prefix_cache_stats"


@dataclass
class _History:
    events: Counter[str] = field(default_factory=lambda: Counter(QUEUED=1))
    reported: Counter[str] = field(default_factory=Counter)
    prefill: dict[str, int] | None = None
    load: Transfer | None = None
    """One that it has not been scheduled since."""


class Metrics(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        state.probe.on_statistics(self._on_statistics)
        self._histories: defaultdict[Life, _History] = defaultdict(_History)
        self._happened, self._reported = Counter[str](), dict[str, int]()
        self._drafts: dict[str, int] = {}
        """What the batch that is landing should report."""
        self._scheduled_drafts = 0
        self._is_orderly = True
        """No call, session, abort or failed load has come. Releases count those in different ways."""
        self._has_waited = False
        """Some releases count a lookup each time that they try to admit a request."""

    def on_event(self, event: ev.Event) -> None:
        is_upset = isinstance(event, ev.Call) and event.name not in (*calls.CHORES, calls.DUMMY_BATCH)
        self._is_orderly &= not (is_upset or isinstance(event, ev.Abort))

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        if what == "submit":
            submit = self.state.lives.latest[request_id].submit
            self._is_orderly &= not (
                submit.fields.get("resumable") or "prompt_logprob_start" in sampling_fields(submit)
            )

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction == "load":
            self._histories[transfer.life].load = transfer

    def on_schedule(self, batch: Batch) -> None:
        state = self.state
        for request_id in batch.event.preempted_req_ids:
            self._happened["num_preempted_reqs"] += 1
            if life := state.lives.latest.get(request_id):
                self._histories[life].events["PREEMPTED"] += 1
        for row in batch.rows.values():
            if row.fresh:
                self._admit(row)
        self._has_waited |= len(state.lives.open) > len(state.probe.running())

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        """Some releases shorten a prefiller's prompt only after they have counted its lookup."""
        self._is_orderly &= not (event.name == ev.LOOKUP and "num_prompt_tokens" in event.fields.get("edits", ()))

    def _admit(self, row: Row) -> None:
        life, length, probe = row.track.life, len(row.context.tokens), self.state.probe
        history = self._histories[life]
        history.events["SCHEDULED"] += 1
        load, history.load = history.load, None
        local, external = (load.span.start, len(load.span)) if load else (row.start, 0)
        self._is_orderly &= local + external < length  # the last token is computed again, which some count as cached
        again = "preempted_" * (history.prefill is not None)
        if probe.setting("enable_prefix_caching") and reads_the_cache(life.submit):
            self._happened.update({f"{_LOCAL}.{again}queries": length, f"{_LOCAL}.{again}hits": local})
        self._happened.update({f"{_EXTERNAL}.{again}queries": length - local, f"{_EXTERNAL}.{again}hits": external})
        if history.prefill is None:
            counts = {"num_cached_tokens": local + external, "num_external_cached_tokens": external}
            history.prefill = {"num_prompt_tokens": length, **counts}
            if (
                probe.is_plain
                and probe.setting("enable_prefix_caching")
                and not self.state.limits.num_speculative_tokens
            ):
                size = self.state.limits.groups[0].block_size
                history.prefill["num_cache_creation_tokens"] = length // size * size - local

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        self._is_orderly &= not any(failures(event))
        rows, running = [it for it in batch.rows.values() if it.drafts], self.state.probe.running()
        self._drafts, self._scheduled_drafts = {}, sum(len(it.drafts) for it in rows)
        if all(self._is_counted_in_full(it) and it.track.life.request_id in running for it in rows):
            self._drafts["num_accepted_tokens"] = sum(len(it.sampled) - 1 for it in rows)
            self._drafts["num_draft_tokens"] = sum(len(it.drafts) for it in rows)

    def _is_counted_in_full(self, row: Row) -> bool:
        """Releases differ on drafts that only pad a row, were cut short, or whose output is stale."""
        has_grammar = sampling_fields(row.track.life.submit).get("structured_outputs")
        is_current = row.is_wanted and row.context is row.track.context
        is_whole = len(row.drafts) == self.state.limits.num_speculative_tokens
        return is_current and is_whole and bool(row.sampled) and not (row.fresh or has_grammar)

    def _on_statistics(self, stats: "Statistics | None") -> None:
        if stats is None:
            self.state.report(GAUGES.broken_as("none are sent"), None, "a step's output has no SchedulerStats")
            return
        self._check_gauges(stats)
        for name, count in stats.counts.items():
            self._reported[name] = self._reported.get(name, 0) + count
        for name, count in self._drafts.items():
            self._compare(COUNTERS, None, name, stats.counts.get(f"spec_decoding_stats.{name}", 0), count)
        verified = stats.counts.get("spec_decoding_stats.num_verified_tokens", 0)
        self._compare(COUNTERS, None, "num_verified_tokens", verified, min(verified, self._scheduled_drafts))
        for it in stats.requests if self._is_orderly else ():
            if (life := self.state.lives.open.get(it.request_id)) is not None:
                self._check_request(life, it)

    def _compare(self, rule: Rule, request_id: str | None, name: str, reported: float, true: float) -> None:
        if not math.isclose(reported, true, abs_tol=1e-9):
            self.state.report(rule.broken_as(name), request_id, f"{name} is reported as {reported:g}, and is {true:g}")

    def _check_gauges(self, stats: "Statistics") -> None:
        state, probe, gauges = self.state, self.state.probe, stats.gauges
        queues = {name: len(ids) for name, ids in probe.queues().items()}
        running, skipped = queues.pop("running"), gauges.get("num_skipped_waiting_reqs", 0)
        usage = 1 - probe.num_free_blocks / (state.limits.num_blocks - 1)
        waiting = sum(queues.values()) - min(skipped, sum(queues.values()))
        for name, true in {"num_running_reqs": running, "num_waiting_reqs": waiting, "kv_cache_usage": usage}.items():
            self._compare(GAUGES, None, name, gauges.get(name, true), true)
        if (stages := stats.loads_by_stage) and self._is_orderly:
            loads = sum(it.load is not None and it.load.asynchronous for it in self._histories.values())
            staged = sum(map(abs, stages.values()))
            self._compare(
                GAUGES, None, "num_kv_fetch_reqs_by_stage", staged, min(max(staged, loads), waiting + skipped)
            )

    def _check_request(self, life: Life, stats: "RequestStatistics") -> None:
        """Its events come with its next output, so they are complete whenever it has one."""
        history = self._histories[life]
        if stats.events:
            history.reported += stats.events
        for name in history.events | history.reported if history.events.items() != history.reported.items() else ():
            self._compare(USAGE, life.request_id, f"the count of {name}", history.reported[name], history.events[name])
        if history.prefill and not life.delivered and not history.events["PREEMPTED"]:
            for name, true in history.prefill.items() if stats.prefill else ():
                self._compare(USAGE, life.request_id, name, stats.prefill.get(name, true), true)
            if not stats.prefill:
                self.state.report(USAGE.broken_as("none are sent"), life.request_id, "its first output has no counts")

    def on_retire(self, life: Life) -> None:
        self._histories.pop(life, None)

    def on_rest(self, *, crashed: bool) -> None:
        """Counters are compared when the engine is idle, since they come with a later step than what they count."""
        if crashed or not self._is_orderly or self.state.lives.open or self.state.probe.has_work:
            return
        for name, count in self._reported.items():
            true = self._happened[name]
            if not name.startswith("spec_") and not (self._has_waited and "cache" in name and count > true):
                self._compare(COUNTERS, None, name, count, true)
