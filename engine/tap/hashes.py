"""Record the block hashes that a replay can't compute when it starts from a checkpoint that the server took.

That checkpoint holds hashes made from real cache salts and embeddings, which a trace never has. Later requests hit
those blocks only if they get the server's hashes too. Each hash includes the one before it, so a salted request needs
its first, and one with embeddings those of its prompt. A redacted trace has other tokens, and needs them all.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from vllm_trace.engine.tap.log import Log
from vllm_trace.traces import events as ev

_Mark = tuple[Any, int, Any]
"""A request, how many hashes it had, and the last of them."""


class HashNotes:
    """Notes requests' new block hashes. It wraps the scheduler only once `start` is called."""

    def __init__(self, scheduler: Any, log: Log) -> None:
        self._scheduler, self._log = scheduler, log
        self._watched: set[str] = set()
        self.scope: str | None = None

    def start(self, scope: str) -> None:
        """Begin to note hashes. Called at a checkpoint, which holds those that the running requests have so far."""
        scheduler = self._scheduler
        if self.scope is None:
            scheduler.add_request = functools.partial(self._add_request, scheduler.add_request)
            scheduler.update_from_output = functools.partial(self._update_from_output, scheduler.update_from_output)
        self.scope = scope
        self._watched = {name for name, request in scheduler.requests.items() if self._needed(request)}

    def _needed(self, request: Any) -> float:
        """How many of a request's hashes are recorded."""
        if self.scope == ev.ALL_HASHES:
            return math.inf
        if request.prompt_embeds is not None:
            block_size: int = self._scheduler.kv_cache_manager.block_pool.hash_block_size
            return math.ceil(len(request.prompt_embeds) / block_size)
        return bool(request.cache_salt)

    def _add_request(self, method: Callable[..., Any], request: Any) -> Any:
        mark = self._log.attempt(self._watch, request)
        try:
            return method(request)
        finally:
            if mark is not None:
                self._log.attempt(self._note, [mark])

    def _watch(self, request: Any) -> _Mark | None:
        """Begin to watch a new request, or the streaming session that it updates."""
        requests = self._scheduler.requests
        session = requests.get(request.request_id)
        if not self._needed(session or request):
            return None
        if len(self._watched) > 2 * len(requests):
            self._watched.intersection_update(requests)
        self._watched.add(request.request_id)
        return (request, 0, None) if session is None else _mark(session)

    def _update_from_output(self, method: Callable[..., Any], scheduler_output: Any, model_runner_output: Any) -> Any:
        if not self._watched:
            return method(scheduler_output, model_runner_output)
        marks = self._log.attempt(self._marks, scheduler_output)
        try:
            return method(scheduler_output, model_runner_output)
        finally:
            self._log.attempt(self._note, marks or ())

    def _marks(self, scheduler_output: Any) -> list[_Mark]:
        requests, watched = self._scheduler.requests, self._watched
        scheduled = scheduler_output.num_scheduled_tokens
        return [_mark(requests[it]) for it in scheduled if it in watched and it in requests]

    def _note(self, marks: list[_Mark]) -> None:
        for request, count, last in marks:
            hashes, needed = request.block_hashes, self._needed(request)
            has_only_grown = not count or (len(hashes) >= count and hashes[count - 1] is last)
            first = count if has_only_grown else 0
            if new := hashes[first : int(min(len(hashes), needed))]:
                fields = {"first": first, "hashes": [it.hex() for it in new]}
                self._log.emit(ev.Note, ev.BLOCK_HASHES, request.request_id, fields)
            if len(hashes) >= needed and not request.resumable:
                self._watched.discard(request.request_id)


def _mark(request: Any) -> _Mark:
    hashes = request.block_hashes
    return request, len(hashes), hashes[-1] if hashes else None
