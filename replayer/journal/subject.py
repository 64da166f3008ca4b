"""The run that a journal is about, and where that journal lies."""

import contextlib
import hashlib
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_trace.engine.process.package_copy import source_files
from vllm_trace.engine.provision import cache
from vllm_trace.replayer.journal.store import LANES, STATES, Store
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.inputs import locate, locate_code
from vllm_trace.traces.scenario.schema import Scenario

SAVED_RUN = "trace"
_MOST_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Subject:
    """As the arguments of `trace replay`."""

    source: str
    stream: str | None = None
    vllm: str | None = None
    patches: tuple[str, ...] = ()
    code: tuple[str, ...] = ()
    worker: bool | None = None
    follows: bool = False
    """A recording that still goes on is waited for."""
    part: int | None = None
    """Only from the checkpoint before this step to the next. That goes into a file of its own."""

    @property
    def states_file(self) -> str:
        return STATES if self.part is None else f"from-{self.part}.db"

    @property
    def title(self) -> str:
        return " + ".join([self.source + f" on {self.vllm}" * bool(self.vllm), *self.patches])

    def check(self) -> None:
        """Raises for bad input now, which the replay would meet only later and in the background."""
        for name in self.code:
            locate_code(name)
        if self.patches or self.vllm not in (None, "latest"):
            from vllm_trace.engine.provision.names import parse_engine  # these would delay every first screen
            from vllm_trace.engine.provision.patch import read_patch

            for name in self.patches:
                read_patch(locate(name, ".patch"))
            if self.vllm is not None and self.vllm != "latest":
                parse_engine(self.vllm)

    def makes_a_new_run(self, opened: Trace | Scenario) -> bool:
        """Then there is nothing to look at until the replay has saved it, in the journal's folder."""
        return isinstance(opened, Scenario) or bool(self.vllm or self.patches)


@contextlib.contextmanager
def journal_folder(subject: Subject, opened: Trace | Scenario) -> Iterator[Path]:
    """It is kept for next time, unless the input or the engine may be another by then."""
    is_release = not subject.vllm or re.fullmatch(r"\d[\d.]*", subject.vllm)
    is_fixed = is_release and not (isinstance(opened, Trace) and opened.is_recording)
    kept = None
    with contextlib.suppress(OSError, sqlite3.Error):  # a cache that is only read works too
        kept = _kept(cache.root() / cache.JOURNALS / _key(subject, opened)) if is_fixed else None
    with contextlib.nullcontext(kept) if kept else cache.scratch_folder() as folder:
        yield folder if kept else _create(folder)


def prune() -> None:
    total = 0
    with contextlib.suppress(OSError):
        folders = sorted((cache.root() / cache.JOURNALS).iterdir(), key=lambda it: -it.stat().st_mtime)
        for number, folder in enumerate(folders):
            total += cache.size(folder)
            if total > _MOST_BYTES and number > 1:
                shutil.rmtree(folder, ignore_errors=True)


def _kept(folder: Path) -> Path:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = _create(Path(tempfile.mkdtemp(dir=folder.parent)))  # only its owner may read it: it holds tokens
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)  # another viewer was quicker
    os.utime(folder)
    try:
        for name in (LANES, STATES):
            with contextlib.closing(Store(folder / name)) as store:
                store.facts()
    except (sqlite3.Error, ValueError, KeyError, TypeError):
        shutil.rmtree(folder)
        raise sqlite3.DatabaseError from None
    return folder


def _create(folder: Path) -> Path:
    for name in (LANES, STATES):
        with contextlib.closing(Store(folder / name)) as store:
            store.create()
    return folder


def _key(subject: Subject, opened: Trace | Scenario) -> str:
    """Files count by their size and times: reading a long trace to hash it would delay the first screen."""
    files = [*source_files(), *(locate(it, ".patch") for it in subject.patches), *map(Path, subject.code)]
    if isinstance(opened, Trace):
        files += [opened.path] if opened.path.is_file() else sorted((opened.path / opened.stream).iterdir())
    stats = [(it.st_dev, it.st_ino, it.st_size, it.st_ctime_ns) for it in map(os.stat, files)]
    what = opened.stream if isinstance(opened, Trace) else opened
    return hashlib.sha256(repr((what, subject.vllm, subject.worker, stats)).encode()).hexdigest()[:24]
