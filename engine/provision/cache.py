"""The cache on disk: vLLM releases and their packages, the runs of baselines, and the viewer's journals.

An entry is a folder. It is built under a lock, and counts only once it is marked whole.
"""

import contextlib
import hashlib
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

BASELINES, JOURNALS, OWN_CODE = "baselines", "journals", "own-code"
_MOST_BYTES = {BASELINES: 200 * 2**20, JOURNALS: 4 * 2**30, OWN_CODE: 200 * 2**20}
"""The kinds that are derived from users' traces, or from this package. Only their owner may read them, and the least
recently used go."""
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
        entry.parent.mkdir(0o700 if kind in _MOST_BYTES else 0o777, parents=True, exist_ok=True)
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
        advice = "Set VLLMTRACE_CACHE to another folder."
        raise CannotJudge(f"the cache {root()} can't be written: {error.strerror}. {advice}") from error
    return entry


def derived(kind: str, key: bytes, build: Callable[[Path], None] | None = None) -> Path | None:
    """The entry that is a function of `key`. None if there is none and none can be built, as in a read-only cache."""
    entry = root() / kind / hashlib.sha256(key).hexdigest()[:32]
    with contextlib.suppress(OSError, CannotJudge):
        if build is not None:
            ensure(kind, entry.name, build, lambda doing: None)
        os.utime(entry)
    return entry if is_whole(entry) else None


def prune(kind: str) -> None:
    """The two newest entries stay, whatever their size: a viewer may have both open."""
    total = 0
    with contextlib.suppress(OSError):
        folders = sorted((it for it in (root() / kind).iterdir() if it.is_dir()), key=lambda it: -it.stat().st_mtime)
        for number, entry in enumerate(folders):
            total += size(entry)
            if total > _MOST_BYTES[kind] and number > 1:
                remove(entry)
                Path(_lock(entry).lock_file).unlink(missing_ok=True)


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
