"""The cache. An entry is a folder that counts only once it is marked whole, and is built under a lock."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs

from vllm_trace.traces.errors import CannotJudge

Progress = Callable[[str], None]
"""Told in a few words what is being done now."""

BASELINES, JOURNALS = "baselines", "journals"
_WHOLE = ".whole"


def root() -> Path:
    return Path(os.environ.get("VLLMTRACE_CACHE") or platformdirs.user_cache_dir("vllm-trace")).absolute()


def is_whole(entry: Path) -> bool:
    return (entry / _WHOLE).exists()


def entries(kind: str) -> list[Path]:
    return sorted(entry for entry in (root() / kind).glob("*") if is_whole(entry))


def ensure(kind: str, name: str, build: Callable[[Path], None], progress: Progress) -> Path:
    entry = root() / kind / name
    if is_whole(entry):
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        if _is_busy(entry):
            progress(f"Waiting for another process that is fetching {name}")
        with _lock(entry):
            if not is_whole(entry):
                shutil.rmtree(entry, ignore_errors=True)  # what an interrupted build left
                try:
                    build(entry)
                    (entry / _WHOLE).touch()
                except BaseException:
                    shutil.rmtree(entry, ignore_errors=True)
                    raise
    except OSError as error:
        raise CannotJudge(
            f"the cache {root()} can't be written: {error.strerror}. Set VLLMTRACE_CACHE to another folder."
        ) from error
    return entry


def remove(entry: Path) -> None:
    with _lock(entry):
        (entry / _WHOLE).unlink(missing_ok=True)
        shutil.rmtree(entry, ignore_errors=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache if it can be written, so that files can be linked and need not be copied."""
    parent = root() if os.access(root(), os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def size(entry: Path) -> int:
    return sum(os.lstat(Path(folder, name)).st_size for folder, _, names in os.walk(entry) for name in names)


def _lock(entry: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(entry.with_name(f"{entry.name}.lock"))


def _is_busy(entry: Path) -> bool:
    try:
        with _lock(entry).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True
