"""With no --trace-vllm, an exported test runs on the user's vLLM, and says which that is."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import source_of
from vllm_trace.cli.pytest_plugin import vllm_at_hand
from vllm_trace.traces.inputs import EXAMPLES


@pytest.fixture
def exported(session, tmp_path):
    (tmp_path / "races").mkdir()
    assert session.export("example:42492", tmp_path / "races/test_it.py", to="pytest").faithful
    return tmp_path / "races/test_it.py"


def fixed_copy(folder):
    shutil.copytree(source_of("0.17.1"), folder, ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["git", "apply", EXAMPLES / "42492-fix.patch"], cwd=folder, check=True)
    return folder


def run_pytest(test, folder, **env):
    command = [sys.executable, "-m", "pytest", "-q", test]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=os.environ | env).stdout


def test_with_none_at_hand_it_says_that_it_took_the_scenarios_release(exported):
    printed = run_pytest(exported, exported.parent)
    assert "1 failed" in printed, printed
    assert "vllm-trace tested vLLM 0.17.1 (the input's own release, since no vLLM is at hand" in printed


def test_a_checkout_is_found_from_a_folder_inside_it(tmp_path):
    assert vllm_at_hand([source_of("0.17.1") / "vllm/v1"], tmp_path).engine == str(source_of("0.17.1"))
    assert vllm_at_hand([tmp_path], tmp_path) is None


@pytest.mark.matrix
def test_a_fixed_checkout_passes(exported, tmp_path):
    checkout = fixed_copy(tmp_path / "checkout")
    (checkout / "requirements").mkdir()
    metadata = next(checkout.glob("*.dist-info/METADATA")).read_text().splitlines()
    needs = [it.removeprefix("Requires-Dist: ") for it in metadata if it.startswith("Requires-Dist: ")]
    (checkout / "requirements/common.txt").write_text("\n".join(it for it in needs if "extra ==" not in it))
    printed = run_pytest(exported, checkout)
    assert "1 passed" in printed, printed
    assert f"vllm-trace tested vLLM {checkout} (the checkout that pytest runs in)" in printed


@pytest.mark.matrix
def test_an_installed_vllm_is_tested_with_its_edits(exported, tmp_path):
    site = fixed_copy(tmp_path / "site")
    printed = run_pytest(exported, exported.parent, PYTHONPATH=str(site))
    assert "1 passed" in printed, printed
    assert f"(0.17.1 as installed in {site / 'vllm'})" in printed
    printed = run_pytest(exported, exported.parent, PYTHONPATH=str(source_of("0.17.1")))
    assert "1 failed" in printed, printed
    assert "vllm-trace tested vLLM 0.17.1 (0.17.1 as installed in" in printed
