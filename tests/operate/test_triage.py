"""`trace triage` finds a scenario that fails where a log does, on real releases."""

import ast

import pytest

from tests.support import case, source_of
from vllm_trace.replayer.triage.known import all_known
from vllm_trace.replayer.triage.log import read_log
from vllm_trace.replayer.triage.place import Sources, context_of, locate
from vllm_trace.traces.scenario.reader import read_scenario


def log_of(result, settings=""):
    """As the server would have logged that failure."""
    frames = [
        f'  File "/venv/{it.file}", line {it.line}, in {it.function}\n    {it.source}'
        for it in result.failure.traceback
    ]
    return "\n".join([f"vLLM API server version {result.vllm}", settings, *frames, result.failure.type])


@pytest.fixture(scope="module")
def crash(session):
    return session.replay(case("43226"))


def test_a_search_finds_the_place_under_the_logs_settings_without_the_known_bugs(session, crash, tmp_path):
    settings = (
        "non-default args: {'enable_prefix_caching': False, 'kv_transfer_config': KVTransferConfig(kv_connector='X')}"
    )
    done = session.triage(log_of(crash, settings), known=False, seed=1, jobs=1, minutes=10, output=tmp_path / "out")
    assert (done.exit_code, done.known, done.vllm) == (0, (), "0.20.1"), done.reason
    assert "need not be the same cause" in done.reason
    again, scenario = session.replay(done.reproducer, worker=False), read_scenario(tmp_path / "out/reproducer.toml")
    assert again.failure.traceback[-1] == crash.failure.traceback[-1]
    assert "speculative_config" not in scenario.engine


def test_a_known_bug_is_named_and_tried_first_though_the_build_has_other_line_numbers(session, crash, tmp_path):
    log = log_of(crash).replace("0.20.1", "0.20.2rc1.dev7+gabc").replace(f"line {crash.failure.line},", "line 7,")
    done = session.triage(log, jobs=1, output=tmp_path)
    assert (done.exit_code, done.vllm, len(done.warnings)) == (0, "0.20.1", 1), done.reason
    assert done.reason.startswith("A known bug's scenario")
    assert {(it.example, it.fixed_in) for it in done.known} >= {
        ("example:43226-late-kv-transfer", None),
        (None, "0.22.0"),
    }


def test_another_exception_at_the_same_line_is_not_reproduced(session, crash, tmp_path):
    log = log_of(crash).replace("AssertionError", "ZeroDivisionError")
    done = session.triage(log, seed=1, jobs=1, minutes=0.05, output=tmp_path / "out")
    assert (done.exit_code, done.known, done.cases > 0, (tmp_path / "out").exists()) == (125, (), True, False)


def test_a_line_that_the_release_lacks_is_said_to_be_other_code(session, crash):
    done = session.triage(log_of(crash).replace("assert req_id in self.requests", "assert plugin.agrees"))
    assert (done.exit_code, done.cases) == (125, 0)
    assert "does not have the line `assert plugin.agrees`" in done.reason


def test_a_file_is_parsed_once_however_many_frames_are_in_it(crash, monkeypatch):
    parsed, parse, logged = [], ast.parse, read_log(log_of(crash)).traceback
    with monkeypatch.context() as patched:
        patched.setattr(ast, "parse", lambda text: parsed.append(text) or parse(text))
        place = locate(logged, source := Sources(source_of(crash.vllm)), crash.vllm)
        assert "kv_connector_output" in context_of(place, logged.frames, source)
    files = [it.file for it in logged.frames[-4:]]
    assert len(parsed) == len(set(files)) < len(files)


@pytest.mark.matrix
@pytest.mark.parametrize("known", all_known(), ids=lambda it: f"{it.function}-{it.bug.seen_on}")
def test_each_known_crash_is_reproduced_on_its_release(session, tmp_path, known):
    log = f'File "{known.file}", in {known.function}\n{known.source}\n{known.type}'
    done = session.triage(log, vllm=known.bug.seen_on, jobs=1, minutes=0.01, output=tmp_path)
    assert (done.exit_code, known.bug in done.known) == (0, True), done.reason
