"""Write the files of one engine's stream within the disk budget. traces/format/layout.py describes them.

Any method may raise OSError or `NoRoom`, and can then be called again.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from vllm_trace.recorder.budget import Budget, NoRoom, on_disk
from vllm_trace.traces.events import Fields
from vllm_trace.traces.format import layout, spools
from vllm_trace.traces.format.prompts import PromptIndex
from vllm_trace.traces.format.segments import pack
from vllm_trace.traces.limits import Damaged

_SMALLEST_SEGMENT, _LARGEST_SEGMENT, _LARGEST_WINDOW = 2**14, 2**23, 2**29
_MOST_FINDINGS = 8
"""The most that are saved for one segment."""


class Store:
    def __init__(self, folder: Path, budget: Budget) -> None:
        """Open the stream, and go on where an earlier packer was killed."""
        self.folder, self.budget = folder, budget
        self.position = self.size = 0
        """How much of the ring's data is stored, and the size of the newest spool file."""
        self.since_a_start = self._in_the_window = 0
        """Bytes packed since the last window that has a checkpoint began, and since the last of any kind."""
        self._window_sizes: dict[int, int] = {}
        self._prompts, self._packed = PromptIndex(), 0
        self.is_broken_off = False
        """Whether the last stored event is a gap."""
        names = os.listdir(folder)
        for name in (it for it in names if it.endswith(".tmp")):
            (folder / name).unlink()
        self.number = max([1, *layout.segment_numbers(names)])
        for number in layout.segment_numbers(names, layout.SPOOL):
            blocks = spools.unblock(self._path(number, layout.SPOOL).read_bytes())
            self.position = max(self.position, blocks.position)
            self.size = blocks.end if number == self.number and blocks.end >= len(spools.MAGIC) else 0
        if self.number == 1:
            layout.mark(self._path(1, layout.WINDOW))
        if self._path(self.number - 1, layout.SPOOL).exists():
            self._pack(self.number - 1)

    def _path(self, number: int, suffix: str) -> Path:
        return self.folder / layout.segment_name(number, suffix)

    @property
    def segment_bytes(self) -> int:
        return min(max(self.budget.share // 24, _SMALLEST_SEGMENT), _LARGEST_SEGMENT)

    @property
    def window_bytes(self) -> int:
        return min(self.budget.share // 8, _LARGEST_WINDOW)

    def append(self, frames: Sequence[bytes], position: int, *, is_last: bool = False) -> None:
        """Append to the spool file. A last frame, which tells of a gap, fits in what the budget holds back."""
        if not self._path(self.number, layout.SPOOL).exists():
            self.size = 0  # dropped for a checkpoint that then didn't fit
        data = (b"" if self.size else spools.MAGIC) + spools.block(frames, position)
        if not is_last:
            self.budget.take(on_disk(self.size + len(data)) - on_disk(self.size))
        descriptor = os.open(self._path(self.number, layout.SPOOL), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.truncate(self.size)  # what a failed write left
            file.seek(self.size)
            file.write(data)
        self.size, self.position = self.size + len(data), position

    def next_segment(self, checkpoint: bytes | None = None) -> None:
        """Pack the current segment and begin the next. With a checkpoint, that begins a window."""
        number = self.number + 1
        if checkpoint is not None or self._in_the_window >= self.window_bytes:
            layout.mark(self._path(number, layout.WINDOW))
        if checkpoint is not None:
            self.budget.take(on_disk(len(checkpoint)) + on_disk(1), number)
            layout.write_atomically(self._path(number, layout.CHECKPOINT), checkpoint)
        layout.mark(self._path(number, layout.SPOOL))
        self.number, self.size = number, 0
        self._pack(number - 1)
        if self._path(number, layout.WINDOW).exists():
            self._window_sizes[number], self._in_the_window = self.since_a_start, 0
        if checkpoint is not None:
            self.is_broken_off = False
            self._started_at(number)

    def _started_at(self, number: int) -> None:
        before = self._window_sizes.get(number, 0)
        self.since_a_start -= before
        self._window_sizes = {it: size - before for it, size in self._window_sizes.items() if it > number}

    def _pack(self, number: int) -> None:
        """Convert a spool file to Arrow. One that can't be converted is left as it is: readers take both forms."""
        spool, size = self._path(number, layout.SPOOL), 0
        if self._path(number, layout.WINDOW).exists() or number != self._packed + 1:
            self._prompts = PromptIndex()
        self._packed = number
        try:
            size = spool.stat().st_size
            if events := list(spools.read_spool(spool.read_bytes(), last=True)):
                data = pack(number, events, self._prompts)
                self.budget.take(on_disk(len(data)))
                if spool.exists():  # else its window was dropped to make that room
                    layout.write_atomically(spool.with_suffix(layout.PACKED), data, durably=True)
                    spool.unlink()
                size = len(data)
        except (OSError, NoRoom, Damaged, ValueError, TypeError, OverflowError):
            self._prompts = PromptIndex()
        self._in_the_window += size
        self.since_a_start += size

    def add_checkpoint(self, number: int, data: bytes) -> None:
        """Store a checkpoint that the follower took. One inside a window only saves time, so few of those are kept."""
        if not any(self._path(number, it).exists() for it in (layout.PACKED, layout.SPOOL)):
            return
        begins_a_window = self._path(number, layout.WINDOW).exists()
        if not begins_a_window:
            if len(data) > self.window_bytes:
                return
            self._thin_out(self.window_bytes - len(data))
        self.budget.take(on_disk(len(data)), number)
        layout.write_atomically(self._path(number, layout.CHECKPOINT), data)
        if begins_a_window:
            self._started_at(number)

    def _thin_out(self, room: int) -> None:
        """Fit the checkpoints inside windows into `room`. Those closest to the one before, for their age, go first."""
        names = os.listdir(self.folder)
        numbers, windows = (layout.segment_numbers(names, it) for it in (layout.CHECKPOINT, layout.WINDOW))
        spare = [(it - before) / (self.number + 1 - it) for before, it in pairwise([0, *numbers])]
        ranked = [it for _, it in sorted(zip(spare, numbers, strict=True), reverse=True) if it not in windows]
        for number in ranked:
            with contextlib.suppress(FileNotFoundError):
                room -= self._path(number, layout.CHECKPOINT).stat().st_size
                if room < 0:
                    self.remove_checkpoint(number)

    def remove_checkpoint(self, number: int) -> None:
        if number > min(layout.segment_numbers(os.listdir(self.folder)), default=number):
            self._path(number, layout.CHECKPOINT).unlink(missing_ok=True)

    def save(self, number: int, findings: Sequence[Fields]) -> None:
        """Store findings, which keeps the window around this segment from being dropped."""
        path = self._path(number, layout.FINDINGS)
        earlier = json.loads(path.read_bytes()) if path.exists() else []
        if len(earlier) < _MOST_FINDINGS:
            data = json.dumps([*earlier, *findings]).encode()
            self.budget.take(on_disk(len(data)))
            layout.write_atomically(path, data)

    def seal(self) -> None:
        for number in layout.segment_numbers(os.listdir(self.folder), layout.SPOOL):
            self._pack(number)
        if self.size or self.number > 1:
            layout.write_atomically(self.folder / layout.SEALED, b"%d\n" % self.number)
        (self.folder / layout.CLAIM).unlink(missing_ok=True)
