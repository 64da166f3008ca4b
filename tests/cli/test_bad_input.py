"""Bad input gets one line that names the cause, exit 2 and no traceback."""

import json
import zipfile

import pytest

import vllm_trace
from tests.support import NEWEST, assert_refused, scenario, trace, trace_json
from vllm_trace.traces.inputs import EXAMPLES

SUBMIT = '{do="submit", id="a", prompt="100-107"},'


@pytest.fixture
def unzipped(tmp_path):
    zipfile.ZipFile(EXAMPLES / "42492.zip").extractall(tmp_path / "trace")
    return tmp_path / "trace"


@pytest.mark.parametrize("verb", ["replay", "show"])
def test_traces_that_cannot_be_opened(verb, tmp_path, unzipped):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.zip").touch()
    (tmp_path / "cut.zip").write_bytes((EXAMPLES / "42492.zip").read_bytes()[:3000])
    assert_refused(trace(verb, tmp_path / "missing"), "missing does not exist")
    assert_refused(trace(verb, tmp_path / "empty"), "is empty")
    assert_refused(trace(verb, tmp_path / "empty.zip"), "is empty")
    assert_refused(trace(verb, tmp_path / "cut.zip"), "truncated")
    assert_refused(trace(verb, unzipped / "engine-0"), "no trace.json")
    assert_refused(trace(verb, unzipped / "engine-0/000001.arrow"), "is not a trace")
    assert_refused(trace(verb, unzipped, "--stream", "3"), "it has engine-0")
    assert_refused(trace(verb, "example:42493"), "Did you mean 'example:42492'")
    (unzipped / "trace.json").write_text('{"format": 99}')
    assert_refused(trace(verb, unzipped), "format 99", "Upgrade")


def test_with_json_the_error_is_an_object_too(tmp_path):
    done = trace("replay", tmp_path / "missing", "--json")
    assert_refused(done, json.loads(done.stdout)["error"])


def test_a_truncated_trace_gives_its_whole_steps_and_says_so(session, tmp_path):
    script = '{do="submit", id="a", prompt="100-107", max_tokens=100}'
    session.replay(scenario(tmp_path, "0.17.1", script), output=tmp_path / "trace")
    segment = tmp_path / "trace/engine-0/000001.arrow"
    segment.write_bytes(segment.read_bytes()[:-9000])
    for verb in ("show", "replay"):
        done = trace(verb, tmp_path / "trace", "--json")
        steps = json.loads(done.stdout)["steps"]
        assert 50 < steps < 100
        assert_refused(done, f"truncated after step {steps}")
    assert json.loads(done.stdout)["exact"]


def test_show_names_what_exists():
    assert_refused(trace("show", "example:42492", "--step", "99"), "has steps 1 to")
    assert_refused(trace("show", "example:42492", "--request", "aa"), "Did you mean 'a'")
    assert_refused(trace("show", "example:42492-reused-id-silent"), "is a scenario")
    assert_refused(trace("show", "example:42492", "--stpe", "1"), "--step")


@pytest.mark.parametrize("release", ["0.99.0", "0.2.0", "newest", "0.17.1 --index-url x"])
def test_an_unknown_release(release):
    assert_refused(trace("replay", "example:42492-reused-id-silent", "--vllm", release), repr(release), NEWEST)


TYPOS = [
    ('{do="submit", id="b", prompt="1", max_token=4}', "", ["line 4", "entry 2", "'max_token'", "'max_tokens'"]),
    ('{do="sumbit", id="b", prompt="1"}', "", ["line 4", "'sumbit'", "'submit'"]),
    ('{Do="step"}', "", ["entry 2", "'do'"]),
    ('{do="step", during=[{do="abort", ids="a"}]}', "", ["during entry 1", "'ids'", "'id'"]),
    ('{do="step", during=[{do="drain"}]}', "", ["can't happen during a step"]),
    ('{do="step", times="2"}', "", ["times must be a whole number"]),
    ('{do="step", times=0}', "", ["at least 1"]),
    ('{do="abort", id="A"}', "", ["unknown id 'A'", "'a'"]),
    ('{do="update", id="a", prompt="1"}', "", ["resumable=true"]),
    ('{do="submit", id="b"}', "", ["'prompt' is missing"]),
    ('{do="submit", id="b", prompt="9-3"}', "", ["'9-3'", "rising range"]),
    ('{do="submit", id="b", prompt="1-300"}', "", ["max_model_len"]),
    ('{do="submit", id="b", prompt="40000"}', "", ["vocab_size"]),
    ('{do="submit", id="b", prompt="1", sampling={temprature=1.0}}', "", ["'temprature'", "'temperature'"]),
    ('{do="submit", id="b", prompt="1", sampling={temperature=-1.0}}', "", ["vLLM refuses this"]),
    ('{do="call", method="collective_rpc"}', "", ["'collective_rpc'"]),
    ('{do="load", file="nothing.jsonl"}', "", ["nothing.jsonl does not exist"]),
    ("{do=step}", "", ["not valid TOML", "line 4"]),
    ("", "[engine]\nasync_schedule = true", ["[engine]", "'async_schedule'", "'async_scheduling'"]),
    ("", "[engine]\nspeculative_config = {metod='ngram'}", ["'metod'", "'method'"]),
    ("", "[engine]\nscheduler_cls = 'os'", ["loads code"]),
    ("", "[engine]\nspeculative_config = {method='draft_model', model='x'}", ["loads code"]),
    ("", "[engine]\ndtype = 'a/b.c'", ["could name code"]),
    ("", "[model]\nvocab = 900", ["[model]", "'vocab_size'"]),
    ("", "[engines]", ["'engines'", "'engine'"]),
]


@pytest.mark.parametrize(("line", "rest", "words"), TYPOS)
def test_a_mistake_in_a_scenario_is_placed(session, tmp_path, line, rest, words):
    path = scenario(tmp_path, "0.20.1", f"{SUBMIT}\n{line}", rest)
    with pytest.raises(vllm_trace.InputError) as refused:
        session.replay(path)
    assert "\n" not in str(refused.value)
    assert [word for word in words if word not in str(refused.value)] == []


def test_a_scenario_typo_on_the_command_line(tmp_path):
    path = scenario(tmp_path, "0.20.1", TYPOS[0][0])
    assert_refused(trace("replay", path, "-o", tmp_path / "out"), path.name, "line 3", "'max_tokens'")
    assert not (tmp_path / "out").exists()


def test_what_is_no_patch(tmp_path):
    (tmp_path / "notes.patch").write_text("Just drop the assertion.\n")
    assert_refused(trace("replay", "example:42492", "--patch", tmp_path / "notes.patch"), "holds no unified diff")
    assert_refused(trace("replay", "example:42492", "--patch", tmp_path / "none.patch"), "does not exist")


def test_files_from_a_windows_editor_just_work(tmp_path):
    for name, encoding in (("42492-reused-id-assert.toml", "utf-8-sig"), ("42492-fix.patch", "utf-16")):
        (tmp_path / name).write_text((EXAMPLES / name).read_text(), encoding, newline="\r\n")
    code, result = trace_json("replay", "42492-reused-id-assert.toml", "--patch", "42492-fix.patch", cwd=tmp_path)
    assert (code, result["verdict"]) == (0, "fixed")
