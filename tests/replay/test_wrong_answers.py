"""Inputs on which a verdict is easily wrong: broken patches, a worker that raises or can't run, a changed failure."""

import shutil
import subprocess

import pytest

from tests.support import NEWEST, SCHEDULER, TESTS, V2_RUNNER, case, make_patch, scenario, source_of, trace
from vllm_trace.replayer.checks import stall
from vllm_trace.replayer.failure import VALID_IDS
from vllm_trace.traces.inputs import EXAMPLES

FAULTS = TESTS / "faults"
HEALTHY = '{do="submit", id="a", prompt="100-107", max_tokens=4}'
REUSED_ID, ITS_FIX = "example:42492-reused-id-assert", EXAMPLES / "42492-fix.patch"
PLAIN = ["connector", "streaming", "structured", "pipeline", "drafts", "pauses", "resets"]
"""The features to leave out of a search that must be clean on 0.17.1."""


def checkout_of(release, folder, *patches):
    checkout = folder / "checkout"
    shutil.copytree(source_of(release), checkout, ignore=shutil.ignore_patterns("__pycache__"))
    for patch in patches:
        subprocess.run(["git", "apply", "-C1", patch], cwd=checkout, check=True)
    return checkout


def test_the_v1_worker_runs_at_an_ordinary_size(session):
    result = session.replay(FAULTS / "production-size.toml")
    assert (result.exit_code, result.worker) == (1, True)
    assert any(it.rule == VALID_IDS.words and "token id -1" in it.message for it in result.findings)


@pytest.mark.matrix
def test_a_call_that_worked_on_the_baseline_must_still_work(session, tmp_path):
    patches = [FAULTS / "pause-raises.patch"]
    result = session.replay(case("placeholder-after-a-pause"), patches=patches)
    assert (result.exit_code, result.verdict) == (125, "inconclusive")
    assert "the call pause_scheduler raises" in result.reason
    healthy = scenario(tmp_path, "0.17.1", f'{HEALTHY}, {{do="drain"}}, {{do="call", method="pause_scheduler"}}')
    assert session.replay(healthy, patches=patches).exit_code == 125
    without = [it for it in PLAIN if it != "pauses"]
    done = session.fuzz(tmp_path / "it", vllm="0.17.1", patches=patches, seed=1, cases=400, without=without, jobs=1)
    assert done.exit_code != 0
    assert any("pause_scheduler raised all" in it for it in done.warnings)


def test_switching_off_the_connector_is_no_fix(session):
    for source in ("example:43226", case("43226-late")):
        result = session.replay(source, patches=[FAULTS / "connector-never-told.patch"])
        assert (result.exit_code, result.verdict) == (125, "inconclusive")
        assert "the KV connector was never told of the end of 'a'" in result.reason


@pytest.mark.matrix
def test_an_engine_with_no_request_must_go_idle(session):
    result = session.replay(REUSED_ID, patches=[ITS_FIX, FAULTS / "engine-never-idles.patch"], worker=False)
    assert (result.exit_code, result.verdict, result.failure.rule) == (1, "different-failure", stall.RESTS.words)


@pytest.mark.matrix
def test_a_runner_that_raises_fails_as_a_patch_as_a_checkout_and_in_a_search(session, tmp_path):
    checkout = checkout_of("0.17.1", tmp_path, ITS_FIX, FAULTS / "runner-raises.patch")
    patches = [tmp_path / "both.patch"]
    (tmp_path / "a").symlink_to(source_of("0.17.1"))
    (tmp_path / "b").symlink_to(checkout)
    with patches[0].open("w") as diff:
        subprocess.run(["diff", "-ru", "--exclude=__pycache__", "a/vllm", "b/vllm"], cwd=tmp_path, stdout=diff)
    for code in ({"patches": patches}, {"vllm": checkout}):
        result = session.replay(REUSED_ID, **code)
        assert (result.exit_code, result.verdict) == (1, "different-failure"), result.reason
        assert (result.failure.type, result.failure.function) == ("TypeError", "_update_states")
        assert session.replay(scenario(tmp_path, "0.17.1", HEALTHY), **code).exit_code == 1
    done = session.fuzz(tmp_path / "it", vllm="0.17.1", patches=patches, cases=300, seed=1, without=PLAIN, jobs=1)
    assert done.exit_code == 1
    assert "_update_states" in [getattr(it.failure, "function", None) for it in done.failures]


@pytest.mark.matrix
def test_a_worker_that_our_stand_ins_cannot_start_is_clean_in_no_verb(session, tmp_path):
    line = "        self.vllm_config = vllm_config\n"
    patch = make_patch(tmp_path, NEWEST, V2_RUNNER, (line, f"{line}        torch.cuda.get_device_properties(0)\n"))
    checkout = checkout_of(NEWEST, tmp_path, patch)
    healthy = scenario(tmp_path, NEWEST, HEALTHY)
    for source in (healthy, case("42760")):
        assert session.replay(source, vllm=checkout).exit_code == 125
    healthy.write_text(healthy.read_text().replace(f'vllm = "{NEWEST}"', ""))
    assert session.replay(healthy, vllm=checkout, worker=False).exit_code == 0
    result = session.replay(healthy, vllm=checkout)
    assert (result.exit_code, result.worker) == (125, False)
    assert "the worker could not be replayed" in result.reason
    assert session.replay("example:42492-reused-id-silent", vllm=checkout).exit_code == 1
    options = ["--cases=200", "--seed=1", "-j1", f"--without={','.join(PLAIN)},priorities"]
    done = trace("fuzz", "--vllm", checkout, *options, "-o", tmp_path / "it")
    assert done.returncode == 125
    assert "model runner can't be built on the CPU" in " ".join(done.stdout.split())


@pytest.mark.matrix
def test_a_search_knows_that_it_ran_a_change_to_the_runner(session, tmp_path):
    patches = [ITS_FIX, FAULTS / "runner-harmless.patch"]
    options = {"around": "example:42492", "patches": patches, "cases": 20, "seed": 1, "jobs": 1}
    done = session.fuzz(tmp_path / "with", worker=True, **options)
    assert (done.exit_code, done.warnings) == (0, ())
    assert session.fuzz(tmp_path / "without", worker=False, **options).exit_code == 125


@pytest.mark.matrix
def test_a_count_that_is_too_high_is_not_the_failure_in_which_it_was_negative(session):
    result = session.replay(case("46066"), vllm="0.25.0")
    assert (result.verdict, result.failure.rule) == ("different-failure", result.baseline.failure.rule)
    assert (result.baseline.failure.form, result.failure.form) == ("negative", "too many")


def test_a_worker_that_the_baseline_left_out_is_named_on_other_code_too(session, tmp_path):
    tables = '[model]\nmamba = true\nrunner = "V2"'
    result = session.replay(scenario(tmp_path, "0.17.1", HEALTHY, tables), vllm=NEWEST)
    assert (result.outcome, result.worker) == ("clean", False)
    assert "only the core was replayed" in result.warnings[0].message


def test_a_change_to_code_that_is_not_replayed_is_inconclusive_in_a_checkout_too(session, tmp_path):
    edit = ("class AsyncLLM(EngineClient):", "class AsyncLLM(EngineClient):\n    patched = True\n")
    patches = [ITS_FIX, make_patch(tmp_path, "0.17.1", "vllm/v1/engine/async_llm.py", edit)]
    result = session.replay(REUSED_ID, vllm=checkout_of("0.17.1", tmp_path, *patches))
    assert (result.exit_code, result.verdict) == (125, "inconclusive")
    assert "async_llm.py" in result.reason


@pytest.mark.matrix
def test_a_healthy_run_in_which_our_stand_ins_fail_on_both_sides_is_no_evidence_of_a_fix(session, tmp_path):
    """Only preemption, which the input lacks, asks the config for something that it doesn't have."""
    edit = ("request.num_preemptions += 1", "request.num_preemptions += self.vllm_config.missing")
    checkout = checkout_of("0.17.1", tmp_path, make_patch(tmp_path, "0.17.1", SCHEDULER, edit))
    result = session.replay(REUSED_ID, vllm=checkout, patches=[ITS_FIX])
    assert (result.exit_code, result.verdict) == (125, "inconclusive")
    assert "with preemption, the two can't be compared" in result.reason
