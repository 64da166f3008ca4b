"""Run a user's command so that every Python process under it records any vLLM engine that it builds."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_trace.engine.process.package_copy import package_copy
from vllm_trace.recorder import settings
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.format import layout

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_GRACE_SECONDS = 20

_SITECUSTOMIZE = '''\
"""Written by `trace record`: starts the tap, then runs the sitecustomize that this file hides."""
import importlib.machinery, importlib.util, os, sys

if sys.version_info >= (3, 10):
    try:
        from vllm_trace.recorder import plugin
        plugin.register()
    except Exception as error:
        sys.stderr.write("vllm-trace: this process is not recorded: %r\\n" % (error,))

here = os.path.dirname(os.path.abspath(__file__))
later = sys.path[[os.path.abspath(entry) for entry in sys.path].index(here) + 1 :]
spec = importlib.machinery.PathFinder.find_spec(__name__, [it for it in later if os.path.abspath(it) != here])
if spec is not None and spec.loader is not None:
    sys.modules[__name__] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[__name__])
'''


def record(command: Sequence[str], trace: Path, environment: Mapping[str, str]) -> int:
    """Returns the command's status as subprocess gives it: negative if a signal ended it."""
    with package_copy() as folder, contextlib.ExitStack() as stack:
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        path = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
        ours = {"PYTHONPATH": path, settings.DIRECTORY: str(trace.absolute())}
        ours[settings.PACKER] = json.dumps([sys.executable, [it for it in sys.path if os.path.isabs(it)]])
        try:
            process = subprocess.Popen(command, env={**environment, **ours}, close_fds=False)
        except OSError as error:
            advice = " To serve with a managed CPU engine, add --vllm RELEASE." if command[0] == "vllm" else ""
            raise InputError(f"{command[0]} can't be started: {error.strerror}.{advice}") from error

        def pass_on(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to the command too, and a second one would force it to quit.
            if number not in _FROM_KEYBOARD or not _in_foreground():
                process.send_signal(number)

        for number in _PASSED_ON:
            previous = signal.signal(number, pass_on)
            stack.callback(signal.signal, number, previous)
        process.wait()
        # An engine's process can outlive the command by a moment, and its packer does.
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(layout.is_recording, trace.glob("engine-*"))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return process.returncode


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
