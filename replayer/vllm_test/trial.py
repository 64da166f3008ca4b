"""Run an exported test with pytest, on an engine's vLLM and with nothing of this package on the path."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from vllm_trace.engine.process.launch import without_switches
from vllm_trace.engine.process.spawn import NO_DEVICE
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.dependencies import pytest_layer
from vllm_trace.engine.provision.releases import Installed
from vllm_trace.traces.errors import CannotJudge

_FILE, _SECONDS = "test_exported.py", 600


class TestFailure(NamedTuple):
    message: str
    """The first line of what pytest says."""
    function: str | None
    """The function of vLLM that raised. None if an assertion of the test failed."""

    def __str__(self) -> str:
        return f"`{self.message}`" + f" in {self.function}" * bool(self.function)


def failure_of(text: str, installed: Installed, source: Path, progress: Progress) -> TestFailure | None:
    """None if the test passes. `source` holds the `vllm` package."""
    path = os.pathsep.join(map(str, (source, installed.torch, pytest_layer(installed.python, progress))))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILE).write_text(text, "utf-8")
        environment = {**without_switches(), **NO_DEVICE, "PYTHONPATH": path, "VLLM_CACHE_ROOT": folder}
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a package that another one shadows may name a plugin
        command = [str(installed.python), "-m", "pytest", "--junitxml=result.xml", "--tb=short"]
        try:
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=_SECONDS, check=False)
            (case,) = ElementTree.parse(Path(folder, "result.xml")).iter("testcase")
        except (subprocess.TimeoutExpired, OSError, ValueError) as error:
            raise CannotJudge(f"pytest can't run the test on vLLM {installed.version}: {error}") from error
    outcome = next(iter(case), None)
    if outcome is None:
        return None
    message = " ".join(outcome.get("message", "").partition("\n")[0].split())[:300]
    frames = re.findall(r"^(\S.*):\d+: in (\S+)$", outcome.text or "", re.MULTILINE)
    if outcome.tag != "failure" or not frames or (_FILE, "create") in frames:
        raise CannotJudge(f"the test can't build a scheduler of vLLM {installed.version}: {message}")
    return TestFailure(message, None if frames[-1][0] == _FILE else frames[-1][1])
