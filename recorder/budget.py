"""Keep a trace within --keep, over all its streams: those that are being recorded, and those of earlier runs.

Each stream's writer uses only what it has claimed. To claim more it locks the trace, adds up all files and claims, and
drops windows (a checkpoint and the segments after it) until the sum fits. Streams of format 1 are left out.
"""

import contextlib
import fcntl
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from vllm_trace.recorder.settings import DEFAULT_KEEP
from vllm_trace.traces.format import layout

_PAGE, _LEAST_BY_DEFAULT = 4096, 2**25
_MARKS = 8 * _PAGE
"""Held back for a stream's folder and its small files."""


class NoRoom(Exception):
    """The disk budget is used up, and nothing more can be dropped."""


@dataclass(eq=False)
class _Window:
    stream: "_Stream"
    files: list[tuple[int, str]] = field(default_factory=list)
    size: int = 0
    is_saved: bool = False


@dataclass(eq=False)
class _Stream:
    folder: Path
    is_live: bool
    is_clean: bool
    claim: int
    windows: list[_Window] = field(default_factory=list)


def on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


class Budget:
    def __init__(self, stream: Path, keep: int | None) -> None:
        self._stream, self._trace = stream, stream.parent
        if not keep:
            available = shutil.disk_usage(stream).free + _size(self._scan(None))
            keep = min(DEFAULT_KEEP, max(available // 2, _LEAST_BY_DEFAULT))
        self.keep = keep
        self.share = keep
        """One live stream's part of the budget, as of the last claim."""
        self._claimed, self._next_checkpoint = 0, self.keep // 8

    def take(self, size: int, new_start: int | None = None) -> None:
        """Reserve space before a write. If it is for a checkpoint, `new_start` is the segment that follows it."""
        if new_start is not None:
            self._next_checkpoint = min(size * 5 // 4 + 2 * _PAGE, self.keep // 3)
        if size > self._claimed:
            descriptor = os.open(self._trace, os.O_RDONLY)
            try:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                self._claim(size + _PAGE, new_start)
            finally:
                os.close(descriptor)
        self._claimed -= size

    def _claim(self, size: int, new_start: int | None) -> None:
        streams = self._scan(new_start)
        self.share = max(self.keep // sum(it.is_live for it in streams), 1)
        if size > self.keep // 2:
            raise NoRoom  # before anything is dropped for it
        wanted = size + min(self.share // 32, 2**23)
        while _size(streams) + wanted > self.keep and (window := self._next_to_drop(streams, _size(streams) + size)):
            _drop(window)
            streams = [it for it in streams if it.windows or it.is_live]
        # A stream's only window must not have to go before the checkpoint that follows it is written.
        is_alone = new_start is None and any(it.folder == self._stream and len(it.windows) == 1 for it in streams)
        if (room := self.keep - _size(streams) - (self._next_checkpoint if is_alone else 0)) < size:
            raise NoRoom
        layout.write_atomically(self._stream / layout.CLAIM, b"%d\n" % min(wanted, room))
        self._claimed = min(wanted, room) - _PAGE

    def _next_to_drop(self, streams: list[_Stream], needed: int) -> _Window | None:
        """Runs that ended well go first. Runs that didn't and saved windows stay, while they take at most half."""
        windows = [it for stream in streams for it in stream.windows[: -1 if stream.is_live else None]]
        plain, saved = ([it for it in windows if it.is_saved == wanted] for wanted in (False, True))
        crashed = [it for it in plain if not it.stream.is_live and not it.stream.is_clean]
        live = sorted((it for it in plain if it.stream.is_live), key=lambda it: -_size([it.stream]))
        endings = [it for it in crashed if it is it.stream.windows[-1]]
        first_saved = {it for it in saved[:2] if it is saved[0] or _follows(it, saved[0])}
        precious = [it for it in crashed if it not in endings] + [it for it in saved if it not in first_saved] + endings
        is_too_much = sum(it.size for it in (*crashed, *saved)) > self.keep // 2
        order = [it for it in plain if it.stream.is_clean] + (precious if is_too_much else []) + live
        return next(iter(order + (precious if needed > self.keep else [])), None)

    def _scan(self, new_start: int | None) -> list[_Stream]:
        streams = []
        for folder in (self._trace / name for name in layout.stream_names(os.listdir(self._trace))):
            is_own = folder == self._stream
            is_live, claim = is_own or _is_live(folder), 0
            with contextlib.suppress(OSError, ValueError):
                claim = int((folder / layout.CLAIM).read_bytes()) if is_live and not is_own else 0
            with contextlib.suppress(FileNotFoundError):
                stream = _Stream(folder, is_live, (folder / layout.CLEAN).exists(), claim)
                if _find_windows(stream, new_start if is_own else None) or is_live:
                    streams.append(stream)
        return streams


def _is_live(folder: Path) -> bool:
    """Whether a stream may still be written. One with no lock file counts as live until it is sealed."""
    return layout.is_recording(folder) or not any((folder / it).exists() for it in (layout.LOCK, layout.SEALED))


def _size(streams: list[_Stream]) -> int:
    return 2 * _PAGE + sum(_MARKS + it.claim + sum(window.size for window in it.windows) for it in streams)


def _follows(window: _Window, earlier: _Window) -> bool:
    return window.stream is earlier.stream and window.files[0][0] == earlier.files[-1][0] + 1


def _find_windows(stream: _Stream, new_start: int | None) -> bool:
    """A window without a checkpoint is a part of the one before. Returns whether the stream has any."""
    sizes = {}
    for entry in os.scandir(stream.folder):
        with contextlib.suppress(FileNotFoundError):
            sizes[entry.name] = on_disk(entry.stat().st_size)
            if entry.name.endswith(".tmp") and not stream.is_live:
                os.unlink(entry.path)  # what a kill left
    marked, checkpoints, findings = (
        set(layout.segment_numbers(sizes, it)) for it in (layout.WINDOW, layout.CHECKPOINT, layout.FINDINGS)
    )
    starts = marked & (checkpoints | {new_start})
    for number, name in sorted((int(it[1]), it[0]) for it in map(layout.NUMBERED.fullmatch, sizes) if it and marked):
        if not stream.windows or (number in starts and number != stream.windows[-1].files[-1][0]):
            stream.windows.append(_Window(stream))
        window = stream.windows[-1]
        window.files.append((number, name))
        window.size += sizes[name]
        window.is_saved |= not findings.isdisjoint((number, number + 1))
    return bool(marked)


def _drop(window: _Window) -> None:
    """Delete a window's files, its marker last, so that what a kill leaves of it is still counted."""
    stream, order = window.stream, {layout.CHECKPOINT: 0, layout.WINDOW: 2}
    for _, name in sorted(window.files, key=lambda it: order.get(Path(it[1]).suffix, 1)):
        (stream.folder / name).unlink(missing_ok=True)
    stream.windows.remove(window)
    if not stream.windows and not stream.is_live:
        shutil.rmtree(stream.folder, ignore_errors=True)
