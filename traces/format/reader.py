"""Open a trace, folder or zip, and read one of its streams. Nothing here writes, or runs what it reads."""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import FORMAT, Stamped
from vllm_trace.traces.format import checkpoints, layout
from vllm_trace.traces.format.archive import open_zip
from vllm_trace.traces.format.layout import Origin
from vllm_trace.traces.format.prompts import Prompts
from vllm_trace.traces.format.segments import (
    PackedRows,
    columns_of,
    own_prompt_tokens,
    read_packed,
    stored_columns,
    type_checked,
)
from vllm_trace.traces.format.spools import SpooledRows, read_spool
from vllm_trace.traces.limits import Damaged, read_file

_Folder = Path | zipfile.Path
Rows = PackedRows | SpooledRows
_READ_ERRORS = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, RuntimeError, NotImplementedError)


class LiveFinding(NamedTuple):
    """A check that broke while the server ran."""

    segment: int
    step: int
    rule: str
    request: str | None


class Trace:
    """One engine's recording. Of several, the default is the first that crashed, else the first."""

    def __init__(self, path: str | os.PathLike[str], stream: str | None = None) -> None:
        self.path = Path(path)
        self.damage: str | None = None
        """The first damage that a pass over `events` has met."""
        self._last_whole_step = 0
        try:
            self._cut = _is_cut_zip(self.path)
            self._root = _find_root(self.path, self._cut)
            self.format = _read_format(self._root, self.path)
            folders = [self._root / name for name in layout.stream_names(_names(self._root))]
            self.streams: list[str] = [it.name for it in folders if layout.segment_numbers(_names(it))]
        except (Damaged, *_READ_ERRORS) as error:
            raise InputError(f"{self.path} can't be read: {error}.") from error
        if not self.streams:
            raise InputError(f"{self.path} is empty: no vLLM engine started while it was recorded.")
        self._choose(stream)
        self.header = self._read_header()
        """The engine as it stood after start-up."""

    def _choose(self, stream: str | None) -> None:
        if stream is None and len(self.streams) > 1:
            for name in self.streams:
                self._open(name)
                if self.crash() is not None:
                    return
        names = [it for it in (stream, f"engine-{stream}") if it in self.streams] if stream else self.streams
        if not names:
            raise InputError(f"{self.path} has no stream {stream!r}; it has {', '.join(self.streams)}.")
        self._open(names[0])

    def _open(self, stream: str) -> None:
        self.stream, self._folder = stream, self._root / stream
        self.prompts = Prompts(self._own_prompt_tokens)

    def _read_header(self) -> ev.Fields:
        gap = None
        for _, _, event in self.events():
            if isinstance(event, ev.Start):
                self._starts_up = self.damage is None
                return event.fields
            gap = gap or (event.message if isinstance(event, ev.Gap) else None)
        if gap is not None and self.damage is None:
            raise InputError(f"{self.path} is empty: {gap}.")
        cause = self.damage or "it ends before the engine's description"
        raise InputError(f"{self.path} is truncated and holds no whole step: {cause}. Copy it again.")

    @property
    def vllm(self) -> str:
        """The version of the vLLM that was recorded."""
        return str(self.header["vllm"])

    @property
    def is_recording(self) -> bool:
        return isinstance(self._folder, Path) and layout.is_recording(self._folder)

    @property
    def is_snapshot(self) -> bool:
        return (self._folder / layout.SNAPSHOT).exists()

    def segment_numbers(self, *suffixes: str) -> list[int]:
        return layout.segment_numbers(_names(self._folder), *suffixes)

    def origins(self) -> list[Origin]:
        """The places that a replay can start from, in order. There is at least one."""
        found = []
        for number in self.segment_numbers(layout.CHECKPOINT):
            with contextlib.suppress(Damaged):
                head = self._file(number, layout.CHECKPOINT, checkpoints.HEAD.size)
                found.append(Origin(number, checkpoints.step_of_checkpoint(head), True))
        starts_up = self._starts_up and self.segment_numbers()[:1] == [1] and not (found and found[0].segment == 1)
        own = [Origin(1, self.header.get("steps_before", 0), False)]
        return own + found if starts_up or not found else found

    def checkpoint(self, number: int) -> ev.Checkpoint:
        """The checkpoint before this segment. Raises `Damaged`."""
        with self._naming_the_file(number, layout.CHECKPOINT):
            return checkpoints.read_checkpoint(self._file(number, layout.CHECKPOINT))

    def crash(self) -> ev.Crash | None:
        """The exception that ended the engine, if any. Only the last segment is read."""
        events = (it.event for it in self._until_damage(self.segment_numbers()[-1]))
        return next((event for event in events if isinstance(event, ev.Crash)), None)

    def has_a_gap(self, first: int, stop: int) -> bool:
        """Whether events are missing in these segments, by the files' names and the contents of the last one."""
        is_whole = set(range(first, min(stop, first + 2**20))) <= set(self.segment_numbers())
        return not is_whole or any(isinstance(it.event, ev.Gap) for it in self._until_damage(stop - 1))

    def live_findings(self) -> list[LiveFinding]:
        found = []
        for number in self.segment_numbers(layout.FINDINGS):
            with contextlib.suppress(Damaged, ValueError, TypeError, KeyError, OverflowError, RecursionError):
                for it in json.loads(self._file(number, layout.FINDINGS)):
                    request = it["request"] and str(it["request"])
                    found.append(LiveFinding(number, int(it["step"]), str(it["rule"]), request))
        return found

    def events(self, first: int = 1, last: int | None = None) -> Iterator[Stamped]:
        """Every event in order, of all segments or of these. After a gap or damage they go on at a checkpoint."""
        numbers, saved = self.segment_numbers(), set(self.segment_numbers(layout.CHECKPOINT))
        latest, expected, is_broken = None, first, False
        for number in (it for it in numbers if first <= it <= (last or it)):
            skipped, resumes = number != expected, number in saved
            if skipped and not resumes and latest is not None:
                self.note_missing(range(expected, number), latest)
            if (skipped or (latest is None and number > 1)) and not resumes:
                continue
            if skipped and latest is not None and not is_broken:
                yield latest._replace(event=ev.Gap(self.damage or "the next steps were dropped, to keep the size"))
            try:
                if resumes and (latest is None or skipped or is_broken):
                    for latest in opening(self.checkpoint(number), with_header=latest is None):  # noqa: B020
                        yield latest
                    is_broken = False
                for latest in self._read(number, is_last=number == numbers[-1]):
                    is_broken |= isinstance(latest.event, ev.Gap)
                    yield latest
                expected = number + 1
            except Damaged as error:
                self.note_damage(str(error), latest)
        if last is None:
            yield from self.ending(latest, expected)

    def note_missing(self, numbers: range, latest: Stamped | None = None) -> None:
        """That is damage, unless their window is being dropped. Its marker is the last of it to go."""
        unstarted = set(self.segment_numbers(layout.WINDOW)) - set(self.segment_numbers(layout.CHECKPOINT))
        if not any(it in numbers for it in unstarted):
            self.note_damage(f"{self.stream}/{layout.segment_name(numbers.start, layout.PACKED)} is missing", latest)

    def ending(self, latest: Stamped | None, expected: int) -> Iterator[Stamped]:
        """Note it as damage if the segment `expected` should be there. Yields a gap if the recorder gave up."""
        if self._cut:
            self.damage = None
            self.note_damage("the zip file is cut short", latest)
        elif _sealed_count(self._folder) >= expected:
            self.note_damage(f"{self.stream}/{layout.segment_name(expected, layout.PACKED)} is missing", latest)
        if (self._folder / layout.INCOMPLETE).exists():
            yield (latest or Stamped(0, 0, ev.End()))._replace(event=ev.Gap("the recorder could not write to the disk"))

    def note_damage(self, how: str, latest: Stamped | None) -> None:
        """`latest` is the last event before it. Only the first damage is kept."""
        if self.damage is None:
            self.damage, self._last_whole_step = how, latest.step if latest else 0

    @property
    def truncation(self) -> str | None:
        """One line for the user, if a pass over `events` has met damage."""
        if self.damage is None:
            return None
        cause = f"after step {self._last_whole_step}: {self.damage}"
        return f"{self.path} is truncated {cause}. Copy it again to get the rest."

    def rows(self, number: int, earlier: Rows | None = None) -> Rows:
        """A segment, as far as it can be read. `earlier` is what it was last time."""
        if isinstance(earlier, PackedRows):
            return earlier
        try:
            is_packed, data = self._segment(number)
        except Damaged:
            return SpooledRows(b"")
        return PackedRows(data, self.prompts.join) if is_packed else SpooledRows(data, earlier)

    def columns(self, number: int, names: Sequence[str]) -> Any:
        """These columns of a segment, as one record batch. Raises `Damaged` unless it is whole and packed."""
        return stored_columns(self._file(number, layout.PACKED), names)

    def salvaged_columns(self, number: int) -> tuple[Any, str | None]:
        """All columns of a segment in any form, as far as it can be read event by event, and any damage."""
        events: list[Stamped] = []
        try:
            events.extend(self._read(number, is_last=number == self.segment_numbers()[-1]))
        except Damaged as error:
            return columns_of(events), str(error)
        return columns_of(events), None

    def _until_damage(self, number: int) -> Iterator[Stamped]:
        with contextlib.suppress(Damaged):
            yield from self._read(number, is_last=True)

    def _read(self, number: int, *, is_last: bool) -> Iterator[Stamped]:
        with self._naming_the_file(number, layout.PACKED):
            is_packed, data = self._segment(number)
        with self._naming_the_file(number, layout.PACKED if is_packed else layout.SPOOL):
            if is_packed:
                yield from read_packed(data, self.prompts.join)
            else:
                yield from type_checked(read_spool(data, last=is_last))

    def _segment(self, number: int) -> tuple[bool, bytes]:
        # The packer may replace the spool file between our first two tries.
        for suffix in (layout.PACKED, layout.SPOOL):
            with contextlib.suppress(_Missing):
                return suffix == layout.PACKED, self._file(number, suffix)
        return True, self._file(number, layout.PACKED)

    def _own_prompt_tokens(self, number: int) -> Any:
        try:
            return own_prompt_tokens(self._file(number, layout.PACKED))
        except Damaged:
            return ()

    def _file(self, number: int, suffix: str, most: int = -1) -> bytes:
        try:
            return read_file(self._folder / layout.segment_name(number, suffix), most)
        except (FileNotFoundError, KeyError):
            raise _Missing("is missing") from None
        except _READ_ERRORS as error:
            raise Damaged(f"can't be read ({error})") from error

    @contextlib.contextmanager
    def _naming_the_file(self, number: int, suffix: str) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            raise Damaged(f"{self.stream}/{layout.segment_name(number, suffix)} {error}") from error


class _Missing(Damaged):
    pass


def opening(checkpoint: ev.Checkpoint, *, with_header: bool) -> Iterator[Stamped]:
    """The events with which reading resumes at a checkpoint. Its batches in flight are left out."""
    if with_header:
        yield Stamped(checkpoint.step, checkpoint.time_us, ev.Start(checkpoint.header))
    yield Stamped(checkpoint.step, checkpoint.time_us, ev.Resume())
    yield from (it for it in checkpoint.inherited if not isinstance(it.event, ev.Schedule))


def _names(folder: _Folder) -> list[str]:
    return [entry.name for entry in folder.iterdir()] if folder.is_dir() else []


def _sealed_count(folder: _Folder) -> int:
    try:
        return int(read_file(folder / layout.SEALED, 20))
    except (Damaged, KeyError, *_READ_ERRORS):
        return 0


def _is_cut_zip(path: Path) -> bool:
    if not path.is_file() or zipfile.is_zipfile(path):
        return False
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _find_root(path: Path, cut: bool) -> _Folder:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that `trace record` wrote, or its .zip.")
    if (path.is_dir() and not _names(path)) or (path.is_file() and not path.stat().st_size):
        raise InputError(f"{path} is empty. Give the folder that `trace record` wrote, or its .zip.")
    root: _Folder = path
    if path.is_file():
        if not cut and not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a trace. A trace is a whole folder, or a .zip of one.")
        top = zipfile.Path(open_zip(path, cut=cut))
        inside = [top, *(entry for entry in top.iterdir() if entry.is_dir())]
        root = next((folder for folder in inside if (folder / layout.MANIFEST).exists()), top)
    if cut and not ((root / layout.MANIFEST).exists() and any(it.is_dir() and _names(it) for it in root.iterdir())):
        raise InputError(f"{path} is a truncated zip file, and holds no whole step. Copy it again.")
    if not (root / layout.MANIFEST).exists():
        raise InputError(f"{path} is not a trace: it has no {layout.MANIFEST}. Give the trace's top folder.")
    return root


def _read_format(root: _Folder, path: Path) -> int:
    try:
        version = json.loads(read_file(root / layout.MANIFEST))["format"]
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path}: {layout.MANIFEST} is truncated or damaged. Copy the trace again.")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, newer than this vllm-trace reads ({FORMAT}). Upgrade vllm-trace."
        )
    return version
