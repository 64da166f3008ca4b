"""Find the packages that the check really loads, by making its recorded run on the CPU in a managed engine."""

import importlib.metadata
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from carried.check import is_whole, wait_for_the_packer
from carried.environment import environment_for
from carried.host_packages import host_distributions
from packaging.utils import canonicalize_name

from vllm_trace.engine.provision import dependencies
from vllm_trace.traces.errors import CannotJudge

_CARRIED_ANYWAY = "typing-extensions"
"""torch requires it, but is content with a version that is too old for pydantic."""


@dataclass(frozen=True)
class Loaded:
    versions: dict[str, str]
    """Of the distributions, less vLLM and those that come with torch."""
    files: frozenset[str]
    """The names of their files that were loaded, without their folders."""


def measure(installed, own_code, progress):
    """`own_code` is the folder with the tap and the check."""
    triton = dependencies.triton_layer(installed.python, progress)
    progress("Making a run on the CPU, to see what it imports")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name)
        shutil.copyfile(Path(__file__).with_name("measuring_hook.py"), folder / "sitecustomize.py")
        environment = environment_for("cpu", [folder, own_code, installed.source, installed.torch, triton], folder)
        command = [installed.python, "-P", "-m", "carried.run", "recorded", folder]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        wait_for_the_packer(folder / "trace")
        if done.returncode or not is_whole(folder / "trace"):
            ending = "\n".join(done.stderr.splitlines()[-20:])
            raise CannotJudge(f"the check doesn't run on vLLM {installed.version}. Name another with --vllm.\n{ending}")
        reports = [json.loads(it.read_text()) for it in folder.glob("loaded-*.json")]
    loaded = {Path(file).resolve() for report in reports for file in report["files"]}
    entries = dict.fromkeys(entry for report in reports for entry in report["path"])
    path = [it for it in entries if not it.endswith("_vendor")]  # setuptools adds its own copies of packages
    left_out = {"vllm", *host_distributions(path)} - {_CARRIED_ANYWAY}
    versions = {}
    for distribution in importlib.metadata.distributions(path=path):
        name = canonicalize_name(distribution.name)
        root = Path(distribution.locate_file("")).resolve()
        if name not in left_out and any(root / file in loaded for file in distribution.files or ()):
            versions[name] = distribution.version
    return Loaded(versions, frozenset(it.name for it in loaded))
