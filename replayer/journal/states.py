"""Write down each request's state after each step. This runs in the engine's process, during a replay."""

from collections.abc import Callable
from pathlib import Path

from vllm_trace.replayer.journal.changes import MOST_TOKENS, Chunk, State
from vllm_trace.replayer.journal.checksums import FREE_BLOCKS, MODEL_INPUT, FieldChecksums
from vllm_trace.replayer.journal.store import Holdings, Store
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import LifeKey

_MISSING = object()
_NOBODY = ("", 0)


class StateWriter(Observer):
    def __init__(self, state: RunState, path: str, source_around: Callable[[str, int], dict[int, str]]) -> None:
        super().__init__(state)
        self._store, self._source_around = Store(Path(path)), source_around
        self._store.clear()
        self._holdings = Holdings(self._store)
        self._states: dict[LifeKey, State] = {}
        self._chunks: dict[LifeKey, Chunk] = {}
        self._unwritten: set[LifeKey] = set()
        self._fields: dict[str, None] = {}
        self._raised: Raised | None = None
        self._step = 0
        self._checksums = FieldChecksums()
        self._turned, self._since = False, state.step + 1

    def on_event(self, event: ev.Event) -> None:
        self._turned |= isinstance(event, ev.Turn)
        if isinstance(event, ev.Crash):
            self._raised = Raised.of(event)

    def on_model_input(self, batch: Batch) -> None:
        if (given := batch.given) is not None:
            model_input = given.req_ids, given.ids, given.positions, given.slots
            self._checksums.note(batch.step, MODEL_INPUT, _NOBODY, model_input)

    def on_rest(self, *, crashed: bool) -> None:
        turned, self._turned = self._turned, False
        if not (turned or crashed):
            return
        state, step = self.state, max(self._raised.step if self._raised else 0, self.state.step, 1)
        lives, found = state.lives.latest, state.probe.every_state(MOST_TOKENS)
        states = {lives[it].key if it in lives else (it, 0): fields for it, fields in found.items()}
        for life, fields in (*((it, {}) for it in self._states.keys() - states.keys()), *states.items()):
            if fields != (before := self._states.get(life, {})):
                self._change(step, life, before, fields)
        self._step = step
        self._states, free = states, state.probe.num_free_blocks
        self._checksums.note(step, FREE_BLOCKS, _NOBODY, free)
        used = state.limits.num_blocks - 1 - free  # the null block is nobody's
        self._store.rows["steps"].append((step, self._checksums.packed(), used, len(state.batches.in_flight)))
        if self._store.is_due:
            self.write()

    def _change(self, step: int, life: LifeKey, before: State, fields: State) -> None:
        changed = {name: value for name, value in fields.items() if before.get(name, _MISSING) != value}
        removed = list(before.keys() - fields.keys())
        for name in (*changed, *removed):
            self._checksums.note(step, name, life, fields.get(name))
        chunk = self._chunks.get(life)
        if chunk is None or not chunk.has_room_for(step):
            self._store_chunk(life)
            chunk = self._chunks[life] = Chunk(before)
        chunk.changes.append((step, changed, removed))
        self._unwritten.add(life)
        if len(fields) + len(removed) > len(before):
            self._fields.update(dict.fromkeys(fields))
        if "block_ids" in changed or "block_ids" in removed:
            self._holdings.keep(step, life, blocks := fields.get("block_ids", ()))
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
            checksummed=self._checksums.fields,
            runner=type(self.state.probe.worker and self.state.probe.worker.last).__name__,
            findings=self.state.findings,
            sources={(it.file, it.line): self._source_around(it.file, it.line) for it in frames},
        )

    def close(self) -> None:
        self.write()
        self._store.close()
