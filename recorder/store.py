"""Write the files of one engine's stream within the disk budget. traces/format/layout.py describes them.

Any method may raise OSError or `NoRoom`, and can then be called again.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from vllm_trace.recorder.budget import Budget, on_disk
from vllm_trace.recorder.conversion import Converter
from vllm_trace.traces.events import Fields, Stamped
from vllm_trace.traces.format import layout, spools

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
        self.converter = Converter(folder, budget)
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
            self._convert(self.number - 1)
            self.converter.finish()

    def _path(self, number: int, suffix: str) -> Path:
        return self.folder / layout.segment_name(number, suffix)

    @property
    def segment_bytes(self) -> int:
        return min(max(self.budget.share // 24, _SMALLEST_SEGMENT), _LARGEST_SEGMENT)

    @property
    def window_bytes(self) -> int:
        return min(self.budget.share // 8, _LARGEST_WINDOW)

    def append(self, frames: Sequence[tuple[Stamped, bytes]], position: int, *, is_last: bool = False) -> None:
        """Append events, each with its frame. A last one, which tells of a gap, fits in what the budget holds back."""
        path = os.path.join(self.folder, layout.segment_name(self.number, layout.SPOOL))
        if not os.path.exists(path):
            self.size = 0  # dropped for a checkpoint that then didn't fit
        data = (b"" if self.size else spools.MAGIC) + spools.block([frame for _, frame in frames], position)
        if not is_last:
            self.budget.take(on_disk(self.size + len(data)) - on_disk(self.size))
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            if file.seek(0, os.SEEK_END) != self.size:  # a write has failed halfway
                file.truncate(file.seek(self.size))
            file.write(data)
        if not self.size:
            self.converter.begin(self.number)
        self.size, self.position = self.size + len(data), position
        self.converter.add([event for event, _ in frames])

    def next_segment(self, checkpoint: bytes | None = None) -> None:
        """Begin the next segment, and start to convert this one. With a checkpoint, that begins a window."""
        self.converter.finish()
        number = self.number + 1
        if checkpoint is not None or self._in_the_window >= self.window_bytes:
            layout.mark(self._path(number, layout.WINDOW))
        if checkpoint is not None:
            self.budget.take(on_disk(len(checkpoint)) + on_disk(1), number)
            layout.write_atomically(self._path(number, layout.CHECKPOINT), checkpoint)
        layout.mark(self._path(number, layout.SPOOL))
        self.number, self.size = number, 0
        self._convert(number - 1)
        if checkpoint is not None:
            self.converter.finish()
            self.is_broken_off = False
            self._started_at(number)

    def _convert(self, number: int) -> None:
        def count(size: int) -> None:
            self._in_the_window += size
            self.since_a_start += size
            if self._path(number + 1, layout.WINDOW).exists():
                self._window_sizes[number + 1], self._in_the_window = self.since_a_start, 0

        self.converter.convert(number, count)

    def _started_at(self, number: int) -> None:
        before = self._window_sizes.get(number, 0)
        self.since_a_start -= before
        self._window_sizes = {it: size - before for it, size in self._window_sizes.items() if it > number}

    def add_checkpoint(self, number: int, data: bytes) -> None:
        """Store a checkpoint that the follower took. One inside a window only saves time, so few of those are kept."""
        self.converter.finish()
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
        self.converter.finish()
        for number in layout.segment_numbers(os.listdir(self.folder), layout.SPOOL):
            self._convert(number)
            self.converter.finish()
        if self.size or self.number > 1:
            layout.write_atomically(self.folder / layout.SEALED, b"%d\n" % self.number)
        (self.folder / layout.CLAIM).unlink(missing_ok=True)
