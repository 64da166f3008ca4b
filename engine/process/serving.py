"""The environment in which `trace record --vllm` runs a user's command on a cached vLLM, on the CPU."""

import contextlib
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.engine import cpu
from vllm_trace.engine.process.package_copy import declare_platform
from vllm_trace.engine.provision import dependencies
from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.releases import Installed


@contextlib.contextmanager
def serving_environment(installed: Installed, progress: Progress) -> Iterator[dict[str, str]]:
    """Yield environment variables under which `vllm` and `python` are those of the installed engine."""
    triton = dependencies.triton_layer(installed.python, progress)
    with tempfile.TemporaryDirectory(prefix="vllm-trace-") as name:
        folder = Path(name)
        declare_platform(folder, f"{cpu.__name__}:{cpu.platform_plugin.__name__}")
        script = folder / "bin/vllm"
        script.parent.mkdir()
        python = shlex.quote(str(installed.python))
        script.write_text(f'#!/bin/sh\nexec {python} -P -m vllm.entrypoints.cli.main "$@"\n')
        script.chmod(0o755)
        path = [script.parent, installed.python.parent, os.environ.get("PATH")]
        modules = [folder, installed.source, installed.torch, triton, os.environ.get("PYTHONPATH")]
        environment = {**os.environ, **cpu.ENVIRONMENT}
        # Without cached bytecode, each of vLLM's processes takes three times as long to start.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        for variable, entries in (("PATH", path), ("PYTHONPATH", modules)):
            environment[variable] = os.pathsep.join(str(entry) for entry in entries if entry)
        yield environment
