"""Make a fresh engine go on from a checkpoint: its scheduler, its grammars, its batches in flight and its worker."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from vllm_trace.engine.features import FEATURES
from vllm_trace.engine.interface import Inherited
from vllm_trace.engine.serde.revive import revive
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.standins.link import Link, ours, replaced
from vllm_trace.engine.tap.checkpoint import CORE_STATE
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev

_FIRST_CALL_ID = 2**62


class Restored:
    def __init__(self, core: Any, link: Link, saved: ev.Checkpoint) -> None:
        """Put the checkpoint into an engine that is built but not yet tapped."""
        self._core, self._link = core, link
        extras = saved.header.get(ev.AT_CHECKPOINT, {})
        self._waiting_calls = extras.get("waiting_calls", [])
        self._hash_scope = extras.get(ev.BLOCK_HASHES)
        self._repeat_waiting_calls()
        _fall_asleep(core.model_executor, extras.get("sleeping_tags", ()))
        if self._hash_scope and core.request_block_hasher is not None:
            core.request_block_hasher = _with_recorded_hashes(core.request_block_hasher, link)
        _, self._batches, self._has_deferred, counters, self._pins = revive(
            saved.state, core.scheduler, core.request_block_hasher
        )
        for name in counters.keys() & CORE_STATE:
            setattr(core, name, type(getattr(core, name))(counters[name]))
        self._answers = [it.event for it in saved.inherited if isinstance(it.event, ev.Answer)]
        for feature in FEATURES:
            feature.restore(core, link)

    def _repeat_waiting_calls(self) -> None:
        """The engine is still empty, and passes for busy. So all that a pause does is to leave its callback."""
        core = self._core
        with replaced(core, "has_work", lambda: True):
            for call_id, call in enumerate(self._waiting_calls, _FIRST_CALL_ID):
                name, args = call["name"], thaw(call["args"])
                if name not in calls.PAUSING_CALLS:
                    raise ValueError(f"{name!r} is no call that pauses")
                if call["queued"]:
                    core._handle_client_request(EngineCoreRequestType.UTILITY, (0, call_id, name, args))
                else:
                    getattr(core, name)(*args, **thaw(call["kwargs"]))

    def requeue_batches_in_flight(self) -> None:
        """Called once the engine is tapped. It also tells the tap what it would know by now."""
        core, tap = self._core, self._link.tap
        assert tap is not None
        tap.pins.update(self._pins)
        tap.pauses.adopt(self._waiting_calls)
        for call_id, call in enumerate(self._waiting_calls, _FIRST_CALL_ID):
            tap.expect_reply(call_id, call["name"])
        if self._hash_scope:
            tap.hashes.start(self._hash_scope)
        for feature in tap.features:
            feature.resume(core, self._answers)
        for number, batch in self._batches:
            tap.note_batch(number, batch)
            deferred = self._has_deferred and number == self._batches[-1][0]
            sampled, launched = core.model_executor.relaunch(batch, number, deferred=deferred)
            if deferred:
                core.deferred_step = (batch, launched)
            else:
                core.batch_queue.appendleft((sampled, batch, launched))
        if self._link.worker is not None:
            self._link.worker.inherit(self._for_the_worker())

    def _for_the_worker(self) -> dict[str, Inherited]:
        scheduler, found = self._core.scheduler, {}
        coming = [self._link.world.inherited_tokens(number) for number, _ in self._batches]
        for request_id, request in scheduler.requests.items():
            tokens = [*request.all_token_ids, *(token for batch in coming for token in batch.get(request_id, ()))]
            tables = scheduler.kv_cache_manager.get_block_ids(request_id)
            found[request_id] = Inherited(request, request.num_prompt_tokens, tokens, tables)
        return found


def _fall_asleep(executor: Any, tags: Iterable[str]) -> None:
    executor.sleeping_tags = set(map(str, tags))
    if "is_sleeping" in vars(executor):  # newer releases derive it
        executor.is_sleeping = bool(executor.sleeping_tags)


def _with_recorded_hashes(hasher: Callable[[Any], list[bytes]], link: Link) -> Callable[[Any], list[bytes]]:
    """vLLM's hasher decides when a block gets its hash. Where the server's is known, that takes its place."""

    @ours
    def recorded(request: Any, first: int, count: int) -> list[bytes]:
        known = link.world.answer(ev.BLOCK_HASHES, request.request_id, [first, count])["value"]
        return list(map(bytes.fromhex, known))

    def hash_new_blocks(request: Any) -> list[bytes]:
        first = len(request.block_hashes)
        own = hasher(request)
        known = recorded(request, first, len(own)) if own else []
        if not known:
            return own
        request.block_hashes.extend(known)
        try:
            return known + hasher(request)
        finally:
            del request.block_hashes[first:]

    return hash_new_blocks
