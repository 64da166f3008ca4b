"""Index a recording for the viewer's timeline: each request's phase and KV blocks at each step. It needs no engine."""

import itertools
import zlib
from dataclasses import dataclass

from vllm_trace.replayer.differences import comparable, in_common
from vllm_trace.replayer.journal.store import BUCKET, ENGINE, OPEN, Holdings, Phase, Store
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.client_ids import response_id
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.seek import by_step, following
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import Life, Lives, Prefills


@dataclass(eq=False, slots=True)
class _Lane:
    serial: int
    life: Life
    client_id: str | None
    first: int
    phase: Phase = Phase.WAITING
    in_flight: int = 0
    loads_async: bool = False
    saving: bool = False
    input_checksum: int = 0
    written: tuple[Phase, bool] | None = None


class Indexer:
    def __init__(self, store: Store) -> None:
        self._store, self._holdings, self._lives = store, Holdings(store), Lives()
        self._prefills = Prefills()
        self._latest: dict[str, _Lane] = {}
        self._alive: set[_Lane] = set()
        self._touched: set[_Lane] = set()
        self._batches: dict[int, list[_Lane]] = {}
        self._step = self._made = self._serial = self._checksum = 0
        self._marks = itertools.count()
        self._crash: Raised | None = None

    def run(self, trace: Trace, *, follows: bool) -> None:
        for made, step, event in by_step(following(trace, self._write) if follows else trace.events()):
            if step > self._step:
                self._end_step()
                if step // BUCKET > self._step // BUCKET:
                    self._store.rows["alive"] += [(step // BUCKET, lane.serial) for lane in self._alive]
                self._step = step
                if self._store.is_due:
                    self._store.write(through=step - 1)
            self._made = made
            self._add_event(event)
        self._write()
        self._store.write(done=True, truncated=trace.truncation)

    def _write(self) -> None:
        self._end_step()
        self._store.write(through=self._step, lives=self._serial, crash=self._crash)

    def _add_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Schedule | ev.Rewrite | ev.Output | ev.Crash):
            self._checksum = zlib.crc32(repr(comparable(in_common(event))).encode(), self._checksum)
        match event:
            case ev.Schedule():
                self._schedule(event)
            case ev.ModelOutput():
                self._model_output(event)
            case ev.Output():
                for delivery in self._lives.output(event):
                    delivery.life.output.clear()
                    if delivery.finish_reason and not delivery.late:
                        self._mark(delivery.life.request_id, "finish")
            case ev.Submit():
                self._submit(event)
            case ev.Abort():
                for request_id in event.req_ids:
                    if self._lives.end(request_id, "abort"):  # a server sends each through two queues
                        self._mark(request_id, "abort")
            case ev.Call() if event.name not in calls.CHORES:
                self._store.rows["marks"].append((ENGINE, self._step, next(self._marks), "call"))
            case ev.Answer() if lane := self._latest.get(event.request_id or ""):
                self._answer(event, lane)
            case ev.Resume():
                self._lives.resume()
                self._batches.clear()
                for lost in self._alive:
                    lost.life.finish_reason, lost.in_flight, lost.saving = "gap", 0, False
                self._touched |= self._alive
                self._end_step()
            case ev.Crash():
                self._crash = self._crash or Raised.of(event)

    def _mark(self, request_id: str, mark: str) -> _Lane | None:
        if lane := self._latest.get(request_id):
            self._store.rows["marks"].append((lane.serial, self._step, next(self._marks), mark))
            self._touched.add(lane)
            if mark in ("finish", "update") and lane.phase != Phase.ENDED and lane.life.resumable:
                idle = lane.life.idle
                if idle or mark == "finish" or lane.phase == Phase.WAITING_FOR_INPUT:
                    lane.phase = Phase.WAITING_FOR_INPUT if idle else Phase.WAITING
        return lane

    def _submit(self, event: ev.Submit) -> None:
        what, life = self._lives.submit(event)
        self._prefills.submit(event, what, life)
        if what == "submit":
            self._serial += 1
            external_id = event.fields.get("external_req_id")
            client_id = external_id and response_id(external_id)
            lane = self._latest[event.request_id] = _Lane(self._serial, life, client_id, self._step)
            self._alive.add(lane)
            self._write_lifetime(lane, OPEN)
            life.forget_tokens()
        if submitted := self._mark(event.request_id, what):
            submitted.input_checksum = zlib.crc32(repr(event.prompt_token_ids).encode(), submitted.input_checksum)

    def _schedule(self, event: ev.Schedule) -> None:
        for victim in filter(None, map(self._latest.get, event.preempted_req_ids)):
            victim.phase = Phase.PREEMPTED
            self._holdings.keep(self._step, victim.life.key, ())
            self._touched.add(victim)
        batch = self._batches[self._made] = []
        prefilling = self._prefills.in_batch(event)
        for row, request_id in enumerate(event.req_ids):
            if lane := self._latest.get(request_id):
                lane.phase = Phase.PREFILL if request_id in prefilling else Phase.DECODE
                if lane.phase == Phase.PREFILL:  # a Schedule doesn't hold the prompts that it runs
                    self._checksum = zlib.crc32(lane.input_checksum.to_bytes(4), self._checksum)
                lane.in_flight += 1
                batch.append(lane)
                if tables := event.block_ids[row]:
                    self._hold(lane, tables)
        self._touched.update(batch)

    def _hold(self, lane: _Lane, tables: list[list[int]]) -> None:
        self._holdings.add(self._step, lane.life.key, [block for table in tables for block in table if block])

    def _model_output(self, event: ev.ModelOutput) -> None:
        for lane in self._batches.pop(event.batch, ()):
            lane.in_flight -= 1
            self._touched.add(lane)
        for request_id in event.finished_recving:
            if (loaded := self._mark(request_id, "transfer")) and loaded.phase == Phase.WAITING_FOR_KV:
                loaded.phase = Phase.WAITING
        for request_id in event.finished_sending:
            if saved := self._mark(request_id, "transfer"):
                saved.saving = False

    def _answer(self, event: ev.Answer, lane: _Lane) -> None:
        value, args = event.fields.get("value"), event.fields.get("args")
        if event.name == ev.LOOKUP and value:
            lane.loads_async = bool(value[1])
        elif event.name == ev.ALLOCATED and args and args[1] and lane.loads_async:
            lane.phase, lane.loads_async = Phase.WAITING_FOR_KV, False
            self._hold(lane, args[0])
            self._touched.add(lane)
        elif event.name == ev.REQUEST_FINISHED and value:
            lane.saving = bool(value[0])
            self._touched.add(lane)

    def _end_step(self) -> None:
        rows = self._store.rows
        for lane in self._touched:
            if lane.life.finish_reason is not None:
                lane.phase = Phase.WAITING_FOR_KV if lane.saving else Phase.ENDED
            if lane.written != (now := (lane.phase, lane.in_flight > 0)):
                rows["phases"].append((lane.serial, self._step, *now))
                lane.written = now
            if lane.phase == Phase.ENDED:
                self._holdings.keep(self._step, lane.life.key, ())
                if not lane.in_flight and lane in self._alive:
                    self._alive.remove(lane)
                    self._write_lifetime(lane, self._step)
        self._touched.clear()
        rows["steps"].append((self._step, self._checksum, self._holdings.used, len(self._batches)))

    def _write_lifetime(self, lane: _Lane, last: int) -> None:
        self._store.rows["lives"].append((lane.serial, *lane.life.key, lane.client_id, lane.first, last))
