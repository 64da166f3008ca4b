"""Convert a stream's spool files to Arrow, without holding up the writes to the next one.

A segment's columns are built while its events arrive. When it ends, a thread compresses them and waits for the disk.
A file that can't be converted is left as it is, since readers take both forms.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm_trace.recorder.budget import Budget, NoRoom, on_disk
from vllm_trace.traces.events import Stamped
from vllm_trace.traces.format import layout, spools
from vllm_trace.traces.format.prompts import PromptIndex
from vllm_trace.traces.format.segments import Packing
from vllm_trace.traces.limits import Damaged

_NOT_CONVERTIBLE = (ValueError, TypeError, OverflowError)


class Converter:
    def __init__(self, folder: Path, budget: Budget) -> None:
        self._folder, self._budget = folder, budget
        self._prompts, self._last = PromptIndex(), 0
        self._packing: Packing | None = None
        """Has all events of the segment `_last`. Without it they are read from the spool file."""
        self._thread = ThreadPoolExecutor(1)
        self._job: Generator[Future[Any], None, None] | None = None
        self._awaited: Future[Any] = Future()

    def begin(self, number: int) -> None:
        """Call it before this segment's first events are given to `add`."""
        if self._path(number, layout.WINDOW).exists() or number != self._last + 1:
            self._prompts = PromptIndex()
        self._packing, self._last = Packing(number, self._prompts), number

    def add(self, events: Sequence[Stamped]) -> None:
        try:
            if self._packing is not None:
                self._packing.add(events)
        except _NOT_CONVERTIBLE:
            self._forget()

    def _forget(self) -> None:
        """No later prompt may refer to those of a segment that stays a spool file."""
        self._prompts, self._packing = PromptIndex(), None

    def convert(self, number: int, on_done: Callable[[int], None]) -> None:
        """Start on a segment that has ended. `on_done` gets its size on the disk."""
        self.finish()
        self._job = self._converting(number, on_done)
        self._go_on()

    def poll(self) -> None:
        if self._job is not None and self._awaited.done():
            self._go_on()

    def finish(self) -> None:
        while self._job is not None:
            self._go_on()

    def _go_on(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        if (awaited := next(job, None)) is not None:
            self._job, self._awaited = job, awaited

    def _converting(self, number: int, on_done: Callable[[int], None]) -> Generator[Future[Any], None, None]:
        """All that changes the folder or the budget happens here, on the packer's own thread."""
        spool, draft, size = self._path(number, layout.SPOOL), self._path(number, ".tmp"), 0
        try:
            size = spool.stat().st_size
            if (packing := self._whole(number, spool)) is not None:
                yield (compressed := self._thread.submit(packing.file))
                data = compressed.result()
                self._budget.take(on_disk(len(data)))
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.write(data)
                    file.flush()
                    yield (synced := self._thread.submit(os.fsync, file.fileno()))
                    synced.result()
                if spool.exists():  # else its window was dropped meanwhile
                    draft.replace(spool.with_suffix(layout.PACKED))
                    spool.unlink()
                size = len(data)
        except (OSError, NoRoom, Damaged, *_NOT_CONVERTIBLE):
            self._forget()
        with contextlib.suppress(OSError):
            draft.unlink()
        on_done(size)

    def _whole(self, number: int, spool: Path) -> Packing | None:
        """None for a segment with no event."""
        if self._packing is None or self._last != number:
            self.begin(number)
            assert self._packing is not None
            self._packing.add(spools.read_spool(spool.read_bytes(), last=True))
        packing, self._packing = self._packing, None
        packing.close()
        return packing if packing.rows else None

    def _path(self, number: int, suffix: str) -> Path:
        return self._folder / layout.segment_name(number, suffix)
