"""Patches in the forms that people have them in, applied to a real release."""

import re
import subprocess

import pytest

from tests.support import CORE, SCHEDULER, in_matrix, make_patch, source_of
from vllm_trace import InputError
from vllm_trace.engine.provision.patch import apply_patches, read_patch
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.inputs import EXAMPLES

RELEASE = "0.17.1"
FIX = (EXAMPLES / "42492-fix.patch").read_text()
A_TEST = "diff --git a/tests/x.py b/tests/x.py\n--- a/tests/x.py\n+++ b/tests/x.py\n@@ -1 +1 @@\n-a\n+b\n"
FORMS = {
    "CRLF and a byte-order mark": "\ufeff" + FIX.replace("\n", "\r\n"),
    "in a code fence, with blanks at the ends of its headers": "```diff\n" + FIX.replace(".py\n", ".py \n") + "```",
    "no last newline": FIX.rstrip("\n"),
    "trailing blanks trimmed": re.sub(r" +\n", "\n", FIX),
    "git format-patch": f"From 0123 Mon Sep 17\nSubject: [PATCH] Fix\n\n---\n x | 2 +-\n\n{FIX}-- \n2.39.5\n",
    "a pull request with tests": A_TEST + FIX,
    "git diff --no-prefix": re.sub(r" [ab]/vllm", " vllm", FIX),
    "git diff --color": re.sub(r"(?m)^(\+.*)$", "\x1b[32m\\1\x1b[m", FIX),
    "moved lines": FIX.replace("@@ -1316,4 +1318,10 @@", "@@ -1216,4 +1218,10 @@"),
}


def applied(*paths):
    return apply_patches([read_patch(path) for path in paths], source_of(RELEASE), RELEASE)


@pytest.fixture(scope="module")
def by_git(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("git"), re.findall(r"(?m)^\+\+\+ b/(.*)$", FIX)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text((source_of(RELEASE) / name).read_text())
    subprocess.run(["git", "apply", EXAMPLES / "42492-fix.patch"], cwd=folder, check=True)
    return {name: (folder / name).read_text() for name in names}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_git_apply_gives(tmp_path, by_git, form):
    (tmp_path / "fix.patch").write_bytes(FORMS[form].encode())
    assert applied(tmp_path / "fix.patch").texts == by_git


def test_a_patch_given_twice_is_said_to_be_there_already():
    with pytest.raises(CannotJudge, match="already there"):
        applied(EXAMPLES / "42492-fix.patch", EXAMPLES / "42492-fix.patch")


def test_a_patch_cannot_leave_the_repository(tmp_path):
    (tmp_path / "out.patch").write_text("--- /dev/null\n+++ b/vllm/../../x.py\n@@ -0,0 +1 @@\n+a\n")
    with pytest.raises(InputError, match="outside the vLLM repository"):
        applied(tmp_path / "out.patch")


@pytest.mark.parametrize(
    ("file", "old", "new", "never_ran"),
    [
        (SCHEDULER, "self.encoder_cache_manager.reset()", "pass", "Scheduler.reset_encoder_cache"),
        in_matrix("vllm/v1/executor/abstract.py", "        return 1\n", "        return 2\n", "max_concurrent_batches"),
        in_matrix(CORE, "self.output_thread.join(timeout=5.0)", "pass", "EngineCoreProc._send_engine_dead"),
    ],
)
def test_a_change_that_never_ran_is_named_with_its_line(session, tmp_path, file, old, new, never_ran):
    result = session.replay("example:42492", patches=[make_patch(tmp_path, RELEASE, file, (old, new))])
    line = (source_of(RELEASE) / file).read_text().partition(old)[0].count("\n") + 1
    assert (result.exit_code, result.verdict) == (125, "inconclusive")
    assert f"{never_ran} ({file}:{line})" in result.reason


@pytest.mark.matrix
def test_a_change_is_judged_wherever_it_lies_if_it_ran(session, tmp_path):
    patch = make_patch(tmp_path, RELEASE, "vllm/utils/math_utils.py", ("return -(a // -b)", "return (a + b - 1) // b"))
    assert session.replay("example:42492", patches=[patch]).verdict == "reproduced"


def test_the_cached_release_is_never_changed(session):
    before = (source_of(RELEASE) / SCHEDULER).read_bytes()
    assert session.replay("example:42492", patches=["example:42492-fix"]).verdict == "fixed"
    assert (source_of(RELEASE) / SCHEDULER).read_bytes() == before
