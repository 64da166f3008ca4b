"""Write down each request's state after each step. This runs in the engine's process, during a replay."""

import zlib
from collections.abc import Callable
from pathlib import Path

from vllm_trace.replayer.books import Books, Observer
from vllm_trace.replayer.journal.changes import MOST_TOKENS, Chunk, State
from vllm_trace.replayer.journal.store import Holdings, Store
from vllm_trace.traces import events as ev
from vllm_trace.traces.lives import LifeKey
from vllm_trace.traces.raised import Raised

_IN_ALL_RELEASES = ("num_computed_tokens", "num_output_placeholders", "num_tokens")
_MISSING = object()


class StateWriter(Observer):
    def __init__(self, books: Books, path: str, source_around: Callable[[str, int], dict[int, str]]) -> None:
        super().__init__(books)
        self._store, self._source_around = Store(Path(path)), source_around
        self._store.clear()
        self._holdings = Holdings(self._store)
        self._states: dict[LifeKey, State] = {}
        self._chunks: dict[LifeKey, Chunk] = {}
        self._unwritten: set[LifeKey] = set()
        self._fields: dict[str, None] = {}
        self._raised: Raised | None = None
        self._step = self._checksum = self._checksum_before = 0
        self._turned, self._since = False, books.step + 1

    def seen(self, event: ev.Event) -> None:
        self._turned |= isinstance(event, ev.Turn)
        if isinstance(event, ev.Crash):
            self._raised = Raised.of(event)

    def settled(self, *, crashed: bool) -> None:
        turned, self._turned = self._turned, False
        if not (turned or crashed):
            return
        books, step = self.books, max(self._raised.step if self._raised else 0, self.books.step, 1)
        lives, found = books.lives.latest, books.probe.every_state(MOST_TOKENS)
        states = {lives[it].key if it in lives else (it, 0): state for it, state in found.items()}
        for life, state in (*((it, {}) for it in self._states.keys() - states.keys()), *states.items()):
            if state != (before := self._states.get(life, {})):
                self._change(step, life, before, state)
        if step != self._step:
            self._step, self._checksum_before = step, self._checksum
        self._states, free = states, books.probe.num_free_blocks
        held = sorted((life, *map(it.get, _IN_ALL_RELEASES)) for life, it in states.items() if "status" in it)
        self._checksum = zlib.crc32(repr((held, free)).encode(), self._checksum_before)
        used = books.limits.num_blocks - 1 - free  # the null block is nobody's
        self._store.rows["steps"].append((step, self._checksum, used, len(books.batches.in_flight)))
        if self._store.is_due:
            self.write()

    def _change(self, step: int, life: LifeKey, before: State, state: State) -> None:
        changed = {name: value for name, value in state.items() if before.get(name, _MISSING) != value}
        removed = list(before.keys() - state.keys())
        chunk = self._chunks.get(life)
        if chunk is None or not chunk.has_room_for(step):
            self._store_chunk(life)
            chunk = self._chunks[life] = Chunk(before)
        chunk.changes.append((step, changed, removed))
        self._unwritten.add(life)
        if len(state) + len(removed) > len(before):
            self._fields.update(dict.fromkeys(state))
        if "block_ids" in changed or "block_ids" in removed:
            self._holdings.keep(step, life, blocks := state.get("block_ids", ()))
            self._holdings.add(step, life, blocks)

    def _store_chunk(self, life: LifeKey) -> None:
        if life in self._unwritten:
            self._unwritten.remove(life)
            chunk = self._chunks[life]
            self._store.rows["states"].append((*life, chunk.changes[0][0], chunk.pack()))

    def write(self) -> None:
        for life in list(self._unwritten):
            self._store_chunk(life)
        self._chunks = {life: chunk for life, chunk in self._chunks.items() if life in self._states}
        frames = self._raised.traceback if self._raised else ()
        self._store.write(
            since=self._since,
            through=self._step,
            fields=list(self._fields),
            findings=self.books.findings,
            sources={(it.file, it.line): self._source_around(it.file, it.line) for it in frames},
        )

    def close(self) -> None:
        self.write()
        self._store.close()
