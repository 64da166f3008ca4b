"""`trace check` on real releases, with patches and in a git checkout."""

import json
import shlex
import shutil
import signal
import subprocess

import pytest

from tests.support import NEWEST, SCHEDULER, TRACE, assert_refused, in_ci, make_patch, source_of, trace, trace_json
from tests.support.repository import Repository
from vllm_trace.replayer.checks import content, ends

STOPS, HASHES = "vllm/v1/core/sched/utils.py", "vllm/v1/core/kv_cache_utils.py"
IGNORES_EOS = ("if last_token_id == sampling_params.eos_token_id:", "if False:")
KEYS = "lora_extra_keys + mm_extra_keys + cache_salt_keys + prompt_embeds_keys"
FAULTS = {
    "EOS is ignored": (ends.ENDS, STOPS, IGNORES_EOS),
    "stop tokens are ignored": (ends.ENDS, STOPS, ("in sampling_params.stop_token_ids_set:", "in ():")),
    "a request ends a token early": (ends.ENDS, STOPS, (">= request.max_tokens", ">= request.max_tokens - 1")),
    "salts are not hashed": (content.OWN_KV, HASHES, (KEYS, KEYS.replace(" + cache_salt_keys", ""))),
    "adapters are not hashed": (content.OWN_KV, HASHES, (KEYS, KEYS.replace("lora_extra_keys + ", ""))),
    "embeddings are not hashed": (content.OWN_KV, HASHES, (KEYS, KEYS.replace(" + prompt_embeds_keys", ""))),
    "an image's offset is not hashed": (content.OWN_KV, HASHES, ("offset - start_token_idx))", "0))")),
}
PREEMPTS = "RequestStatus.PREEMPTED\n        request.num_computed_tokens = "


def check(session, folder, file, edit, *inputs, minutes=0.05):
    patch = make_patch(folder, NEWEST, file, edit)
    return session.check(inputs, vllm=NEWEST, patches=[patch], seed=1, minutes=minutes, output=folder / "out", jobs=1)


@pytest.mark.parametrize("fault", in_ci(FAULTS, "salts are not hashed"))
def test_a_fault_is_a_new_failure_whose_scenario_replays(session, tmp_path, fault):
    rule, file, edit = FAULTS[fault]
    done = check(session, tmp_path, file, edit, minutes=5)
    (new,) = done.new
    assert (done.exit_code, new.first_finding.rule, done.changed_lines, done.lines_run) == (1, rule.words, 1, 1)
    again = session.replay(tmp_path / "out" / new.file, patches=list(tmp_path.glob("*.patch")))
    assert (again.baseline.outcome, again.failure.rule) == ("clean", rule.words)
    report = (tmp_path / "out/report.md").read_text()
    assert (tmp_path / "out" / new.file).read_text() in report and new.command in report
    assert json.loads((tmp_path / "out/report.json").read_text())["new"][0]["file"] == new.file


def test_old_bugs_raise_no_alarm_and_a_line_that_never_ran_is_listed(session, tmp_path):
    harmless = f"{PREEMPTS}0\n        if request.priority == 77:\n            request.priority = 0"
    done = check(session, tmp_path, SCHEDULER, (PREEMPTS + "0", harmless))
    assert (done.exit_code, done.new, done.cured, done.changed_lines, done.lines_run) == (0, (), (), 2, 1)
    assert done.shared > 0 and "each takes as many steps" in done.notes[-1]
    assert [(it.file, it.function) for it in done.not_run] == [(SCHEDULER, "Scheduler._preempt_request")]


@pytest.mark.matrix
def test_a_change_that_only_schedules_differently_is_no_failure(session, tmp_path):
    budget = "token_budget = self.max_num_scheduled_tokens\n"
    done = check(session, tmp_path, SCHEDULER, (budget, f"{budget[:-1]} - (self.max_num_scheduled_tokens > 99)\n"))
    assert (done.exit_code, done.new) == (0, ())


@pytest.mark.matrix
def test_a_function_that_never_ran_is_not_judged(session, tmp_path):
    done = check(session, tmp_path, SCHEDULER, ("self.kv_event_publisher.get_publisher_config()", "None"))
    assert (done.exit_code, done.lines_run) == (125, 0)
    assert f"({SCHEDULER}:{done.not_run[0].line})" in done.warnings[0]


@pytest.mark.matrix
def test_a_fix_cures_and_a_users_trace_is_judged(session, tmp_path):
    options = {"vllm": "0.17.1", "patches": ["example:42492-fix"], "seed": 1, "minutes": 0.05, "jobs": 1}
    done = session.check(["example:42492"], output=tmp_path, **options)
    assert (done.exit_code, done.new) == (0, ())
    assert done.cured[0].file.endswith("42492.zip") and len(done.cured) > 1
    for it in done.cured:
        assert session.replay(tmp_path / it.file, patches=options["patches"]).verdict == "fixed"


@pytest.mark.matrix
def test_a_users_scenario_that_the_change_breaks_is_shrunk(session, tmp_path):
    (source := tmp_path / "mine.toml").write_text(
        'script = [{do="submit", id="a", prompt="100-160"}, {do="submit", id="b", prompt="9", says="7 8 2 9"}]'
    )
    (new,) = check(session, tmp_path, STOPS, IGNORES_EOS, source).new[:1]
    assert (new.first_finding.rule, new.actions, new.first_case) == (ends.ENDS.words, 1, 0)


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("def check_stop(:", "syntax error"),
        pytest.param("x = nope\ndef check_stop(", f"NameError in {STOPS}, line", marks=pytest.mark.matrix),
    ],
)
def test_a_change_that_cannot_be_imported_gets_one_line(tmp_path, new, words):
    done = trace("check", "--vllm", NEWEST, "--patch", make_patch(tmp_path, NEWEST, STOPS, ("def check_stop(", new)))
    (message,) = done.stderr.splitlines()
    assert (done.returncode, words in message) == (125, True), message


def test_a_patch_that_does_not_apply_is_told_so():
    done = trace("check", "--vllm", NEWEST, "--patch", "example:42760-fix")
    assert (done.returncode, "does not apply to vLLM" in done.stderr) == (125, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "no change to check"), (["--vllm", NEWEST], "nothing changes it"), (["nope.toml"], "does not exist")],
)
def test_bad_usage(tmp_path, arguments, words):
    assert_refused(trace("check", *arguments, cwd=tmp_path), words)


@pytest.fixture
def branch(tmp_path):
    """A checkout on a branch. Since it began, main has got a commit that breaks everything."""
    repository = Repository(tmp_path / "vllm", [])
    shutil.copytree(source_of(NEWEST), repository.path, ignore=shutil.ignore_patterns("__pycache__", ".whole"))
    (repository.path / ".gitignore").write_text("built.py\n")
    for command in ("init -qb main", "add .", "commit -qm base", "branch mine"):
        repository.git(*command.split())
    repository.edit(SCHEDULER, PREEMPTS + "0", PREEMPTS + "1")
    repository.git("commit", "-qam", "later")
    repository.git("checkout", "-q", "mine")
    (repository.path / "vllm/built.py").write_text("BUILT = True\n")
    return repository


def test_in_a_checkout_a_comment_is_no_change_to_the_merge_base(branch):
    branch.edit(STOPS, "def check_stop(", "# Whether it ends.\ndef check_stop(")
    code, told = trace_json("check", "-o", branch.path.parent / "out", cwd=branch.path / "vllm/v1")
    assert (code, told["changed_lines"], told["cases"]) == (0, 0, 0)
    assert told["base"] == branch.git("rev-parse", "main~").strip()


@pytest.mark.matrix
def test_in_a_checkout_commits_and_edits_are_judged_together(branch):
    branch.edit(STOPS, *IGNORES_EOS)
    branch.git("commit", "-qam", "mine")
    branch.edit("vllm/v1/engine/async_llm.py", "class AsyncLLM(EngineClient):", "class AsyncLLM(EngineClient, dict):")
    before = branch.files()
    code, told = trace_json("check", "-o", branch.path.parent / "out", cwd=branch.path)
    assert (code, told["changed_lines"], told["lines_run"], branch.files()) == (1, 2, 2, before)
    assert trace(*shlex.split(told["new"][0]["command"])[1:]).returncode == 1


@pytest.mark.matrix
def test_ctrl_c_leaves_the_report(tmp_path):
    patch = make_patch(tmp_path, NEWEST, SCHEDULER, (PREEMPTS + "0", PREEMPTS + "1 - 1"))
    command = [TRACE, "check", "--vllm", NEWEST, "--patch", patch, "--minutes", "9", "-j1", "-o", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("cases" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    told = json.loads((tmp_path / "out/report.json").read_text())
    assert (process.returncode, "Traceback" in errors, told["outcome"]) == (130, False, "unknown")
