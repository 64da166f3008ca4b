"""The bundled bugs, their fixes, and patches that must not pass for fixes."""

import pytest

from tests.support import (
    ASYNC_SCHEDULER,
    SCHEDULER,
    case,
    in_ci,
    make_patch,
    record_and_replay,
    scenario,
    with_a_budget_of,
)
from vllm_trace.replayer.checks import lifetime
from vllm_trace.replayer.features import kv_connector

REPORTED = {
    "42492": ("0.17.1", ASYNC_SCHEDULER, 53, "_update_request_with_output"),
    "43226": ("0.20.1", SCHEDULER, 2133, "_update_from_kv_xfer_finished"),
}
COMMENT = ("\nclass Scheduler(", "\n# Only a comment.\nclass Scheduler(")
each_bug = pytest.mark.parametrize("bug", REPORTED)


def both_forms(bug):
    return [f"example:{bug}", case(bug)]


@each_bug
def test_a_recording_gives_the_reported_assertion_the_same_way_20_times(session, bug):
    results = [session.replay(f"example:{bug}", bisect=True) for _ in range(20)]
    first = results[0]
    assert all(result == first for result in results)
    assert (first.exit_code, first.verdict, first.exact, first.failure.type) == (
        1,
        "reproduced",
        True,
        "AssertionError",
    )
    assert (first.vllm, first.failure.file, first.failure.line, first.failure.function) == REPORTED[bug]
    assert first.findings[0].kind == "lifetime"
    assert first.bisect.first_bad_step == first.findings[0].step <= first.failure.step


@each_bug
def test_the_fix_is_fixed(session, bug):
    for source in both_forms(bug):
        result = session.replay(source, patches=[f"example:{bug}-fix"], bisect=True)
        assert (result.exit_code, result.verdict, result.failure) == (0, "fixed", None), result.reason
        assert result.baseline.failure.function == REPORTED[bug][3]
        assert result.bisect.first_difference == result.bisect.first_bad_step
        assert result.bisect.differences


@pytest.mark.parametrize("bug", in_ci(REPORTED, "42492"))
def test_a_comment_is_reproduced(session, bug, tmp_path):
    patch = make_patch(tmp_path, REPORTED[bug][0], SCHEDULER, COMMENT)
    for source in both_forms(bug):
        result = session.replay(source, patches=[patch], bisect=True)
        assert (result.exit_code, result.verdict, result.bisect.first_difference) == (1, "reproduced", None)


def test_the_silent_form_is_caught_and_cured_by_the_same_fix(session, tmp_path):
    source = "example:42492-reused-id-silent"
    result = record_and_replay(session, source, tmp_path / "silent")
    assert (result.exit_code, result.verdict) == (1, None)
    assert (result.failure.rule, result.failure.request) == (lifetime.OWN_OUTPUT.words, "a")
    assert "[500]" in result.failure.message
    for form in (source, tmp_path / "silent"):
        assert session.replay(form, patches=["example:42492-fix"]).verdict == "fixed"


def test_a_run_on_patched_code_is_saved_and_replays_with_that_patch_only(session, tmp_path):
    record_and_replay(session, "example:42492", tmp_path / "fixed", patches=["example:42492-fix"])
    without = session.replay(tmp_path / "fixed")
    assert (without.exit_code, without.exact) == (125, False)
    assert "was modified" in without.reason


def test_deleting_the_assertion_is_not_fixed(session, tmp_path):
    patch = make_patch(
        tmp_path, "0.17.1", ASYNC_SCHEDULER, ("        assert request.num_output_placeholders >= 0\n", "")
    )
    for source in both_forms("42492"):
        result = session.replay(source, patches=[patch])
        assert (result.exit_code, result.verdict, result.failure.kind) == (1, "different-failure", "lifetime")


@pytest.mark.matrix
def test_skipping_unknown_ids_is_not_fixed(session, tmp_path):
    free = "            self._free_blocks(self.requests[req_id])\n"
    skip = (
        f"            assert req_id in self.requests\n{free}",
        f"            if req_id in self.requests:\n    {free}",
    )
    patch = make_patch(tmp_path, "0.20.1", SCHEDULER, skip)
    for source in both_forms("43226"):
        result = session.replay(source, patches=[patch])
        assert (result.exit_code, result.verdict) == (1, "different-failure")
        assert result.failure.rule == kv_connector.BLOCKS_IN_USE.words


@pytest.mark.matrix
def test_never_freeing_the_request_is_not_fixed(session, tmp_path):
    start = "        if self.connector is not None:\n            self.connector.update_connector_output("
    patch = make_patch(tmp_path, "0.20.1", SCHEDULER, (start, f"        return\n{start}"))
    for source in both_forms("43226"):
        result = session.replay(source, patches=[patch])
        assert (result.verdict, result.failure.kind) == ("different-failure", "ledger")


@pytest.mark.matrix
def test_a_patch_that_only_shifts_the_timing_is_not_fixed(session, tmp_path):
    """With a small budget `a` is still in prefill when it is aborted, so its batch brings no token."""
    patch = make_patch(tmp_path, "0.17.1", SCHEDULER, with_a_budget_of(4))
    scripted = session.replay(case("42492"), patches=[patch])
    assert (scripted.exit_code, scripted.verdict) == (125, "inconclusive")
    assert "mid-prefill" in scripted.reason
    # A recorded abort is held back until it meets a batch that samples.
    assert session.replay("example:42492", patches=[patch]).verdict == "reproduced"


@pytest.mark.matrix
def test_a_patch_that_takes_the_race_away_is_inconclusive(session, tmp_path):
    no_overlap = (
        "        self.batch_queue_size = self.model_executor.max_concurrent_batches\n",
        "        self.batch_queue_size = 1\n",
    )
    patch = make_patch(tmp_path, "0.17.1", "vllm/v1/engine/core.py", no_overlap)
    for source in both_forms("42492"):
        result = session.replay(source, patches=[patch])
        assert (result.exit_code, result.outcome, result.verdict) == (125, "unknown", "inconclusive")
        assert "the race was not offered again: the abort of 'a'" in result.reason


@pytest.mark.matrix
def test_a_patch_that_cuts_the_victim_short_is_not_fixed(session, tmp_path):
    stop = "            stopped = check_stop(request, self.max_model_len)\n"
    early = f"{stop}            request.status, stopped = RequestStatus.FINISHED_STOPPED, True\n"
    patch = make_patch(tmp_path, "0.17.1", SCHEDULER, (stop, early))
    result = session.replay(case("42492"), patches=["example:42492-fix", patch])
    assert (result.exit_code, result.verdict) == (1, "different-failure")
    assert "it ends early" in result.reason


@pytest.mark.matrix
def test_a_patch_to_code_that_is_not_replayed_is_inconclusive(session, tmp_path):
    frontend = "vllm/v1/engine/async_llm.py"
    line = "        await self.engine_core.abort_requests_async(all_request_ids)\n"
    patch = make_patch(tmp_path, "0.17.1", frontend, (line, f"{line}        await asyncio.sleep(1)\n"))
    result = session.replay("example:42492", patches=[patch])
    assert (result.exit_code, result.verdict) == (125, "inconclusive")
    assert f"AsyncLLM.abort ({frontend}:" in result.reason


def test_a_patch_for_another_release_cannot_be_judged(session):
    result = session.replay(case("42492"), vllm="0.35.0", patches=["example:42492-fix"])
    assert (result.exit_code, result.outcome) == (125, "unknown")
    assert "does not apply to vLLM 0.35.0: hunk" in result.reason


def test_a_patch_that_breaks_the_import_cannot_be_judged(session, tmp_path):
    patch = make_patch(tmp_path, "0.20.1", SCHEDULER, (COMMENT[0], f"\nimport no_such_module{COMMENT[0]}"))
    result = session.replay("example:43226", patches=[patch])
    assert (result.exit_code, result.verdict) == (125, None)
    assert "no_such_module" in result.reason


@pytest.mark.matrix
def test_a_clean_baseline_gives_no_verdict(session, tmp_path):
    healthy = scenario(tmp_path, "0.17.1", '{do="submit", id="a", prompt="100-107"}')
    result = session.replay(healthy, patches=["example:42492-fix"])
    assert (result.exit_code, result.verdict) == (0, None)


def test_another_release_is_compared_with_the_scenarios_own(session):
    """From 0.33.0 the crash is gone, but the request still gets the wrong token."""
    result = session.replay(case("42492"), vllm="0.35.0")
    assert (result.vllm, result.verdict, result.failure.kind) == ("0.35.0", "different-failure", "lifetime")
    assert result.baseline.vllm == "0.17.1"
    assert session.replay(case("43226"), vllm="0.35.0").verdict == "reproduced"
