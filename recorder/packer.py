"""The packer: a process that takes one engine's events (msgpack frames) out of shared memory, and stores them.

Frames leave the ring only once they are stored. So while the disk fails, or the packer is being replaced, nothing
is lost until the ring is full, and then the engine marks the gap.
"""

import contextlib
import gc
import json
import select
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from vllm_trace.engine.process.spawn import GC_THRESHOLDS
from vllm_trace.engine.tap import unpack
from vllm_trace.recorder.budget import Budget, NoRoom
from vllm_trace.recorder.frontend_notes import Receiver
from vllm_trace.recorder.notice import Notices, say
from vllm_trace.recorder.ring import Ring
from vllm_trace.recorder.settings import read_settings
from vllm_trace.recorder.store import Store
from vllm_trace.recorder.supervisor import Supervisor
from vllm_trace.traces import events as ev
from vllm_trace.traces.format import layout, spools
from vllm_trace.traces.format.checkpoints import pack_checkpoint
from vllm_trace.traces.redaction.redactor import Redactor
from vllm_trace.traces.redaction.scheduler_state import UnknownState

_POLL_SECONDS, _RETRY_SECONDS, _LAST_TRIES = 0.005, 0.25, 4
_CHORE_SECONDS = 0.02
"""Between two looks at the frontend, the converter and the follower."""
_BYTES_A_ROUND = 2**18
_SECONDS_A_THREAD = 0.001
_decode = msgspec.msgpack.Decoder().decode
_NO_ROOM = "--keep left no room, since there was no later checkpoint to start from"


class Packer:
    def __init__(self, stream: Path, ring: Ring, server: list[Any], *, is_first: bool) -> None:
        self._ring, self._notices = ring, Notices(stream)
        settings = read_settings(lambda complaint: None)
        self._store = Store(stream, Budget(stream, settings.keep))
        self._supervisor = Supervisor(self._store, ring, settings, server, self._notices)
        self._redactor = Redactor() if settings.redact else None
        ring.flags[unpack.REDACTS] = settings.redact
        self._read = max(ring.tail, self._store.position)
        self._unpacker = msgpack.Unpacker(max_buffer_size=ring.size)
        """It only finds where the frames end."""
        self._fed = self._began = self._before = self._read
        self._pending: deque[tuple[int, ev.Stamped | None, bytes]] = deque()
        """The position after each frame, its event and what is to be stored. No event stands for a checkpoint."""
        self._frontend = Receiver(stream.parent)
        self._notes: deque[tuple[int, ev.Note]] = deque()
        """The frontend's, each with the position up to which the engine had written when it came."""
        self._last = ev.Stamped(0, 0, ev.End())
        self._in_a_gap = self._has_crashed = False
        self._chores_at = 0.0
        self._has_lost_the_key = self._redactor is not None and not is_first and self._read > 0

    @property
    def is_done(self) -> bool:
        return self._read == self._ring.head and not self._pending

    def work(self) -> bool:
        """Store the frames that have arrived. Returns False if a write failed."""
        try:
            if has_chores := time.monotonic() >= self._chores_at:
                self._receive_notes()
            if not self._pending and (self._notes or not self.is_done):
                self._take_frames()
            while self._pending:
                self._store_some()
            self._ring.release(self._read)
            if has_chores:
                self._chores_at = time.monotonic() + _CHORE_SECONDS
                self._store.converter.poll()
                with contextlib.suppress(NoRoom):
                    self._supervisor.poll(self._last.step)
        except OSError as error:
            self._notices.once("disk", f"the trace can't be written: {error}. vLLM carries on, and we keep trying.")
            return False
        return True

    def _take_frames(self) -> None:
        started_ns = self._ring.started_ns
        for kind, step, nanoseconds, values in self._frames():
            time_us = (nanoseconds - started_ns) // 1000
            if self._has_lost_the_key:  # only now is it known at which step
                self._has_lost_the_key = False
                self._last = ev.Stamped(step - (kind == unpack.SCHEDULE), time_us, ev.End())
                self._begin_gap("the packer died, and with it the key that the tokens were redacted with")
            try:
                self._take(kind, step, time_us, values)
            except Exception as error:
                self._begin_gap(f"the packer failed with {type(error).__name__} on a frame of step {step}")
        self._take_notes(self._read)

    def _frames(self) -> Iterator[Any]:
        """Those of this round. While one is being handled, `_read` is its end."""
        stop, ends = min(self._ring.head, self._fed + _BYTES_A_ROUND), []
        self._unpacker.feed(self._ring.read(self._fed, stop))
        self._fed = stop
        with contextlib.suppress(msgpack.OutOfData):
            while True:
                self._unpacker.skip()
                ends.append(self._began + self._unpacker.tell())
        first, data = self._read, memoryview(self._ring.read(self._read, ends[-1]) if ends else b"")
        for end in ends:
            start, self._read = self._read, end
            yield _decode(data[start - first : end - first])

    def _receive_notes(self) -> None:
        notes = self._frontend.receive()
        self._notes += ((self._ring.head, it) for it in notes if self._redactor is None)

    def _take_notes(self, position: int) -> None:
        """Each comes after the outputs that led to it, and none after the engine's end."""
        while self._notes and self._notes[0][0] <= position:
            note, has_ended = self._notes.popleft()[1], isinstance(self._last.event, ev.End | ev.Crash)
            if self._frontend.is_ours(note) and not (has_ended or self._in_a_gap or self._store.is_broken_off):
                stamped = self._last._replace(event=note)
                self._pending.append((self._before, stamped, spools.frame(stamped)))

    def _take(self, kind: str, step: int, time_us: int, values: list[Any]) -> None:
        if kind == unpack.CHECKPOINT:
            self._take_checkpoint(unpack.unpack_checkpoint(step, time_us, values))
        elif not self._in_a_gap or kind in ("crash", "end"):
            event = unpack.unpack(kind, values)
            if kind == "submit":
                self._frontend.note_a_request(values[0])
            elif kind == "end":
                self._receive_notes()
                self._take_notes(self._ring.head)
            if self._redactor is not None:
                event = self._redactor.redact(event)
            # Nobody needs the times within an empty step, of which a waiting engine makes a thousand a second.
            is_timeless = kind == "answer" or (isinstance(event, ev.Schedule | ev.ModelOutput) and not event.req_ids)
            stamped = ev.Stamped(step, self._last.time_us if is_timeless else time_us, event)
            self._pending.append((self._read, stamped, spools.frame(stamped)))
            self._last, self._before = stamped, self._read

    def _take_checkpoint(self, checkpoint: ev.Checkpoint) -> None:
        if self._redactor is not None:
            try:
                checkpoint, self._redactor = self._redactor.redact_checkpoint(checkpoint)
            except Exception as error:
                why = f"it holds numbers in {error}" if isinstance(error, UnknownState) else type(error).__name__
                self._notices.once("redact", f"a checkpoint could not be redacted ({why}), and is not stored.")
                self._supervisor.ask_again_later()
                return
        self._in_a_gap = False
        self._pending.append((self._read, None, pack_checkpoint(checkpoint)))
        self._before = self._read

    def _begin_gap(self, why: str) -> None:
        if not self._in_a_gap:
            self._in_a_gap, gap = True, self._last._replace(event=ev.Gap(why))
            self._pending.append((self._read, gap, spools.frame(gap)))
            self._notices.once(why[:24], f"{why}. The trace has a gap, and vLLM carries on.")

    def _store_some(self) -> None:
        store, (position, first, data) = self._store, self._pending[0]
        try:
            if first is None:
                store.next_segment(data)
                store.append([], position)
                self._supervisor.took_checkpoint(len(data))
                self._pending.popleft()
            elif self._ends_the_segment(store.size, first.event):
                store.next_segment()
            else:
                self._append()
        except NoRoom:
            self._supervisor.check_size(len(data))
            latest = first or self._last
            gap = latest._replace(step=latest.step - isinstance(latest.event, ev.Schedule), event=ev.Gap(_NO_ROOM))
            if not store.is_broken_off:
                store.append([(gap, spools.frame(gap))], self._read, is_last=True)
            self._pending.clear()
            self._in_a_gap = store.is_broken_off = True
            self._supervisor.ask_for_a_checkpoint()

    def _ends_the_segment(self, size: int, event: ev.Event) -> bool:
        return size >= self._store.segment_bytes and ev.is_entry(event)

    def _append(self) -> None:
        taken, size, room = list[tuple[int, ev.Stamped, bytes]](), self._store.size, self._store.segment_bytes
        for position, stamped, data in self._pending:
            if stamped is None or (size >= room and taken and self._ends_the_segment(size, stamped.event)):
                break
            taken.append((position, stamped, data))
            size += len(data)
        self._store.append([it[1:] for it in taken], taken[-1][0])
        self._ring.release(taken[-1][0])
        for _, (_, _, event), _ in taken:
            self._pending.popleft()
            if isinstance(event, ev.Gap):
                self._store.is_broken_off = True
                self._supervisor.ask_for_a_checkpoint()
            self._has_crashed |= isinstance(event, ev.Crash)
            if isinstance(event, ev.End) and not self._has_crashed:
                layout.mark(self._store.folder / layout.CLEAN)

    def finish(self) -> None:
        """Store the rest and seal the stream, after the engine has ended."""
        self._supervisor.stop()
        self._receive_notes()
        failures = int(not self.work())
        while not self.is_done and failures < _LAST_TRIES:
            if not self.work():
                failures += 1
                time.sleep(_RETRY_SECONDS)
        with contextlib.suppress(OSError):
            if not self.is_done:
                layout.mark(self._store.folder / layout.INCOMPLETE)
            self._store.seal()


def tune() -> None:
    """Events are many lists with no cycles. And the thread that compresses must let new ones be stored."""
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    sys.setswitchinterval(_SECONDS_A_THREAD)


def main() -> None:
    tune()
    # A supervisor signals the whole service. We end with the engine, once its last words are stored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    stream, (ring, descriptor, is_first, *server) = Path(sys.argv[1]), json.loads(sys.argv[2])
    lifeline = socket.socket(fileno=descriptor)
    try:
        packer, pause = Packer(stream, Ring(ring), server, is_first=is_first), 0.0
        while not select.select([lifeline], [], [], pause)[0]:
            pause = _RETRY_SECONDS if not packer.work() else _POLL_SECONDS if packer.is_done else 0.0
        packer.finish()
    except Exception as error:
        if is_first:  # the engine starts one after another
            say(f"{stream}: the packer failed with {type(error).__name__}: {error}.")


if __name__ == "__main__":
    main()
