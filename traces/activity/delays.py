"""Say what held a request back in each step that passed it over, and which requests held that.

The scheduler doesn't say why it skips a request. The reason is inferred from the SchedulerOutputs, the engine's limits,
and the answers of its connector and its grammars.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.lives import Stays
from vllm_trace.traces.activity.load import Load
from vllm_trace.traces.activity.run import Run
from vllm_trace.traces.summary import dig

FRONTEND, BATCH = "the frontend", "a running batch"
TRANSFER, GRAMMAR = "a KV transfer", "its grammar"
BUDGET, SEQS, BLOCKS, UNKNOWN = "the token budget", "max_num_seqs", "KV blocks", "another reason"
_MOST_HOLDERS = 5


@dataclass
class Delay:
    reason: str
    seconds: float
    requests: list[str]
    """Those that held most of what it waited for."""


class Delays:
    """Follows one request from its submit on."""

    def __init__(self, run: Run, number: int, load: Callable[[], Load]) -> None:
        """`load` reads more of the trace, and is called only if KV blocks may have been lacking."""
        self._run, self._number, self._id, self._load = run, number, run.requests.ids[number], load
        span = int(run.requests.submit_step[number]), min(int(run.requests.end_step[number]), run.last_step)
        self._running, self._waiting = run.running.within(*span), run.waiting.within(*span)
        self._own_waits = Stays(*(it[self._waiting.request == number] for it in self._waiting))
        self._spent: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        """For each reason, the steps and their microseconds."""
        self._tokens: Counter[str] = Counter()
        """What others took of the budgets that left it out."""
        self._outside: str | None = None
        is_busy = len(self._running.within(span[0], span[0]).request)
        self._now: tuple[str | None, int, int] = (
            None if run.requests.is_inherited[number] else BATCH if is_busy else FRONTEND,
            span[0],
            run.requests.arrival_us[number],
        )

    def on_event(self, step: int, time_us: int, event: ev.Event) -> None:
        if isinstance(event, ev.Schedule):
            self._change(self._reason(step, event), step, time_us)
        elif isinstance(event, ev.ModelOutput) and self._id in event.finished_recving:
            self._outside = None
        elif isinstance(event, ev.Answer) and event.request_id == self._id:
            value = event.fields.get("value")
            if event.name == ev.GRAMMAR_READY:
                self._outside = None if value else GRAMMAR
            elif event.name == ev.LOOKUP and isinstance(value, list) and len(value) == 2:
                self._outside = TRANSFER if value[0] is None or all(value) else None

    def _change(self, reason: str | None, step: int, time_us: int) -> None:
        before, at, since = self._now
        if before is not None:
            self._spent[before].append((at, max(time_us - int(since), 0)))
        self._now = reason, step, time_us

    def _reason(self, step: int, batch: ev.Schedule) -> str | None:
        if self._id in batch.req_ids:
            self._outside = None
            return None
        if self._outside is not None:
            return self._outside
        is_waiting = len(self._own_waits.within(step, step).request)
        running = self._running.within(step, step).request
        if is_waiting and len(running) >= self._run.setting("scheduler.max_num_running_reqs"):
            return SEQS
        is_spent = sum(batch.num_scheduled_tokens) >= self._run.setting("scheduler.max_num_scheduled_tokens")
        if is_spent and (is_waiting or self._number in running):
            self._tokens.update(dict(zip(batch.req_ids, batch.num_scheduled_tokens, strict=True)))
            return BUDGET
        if not is_waiting:
            return None
        return BLOCKS if batch.preempted_req_ids or self._lacks_blocks(step) else UNKNOWN

    def _lacks_blocks(self, step: int) -> bool:
        """It does, or the oldest waiting request does, which no other may pass."""
        run, load, waiting = self._run, self._load(), self._waiting.within(step, step)
        first = [self._number, int(waiting.request.min())]
        was_preempted = waiting.first[np.isin(waiting.request, first)].max() > run.requests.submit_step[first].max() + 1
        tokens = (load.prompt_tokens[first] + load.generated_tokens[first] * was_preempted).max() + 1
        groups = dig(run.trace.header, "kv_cache_config", "fields", "kv_cache_groups")
        needed = np.ceil(tokens / run.setting("scheduler.block_size")) * (
            len(groups) if isinstance(groups, list) else 1
        )
        used = load.blocks_used[min(load.index_of(step), len(load.blocks_used) - 1)] if len(load.blocks_used) else 0
        return bool(needed > run.num_blocks - used)

    def ended(self, time_us: int) -> list[Delay]:
        """The longest first."""
        self._change(None, 0, time_us)
        delays = [Delay(it, sum(us for _, us in own) / 1e6, self._holders(it)) for it, own in self._spent.items()]
        return sorted((it for it in delays if it.seconds), key=lambda it: -it.seconds)

    def _holders(self, reason: str) -> list[str]:
        if reason == BUDGET:
            return [it for it, _ in self._tokens.most_common(_MOST_HOLDERS)]
        if reason not in (SEQS, BLOCKS, BATCH):
            return []
        (steps, spent), stays, requests = np.array(self._spent[reason]).T, self._running, self._run.requests
        until = np.append(0, np.cumsum(spent))
        shares = until[np.searchsorted(steps, stays.last, side="right")] - until[np.searchsorted(steps, stays.first)]
        if reason == BLOCKS:
            shares *= self._load().prompt_tokens[stays.request] + self._load().generated_tokens[stays.request]
        held: Counter[int] = Counter()
        for number, share in zip(stays.request.tolist(), shares.tolist(), strict=True):
            held[number] += share * (number != self._number)
        return [requests.ids[it] for it, share in held.most_common(_MOST_HOLDERS) if share]
