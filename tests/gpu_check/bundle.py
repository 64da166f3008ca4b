"""Build the bundle: one zip that Python runs, with all that the check needs besides torch and Triton."""

import json
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from carried.check import MANIFEST
from measure import measure

from vllm_trace.engine.process.package_copy import declare_platform, package_copy
from vllm_trace.engine.provision.installer import InstallFailed, run_uv
from vllm_trace.engine.provision.releases import provision
from vllm_trace.traces.errors import CannotJudge

HERE = Path(__file__).parent
MOST_BYTES = 56 * 2**20
"""With a clone of this repository, that stays under 64 MiB."""
_LARGE_FILE = 2**20
_NEVER_LOADED = {"__pycache__", "bin", "include", "tests"}


def build(release, python, target, progress):
    """`python` is the version that the other machine has. Returns the manifest."""
    installed = provision(release, progress)
    with package_copy() as own_code, tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        shutil.copytree(HERE / "carried", own_code / "carried")
        for module in own_code.glob("vllm_trace/**/*.py"):
            if re.search("^import pyarrow", module.read_text(), re.MULTILINE):
                shutil.copyfile(HERE / "without_arrow.py", module)
        declare_platform(own_code, "carried.device:platform_plugin")
        loaded = measure(installed, own_code, progress)
        progress(f"Fetching {len(loaded.versions)} packages for Python {python}")
        _install(loaded.versions, python, Path(name, "packages"))
        progress("Compressing")
        roots = (own_code, installed.source, Path(name, "packages"))
        _compress(roots, {_without_python_tag(it) for it in loaded.files}, Path(name, "files.tar.xz"))
        manifest = {"vllm": release, "python": python, "packages": dict(sorted(loaded.versions.items()))}
        with zipfile.ZipFile(Path(name, "bundle"), "w") as archive:
            archive.write(HERE / "unpack.py", "__main__.py")
            archive.writestr(MANIFEST, json.dumps(manifest, indent=1))
            archive.write(Path(name, "files.tar.xz"), "files.tar.xz")
        if (size := Path(name, "bundle").stat().st_size) > MOST_BYTES:
            raise CannotJudge(
                f"the bundle would take {size / 2**20:.1f} MiB, past the limit of {MOST_BYTES >> 20}. "
                f"See which of these is new: {', '.join(manifest['packages'])}."
            )
        shutil.move(Path(name, "bundle"), target)
    return manifest


def _install(versions, python, folder):
    pins = "\n".join(f"{name}=={version}" for name, version in versions.items())
    wheels = ("--python-platform=x86_64-manylinux_2_34", f"--python-version={python}", "--only-binary=:all:")
    try:
        run_uv(
            "pip",
            "install",
            "--python",
            sys.executable,
            "--target",
            folder,
            "--no-deps",
            *wheels,
            "-r",
            "-",
            stdin=pins,
        )
    except InstallFailed as error:
        raise CannotJudge(f"the packages can't be had for Python {python}: {error} Check --python.") from error


def _without_python_tag(name):
    return re.sub(r"\.cpython-\d+-[\w-]+\.so$", ".so", name)


def _compress(roots, loaded, target):
    """A package travels whole, since a GPU may import more of it. Only large files have to have been loaded."""
    with lzma.open(target, "wb") as packed, tarfile.open(fileobj=packed, mode="w|", dereference=True) as archive:
        for root in roots:
            for path in sorted(filter(Path.is_file, root.rglob("*"))):
                name = path.relative_to(root)
                is_wanted = path.stat().st_size <= _LARGE_FILE or _without_python_tag(path.name) in loaded
                if is_wanted and _NEVER_LOADED.isdisjoint(name.parts):
                    archive.add(path, name)
