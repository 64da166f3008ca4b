"""A real Ray of one node, on loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.search.test_fuzz import essence
from tests.support import TESTS, TRACE, trace, trace_json

# Without the first, Ray trades 127.0.0.1 for the machine's own address.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
ON_LOOPBACK |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def descendants(pid):
    try:
        children = [
            int(it) for task in Path(f"/proc/{pid}/task").iterdir() for it in (task / "children").read_text().split()
        ]
    except OSError:
        return []
    return [*((pid, it) for it in children), *(pair for it in children for pair in descendants(it))]


@pytest.fixture(scope="module")
def ray():
    """Its address and its process."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        options = [
            f"--port={port}",
            "--node-ip-address=127.0.0.1",
            "--num-cpus=2",
            "--num-gpus=0",
            f"--temp-dir={folder}",
        ]
        options += ["--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"]
        command = [
            sys.executable,
            "-u",
            TESTS / "programs/standalone/local_ray.py",
            "start",
            "--head",
            "--block",
            *options,
        ]
        with subprocess.Popen(command, env={**os.environ, **ON_LOOPBACK}, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield f"127.0.0.1:{port}", head.pid
            finally:
                head.terminate()


@pytest.mark.matrix
def test_a_search_loses_a_worker_and_gives_what_it_gives_here(session, ray, tmp_path):
    address, head = ray
    here = session.fuzz(
        tmp_path / "here", vllm="0.17.1", seed=2, cases=400, worker=False, without=["streaming"], jobs=1
    )
    command = [
        TRACE,
        "fuzz",
        "--vllm=0.17.1",
        "--seed=2",
        "--cases=400",
        "--no-worker",
        "--without=streaming",
        "--json",
    ]
    command += ["--ray", address, "-o", tmp_path / "there"]
    with subprocess.Popen(command, env={**os.environ, **ON_LOOPBACK}, stdout=subprocess.PIPE) as process:
        workers = []
        while not workers:
            assert process.poll() is None
            time.sleep(0.1)
            workers = [
                parent
                for parent, it in descendants(head)
                if "replayer.run.main" in Path(f"/proc/{it}/cmdline").read_text()
            ]
        os.kill(workers[0], signal.SIGKILL)
        told = json.load(process.stdout)
    assert told["jobs"] == 2
    assert essence(told) == essence(json.loads(json.dumps(here.to_json())))


@pytest.mark.matrix
def test_shrinking_and_a_sweep_of_a_trace_give_what_they_give_here(session, ray, tmp_path):
    code, told = trace_json("shrink", "example:42492", "-o", tmp_path / "there.toml", "--ray", ray[0], env=ON_LOOPBACK)
    assert (code, told["scenario"]) == (0, session.shrink("example:42492", tmp_path / "here.toml", jobs=1).scenario)
    session.replay("example:42492-reused-id-assert", output=tmp_path / "run")
    code, told = trace_json("replay", tmp_path / "run", "--vllm", "0.32.0..0.33.0", "--ray", ray[0], env=ON_LOOPBACK)
    assert (code, [it["verdict"] for it in told["runs"]]) == (1, ["reproduced", "different-failure"])


def test_no_ray_at_the_address(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = trace("fuzz", "--vllm", "0.17.1", "--ray", f"127.0.0.1:{closed.getsockname()[1]}", "-o", tmp_path / "it")
    assert (done.returncode, "ray start --head" in done.stderr) == (125, True)
