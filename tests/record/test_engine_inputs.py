"""Inputs and outputs of the engine beyond requests and batches: each is recorded, or named as unrecorded."""

import pytest

import vllm_trace
from tests.support import NEWEST, TESTS, altered, make_patch, record_script, scenario
from tests.support.recorded_setups import assert_replays_exactly, setup_trace_fixture  # noqa: F401
from vllm_trace.traces import events as ev


def events(trace, kind):
    return [it.event for it in trace.events() if isinstance(it.event, kind)]


@pytest.mark.matrix
def test_a_server_that_publishes_kv_events_is_rebuilt(session, setup_trace):
    assert_replays_exactly(session, setup_trace("kv_events"), code=[TESTS / "programs/standalone/sealed.py"])


@pytest.mark.matrix
def test_prefills_are_held_when_the_peers_had_them_held(session, setup_trace, tmp_path):
    trace = setup_trace("prefill_hold")
    assert [it.new_req_ids for it in events(trace, ev.Schedule)].index(["held"]) == 5
    assert_replays_exactly(session, trace, output=tmp_path / "saved", checkpoint_every=3)
    assert_replays_exactly(session, tmp_path / "saved", from_step=4)


@pytest.mark.matrix
def test_a_resume_that_the_peers_were_not_ready_for_is_refused_again(session, setup_trace):
    trace = setup_trace("early_resume")
    assert "still in flight" in events(trace, ev.Reply)[0].message
    assert_replays_exactly(session, trace)


def test_packed_logprobs_are_compared(session, setup_trace, tmp_path):
    assert_replays_exactly(session, setup_trace("logprobs"), output=tmp_path / "saved")
    altered(
        tmp_path / "saved",
        tmp_path / "edited",
        lambda it: isinstance(it.event, ev.Output),
        lambda it: it.fields[ev.PACKED_LOGPROBS]["fields"]["logprobs"].update(shape=[1, 4]),
    )
    assert ev.PACKED_LOGPROBS in session.replay(tmp_path / "edited").reason


def test_a_pause_by_fault_tolerance_is_no_crash_and_the_recording_goes_on(session, setup_trace):
    trace = setup_trace("deliberate_pause")
    assert (events(trace, ev.Crash), len(events(trace, ev.Gap))) == ([], 1)
    assert_replays_exactly(session, trace, from_step=trace.origins()[-1].steps_before + 1)


def test_a_replay_goes_on_behind_a_fault_that_the_engine_survived(session, setup_trace):
    trace = setup_trace("survived_fault")
    assert [it.name for it in events(trace, ev.Crash)] == ["RuntimeError"]
    summary = vllm_trace.summarize(trace)
    assert (summary.ended, summary.failure.type) == ("clean", "RuntimeError")
    result = session.replay(trace)
    assert (result.exact, result.failure.kind, result.failure.request) == (True, "lifetime", "reused")


def test_todays_release_has_nothing_that_is_not_recorded(setup_trace):
    for name in ("kv_checksums", "early_resume", "prefill_hold"):
        assert setup_trace(name).header["unrecorded"] == []


def test_a_new_connector_method_and_trait_are_recorded_and_other_new_inputs_are_named(session, tmp_path):
    done = record_script(NEWEST, tmp_path / "run", "setups.py", "next_release")
    trace = vllm_trace.open_trace(tmp_path / "run")
    assert [it for batch in events(trace, ev.Schedule) for it in batch.new_req_ids] == ["urgent", "first"]
    result = assert_replays_exactly(session, trace, code=[TESTS / "programs/standalone/next_release.py"])
    for told in (done.stderr, " ".join(it.message for it in result.warnings)):
        assert "EngineCore.boost, Scheduler.migrate" in told


@pytest.mark.matrix
def test_a_new_request_type_and_output_field_are_named(session, tmp_path):
    request_type = '    WAKEUP = b"\\x05"\n'
    field = "    packed_logprobs: LogprobsLists | None = None\n"
    edits = [(request_type, request_type + '    MIGRATE = b"\\x70"\n'), (field, field + "    load: int = 0\n")]
    patch = make_patch(tmp_path, NEWEST, "vllm/v1/engine/__init__.py", *edits)
    source = scenario(tmp_path, NEWEST, '{do="submit", id="a", prompt="10-20", max_tokens=2}')
    session.replay(source, patches=[patch], output=tmp_path / "saved", worker=False)
    named = vllm_trace.open_trace(tmp_path / "saved").header["unrecorded"]
    assert named == ["EngineCoreOutputs.load", "EngineCoreRequestType.MIGRATE"]
