"""A release stays imported between commands, in a process that is private, replaceable and ends itself."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import vllm_trace
from tests.support import ROOT, assert_refused, case, trace
from vllm_trace.engine.process import warm
from vllm_trace.engine.process.spawn import ReplayProcess
from vllm_trace.engine.provision import cache
from vllm_trace.engine.provision.patch import read_patch

RELEASE = "0.17.1"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has warm starts")


@pytest.fixture
def own_cache(session, tmp_path, monkeypatch):
    """With the shared one's releases, and a path too long for a socket's address."""
    session.replay("example:42492")
    (root := tmp_path / ("long" * 30)).mkdir()
    for it in cache.root().iterdir():
        if it.name != "warm":
            (root / it.name).symlink_to(it)
    monkeypatch.setenv("VLLMTRACE_CACHE", str(root))
    yield root
    warm.end_residents()


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def wait_for_the_end_of(pid):
    deadline = time.monotonic() + 60
    with pytest.raises(OSError):
        while not (stat := Path(f"/proc/{pid}/stat").read_text()).rpartition(") ")[2].startswith("Z"):
            assert time.monotonic() < deadline, stat
            time.sleep(0.05)
        raise ProcessLookupError


def replayed_by(source):
    """The result, the fork and the resident."""
    with vllm_trace.Session() as session:
        result, pid = session.replay(source, worker=False), session.engines.get(RELEASE).process.start().pid
        return result, pid, parent_of(pid)


def test_commands_share_a_resident_which_ends_when_idle(session, own_cache, tmp_path, monkeypatch):
    session.replay(case("42492-reused-id-assert"), output=tmp_path / "run", worker=False)
    monkeypatch.setenv(warm.SECONDS, "5")
    first, fork, resident = replayed_by("example:42492")
    wait_for_the_end_of(fork)
    monkeypatch.chdir(tmp_path)
    second, other, same = replayed_by("run")
    assert (first.verdict, second.verdict, other != fork, same) == ("reproduced", "reproduced", True, resident)
    assert (own_cache / "warm").stat().st_mode & 0o777 == 0o700
    wait_for_the_end_of(resident)
    assert list(own_cache.glob("warm/*.socket")) == []


@pytest.mark.matrix
def test_a_fork_dies_with_its_tool_and_a_killed_resident_is_replaced(own_cache):
    before, _, resident = replayed_by("example:42492")
    pid = f"session.engines.get({RELEASE!r}).process.start().pid"
    program = f"import vllm_trace; session = vllm_trace.Session(); print({pid}, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ, **pipes) as tool:
        fork = int(tool.stdout.readline())
        assert parent_of(fork) == resident
        tool.kill()
    wait_for_the_end_of(fork)
    os.kill(resident, signal.SIGKILL)
    wait_for_the_end_of(resident)
    after, _, another = replayed_by("example:42492")
    assert (after, another != resident) == (before, True)
    warm.end_residents()
    wait_for_the_end_of(another)


@pytest.mark.parametrize("why", ["it is turned off", "others may enter its folder", "a patch"])
def test_there_is_no_resident_if(own_cache, monkeypatch, why):
    if why == "it is turned off":
        monkeypatch.setenv(warm.SECONDS, "0")
    elif why == "others may enter its folder":
        (own_cache / "warm").mkdir(0o755)
    with vllm_trace.Session() as session:
        patches = [read_patch(ROOT / "traces/examples/42492-fix.patch")] if why == "a patch" else []
        assert isinstance(session.engines.get(RELEASE, patches).process.start(), ReplayProcess)
    assert list(own_cache.glob("warm/*.socket")) == []


def test_a_time_that_is_no_number_is_refused():
    assert_refused(trace("replay", "example:42492", env={warm.SECONDS: "5m"}), warm.SECONDS, "whole number")
