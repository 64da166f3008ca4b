"""Build the Python environment that a vLLM release or checkout runs in.

A vLLM's own list of requirements decides what it gets. Most of that is in one of two pinned sets, which engines share.
Whatever the set lacks, or has in a version that this vLLM refuses, goes into a small environment on top of it. All
engines share one torch.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from vllm_trace.engine.provision import cache, requirements
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.installer import InstallFailed, run_uv
from vllm_trace.traces.errors import CannotJudge

ENVIRONMENTS, LAYERS = "environments", "layers"
_LEFT_OUT = "left-out.txt"

# This torch runs every supported release on the CPU, whatever torch the release pins for the GPU.
TORCH = os.environ.get("VLLMTRACE_TORCH") or "2.13.0"
TRITON = "3.9.0"

# The pinned packages have wheels up to Python 3.13.
_PYTHON = "3.12" if sys.version_info >= (3, 14) else f"{sys.version_info.major}.{sys.version_info.minor}"
_INTERPRETER = _PYTHON if sys.version_info >= (3, 14) else sys.executable
_TAG = f"py{_PYTHON}-{platform.machine()}"


def cached() -> list[Path]:
    return cache.entries(ENVIRONMENTS) + cache.entries(LAYERS)


def environment_for(source: Path, lines: Sequence[str], progress: Progress) -> Path:
    """Returns the interpreter for the vLLM at `source`. `lines` are the requirements that it lists, if any."""
    pins = pinned_set_for(source, lines)
    shared = _shared_environment(pins, progress)
    wanted, versions = requirements.needed(lines, _PYTHON), requirements.versions_in(pins.read_text(), _PYTHON)
    lacking = requirements.unmet(wanted, versions)
    if not lacking:
        return shared / "bin/python"

    def build(entry: Path) -> None:
        progress(f"Installing what this vLLM needs besides: {', '.join(it.name for it in lacking)}")
        resolved, left_out = _resolve_what_can_be_had(wanted, lacking, _preferred(versions, lacking))
        run_uv("venv", "--no-project", "--python", _INTERPRETER, entry)
        if differing := [f"{name}=={version}" for name, version in resolved.items() if versions.get(name) != version]:
            run_uv("pip", "install", "--python", entry, "--no-deps", *differing)
        # Relative, so that the cache can be moved.
        packages = Path(f"lib/python{_PYTHON}/site-packages")
        (entry / packages / "shared.pth").write_text(f"../../../../{shared.name}/{packages}\n")
        (entry / _LEFT_OUT).write_text("".join(f"{it}\n" for it in left_out))

    digest = hashlib.sha256(repr(sorted(map(str, wanted))).encode()).hexdigest()[:8]
    return _environment(f"{shared.name}+{digest}", build, progress) / "bin/python"


def left_out_of(python: Path) -> list[str]:
    """The requirements that the package index could not meet when this environment was made."""
    listed = python.parent.parent / _LEFT_OUT
    return listed.read_text().splitlines() if listed.exists() else []


def pinned_set_for(source: Path, lines: Sequence[str]) -> Path:
    if (transformers := next((it for it in requirements.parsed(lines) if it.name == "transformers"), None)) is not None:
        is_old = transformers.specifier.contains("4.57.6")
    else:  # with no list to go by: it still has its fallback for that version
        config = source / "vllm/transformers_utils/config.py"
        is_old = config.is_file() and b"# Transformers v4" in config.read_bytes()
    return Path(__file__).with_name(f"transformers{4 if is_old else 5}.txt")


def _shared_environment(pins: Path, progress: Progress) -> Path:
    def build(entry: Path) -> None:
        progress("Installing vLLM's dependencies (about 700 MB, once)")
        run_uv("venv", "--no-project", "--python", _INTERPRETER, entry)
        run_uv("pip", "install", "--python", entry, "--no-deps", "-r", pins)

    return _environment(f"{pins.stem}-{hashlib.sha256(pins.read_bytes()).hexdigest()[:8]}-{_TAG}", build, progress)


def _environment(name: str, build: Callable[[Path], None], progress: Progress) -> Path:
    entry = cache.ensure(ENVIRONMENTS, name, build, progress)
    if not (entry / "bin/python").exists():  # the Python that it was made from has gone
        cache.remove(entry)
        cache.ensure(ENVIRONMENTS, name, build, progress)
    return entry


def _preferred(versions: dict[str, str], lacking: list[Requirement]) -> dict[str, str]:
    """The versions to prefer: the engine's own pins, and where vLLM refuses one, that of the newest pinned set."""
    newest = requirements.versions_in(Path(__file__).with_name("transformers5.txt").read_text(), _PYTHON)
    refused = {it.name for it in lacking}
    return newest | {name: version for name, version in versions.items() if name not in refused}


def _resolve_what_can_be_had(
    wanted: list[Requirement], lacking: list[Requirement], preferred: dict[str, str]
) -> tuple[dict[str, str], list[Requirement]]:
    """Versions by package, and the requirements left out. A fork may list a package that only its owner can get."""
    if (resolved := _resolve(wanted, preferred)) is not None:
        return resolved, []
    kept, left_out, resolved = [it for it in wanted if it not in lacking], [], {}
    for requirement in lacking:
        if (with_it := _resolve([*kept, requirement], preferred)) is None:
            left_out.append(requirement)
        else:
            kept.append(requirement)
            resolved = with_it
    return resolved, left_out


def _resolve(wanted: Sequence[Requirement], preferred: Mapping[str, str]) -> dict[str, str] | None:
    """Versions that meet the requirements, the preferred ones wherever they do. None if no wheels can meet them."""
    with tempfile.TemporaryDirectory() as folder:
        # uv keeps to the versions that its output file already holds.
        locked, excluded = Path(folder, "locked.txt"), Path(folder, "excluded.txt")
        locked.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()))
        excluded.write_text("\n".join(requirements.NEVER_INSTALLED))
        arguments = ("--python", _INTERPRETER, "--only-binary=:all:", "--excludes", excluded, "-o", locked)
        try:
            run_uv("pip", "compile", "-", *arguments, stdin="\n".join(map(str, wanted)))
        except InstallFailed as error:
            if "No solution found" in str(error):
                return None
            raise
        return requirements.versions_in(locked.read_text(), _PYTHON)


def bytecode_store() -> Path:
    """The folder of compiled modules that engine/process/bytecode.py uses."""
    with contextlib.suppress(CannotJudge):  # a cache that is only read works too, more slowly
        cache.ensure(LAYERS, f"bytecode-{_TAG}", Path.mkdir, lambda doing: None)
    return cache.root() / LAYERS / f"bytecode-{_TAG}"


def torch_layer(python: Path, progress: Progress) -> Path:
    def build(entry: Path) -> None:
        progress(f"Installing torch {TORCH} for the CPU (about 700 MB, once)")
        install = ("pip", "install", "--python", python, "--target", entry)
        if sys.platform != "linux":
            run_uv(*install, "--no-deps", f"torch=={TORCH}")
            return
        # On Linux the plain release is a CUDA build. Try the user's sources, then PyTorch's own CPU index.
        for choice in ((f"torch=={TORCH}+cpu",), ("--torch-backend=cpu", f"torch=={TORCH}")):
            with contextlib.suppress(InstallFailed):
                run_uv(*install, "--no-deps", *choice)
                return
        progress(f"No CPU build of torch {TORCH} can be had; installing the CUDA build (several GB, once)")
        run_uv(*install, f"torch=={TORCH}")

    return cache.ensure(LAYERS, f"torch-{TORCH}-{_TAG}", build, progress)


def triton_layer(python: Path, progress: Progress) -> Path:
    """Install Triton. Its interpreter runs all kernels in a CPU server, and the patched ones in a replay."""
    if sys.platform != "linux":
        raise CannotJudge("serving on the CPU and replaying a patched kernel need Triton, which is only for Linux.")

    def build(entry: Path) -> None:
        progress(f"Installing Triton {TRITON} (about 550 MB, once)")
        run_uv("pip", "install", "--python", python, "--target", entry, "--no-deps", f"triton=={TRITON}")
        for for_gpus in [*entry.glob("triton/backends/*/bin"), *entry.glob("triton/backends/*/lib")]:
            shutil.rmtree(for_gpus)

    try:
        return cache.ensure(LAYERS, f"triton-{TRITON}-{_TAG}", build, progress)
    except InstallFailed as error:
        raise CannotJudge(f"Triton can't be had: {error} Check your pip or uv settings.") from error


def pytest_layer(python: Path, progress: Progress) -> Path:
    """Install pytest, with which `trace export` tries a test before it writes it."""

    def build(entry: Path) -> None:
        progress("Installing pytest (once)")
        run_uv("pip", "install", "--python", python, "--target", entry, "pytest")

    try:
        return cache.ensure(LAYERS, f"pytest-{_TAG}", build, progress)
    except InstallFailed as error:
        raise CannotJudge(f"pytest can't be had: {error} Check your pip or uv settings.") from error
