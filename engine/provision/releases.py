"""Resolve vLLM release numbers, and download their official wheels into the cache without the compiled files."""

import contextlib
import email
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_trace.engine.provision import cache, dependencies
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.installer import InstallFailed, run_uv
from vllm_trace.traces.errors import CannotJudge, InputError

RELEASES = "releases"
TESTED = (
    *("0.17.0", "0.17.1", "0.18.0", "0.18.1", "0.19.0", "0.19.1", "0.20.0", "0.20.1", "0.20.2", "0.21.0"),
    *("0.22.0", "0.22.1", "0.23.0", "0.24.0", "0.25.0", "0.25.1", "0.26.0", "0.27.0", "0.27.1", "0.28.0"),
    *("0.29.0", "0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0"),
)
OLDEST = Version(TESTED[0])

# Only the Python source is used, so the Linux wheel serves on any host.
_LINUX_WHEEL = ("--python-platform=x86_64-manylinux_2_40", "--python-version=3.12", "--only-binary=:all:")
_NOT_NEEDED = (".so", ".a", ".cubin", ".h", ".hpp", ".cuh", ".inl")
_ADVICE = f"The tested releases go from {TESTED[0]} to {TESTED[-1]}."


@dataclass(frozen=True)
class Installed:
    """All that it takes to run one vLLM on this machine."""

    version: str
    """A release's number, a commit's hash or a checkout's path."""
    source: Path
    """The folder that holds the `vllm` package."""
    python: Path
    torch: Path


def parse_release(name: str) -> str:
    """Normalise a release's name. Only a plain version passes, so no trace can make us install anything else."""
    if name == "latest":
        with _fetching("the number of the latest vLLM"):
            return _resolve("vllm")
    try:
        version = Version(name)
    except InvalidVersion:
        raise InputError(f"unknown vLLM release {name!r}: give a release number or `latest`. {_ADVICE}") from None
    if version < OLDEST:
        raise InputError(f"unknown or unsupported vLLM release {name!r}: the oldest is {OLDEST}. {_ADVICE}")
    return f"{version.public}.0" if version.public.count(".") == 1 else version.public


def releases_between(first: str, last: str) -> list[str]:
    """Oldest first. The package index is asked only about releases that we have not tested."""
    low, high = sorted(map(Version, (first, last)))
    found = {it for it in TESTED if low <= Version(it) <= high}
    with _fetching("the list of vLLM's releases"):
        found |= {_published(str(end)) for end in (low, high) if str(end) not in TESTED}
        newer = high
        while (newer := Version(_resolve(f"vllm<{newer}")) if newer > Version(TESTED[-1]) else low) > low:
            found.add(str(newer))
    return sorted(found, key=Version)


def provision(version: str, progress: Progress) -> Installed:
    with _fetching(f"vLLM {version}"):
        source = cache.ensure(RELEASES, version, lambda entry: _unpack(version, entry, progress), progress)
    return with_dependencies(version, source, requirements_of(source), progress)


def requirements_of(source: Path) -> list[str]:
    """The requirements in the wheel's metadata, which lies beside the `vllm` package. Empty if there is none."""
    files = source.glob("vllm-*.dist-info/METADATA")
    return [it for file in files for it in email.message_from_bytes(file.read_bytes()).get_all("Requires-Dist", [])]


def with_dependencies(version: str, source: Path, requirements: Sequence[str], progress: Progress) -> Installed:
    with _fetching(f"the packages that vLLM {version} needs"):
        python = dependencies.environment_for(source, requirements, progress)
        return Installed(version, source, python, dependencies.torch_layer(python, progress))


def is_needed(file: Path) -> bool:
    is_program = not file.suffix and file.stat().st_size > 2**20
    return not is_program and file.suffix not in _NOT_NEEDED


def cached() -> list[Path]:
    return sorted(cache.entries(RELEASES), key=lambda entry: Version(entry.name))


def _published(version: str) -> str:
    try:
        return _resolve(f"vllm=={version}")
    except InstallFailed as error:
        if "no version of vllm" in str(error):
            raise InputError(f"unknown vLLM release {version!r}: no such wheel is published. {_ADVICE}") from error
        raise


def _unpack(version: str, entry: Path, progress: Progress) -> None:
    _published(version)
    progress(f"Fetching vLLM {version} (up to 450 MB, once)")
    arguments = ("--python", sys.executable, "--target", entry, "--no-deps", "--no-cache", *_LINUX_WHEEL)
    run_uv("pip", "install", *arguments, f"vllm=={version}")
    shutil.rmtree(entry / "bin", ignore_errors=True)
    for path in entry.rglob("*"):
        if path.is_file() and not is_needed(path):
            path.unlink()


def _resolve(requirement: str) -> str:
    pinned = run_uv("pip", "compile", "-", "--python", sys.executable, "--no-deps", *_LINUX_WHEEL, stdin=requirement)
    return str(re.findall(r"^vllm==([^\s+]+)", pinned, re.MULTILINE)[0])


@contextlib.contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except InstallFailed as error:
        raise CannotJudge(f"{what} can't be had: {error} Check the network, and your pip or uv settings.") from error
