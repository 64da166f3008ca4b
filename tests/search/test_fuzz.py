import json
import os
import shlex
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import NEWEST, SCHEDULER, TRACE, assert_refused, hybrid, make_patch, scenario, trace
from vllm_trace.replayer.cases.records import PLAY_ALL, PlayOptions
from vllm_trace.traces.scenario.reader import read_scenario

TROUBLED = ["streaming", "connector", "drafts", "pauses", "resets", "structured", "priorities", "pipeline"]
"""The features in which the newest release has bugs, or which take long."""


def essence(told):
    failures = [(it["file"], it["needs"], it["cases"], it["first_case"]) for it in told["failures"]]
    return told["cases"], told["states"], told["failed"], failures


def cold():
    """Without warm starts, the engines are children of the command."""
    return {**os.environ, "VLLMTRACE_WARM_SECONDS": "0"}


def engines_of(pid):
    children = (it for task in Path(f"/proc/{pid}/task").iterdir() for it in (task / "children").read_text().split())
    return [int(it) for it in children if "replayer.run.main" in Path(f"/proc/{it}/cmdline").read_text()]


@pytest.mark.matrix
def test_a_seed_gives_one_search_on_any_cores_and_through_a_lost_engine_and_what_it_finds_replays(session, tmp_path):
    options = {"vllm": "0.17.1", "seed": 3, "cases": 1300, "worker": False, "without": ["streaming", "drafts"]}
    done = session.fuzz(tmp_path / "one", jobs=1, **options)
    assert (done.cases, done.exit_code, done.unconfirmed) == (1300, 1, 0)
    assert len(done.failures) >= 2
    for found in done.failures:
        again = session.replay(
            tmp_path / "one" / found.file, worker="--no-worker" not in shlex.split(found.command) and None
        )
        assert replace(again.failure, message=found.failure.message) == found.failure  # one has a time in it
        submits = [it.id for it in read_scenario(tmp_path / "one" / found.file).sends() if it.do == "submit"]
        assert len(submits) == len(set(submits)) and found.actions <= 12
        assert found.command in (tmp_path / "one/report.md").read_text()
    command = [TRACE, "fuzz", "--vllm=0.17.1", "--seed=3", "--cases=1300", "--no-worker", "--without=streaming,drafts"]
    command += ["-j2", "-o", tmp_path / "two", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=cold()) as process:
        while not (tmp_path / "two/report.json").exists() and process.poll() is None:
            time.sleep(0.01)
        os.kill(engines_of(process.pid)[0], signal.SIGKILL)
        told = json.load(process.stdout)
    assert process.returncode == 1
    assert essence(told) == essence(json.loads((tmp_path / "one/report.json").read_text()))


def test_healthy_code_is_clean_and_a_planted_race_is_found(session, tmp_path):
    options = {"vllm": NEWEST, "seed": 1, "cases": 400, "without": TROUBLED, "jobs": 1}
    clean = session.fuzz(tmp_path / "clean", **options)
    assert (clean.exit_code, clean.failed) == (0, 0)
    assert 0 < clean.with_the_worker < clean.cases
    reset = "RequestStatus.PREEMPTED\n        request.num_computed_tokens = "
    patch = make_patch(tmp_path, NEWEST, SCHEDULER, (reset + "0", reset + "1"))
    planted = session.fuzz(tmp_path / "planted", patches=[patch], **{**options, "cases": 800, "worker": False})
    assert any("a tight block pool" in it.needs for it in planted.failures)
    assert "--patch" in planted.failures[0].command


def test_batches_that_have_not_begun_at_the_deadline_are_dropped(session, tmp_path):
    """32 are queued at once, with about 150 cases."""
    done = session.fuzz(tmp_path / "it", vllm=NEWEST, seed=1, minutes=0.001, without=TROUBLED, jobs=1)
    assert 0 < done.cases < 50


@pytest.mark.matrix
def test_the_neighbours_of_a_race_show_a_patch_that_only_fits_the_recording(session, tmp_path):
    """It leaves an aborted request's blocks to the report of its save, which need not come last."""
    branch = "assert RequestStatus.is_finished(req.status)\n"
    weak = make_patch(
        tmp_path, "0.20.1", SCHEDULER, (f"{branch}{' ' * 16}self._free_blocks(self.requests[req_id])\n", branch)
    )
    assert session.replay("example:43226", patches=[weak]).verdict == "fixed"
    options = {"around": "example:43226", "seed": 1, "cases": 150, "jobs": 1}
    near = session.fuzz(tmp_path / "weak", patches=[weak], **options)
    assert "_update_from_kv_xfer_finished" in [getattr(it.failure, "function", None) for it in near.failures]
    sound = session.fuzz(tmp_path / "sound", patches=["example:43226-fix"], **options)
    assert (sound.exit_code, sound.cases) == (0, 150)


@pytest.mark.matrix
def test_a_patch_to_code_that_no_case_runs_is_not_called_clean(session, tmp_path):
    edit = ("\nlogger = init_logger(__name__)\n", "\nlogger = init_logger(__name__)\npatched = True\n")
    patch = make_patch(tmp_path, NEWEST, "vllm/entrypoints/cli/serve.py", edit)
    done = session.fuzz(tmp_path / "it", vllm=NEWEST, patches=[patch], seed=1, cases=10, without=TROUBLED, jobs=1)
    assert done.exit_code == 125
    assert "serve.py" in done.warnings[0]


@pytest.mark.matrix
def test_a_search_in_which_our_stand_ins_failed_is_not_called_clean(session, tmp_path):
    """Only the cases that preempt ask the config for something that it lacks."""
    reset = "RequestStatus.PREEMPTED\n        request.num_computed_tokens = "
    patch = make_patch(tmp_path, NEWEST, SCHEDULER, (reset + "0", reset + "self.vllm_config.missing"))
    options = {"vllm": NEWEST, "seed": 1, "cases": 400, "without": TROUBLED, "worker": False, "jobs": 1}
    done = session.fuzz(tmp_path / "it", patches=[patch], **options)
    assert (done.cases, done.failed, done.exit_code) == (400, 0, 125), done.refused
    assert "missing" in done.warnings[0]


@pytest.mark.matrix
def test_ctrl_c_leaves_the_report(tmp_path):
    command = [TRACE, "fuzz", "--vllm", "0.17.1", "--seed", "1", "--minutes", "9", "-j1", "-o", tmp_path / "it"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=cold()) as process:
        assert any(line.startswith("found ") for line in process.stderr)
        engines = engines_of(process.pid)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, "when interrupted" in out, "Traceback" in err) == (130, True, False)
    told = json.loads((tmp_path / "it/report.json").read_text())
    assert told["interrupted"] and (tmp_path / "it" / told["failures"][0]["file"]).exists()
    assert engines and not any(Path(f"/proc/{it}").exists() for it in engines)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--without", "stream"], "streaming"),
        (["--cases", "5", "--minutes", "1"], "not both"),
        (["--cases", "0"], "--cases"),
        (["example:42492", "--reuse-ids"], "keeps its actions"),
        (["--ray", "nonsense"], "HOST:PORT"),
    ],
)
def test_bad_usage(tmp_path, arguments, words):
    assert_refused(trace("fuzz", "--vllm", "0.17.1", *arguments, "-o", tmp_path / "it"), words)
    assert not (tmp_path / "it").exists()


def test_earlier_results_are_kept(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    assert_refused(trace("fuzz", "--vllm", "0.17.1", "-o", tmp_path), "already exists")


def test_a_feature_of_the_model_that_the_release_lacks_is_not_our_failure(session, tmp_path):
    case = read_scenario(scenario(tmp_path, "0.17.1", hybrid.SCRIPT, hybrid.hybrid(model=hybrid.CHECKPOINTS)))
    (played,) = session.engines.get("0.17.1").call(PLAY_ALL, [case], PlayOptions())
    assert "no Mamba state from inside a chunk" in played.obstacle.message
    assert played.obstacle.is_unsupported


def test_a_connector_that_the_release_lacks_casts_no_doubt_on_the_other_cases(tmp_path):
    options = ["--vllm", NEWEST, "--seed", 1, "--cases", 12, "--jobs", 1, "--no-worker"]
    done = trace(
        "fuzz", *options, "--with", "lmcache,offloading", "--without", "drafts,streaming", "-o", tmp_path / "a"
    )
    assert (done.returncode, "could not be run" in done.stdout) == (0, True), done.stdout
    assert trace("fuzz", *options, "--with", "lmcache", "-o", tmp_path / "b").returncode == 125
