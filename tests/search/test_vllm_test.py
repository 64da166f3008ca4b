"""`trace export --to vllm-test`. Its tests run in a Python that has vLLM and pytest, and not this package."""

import ast
import subprocess

import pytest

from tests.support import NEWEST, ROOT, case, in_matrix, scenario, trace
from vllm_trace.engine.process.launch import copy_with_changes
from vllm_trace.engine.provision.patch import apply_patches, read_patch
from vllm_trace.engine.provision.releases import provision
from vllm_trace.replayer.vllm_test.trial import failure_of
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.inputs import locate


def quietly(doing):
    pass


def failure_on(test, release, patch=None):
    installed = provision(release, quietly)
    assert subprocess.run([installed.python, "-I", "-c", "import vllm_trace"], capture_output=True).returncode == 1
    source = installed.source
    if patch:
        patched = apply_patches([read_patch(locate(patch, ".patch"))], source, release)
        copy_with_changes(installed.source, source := test.with_name("patched"), patched)
    return failure_of(test.read_text(), installed, source, quietly)


@pytest.mark.parametrize(
    ("source", "fails_with", "release", "patch"),
    [
        ("example:42492-reused-id-silent", "assert [", "0.17.1", "example:42492-fix"),
        in_matrix("example:42492", "in _update_request_with_output", "0.17.1", "example:42492-fix"),
        in_matrix("example:43226-late-kv-transfer", "in _update_from_kv_xfer_finished", "0.20.1", "example:43226-fix"),
        in_matrix(case("44560"), "assert [] ==", "0.23.0", None),
        in_matrix(case("53962-draft"), "has nothing to compute", "0.28.0", None),
    ],
)
def test_it_fails_on_the_bug_and_passes_on_the_fix(session, tmp_path, source, fails_with, release, patch):
    done = session.export(source, test := tmp_path / "test_it.py", to="vllm-test")
    assert fails_with in done.reason
    nodes = list(ast.walk(ast.parse(test.read_text())))
    imported = {it.module for it in nodes if isinstance(it, ast.ImportFrom)}
    imported |= {name.name for it in nodes if isinstance(it, ast.Import) for name in it.names}
    assert {it.partition(".")[0] for it in imported} == {"vllm", "pytest"}
    assert failure_on(test, release, patch) is None


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["example:49439-sessions-deadlock", "example:load-is-never-admitted"])
def test_the_newest_release_gets_a_test_in_its_own_terms(session, tmp_path, name):
    assert "it fails with `assert" in session.export(name, tmp_path / "test_it.py", to="vllm-test", vllm=NEWEST).reason


@pytest.mark.matrix
def test_a_clean_run_gives_a_test_that_passes_and_its_text_stays_text(session, tmp_path):
    script = """{do="submit", id="a\\")\\nraise SystemExit #", prompt="100-139", says="7 2"},
    {do="submit", id="é", prompt="9"},"""
    source = scenario(tmp_path, NEWEST, script, "[model]\nsliding_window = 16")
    source.write_text('title = "one\\nraise SystemExit"\n' + source.read_text())
    assert "it passes" in session.export(source, tmp_path / "test_it.py", to="vllm-test").reason


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("example:42760", "only with the model runner"),
        in_matrix(ROOT / "benchmarks/bugs/36708-image-offset.toml", "the key `images`"),
        in_matrix(case("49377"), "does not show in what the scheduler returns"),
    ],
)
def test_a_failure_that_it_cannot_show_is_refused_with_the_reason(session, tmp_path, source, why):
    with pytest.raises(CannotJudge, match=why):
        session.export(source, tmp_path / "test_it.py", to="vllm-test")
    assert not (tmp_path / "test_it.py").exists()


def test_an_unknown_format_lists_this_one():
    assert "vllm-test" in trace("export", "example:42492", "--to", "vllm", "-o", "test_it.py").stderr
