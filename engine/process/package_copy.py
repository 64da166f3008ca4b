"""Copy this package alone to a temporary folder, for a Python that lacks it and must not see our dependencies."""

import contextlib
import functools
import hashlib
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_ROOT = "vllm_trace"
_TOP_FOLDERS = ("cli", "engine", "recorder", "replayer", "traces", "tui")


@contextlib.contextmanager
def package_copy() -> Iterator[Path]:
    """Yields a folder for PYTHONPATH."""
    with tempfile.TemporaryDirectory(prefix="vllm-trace-", ignore_cleanup_errors=True) as name:
        copy_package(Path(name))
        yield Path(name)


def copy_package(target: Path) -> None:
    for package, folder in _packages():
        shutil.copytree(folder, Path(target, *package.split(".")), ignore=shutil.ignore_patterns(*_TOP_FOLDERS))


def source_files() -> list[Path]:
    """With the lists of packages that engines get."""
    return sorted({path for _, folder in _packages() for path in folder.rglob("*") if path.suffix in (".py", ".txt")})


@functools.cache
def package_digest() -> str:
    """A hash of those, wherever they are installed."""
    return hashlib.sha256(b"".join(sorted(path.read_bytes() for path in source_files()))).hexdigest()


def _packages() -> Iterator[tuple[str, Path]]:
    """In a checkout the top-level folders lie apart, so each is looked up by itself."""
    for package in (_ROOT, *(f"{_ROOT}.{name}" for name in _TOP_FOLDERS)):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        yield package, Path(spec.origin).parent


def declare_platform(folder: Path, plugin: str) -> None:
    """Offer vLLM a platform plugin from a copy of this package, as an installed distribution would."""
    metadata = folder / "vllm_trace_platform-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-trace-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nvllm_trace = {plugin}\n")
