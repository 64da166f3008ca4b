"""Workers and engines in processes of their own, as children or as Ray actors, on a real Ray on loopback."""

import importlib.util
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import vllm_trace
from tests.search.test_ray import ON_LOOPBACK
from tests.support import NEWEST, TESTS, events_of, record_script
from vllm_trace.engine.process.package_copy import package_copy
from vllm_trace.engine.process.serving import serving_environment
from vllm_trace.engine.provision.releases import provision
from vllm_trace.traces import events as ev

pytestmark = pytest.mark.matrix

# vLLM places its actors by accelerator, so Ray is told that it has one, and the CPU platform asks for that.
POSING_AS_AN_ACCELERATOR = """
from vllm_trace.engine.tap.hook import _after_import

_after_import("vllm_trace.engine.cpu.platform", lambda it: setattr(it.CpuDevicePlatform, "ray_device_key", "NPU"))
"""


def assert_holds_the_workers_fault(session, target, notes_before):
    trace = vllm_trace.open_trace(target)
    (crash,) = events_of(target, ev.Crash)
    last = crash.event.fields["traceback"][-1]
    assert (last["file"], last["function"]) == ("faulty_worker.py", "get_output")
    assert trace.header["worker"]["runner"].endswith(":GPUModelRunner")
    result = session.replay(trace)
    assert (result.exact, result.worker, result.verdict) == (True, True, "inconclusive"), result.reason
    assert notes() <= notes_before


def notes():
    return set(Path("/dev/shm").glob("vllm-trace-*"))


def test_a_fault_in_the_copy_from_the_device_keeps_the_workers_traceback(session, tmp_path):
    before = notes()
    environment = {"PYTHONPATH": str(TESTS / "programs")}
    done = record_script(NEWEST, tmp_path / "run", "until_a_fault.py", "mp", env=environment)
    assert done.returncode == 0, done.stderr
    assert_holds_the_workers_fault(session, tmp_path / "run", before)


@pytest.fixture
def cluster(tmp_path):
    """A Ray on the engine's Python that knows nothing of the recording. Gives what a client's environment needs."""
    (extras := tmp_path / "extras").mkdir()
    (extras / "ray").symlink_to(Path(importlib.util.find_spec("ray").origin).parent)
    (extras / "sitecustomize.py").write_text(POSING_AS_AN_ACCELERATOR)
    path = os.pathsep.join(map(str, (extras, TESTS / "programs")))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    installed = provision(NEWEST, lambda doing: None)
    with (
        serving_environment(installed, lambda doing: None) as serving,
        package_copy() as platform,
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
    ):
        options = [f"--port={port}", "--node-ip-address=127.0.0.1", "--num-cpus=2", "--num-gpus=0"]
        options += [f"--temp-dir={folder}", "--include-dashboard=false", "--disable-usage-stats"]
        options += ["--object-store-memory=100000000", '--resources={"NPU": 1}']
        command = [
            installed.python,
            "-u",
            TESTS / "programs/standalone/local_ray.py",
            "start",
            "--head",
            "--block",
            *options,
        ]
        modules = os.pathsep.join([serving["PYTHONPATH"], str(platform), path])
        environment = {**serving, **ON_LOOPBACK, "PYTHONPATH": modules}
        with subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield {**ON_LOOPBACK, "RAY_ADDRESS": f"127.0.0.1:{port}", "PYTHONPATH": path}
            finally:
                head.terminate()


def test_an_engine_and_its_worker_in_ray_actors_are_recorded(session, cluster, tmp_path):
    before = notes()
    done = record_script(NEWEST, tmp_path / "run", "until_a_fault.py", "ray", env=cluster)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "Ray" in vllm_trace.open_trace(tmp_path / "run").header["executor"]
    assert_holds_the_workers_fault(session, tmp_path / "run", before)
