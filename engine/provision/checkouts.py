"""Prepare a vLLM checkout, or one of its commits, to be run: copy it, and add the files that a build generates."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.engine.provision import cache, git
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.names import Checkout, EngineName
from vllm_trace.engine.provision.patch import COMPILED, Patched, text_in
from vllm_trace.engine.provision.releases import Installed, is_needed, provision, requirements_of, with_dependencies

_REQUIREMENTS = "requirements/common.txt"
_VERSION = "vllm/_version.py"
_FILES_IN_A_PATCH = 30


@contextlib.contextmanager
def provided(name: EngineName, progress: Progress) -> Iterator[Installed]:
    if isinstance(name, str):
        yield provision(name, progress)
        return
    with cache.scratch_folder() as source:
        progress(f"Reading {name}")
        if name.commit is None:
            for file in _files(name.path):
                (source / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(name.path / file, source / file)
            requirements = text_in(name.path, _REQUIREMENTS)
        else:
            git.export(name.path, name.commit, "vllm", source)
            requirements = git.read(name.path, name.commit, _REQUIREMENTS)
        _write_version_files(source, _version_of(name))
        lines = requirements.splitlines() if requirements else requirements_of(name.path)
        yield with_dependencies(str(name), source, lines, progress)


def state_of(name: EngineName) -> str:
    """A digest that changes whenever a checkout's files are edited. Empty for a release or a commit."""
    if isinstance(name, str) or name.commit is not None:
        return ""
    stats = ((file, (name.path / file).stat()) for file in sorted(_files(name.path)))
    return hashlib.sha256(repr([(file, it.st_ctime_ns, it.st_size) for file, it in stats]).encode()).hexdigest()


def before_its_edits(name: EngineName) -> Patched:
    """The files of a checkout that have uncommitted edits, as they are in HEAD."""
    if isinstance(name, str) or name.commit is not None or not git.is_repository(name.path):
        return Patched()
    files = git.uncommitted(name.path)
    texts = {file: git.read(name.path, "HEAD", file) for file in files if file.startswith("vllm/")}
    return Patched(texts, [file for file in files if file.startswith(COMPILED)])


def as_in_the_baseline(baseline: Path, name: EngineName, source: Path) -> Patched:
    """The files in which a checkout differs from the baseline's source, if it is only a small change to that.

    One that has moved further is other code, like another release. So is a detached HEAD, which `git bisect run`
    would else have to skip for a change to any other part of vLLM.
    """
    if isinstance(name, str) or name.commit is not None or git.is_detached(name.path):
        return Patched()
    shared = (file for file in _differing(baseline, source) if (baseline / file).is_file())
    files = list(itertools.islice(shared, _FILES_IN_A_PATCH + 1))
    return Patched({file: text_in(baseline, file) for file in files} if len(files) <= _FILES_IN_A_PATCH else {})


def as_in_the_base(base: EngineName, base_source: Path, name: EngineName, source: Path) -> Patched:
    """All the files in which one vLLM differs from another, as they are in the base. A build's products don't count."""
    files, compiled = list(_differing(base_source, source)), []
    if isinstance(name, Checkout) and git.is_repository(name.path):
        ignored = set() if name.commit else git.ignored(name.path)
        files = [file for file in files if file not in ignored]
        if isinstance(base, Checkout) and base.commit and base.path == name.path:
            compiled = [it for it in git.changed_since(name.path, base.commit, name.commit) if it.startswith(COMPILED)]
    return Patched({file: text_in(base_source, file) for file in files}, compiled)


def _differing(other: Path, source: Path) -> Iterator[str]:
    for file in _files(source):
        is_same = (other / file).is_file() and (other / file).read_bytes() == (source / file).read_bytes()
        if not is_same and file != _VERSION:
            yield file


def recorded_commit(version: str, name: EngineName) -> Checkout | None:
    """The commit that a build such as 0.21.1.dev14+g1a2b3c4 was made from, if this checkout has it."""
    found = re.search(r"\+g([0-9a-f]{7,40})", version)
    if isinstance(name, str) or found is None:
        return None
    commit = git.find_commit(name.path, found[1])
    return Checkout(name.path, commit) if commit else None


def _files(checkout: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(checkout / "vllm"):
        folders[:] = [it for it in folders if it != "__pycache__"]
        paths = (Path(folder, name) for name in names)
        yield from (str(path.relative_to(checkout)) for path in paths if path.is_file() and is_needed(path))


def _version_of(name: Checkout) -> str:
    """A development version, so that a trace recorded on this code can't pass for one of a release."""
    commit = name.commit or (git.is_repository(name.path) and git.find_commit(name.path, "HEAD"))
    if not commit:
        return "0.0.0.dev0"
    tagged = re.fullmatch(r"v(\d+\.\d+)\.(\d+).*-(\d+)-g\w+", git.describe(name.path, commit))
    number = f"{tagged[1]}.{int(tagged[2]) + 1}.dev{tagged[3]}" if tagged else "0.0.0.dev0"
    return f"{number}+g{commit[:12]}"


def _write_version_files(source: Path, version: str) -> None:
    numbers = tuple(map(int, version.split(".")[:3]))
    module = f"__version__ = version = {version!r}\n__version_tuple__ = version_tuple = {numbers!r}\n"
    (source / _VERSION).write_text(module)
    (metadata := source / f"vllm-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
