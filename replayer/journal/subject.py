"""Name the run that the viewer shows, and find the cache folder that holds its index, the journal."""

import contextlib
import os
import re
import sqlite3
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


@dataclass(frozen=True)
class Subject:
    """What the viewer shows: an input, with the options that `trace replay` would take."""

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
    kept = cache.derived(cache.JOURNALS, _key(subject, opened), _create) if is_fixed else None
    if kept is not None and _is_usable(kept):
        yield kept
        return
    with cache.scratch_folder() as folder:
        _create(folder)
        yield folder


def _is_usable(folder: Path) -> bool:
    """A damaged one is removed. One in a cache that can only be read is of no use, since it may need to be filled."""
    if not os.access(folder, os.W_OK):
        return False
    try:
        for name in (LANES, STATES):
            with contextlib.closing(Store(folder / name)) as store:
                store.facts()
    except (sqlite3.Error, ValueError, KeyError, TypeError):
        cache.remove(folder)
        return False
    return True


def _create(folder: Path) -> None:
    folder.mkdir(0o700, exist_ok=True)
    for name in (LANES, STATES):
        with contextlib.closing(Store(folder / name)) as store:
            store.create()


def _key(subject: Subject, opened: Trace | Scenario) -> bytes:
    """Files count by their size and times: reading a long trace to hash it would delay the first screen."""
    files = [*source_files(), *(locate(it, ".patch") for it in subject.patches), *map(Path, subject.code)]
    if isinstance(opened, Trace):
        files += [opened.path] if opened.path.is_file() else sorted((opened.path / opened.stream).iterdir())
    stats = [(it.st_dev, it.st_ino, it.st_size, it.st_ctime_ns) for it in map(os.stat, files)]
    what = opened.stream if isinstance(opened, Trace) else opened
    return repr((what, subject.vllm, subject.worker, stats)).encode()
