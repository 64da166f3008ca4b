"""Whatever befalls the recorder, the clients get the same tokens, which `recording` checks, and the trace opens."""

import os
import resource
import signal

import pytest

from tests.support.steady_server import UNFOLLOWED, steady_server, wait_for

SMALL_BUFFER = {**UNFOLLOWED, "VLLMTRACE_BUFFER": "1MB"}


@pytest.fixture(scope="module")
def server():
    with steady_server("0.20.1") as server:
        yield server


def assert_it_picked_up_after_one_gap(session, run):
    summary = run.summary()
    assert (run.status, summary.ended, summary.truncated) == (0, "clean", None)
    assert summary.gap is not None
    assert run.said("The trace has a gap") == 1
    whole = session.replay(run.trace)
    assert (whole.exit_code, whole.exact) == (125, True)
    assert "gap" in whole.reason
    rest = session.replay(run.trace, from_step=summary.last_step)
    assert (rest.outcome, rest.exact, rest.first_step) == ("clean", True, summary.checkpoints[-1]), rest.reason


def test_a_hanging_disk_leaves_a_gap_and_the_recording_goes_on(server, session, tmp_path):
    with server.recording(tmp_path / "run", env=SMALL_BUFFER, pause=0.001) as run:
        run.go_on()
        os.kill(packer := run.packer(), signal.SIGSTOP)  # as a write that never returns would
        try:
            wait_for(lambda: run.said("fell behind"))
        finally:
            os.kill(packer, signal.SIGCONT)
        wait_for(lambda: run.said("the engine was stopped for"))
        run.go_on()
    assert_it_picked_up_after_one_gap(session, run)


@pytest.mark.matrix
def test_a_disk_that_is_full_for_long_leaves_a_gap_and_for_a_moment_none(server, session, tmp_path):
    for name, buffer, sign in (("long", "1MB", "fell behind"), ("brief", "64MB", "can't be written")):
        with server.recording(tmp_path / name, env={**UNFOLLOWED, "VLLMTRACE_BUFFER": buffer}, pause=0.001) as run:
            run.go_on()
            limits = resource.prlimit(run.packer(), resource.RLIMIT_FSIZE)
            resource.prlimit(run.packer(), resource.RLIMIT_FSIZE, (10_000, limits[1]))
            wait_for(lambda run=run, sign=sign: run.said(sign))
            resource.prlimit(run.packer(), resource.RLIMIT_FSIZE, limits)
            wait_for(lambda run=run, name=name: name == "brief" or run.said("the engine was stopped for"))
            run.go_on()
        assert run.said("can't be written") == 1
        if name == "long":
            assert_it_picked_up_after_one_gap(session, run)
    assert (run.summary().gap, session.replay(run.trace).outcome) == (None, "clean")


def test_a_folder_that_cannot_be_made_is_recorded_to_once_it_can(server, session, tmp_path):
    (tmp_path / "run").write_text("in the way")
    with server.recording(tmp_path / "run", env=UNFOLLOWED, pause=0.001) as run:
        wait_for(lambda: run.said("nothing can be recorded for now"))
        (tmp_path / "run").unlink()
        run.go_on()
    result = session.replay(run.trace)
    assert (result.outcome, result.first_step, run.said("for now")) == ("clean", 1, 1)


def test_a_killed_packer_loses_nothing(server, session, tmp_path):
    with server.recording(tmp_path / "run", env={**UNFOLLOWED, "VLLMTRACE_KEEP": "8MB"}, pause=0.002) as run:
        for _ in range(3):
            run.go_on()
            os.kill(run.packer(), signal.SIGKILL)
        run.go_on()
    result = session.replay(run.trace)
    assert (result.outcome, result.steps, run.said("the packer has died")) == ("clean", run.summary().last_step, 1)


@pytest.mark.parametrize("event", ["unencodable", "our bug"])
def test_a_fault_in_the_tap_leaves_a_gap_and_the_recording_goes_on(server, session, tmp_path, event):
    with server.recording(tmp_path / "run", env=UNFOLLOWED, pause=0.002, events={40: event}) as run:
        wait_for(lambda: run.said("the engine was stopped for"))
        run.go_on()
    assert_it_picked_up_after_one_gap(session, run)


@pytest.mark.parametrize("everything", [False, True])
def test_after_a_sigkill_the_trace_replays_to_its_last_step(server, session, tmp_path, everything):
    with server.recording(tmp_path / "run", env={**UNFOLLOWED, "VLLMTRACE_KEEP": "4MB"}, pause=0.001) as run:
        run.go_on(300)
        stored = run.last_step()
        if everything:
            os.kill(run.packer(), signal.SIGKILL)
        os.killpg(run.pid, signal.SIGKILL)
    summary, result = run.summary(), session.replay(run.trace)
    assert (summary.ended, summary.gap, summary.truncated) == ("killed", None, None)
    assert summary.last_step >= (stored if everything else run.steps)
    assert (result.outcome, result.exact, result.steps) == ("clean", True, summary.steps)


def test_a_step_that_does_not_return_is_reported(server, tmp_path):
    environment = {**UNFOLLOWED, "VLLMTRACE_STEP_SECONDS": "0.5"}
    run = server.record(tmp_path / "run", env=environment, steps=60, events={30: "hang"})
    assert run.said("stall: the engine has been in step 30") == 1
    assert list(run.trace.glob("engine-0/*.findings"))


def test_a_typo_in_a_variable_does_not_stop_the_server(server, tmp_path):
    run = server.record(tmp_path / "run", env={**UNFOLLOWED, "VLLMTRACE_KEEP": "2 gigs"}, steps=20)
    assert (run.status, run.said("VLLMTRACE_KEEP: '2 gigs' is no size"), run.summary().ended) == (0, 1, "clean")
