"""Drive programs/steady.py: real engines under steady load, each with its real packer and follower."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import vllm_trace
from tests.support import TESTS
from vllm_trace.engine.process.package_copy import package_copy
from vllm_trace.engine.provision.releases import provision
from vllm_trace.traces.format import layout

UNFOLLOWED = {"VLLMTRACE_FOLLOW": "0"}


@contextlib.contextmanager
def steady_server(release):
    installed = provision(release, lambda doing: None)
    with package_copy() as folder:
        path = os.pathsep.join(map(str, (folder, installed.source, installed.torch)))
        quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_LOGGING_LEVEL": "CRITICAL"}
        environment = {**os.environ, **quiet, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [installed.python, TESTS / "programs/steady.py"]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield Server(process)


class Server:
    def __init__(self, process):
        self._process = process

    def _answer(self):
        return json.loads(self._process.stdout.readline())

    def _start(self, **order):
        self._process.stdin.write(json.dumps(order, default=str).encode() + b"\n")
        self._process.stdin.flush()
        return self._answer()

    @contextlib.contextmanager
    def recording(self, trace, *, steps=10**9, **order):
        """On leaving, an endless run is ended, and its clients must have got what they get unrecorded."""
        run = Run(trace, trace.with_suffix(".log"))
        run.pid = self._start(trace=trace, log=run.log, steps=steps, **order)
        try:
            yield run
        finally:
            if steps == 10**9:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(run.pid, signal.SIGUSR1)
            run.status, run.steps, checksum = self._answer()
        wait_for(lambda: not any(map(layout.is_recording, trace.glob("engine-*"))))
        self._start(trace=None, log=os.devnull, steps=run.steps, events=order.get("events", {}))
        assert self._answer()[1:] == [run.steps, checksum]

    def record(self, trace, **order):
        with self.recording(trace, **order) as run:
            return run


class Run:
    def __init__(self, trace, log):
        self.trace, self.log = trace, log

    def said(self, words):
        return self.log.read_text().count(words)

    def summary(self):
        return vllm_trace.summarize(vllm_trace.open_trace(self.trace))

    def last_step(self):
        with contextlib.suppress(vllm_trace.InputError):
            return self.summary().last_step
        return 0

    def go_on(self, steps=50):
        """Until so many more are on the disk."""
        wanted = self.last_step() + steps
        wait_for(lambda: self.last_step() >= wanted)

    def _helper(self, module):
        """The packer names our trace in its arguments, and is the follower's parent."""
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if module in (entry / "cmdline").read_text() and self._owns(entry):
                    return int(entry.name)
        return None

    def _owns(self, entry):
        parent = Path("/proc", (entry / "stat").read_text().rpartition(")")[2].split()[1])
        return any(f"{self.trace}/engine-" in (it / "cmdline").read_text() for it in (entry, parent))

    def packer(self):
        return wait_for(lambda: self._helper("-m\0vllm_trace.recorder.packer"))

    def follower(self):
        return wait_for(lambda: self._helper("vllm_trace.replayer.run.follower"))


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came to that"
        time.sleep(0.05)
    return value


def size_of(folder):
    """Files come and go meanwhile, so it counts only those that were there both before and after."""
    before, after = (dict(_sizes(folder)) for _ in range(2))
    return sum(min(size, after.get(path, 0)) for path, size in before.items())


def _sizes(folder):
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield (parent, name), os.stat(os.path.join(parent, name)).st_size
