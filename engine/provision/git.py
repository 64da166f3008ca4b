"""Read commits and files from a user's vLLM repository. Nothing here writes to it, not even to its index."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

from vllm_trace.traces.errors import CannotJudge, InputError

# A hook or an alias may have pointed these at another repository.
_NOT_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def _git(folder: Path, *arguments: str) -> bytes | None:
    """Git's output, or None if it fails or isn't installed."""
    environment = {name: it for name, it in os.environ.items() if name not in _NOT_INHERITED}
    command: list[str | Path] = ["git", "--no-optional-locks", "-C", folder, *arguments]
    try:
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None


def _text(folder: Path, *arguments: str) -> str:
    return (_git(folder, *arguments) or b"").decode(errors="replace").strip()


def is_repository(folder: Path) -> bool:
    return _git(folder, "rev-parse", "--show-prefix") == b"\n"


def is_detached(folder: Path) -> bool:
    return is_repository(folder) and _git(folder, "symbolic-ref", "--quiet", "HEAD") is None


def find_commit(folder: Path, revision: str) -> str | None:
    return _text(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}") or None


def commit_of(folder: Path, revision: str) -> str:
    if not is_repository(folder):
        raise InputError(f"git can't read {folder} as a repository. Try `git -C {folder} log`, or leave out the @.")
    commit = find_commit(folder, revision)
    if commit is None:
        raise InputError(f"{folder} has no revision {revision!r}. Check the name, or `git fetch --tags` there.")
    return commit


def commits_between(folder: Path, first: str, last: str) -> list[str]:
    """Oldest first, along first parents, so that a merged branch counts as its merge commit."""
    if _git(folder, "merge-base", "--is-ancestor", last, first) is not None:
        first, last = last, first
    return [first, *_text(folder, "rev-list", "--first-parent", "--reverse", f"{first}..{last}").split()]


def subject(folder: Path, commit: str) -> str:
    return _text(folder, "log", "-1", "--format=%s", "--no-show-signature", commit)


def describe(folder: Path, commit: str) -> str:
    """As in v0.21.0-14-g1a2b3c4; empty if no release's tag lies behind it."""
    return _text(folder, "describe", "--tags", "--long", "--match=v[0-9]*", commit)


def read(folder: Path, commit: str, name: str) -> str | None:
    data = _git(folder, "cat-file", "blob", f"{commit}:{name}")
    return None if data is None else data.decode("utf-8", "surrogateescape")


def export(folder: Path, commit: str, name: str, target: Path) -> None:
    data = _git(folder, "archive", "--format=zip", "-0", commit, "--", name)
    if data is None:
        raise CannotJudge(f"git can't give the folder {name}/ of commit {commit[:12]} in {folder}.")
    zipfile.ZipFile(io.BytesIO(data)).extractall(target)


def uncommitted(folder: Path) -> list[str]:
    """The tracked files that differ from HEAD."""
    status = _git(folder, "status", "--porcelain", "-z", "--untracked-files=no", "--no-renames") or b""
    return [os.fsdecode(entry[3:]) for entry in status.split(b"\0") if entry]


def changed_since(folder: Path, base: str, commit: str | None) -> list[str]:
    """The tracked files in which a commit, or else the working tree, differs from `base`."""
    return _names(folder, "diff", "--name-only", "--no-renames", "--no-ext-diff", "-z", base, *filter(None, [commit]))


def ignored(folder: Path) -> set[str]:
    return set(_names(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--", "vllm"))


def _names(folder: Path, *arguments: str) -> list[str]:
    return [os.fsdecode(name) for name in (_git(folder, *arguments) or b"").split(b"\0") if name]


def top_folder(folder: Path) -> Path | None:
    """Of the repository that holds this folder."""
    top = _git(folder, "rev-parse", "--show-toplevel")
    return Path(os.fsdecode(top.removesuffix(b"\n"))) if top else None


def merge_base(folder: Path, commit: str | None) -> str | None:
    """The latest commit that a commit, or else HEAD, shares with a main branch here or on a remote.

    On the local main branch itself that is what its remotes have, so that commits which were not pushed count.
    """
    patterns = [f"refs/{place}/{branch}" for place in ("heads", "remotes/*") for branch in ("main", "master")]
    branches = _text(folder, "for-each-ref", "--format=%(refname)", *patterns).split()
    current = None if commit else _text(folder, "symbolic-ref", "--quiet", "HEAD")
    others = [it for it in branches if it != current] or branches
    return (_text(folder, "merge-base", commit or "HEAD", *others) or None) if others else None
