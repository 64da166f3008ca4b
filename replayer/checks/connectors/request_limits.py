"""Check that OffloadingConnector keeps the limits that a request sets in its `kv_transfer_params`."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer
from vllm_trace.traces.requests import Life, transfer_params
from vllm_trace.traces.scenario.connectors import MOST_TO_LOAD, MOST_TO_SAVE

WITHIN_ITS_LIMITS = Rule("bounds", "A request's KV is saved and loaded only as far as its limits allow")


class _Unsaved(NamedTuple):
    """A block that one request alone has had, past its limit."""

    life: Life
    limit: int
    step: int
    """Until this batch has run, a copy of the block is of what an earlier request left there."""


class RequestLimits(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        connector = state.probe.connector
        self._known, self._saves_only_prompts = connector.request_settings, connector.saves_only_prompts
        self._groups = [(n, it.block_size) for n, it in enumerate(state.limits.groups) if it.is_full_attention]
        self._unsaved: dict[int, _Unsaved] = {}

    def _limit(self, life: Life, name: str) -> int | None:
        value = (transfer_params(life.submit) or {}).get(name) if name in self._known else None
        return value if type(value) is int and value >= 0 else None

    def _most_to_save(self, life: Life) -> int | None:
        """A session's prompt grows, and one of embeddings has no tokens to count."""
        prompt = len(life.prompt) if self._saves_only_prompts and life.prompt else None
        limits = [it for it in (self._limit(life, MOST_TO_SAVE), prompt) if it is not None]
        return None if life.resumable else min(limits, default=None)

    def on_transfer_start(self, transfer: Transfer) -> None:
        if transfer.direction != "load":
            return
        self._share(None, transfer.tables)
        if (limit := self._limit(transfer.life, MOST_TO_LOAD)) is not None and len(transfer.span) > limit:
            message = f"it loads {len(transfer.span)} tokens, and its {MOST_TO_LOAD} is {limit}"
            self.state.report(WITHIN_ITS_LIMITS.broken_as("a load"), transfer.life.request_id, message)

    def on_schedule(self, batch: Batch) -> None:
        for row in batch.rows.values():
            life = row.track.life
            if row.fresh:  # after a preemption, it may get its own blocks back in other places
                self._share(None, row.context.tables)
            if (limit := self._most_to_save(life)) is not None:
                for number, size in self._groups:
                    own = row.context.tables[number][-(-max(limit, row.start) // size) :]
                    self._unsaved |= dict.fromkeys(own, _Unsaved(life, limit, batch.step))
        for row in batch.rows.values() if self._unsaved else ():
            self._share(row.track.life, row.context.tables)

    def _share(self, life: Life | None, tables: Iterable[Iterable[int]]) -> None:
        """A request may save the blocks that it has, whoever computed them. Only the limits of `life` stay."""
        for block in [it for it in self._unsaved.keys() & chain(*tables) if self._unsaved[it].life is not life]:
            del self._unsaved[block]

    def on_copy(self, source: int, target: int) -> None:
        if (it := self._unsaved.get(source)) and it.step not in self.state.batches.in_flight:
            message = f"its block {source} is saved, though only its first {it.limit} tokens may be"
            self.state.report(WITHIN_ITS_LIMITS.broken_as("a save"), it.life.request_id, message)
