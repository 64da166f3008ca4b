"""The two founding bugs that lie in the model runner, and what a replay shows of the worker."""

import pytest

import vllm_trace
from tests.support import SCHEDULER, V1_RUNNER, case, make_patch, record_script, trace, trace_json
from vllm_trace.replayer.failure import VALID_IDS

RELEASE = "0.17.1"
KEY_ERROR = ("KeyError", V1_RUNNER, 1104, "_update_states")
LOOKUP = "                if req_index is None:\n                    req_state.prev_num_draft_len = 0\n"


def both_forms(bug):
    return [case(bug), f"example:{bug}"]


def place_of(failure):
    return failure.type, failure.file, failure.line, failure.function


def invalid_id(result):
    return next(it for it in result.findings if it.rule == VALID_IDS.words and "token id -1" in it.message)


@pytest.fixture
def guard(tmp_path):
    guarded = LOOKUP.replace("is None:", "is None or req_id not in self.input_batch.prev_req_id_to_index:")
    return make_patch(tmp_path, RELEASE, V1_RUNNER, (LOOKUP, guarded))


@pytest.mark.parametrize("source", both_forms("42760"))
def test_42760_raises_the_reported_key_error(session, source):
    result = session.replay(source, bisect=True)
    assert (result.exit_code, result.worker, place_of(result.failure)) == (1, True, KEY_ERROR)
    view = result.bisect.worker_view["a"]
    assert (view["row"], view["previous_row"]) == (0, None)
    assert view["prev_num_draft_len"] > 0


@pytest.mark.parametrize("source", both_forms("42490"))
def test_42490_is_a_content_finding_that_says_where_the_id_is_and_who_put_it_there(session, source):
    result = session.replay(source)
    assert (result.exit_code, result.failure.kind) == (1, "content")
    finding = invalid_id(result)
    assert (finding.step, finding.request) == (5, "a")
    assert "in row 0 of batch 5 the model gets token id -1 at position 7, where step 4 left" in finding.message


@pytest.mark.parametrize("bug", ["42760", "42490"])
def test_the_fix_cures_both(session, bug):
    for source in both_forms(bug):
        result = session.replay(source, patches=[f"example:{bug}-fix"])
        assert (result.exit_code, result.verdict, result.worker) == (0, "fixed", True), result.reason


def test_guarding_the_lookup_is_not_fixed(session, guard):
    for source in both_forms("42760"):
        result = session.replay(source, patches=[guard])
        assert (result.exit_code, result.verdict) == (1, "different-failure")
        assert result.failure.kind != "exception"
    for source in both_forms("42490"):
        result = session.replay(source, patches=[guard])
        assert (result.exit_code, result.verdict) == (125, "inconclusive")
        assert "never ran" in result.reason


def test_without_the_worker_a_recorded_worker_failure_is_inconclusive(session, guard, tmp_path):
    comment = make_patch(tmp_path, RELEASE, SCHEDULER, ("\nclass Scheduler(", "\n# Only a comment.\nclass Scheduler("))
    for patches in ([], ["example:42760-fix"], [guard], [comment]):
        result = session.replay("example:42760", patches=patches, worker=False)
        assert (result.exit_code, result.verdict, result.worker) == (125, "inconclusive", False)
        assert "The worker was not replayed" in result.reason


@pytest.mark.matrix
def test_42760_as_reported_keeps_its_type_and_traceback_across_processes(session, guard, tmp_path):
    record_script(RELEASE, tmp_path / "run", "streaming_bugs.py", "AsyncLLM", "mp")
    recorded = vllm_trace.summarize(vllm_trace.open_trace(tmp_path / "run")).failure
    assert place_of(recorded) == KEY_ERROR
    assert {"vllm/v1/engine/core.py", V1_RUNNER} <= {frame.file for frame in recorded.traceback}
    result = session.replay(tmp_path / "run")
    assert (result.verdict, result.exact, place_of(result.failure)) == ("reproduced", True, KEY_ERROR)
    assert session.replay(tmp_path / "run", patches=["example:42760-fix"]).verdict == "fixed"
    assert session.replay(tmp_path / "run", patches=[guard]).verdict == "different-failure"
    session.redact(tmp_path / "run", tmp_path / "shared.zip")
    small = session.shrink(tmp_path / "shared.zip", tmp_path / "small.toml", jobs=1)
    assert (place_of(small.failure), small.after.actions <= 10) == (KEY_ERROR, True)


@pytest.mark.matrix
def test_42490_as_reported_is_explained_by_the_invalid_id(session, tmp_path):
    record_script(RELEASE, tmp_path / "run", "streaming_bugs.py", "EngineCore")
    assert vllm_trace.summarize(vllm_trace.open_trace(tmp_path / "run")).failure.type == "IndexError"
    result = session.replay(tmp_path / "run")
    assert (result.verdict, result.exact, invalid_id(result).request) == ("reproduced", True, "session")
    assert session.replay(tmp_path / "run", patches=["example:42490-fix"]).verdict == "fixed"
    assert session.replay(tmp_path / "run", patches=["example:42490-fix"], worker=False).verdict == "inconclusive"
    session.shrink(tmp_path / "run", tmp_path / "small.toml", fixed_by=["example:42490-fix"], jobs=1)
    assert invalid_id(session.replay(tmp_path / "small.toml")).request == "a"
    assert session.replay(tmp_path / "small.toml", patches=["example:42490-fix"]).verdict == "fixed"


@pytest.mark.matrix
def test_the_report_and_show_give_the_workers_view():
    report = trace("replay", "example:42760", "--bisect").stdout
    assert "The worker's view of 'a': row 0, previous row none" in report
    assert f"{V1_RUNNER}:1104 in _update_states" in report
    assert len(report.splitlines()) <= 40
    (after,) = trace_json("show", "example:42760", "--step", "2", "--state")[1]["states"]
    expected = {"status": "RUNNING", "worker.row": 0, "worker.previous_row": 0}
    assert after["requests"]["a"].items() >= expected.items()
    assert len(after["requests"]["a"]["worker.draft_token_ids"]) == 4
    assert "worker.previous_row 0 → none" in trace("show", "example:42760", "--request", "a", "--state").stdout


def test_a_worker_that_cannot_be_replayed_is_left_out_with_a_warning_unless_it_was_asked_for(session, tmp_path):
    source = tmp_path / "mamba.toml"
    source.write_text(case("42492-reused-id-silent").read_text() + '[model]\nmamba = true\nrunner = "V2"\n')
    result = session.replay(source)
    assert (result.failure.kind, result.worker) == ("lifetime", False)
    assert "only the core was replayed" in result.warnings[0].message
    assert session.replay(source, worker=True).exit_code == 125
