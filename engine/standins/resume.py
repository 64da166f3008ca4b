"""Make a fresh engine go on from a checkpoint: its scheduler, its grammars, its batches in flight and its worker."""

from typing import Any

from vllm_trace.engine.records import Inherited
from vllm_trace.engine.seams.checkpoint import CORE_STATE
from vllm_trace.engine.standins.blame import Replayed
from vllm_trace.engine.standins.grammar import RecordedGrammar
from vllm_trace.engine.standins.link import Link
from vllm_trace.engine.standins.revive import SavedGrammar, revive
from vllm_trace.traces import events as ev


class Restored:
    def __init__(self, core: Any, link: Link, saved: ev.Checkpoint) -> None:
        """Before the engine is tapped."""
        self._core, self._link = core, link
        _, self._batches, self._has_deferred, counters, self._pins = revive(
            saved.state, core.scheduler, core.request_block_hasher
        )
        vars(core).update({name: int(counters[name]) for name in CORE_STATE if name in counters})
        self._answers = [it.event for it in saved.inherited if isinstance(it.event, ev.Answer)]
        self._structured = [it for it in core.scheduler.requests.values() if it.structured_output_request is not None]
        for request in self._structured:
            self._give_grammar(request)

    def _give_grammar(self, request: Any) -> None:
        structured, saved = request.structured_output_request, request.structured_output_request._grammar
        if isinstance(saved, SavedGrammar) and saved.is_compiling:
            self._core.structured_output_manager.grammar_init(request)
        elif isinstance(saved, SavedGrammar) and saved.error is not None:
            structured._grammar = type(str(saved.error), (Replayed,), {})()
        elif saved is not None:
            structured._grammar = RecordedGrammar(self._link, request.request_id)

    def resume(self) -> None:
        """Once it is."""
        core, tap = self._core, self._link.tap
        assert tap is not None
        tap.outside.pins.update(self._pins)
        for answer in self._answers:
            tap.outside.note(answer)
        for request in self._structured:
            tap.outside.tap_grammar(request.request_id, request.structured_output_request)
        for number, batch in self._batches:
            tap.note_batch(number, batch)
            deferred = self._has_deferred and number == self._batches[-1][0]
            sampled, launched = core.model_executor.relaunch(batch, number, deferred=deferred)
            if deferred:
                core.deferred_step = (batch, launched)
            else:
                core.batch_queue.appendleft((sampled, batch, launched))
        if self._link.worker is not None:
            self._link.worker.inherited = self._for_the_worker()

    def _for_the_worker(self) -> dict[str, Inherited]:
        scheduler, found = self._core.scheduler, {}
        coming = [self._link.world.inherited_tokens(number) for number, _ in self._batches]
        for request_id, request in scheduler.requests.items():
            tokens = [*request.all_token_ids, *(token for batch in coming for token in batch.get(request_id, ()))]
            tables = scheduler.kv_cache_manager.get_block_ids(request_id)
            found[request_id] = Inherited(request, request.num_prompt_tokens, tokens, tables)
        return found
