"""A bounded recording: its budget, its windows, the follower, and replays that begin at a checkpoint."""

import os
import shutil
import signal

import pytest

import vllm_trace
from tests.support import trace, trace_json
from tests.support.steady_server import UNFOLLOWED, size_of, steady_server, wait_for

KEEP = 1_500_000
BOUNDED = {"VLLMTRACE_KEEP": str(KEEP)}
UNFOLLOWED_AND_BOUNDED = {**UNFOLLOWED, **BOUNDED}


@pytest.fixture(scope="module")
def server():
    with steady_server("0.20.1") as server:
        yield server


def within_the_budget(run, condition):
    def look():
        assert size_of(run.trace) <= KEEP
        return condition()

    wait_for(look)


@pytest.fixture(scope="module")
def followed(server, tmp_path_factory):
    """A check breaks early on. The follower is killed once, and the run goes on until windows are dropped."""
    folder = tmp_path_factory.mktemp("followed")
    with server.recording(folder / "run", env=BOUNDED, pause=0.012, events={300: "reused id"}) as run:
        within_the_budget(run, lambda: run.said("check broke"))
        run.copied = trace("snapshot", run.trace, "-o", folder / "copy.zip")
        os.kill(run.follower(), signal.SIGKILL)
        within_the_budget(run, lambda: run.summary().gap)
    return run


def test_the_follower_reports_a_broken_check_while_the_server_runs(followed):
    assert followed.said("the lifetime check broke at step 301, request 'reused'") == 1
    assert followed.said("the follower has died") == 1
    assert followed.said("can't go on") == 0


def test_the_window_of_a_finding_outlives_those_after_it(followed, session):
    summary, result = followed.summary(), session.replay(followed.trace, bisect=True)
    assert "dropped" in summary.gap
    assert summary.steps < summary.last_step
    assert summary.findings[0]["request"] == "reused"
    assert (result.exit_code, result.exact, result.bisect.first_bad_step) == (1, True, 301)


def test_each_checkpoint_replays_exactly(followed, session):
    summary = followed.summary()
    late = [it for it in summary.checkpoints if it > 301]
    assert late  # how many fit depends on how long the dead follower made a window
    for step in late:
        result = session.replay(followed.trace, from_step=step)
        assert (result.first_step, result.exact, result.failure) == (step, True, None), result.reason


def test_a_snapshot_is_taken_without_stopping_the_server(followed, session):
    assert followed.copied.returncode == 0, followed.copied.stderr
    copy = followed.trace.with_name("copy.zip")
    assert trace_json("show", copy)[1]["ended"] == "recording"
    assert session.replay(copy).failure.kind == "lifetime"


def test_every_file_is_private(followed):
    assert {it.stat().st_mode & 0o077 for it in (followed.trace, *followed.trace.rglob("*"))} == {0}


@pytest.fixture(scope="module")
def crashed(server, tmp_path_factory):
    """With no follower, the server takes the checkpoints."""
    order = {"env": UNFOLLOWED_AND_BOUNDED, "steps": 15_000, "pause": 0.0003, "events": {14_990: "late transfer"}}
    with server.recording(tmp_path_factory.mktemp("crashed") / "run", **order) as run:
        within_the_budget(run, lambda: list(run.trace.glob("engine-0/sealed")))
    return run


@pytest.mark.matrix
def test_a_late_crash_is_reproduced_and_fixed_from_a_checkpoint(crashed, session):
    summary = crashed.summary()
    assert (summary.ended, summary.gap) == ("crashed", None)
    assert summary.first_step == summary.checkpoints[0] > 1
    result = session.replay(crashed.trace, bisect=True)
    assert (result.verdict, result.first_step) == ("reproduced", summary.checkpoints[-1]), result.reason
    assert result.first_step < result.bisect.first_bad_step < result.failure.step
    assert "KV from before is trusted" in result.warnings[0].message
    assert session.replay(crashed.trace, patches=["example:43226-fix"]).verdict == "fixed"


def test_a_window_is_redacted_and_its_failure_survives(crashed, session, tmp_path):
    done = session.redact(crashed.trace, tmp_path / "shared.zip")
    assert (done.proven, done.redacted.verdict) == (True, "reproduced"), done.reason
    assert "customer" not in repr(list(vllm_trace.open_trace(tmp_path / "shared.zip").events()))


def test_a_damaged_segment_costs_only_its_window(crashed, session, tmp_path):
    copy = shutil.copytree(crashed.trace, tmp_path / "run")
    segment = sorted(copy.glob("engine-0/*.arrow"))[1]
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 1
    segment.write_bytes(data)
    code, summary = trace_json("show", copy)
    assert (code, summary["ended"]) == (2, "crashed")
    assert f"{segment.name} fails its checksum" in summary["truncated"]
    assert session.replay(copy).verdict == "reproduced"


@pytest.mark.matrix
def test_restarts_share_one_budget_and_the_crashed_run_stays_longest(server, session, tmp_path):
    order = {"env": UNFOLLOWED_AND_BOUNDED, "pause": 0.0003}
    server.record(tmp_path / "run", steps=400, **order)
    server.record(tmp_path / "run", steps=400, events={390: "late transfer"}, **order)
    with server.recording(tmp_path / "run", **order) as run:
        within_the_budget(run, lambda: not (run.trace / "engine-2/000001.window").exists() and run.said("stopped for"))
    assert vllm_trace.open_trace(run.trace).streams == ["engine-1", "engine-2"]
    result = session.replay(run.trace)
    assert (result.verdict, result.first_step) == ("reproduced", 1)


def test_a_size_that_is_too_small_is_kept_to_and_the_needed_one_is_named(server, tmp_path):
    run = server.record(tmp_path / "run", env={**UNFOLLOWED, "VLLMTRACE_KEEP": "200kB"}, steps=2500, pause=0.0003)
    assert (run.status, run.said("is too small for three checkpoints"), run.said("It needs 1MB")) == (0, 1, 1)
    assert size_of(run.trace) <= 200_000
    assert run.summary().steps > 0
