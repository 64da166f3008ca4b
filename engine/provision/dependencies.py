"""The Python environments that engines share: a few pinned sets of packages, and one torch for all."""

import contextlib
import hashlib
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from vllm_trace.engine.provision import cache
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.installer import InstallFailed, run_uv
from vllm_trace.traces.errors import CannotJudge

ENVIRONMENTS, LAYERS = "environments", "layers"

# This torch runs every supported release on the CPU, whatever torch the release pins for the GPU.
TORCH = "2.13.0"
TRITON = "3.9.0"

# The pinned packages have wheels up to Python 3.13.
_PYTHON = "3.12" if sys.version_info >= (3, 14) else f"{sys.version_info.major}.{sys.version_info.minor}"
_INTERPRETER = _PYTHON if sys.version_info >= (3, 14) else sys.executable
_TAG = f"py{_PYTHON}-{platform.machine()}"


def cached() -> list[Path]:
    return cache.entries(ENVIRONMENTS) + cache.entries(LAYERS)


def environment_for(source: Path, requirements: Sequence[str], progress: Progress) -> Path:
    """Returns the interpreter for the vLLM at `source`. `requirements` are the lines that it lists, if any."""
    pins = Path(__file__).with_name(f"transformers{4 if _accepts_transformers4(source, requirements) else 5}.txt")
    name = f"{pins.stem}-{hashlib.sha256(pins.read_bytes()).hexdigest()[:8]}-{_TAG}"

    def build(entry: Path) -> None:
        progress("Installing vLLM's dependencies (about 700 MB, once)")
        run_uv("venv", "--no-project", "--python", _INTERPRETER, entry)
        run_uv("pip", "install", "--python", entry, "--no-deps", "-r", pins)

    entry = cache.ensure(ENVIRONMENTS, name, build, progress)
    if not (entry / "bin/python").exists():  # the Python that it was made from has gone
        cache.remove(entry)
        cache.ensure(ENVIRONMENTS, name, build, progress)
    return entry / "bin/python"


def _accepts_transformers4(source: Path, requirements: Sequence[str]) -> bool:
    for line in requirements:
        with contextlib.suppress(InvalidRequirement):
            if (wanted := Requirement(line.partition("#")[0].strip())).name == "transformers":
                return wanted.specifier.contains("4.57.6")
    # With no list to go by: it still has its fallback for that version.
    config = source / "vllm/transformers_utils/config.py"
    return config.is_file() and b"# Transformers v4" in config.read_bytes()


def bytecode_store() -> Path:
    """See engine/bytecode.py."""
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
            try:
                run_uv(*install, "--no-deps", *choice)
            except InstallFailed:
                continue
            return
        progress(f"No CPU build of torch {TORCH} can be had; installing the CUDA build (several GB, once)")
        run_uv(*install, f"torch=={TORCH}")

    return cache.ensure(LAYERS, f"torch-{TORCH}-{_TAG}", build, progress)


def triton_layer(python: Path, progress: Progress) -> Path:
    """Its interpreter runs the model runner's kernels: all of them in a CPU server, patched ones in a replay."""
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
