"""`--vllm` with a checkout, a revision and a range of commits, in a repository that is built on a real release."""

import math
import shutil

import pytest

from tests.support import ASYNC_SCHEDULER, SCHEDULER, TRACE, assert_refused, case, source_of, trace, trace_json
from tests.support.repository import Repository
from vllm_trace.traces.inputs import EXAMPLES

RELEASE, COMMITS = "0.17.1", 32
# The commit that does not import is the first that the search meets.
UNIMPORTABLE, MENDED, GUILTY = 15, 16, 21
SYNTAX_ERROR = "\ndef (\n"
ADVANCES = "request.num_computed_tokens += num_scheduled_token\n"
HEALTHY = case("healthy-preemption")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """As in vLLM's own, there is no version file, no metadata and nothing compiled."""
    made = Repository(tmp_path_factory.mktemp("repository"), [])
    generated = shutil.ignore_patterns("_version.py", "__pycache__", "triton_kernels")
    shutil.copytree(source_of(RELEASE) / "vllm", made.path / "vllm", ignore=generated)
    made.git("init", "--quiet", "--initial-branch=main")
    for number in range(COMMITS):
        with (made.path / SCHEDULER).open("a") as file:
            file.write(SYNTAX_ERROR if number == UNIMPORTABLE else f"# change {number}\n")
        if number == MENDED:
            made.edit(SCHEDULER, SYNTAX_ERROR, "")
        if number == GUILTY:
            made.edit(SCHEDULER, ADVANCES, ADVANCES.replace("\n", " + (num_scheduled_token == 1)\n"))
        made.git("add", "--all")
        made.git("commit", "--quiet", f"--message=Change {number}")
        made.commits.append(made.git("rev-parse", "HEAD").strip())
    made.git("tag", f"v{RELEASE}", made.commits[0])
    return made


@pytest.mark.matrix
def test_bisect_names_the_guilty_commit_and_leaves_the_checkout_untouched(repository):
    commits, before = repository.commits, repository.files()
    done = trace_json("replay", HEALTHY, "--vllm", f"{repository.path}@v{RELEASE}..main", "--bisect")
    code, (boundary,), runs = done[0], done[1]["boundaries"], {it["vllm"]: it for it in done[1]["runs"]}
    assert (code, boundary["before"], boundary["after"]) == (0, commits[GUILTY - 1], commits[GUILTY])
    assert (boundary["change"], boundary["title"]) == ("broken", f"Change {GUILTY}")
    assert len(runs) <= math.ceil(math.log2(COMMITS)) + 3
    assert repository.files() == before


def test_a_commit_that_does_not_import_is_skipped(session, repository):
    first, middle, last = (repository.commits[it] for it in (UNIMPORTABLE - 1, UNIMPORTABLE, MENDED))
    result = session.replay_range(HEALTHY, f"{repository.path}@{first}..{last}")
    assert [(it.vllm, it.outcome) for it in result.runs] == [(first, "clean"), (middle, "unknown"), (last, "clean")]
    assert (result.exit_code, result.boundaries) == (125, ())
    assert "SyntaxError" in result.runs[1].reason


@pytest.mark.matrix
def test_git_bisect_run_names_it_too(repository, tmp_path):
    clone = repository.clone(tmp_path / "clone")
    clone.git("bisect", "start", "main", f"v{RELEASE}")
    said = clone.git("bisect", "run", TRACE, "replay", str(HEALTHY), "--vllm", ".")
    assert f"{repository.commits[GUILTY]} is the first bad commit" in said
    assert clone.git("status", "--porcelain", "--ignored") == ""


@pytest.mark.matrix
def test_uncommitted_edits_are_replayed_and_judged_as_a_patch_is(session, repository, tmp_path):
    clone = repository.clone(tmp_path / "clone")
    clone.git("checkout", "--quiet", f"v{RELEASE}")

    def verdict():
        return session.replay("example:42492", vllm=clone.path).verdict

    assert verdict() == "reproduced"
    clone.git("apply", str(EXAMPLES / "42492-fix.patch"))
    assert verdict() == "fixed"
    clone.edit("vllm/v1/engine/async_llm.py", "\nclass AsyncLLM(", "\nLIMIT = 1\n\n\nclass AsyncLLM(")
    assert verdict() == "inconclusive"
    clone.git("checkout", "--quiet", ".")
    clone.edit(ASYNC_SCHEDULER, "assert request.num_output_placeholders >= 0", "pass")
    assert verdict() == "different-failure"


@pytest.mark.matrix
def test_a_trace_of_a_commit_replays_exactly_on_that_commit(session, repository, tmp_path):
    commit = f"{repository.path}@{repository.commits[GUILTY]}"
    saved = session.replay(HEALTHY, vllm=commit, output=tmp_path / "trace")
    again = session.replay(tmp_path / "trace", vllm=commit)
    assert (saved.outcome, again.exact, again.findings) == ("failed", True, saved.findings)
    lost = session.replay(tmp_path / "trace")
    assert lost.exit_code == 125
    assert "which is no release" in lost.reason


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("{}@no-such-branch", "has no revision 'no-such-branch'"),
        ("{}@--output=stolen", "has no revision"),
        ("{}@main..", "Give both ends"),
        ("{}@v0.17.1...main", "Give both ends"),
        ("{}/vllm", "is no vLLM checkout"),
        ("{}/missing", "there is no folder"),
        ("0.35.0..nonsense", "unknown vLLM release 'nonsense'"),
    ],
)
def test_a_wrong_engine_is_refused(repository, engine, words):
    assert_refused(trace("replay", HEALTHY, "--vllm", engine.format(repository.path)), words)
