"""The GPU check, with the CPU as its device. See docs/gpu-check.md."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu_check.carried import verdict
from tests.support import TESTS, assert_refused
from vllm_trace.engine.provision.installer import run_uv

OWN_WAIT = "Event.synchronize at worker/gpu/async_utils.py:1, after batch 2"
PLANTED = "Tensor.item at bundle/carried/run.py:1, after batch 0"
RUN = {"tokens": {"a": [5, 6]}, "met": dict.fromkeys(verdict.REQUIRED, 1), "syncs": [OWN_WAIT]}
HEALTHY = {"unrecorded": RUN, "recorded": RUN, "planted": RUN | {"syncs": [OWN_WAIT, PLANTED]}}
FAULTS = {
    "Request 'a' got [5, 6] unrecorded, and [5, 7] recorded": {"recorded": RUN | {"tokens": {"a": [5, 7]}}},
    "adds or moves 1 waits": {"recorded": RUN | {"syncs": [OWN_WAIT, OWN_WAIT]}},
    "after batch 1": {"recorded": RUN | {"syncs": [OWN_WAIT.replace("batch 2", "batch 1")]}},
    "no accepted drafts": {"recorded": RUN | {"met": RUN["met"] | {"accepted drafts": 0}}},
    "own waits": {"unrecorded": RUN | {"syncs": []}, "recorded": RUN | {"syncs": []}},
    "planted in the tap was not seen": {"planted": RUN},
}


@pytest.mark.parametrize("words", FAULTS)
def test_each_fault_fails_the_check(words):
    assert verdict.problems(HEALTHY, "cpu") == []
    (problem,) = verdict.problems(HEALTHY | FAULTS[words], "cpu")
    assert words in problem


def test_on_a_gpu_torch_has_to_report_the_planted_wait_too():
    assert "torch did not report" in verdict.problems(HEALTHY, "cuda")[0]


def test_a_recording_from_a_gpu_replays_exactly_with_the_worker(session):
    sample = TESTS / "samples/from-an-h100.zip"
    result = session.replay(sample, worker=True)
    assert (result.outcome, result.exact, result.steps) == ("clean", True, 15), result.reason


def run(*command, **env):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | env)


def gpu_check(*arguments):
    return run(sys.executable, TESTS / "gpu_check", *arguments)


def test_a_folder_with_no_report_is_refused(tmp_path):
    assert_refused(gpu_check("replay", tmp_path), "report.json")


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """GPU_CHECK_PYTHON may name one that has only torch and Triton. Else they are fetched, which takes 5 GB."""
    if given := os.environ.get("GPU_CHECK_PYTHON"):
        return given
    folder = tmp_path_factory.mktemp("bare")
    run_uv("venv", "--no-project", "--python", sys.executable, folder)
    run_uv("pip", "install", "--python", folder, "torch==2.11.0", "triton==3.6.0")
    return folder / "bin/python"


@pytest.fixture(scope="module")
def bundle(bare_python, tmp_path_factory):
    target = tmp_path_factory.mktemp("bundle") / "gpu-check.pyz"
    version = run(bare_python, "-c", "import sys; print(*sys.version_info[:2], sep='.')").stdout.strip()
    done = gpu_check("build", "-o", target, "--python", version)
    assert done.returncode == 0, done.stderr
    return target


@pytest.mark.matrix
def test_the_bundle_runs_on_torch_and_triton_alone_and_its_recording_replays(bare_python, bundle, tmp_path):
    assert bundle.stat().st_size < 56 * 2**20
    (tmp_path / "site").mkdir()
    for name in ("numpy", "torchvision", "flashinfer"):
        (tmp_path / "site" / f"{name}.py").write_text("raise SystemExit('a package of the machine was imported')")
    results = tmp_path / "results"
    done = run(
        bare_python, bundle, "-o", results, "--device", "cpu", "--timeout", 900, PYTHONPATH=str(tmp_path / "site")
    )
    assert done.returncode == 0, done.stdout + done.stderr
    sizes = [it.stat().st_size for it in results.iterdir()]
    assert len(sizes) <= 8 and max(sizes) < 2**20

    report = json.loads((results / "report.json").read_text())
    assert any(it.endswith(":kernel_unified_attention") for it in report["compiled_kernels"])
    runs = report["runs"]
    (problem,) = verdict.problems(runs | {"recorded": runs["planted"]}, "cpu")
    assert "waits for the device. The first: Tensor.item at" in problem

    replayed = gpu_check("replay", results)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    assert "replay exactly, with the worker" in replayed.stdout
    runs["unrecorded"]["tokens"]["greedy"][3] += 1
    (results / "report.json").write_text(json.dumps(report))
    assert "does not hold the tokens that were served" in gpu_check("replay", results).stdout


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("options", "words"),
    [([], "torch can't use a GPU here"), (["--device", "cpu", "--timeout", 5], "still running when --timeout")],
)
def test_a_failure_comes_back_as_a_report(bare_python, bundle, tmp_path, options, words):
    done = run(bare_python, bundle, "-o", tmp_path, *options, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert words in (tmp_path / "report.txt").read_text()
    replayed = gpu_check("replay", tmp_path)
    assert replayed.returncode == 1 and words in replayed.stdout
