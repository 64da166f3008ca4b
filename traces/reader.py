"""Open a trace, folder or zip, and read one of its streams. Nothing here writes, or runs what it reads."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.traces import layout
from vllm_trace.traces.archive import salvage
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import FORMAT, Crash, Fields, Gap, Stamped, Start
from vllm_trace.traces.segments import Damaged, read_packed, read_spool

_Folder = Path | zipfile.Path
_READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError, NotImplementedError)


class Trace:
    """One engine's recording. Of several, the default is the first that crashed, else the first."""

    def __init__(self, path: str | os.PathLike[str], stream: str | None = None) -> None:
        self.path = Path(path)
        self.damage: str | None = None
        """Why the last full pass over `events` ended before the recording did."""
        try:
            self._cut = _is_cut_zip(self.path)
            self._root = _find_root(self.path, self._cut)
            self.format = _read_format(self._root, self.path)
            started = [name for name in layout.stream_names(_names(self._root)) if self._numbers(name)]
        except _READ_ERRORS as error:
            raise InputError(f"{self.path} can't be read: {error}.") from error
        self.streams: list[str] = started
        if not self.streams:
            raise InputError(f"{self.path} is empty: no vLLM engine started while it was recorded.")
        self.stream = self._choose(stream)
        self.header = self._read_header()
        """The engine as it stood after start-up."""

    def _read_header(self) -> Fields:
        first = next(self.events(), None)
        if first is not None and isinstance(first.event, Gap):
            raise InputError(f"{self.path} is empty: {first.event.message}.")
        if first is None or not isinstance(first.event, Start) or "vllm" not in first.event.fields:
            cause = self.damage or "it ends before the engine's description"
            raise InputError(f"{self.path} is truncated and holds no whole step: {cause}. Copy it again.")
        return first.event.fields

    @property
    def vllm(self) -> str:
        """The version of the vLLM that was recorded."""
        return str(self.header["vllm"])

    @property
    def is_recording(self) -> bool:
        folder = self._root / self.stream
        return isinstance(folder, Path) and layout.is_recording(folder)

    def events(self) -> Iterator[Stamped]:
        """Every event in order, up to any damage."""
        last = None
        try:
            for last in self._read(self.stream):
                yield last
        except Damaged as error:
            self.damage = str(error)
        if self._cut:
            self.damage = "the zip file is cut short"
        if last is not None and (self._root / self.stream / layout.INCOMPLETE).exists():
            yield last._replace(event=Gap("the recorder could not write to the disk"))

    def segment_numbers(self) -> list[int]:
        return self._numbers(self.stream)

    def segment(self, number: int) -> tuple[str, bytes]:
        """Its file's name and contents. Raises `Damaged`."""
        try:
            return _read_segment(self._root / self.stream, number)
        except _READ_ERRORS as error:
            raise Damaged(f"can't be read ({error})") from error

    def truncation(self, steps: int) -> str | None:
        """One line for the user, if a pass over `events` met damage after so many steps."""
        if self.damage is None:
            return None
        return f"{self.path} is truncated after step {steps}: {self.damage}. Copy it again to get the rest."

    def _choose(self, stream: str | None) -> str:
        if stream is None:
            several = len(self.streams) > 1
            return next((name for name in self.streams if several and self._crashed(name)), self.streams[0])
        for name in (stream, f"engine-{stream}"):
            if name in self.streams:
                return name
        raise InputError(f"{self.path} has no stream {stream!r}; it has {', '.join(self.streams)}.")

    def _crashed(self, stream: str) -> bool:
        try:
            return any(isinstance(it.event, Crash) for it in self._read(stream, self._numbers(stream)[-1]))
        except Damaged:
            return False

    def _numbers(self, stream: str) -> list[int]:
        folder = self._root / stream
        return layout.segment_numbers(_names(folder)) if folder.is_dir() else []

    def _read(self, stream: str, first: int = 1) -> Iterator[Stamped]:
        folder = self._root / stream
        last = max(*self._numbers(stream), _sealed_count(folder))
        for number in range(first, last + 1):
            name = layout.segment_name(number, layout.PACKED)
            try:
                name, data = _read_segment(folder, number)
                if name.endswith(layout.PACKED):
                    yield from read_packed(data)
                else:
                    yield from read_spool(data, last=number == last)
            except (Damaged, *_READ_ERRORS) as error:
                cause = error if isinstance(error, Damaged) else f"can't be read ({error})"
                raise Damaged(f"{stream}/{name} {cause}") from error


def _names(folder: _Folder) -> list[str]:
    return [entry.name for entry in folder.iterdir()]


def _read_segment(folder: _Folder, number: int) -> tuple[str, bytes]:
    # The packer may replace the spool file between our first two tries.
    for suffix in (layout.PACKED, layout.SPOOL, layout.PACKED):
        name = layout.segment_name(number, suffix)
        try:
            return name, (folder / name).read_bytes()
        except (FileNotFoundError, KeyError):
            continue
    raise Damaged("is missing")


def _sealed_count(folder: _Folder) -> int:
    try:
        return int((folder / layout.SEALED).read_bytes())
    except (KeyError, ValueError, *_READ_ERRORS):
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
        top = zipfile.Path(salvage(path.read_bytes()) if cut else path)
        inside = [top, *(entry for entry in top.iterdir() if entry.is_dir())]
        root = next((folder for folder in inside if (folder / layout.MANIFEST).exists()), top)
    if cut and not ((root / layout.MANIFEST).exists() and any(it.is_dir() and _names(it) for it in root.iterdir())):
        raise InputError(f"{path} is a truncated zip file, and holds no whole step. Copy it again.")
    if not (root / layout.MANIFEST).exists():
        raise InputError(f"{path} is not a trace: it has no {layout.MANIFEST}. Give the trace's top folder.")
    return root


def _read_format(root: _Folder, path: Path) -> int:
    try:
        version = json.loads((root / layout.MANIFEST).read_bytes())["format"]
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path}: {layout.MANIFEST} is truncated or damaged. Copy the trace again.")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, newer than this vllm-trace reads ({FORMAT}). Upgrade vllm-trace."
        )
    return version
