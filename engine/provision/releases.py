"""Official vLLM releases, unpacked without their compiled files."""

import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_trace.engine.provision import cache, dependencies
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.installer import InstallFailed, run_uv
from vllm_trace.traces.errors import CannotJudge, InputError

RELEASES = "releases"
TESTED = ("0.17.1", "0.20.1", "0.35.0")
OLDEST = Version("0.17.0")

# Only the Python source is used, so the Linux wheel serves on any host.
_LINUX_WHEEL = ("--python-platform=x86_64-manylinux_2_40", "--python-version=3.12", "--only-binary=:all:")
_NOT_NEEDED = (".so", ".a", ".cubin", ".h", ".hpp", ".cuh", ".inl")
_ADVICE = f"Tested releases: {', '.join(TESTED)}."


@dataclass(frozen=True)
class Installed:
    """All that it takes to run one vLLM on this machine."""

    version: str
    source: Path
    """The folder that holds the `vllm` package."""
    python: Path
    torch: Path


def parse_release(name: str) -> str:
    """Only a plain version gets through, so no file that names one can make us install anything else."""
    if name == "latest":
        return _latest()
    try:
        version = Version(name)
    except InvalidVersion:
        raise InputError(
            f"unknown vLLM release {name!r}: give a release number or `latest`. To try a checkout, pass its "
            f"`git diff` against a release as --patch. {_ADVICE}"
        ) from None
    if version < OLDEST:
        raise InputError(f"unknown or unsupported vLLM release {name!r}: the oldest is {OLDEST}. {_ADVICE}")
    return version.public + ".0" * (version.public.count(".") == 1)


def provision(version: str, progress: Progress) -> Installed:
    try:
        source = cache.ensure(RELEASES, version, lambda entry: _unpack(version, entry, progress), progress)
        python = dependencies.environment_for(source, progress)
        return Installed(version, source, python, dependencies.torch_layer(python, progress))
    except InstallFailed as error:
        raise _unavailable(f"vLLM {version}", error) from error


def cached() -> list[Path]:
    return sorted(cache.entries(RELEASES), key=lambda entry: Version(entry.name))


def _unpack(version: str, entry: Path, progress: Progress) -> None:
    try:
        _resolve(f"vllm=={version}")
    except InstallFailed as error:
        if "no version of vllm" in str(error):
            raise InputError(f"unknown vLLM release {version!r}: no such wheel is published. {_ADVICE}") from error
        raise
    progress(f"Fetching vLLM {version} (up to 450 MB, once)")
    arguments = ("--python", sys.executable, "--target", entry, "--no-deps", "--no-cache", *_LINUX_WHEEL)
    run_uv("pip", "install", *arguments, f"vllm=={version}")
    shutil.rmtree(entry / "bin", ignore_errors=True)
    for path in entry.rglob("*"):
        is_program = not path.suffix and path.is_file() and path.stat().st_size > 2**20
        if is_program or (path.suffix in _NOT_NEEDED and path.is_file()):
            path.unlink()


def _resolve(requirement: str) -> str:
    pinned = run_uv("pip", "compile", "-", "--python", sys.executable, "--no-deps", *_LINUX_WHEEL, stdin=requirement)
    return str(re.findall(r"^vllm==([^\s+]+)", pinned, re.MULTILINE)[0])


def _latest() -> str:
    try:
        return _resolve("vllm")
    except InstallFailed as error:
        raise _unavailable("the number of the latest vLLM", error) from error


def _unavailable(what: str, error: InstallFailed) -> CannotJudge:
    return CannotJudge(f"{what} can't be had: {error} Check the network, and your pip or uv settings.")
