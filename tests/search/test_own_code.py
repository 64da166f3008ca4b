"""`--code` in the verbs that make scenarios."""

import pytest

import vllm_trace
from tests.support import TESTS, assert_refused, scenario, trace
from vllm_trace.replayer.fuzz.generation import SHARES

CODE = TESTS / "programs/standalone/careless_scheduler.py"
SCRIPT = ",".join(f'{{do="submit", id="r{n}", prompt="{100 * n}-{100 * n + 9}"}}' for n in range(1, 5))


def test_a_bug_in_ones_own_scheduler_is_shrunk_exported_and_found(session, tmp_path):
    run = tmp_path / "run"
    assert session.replay(scenario(tmp_path, "0.17.1", SCRIPT), code=[CODE], output=run).outcome == "failed"
    with pytest.raises(vllm_trace.TraceError, match="--code"):
        session.shrink(run, tmp_path / "refused.toml", jobs=1)

    shrunk = session.shrink(run, tmp_path / "small.toml", code=[CODE], jobs=1)
    assert (shrunk.after.requests, shrunk.failure.message) == (2, "two requests run at once")
    assert session.replay(tmp_path / "small.toml", code=[CODE]).outcome == "failed"
    assert session.replay(tmp_path / "small.toml").outcome == "clean"

    assert session.export(run, tmp_path / "test_it.py", to="pytest", code=[CODE]).faithful
    assert CODE.name in (tmp_path / "test_it.py").read_text()

    options = {"seed": 1, "cases": 4, "without": SHARES, "worker": False, "jobs": 1}
    found = session.fuzz(tmp_path / "found", vllm="0.17.1", code=[CODE], **options).failures[0]
    assert found.failure.message == "two requests run at once"
    assert f"--code {CODE}" in found.command


@pytest.mark.parametrize("verb", ["shrink", "fuzz"])
def test_code_that_does_not_exist_is_refused(tmp_path, verb):
    assert_refused(trace(verb, "example:42492", "-o", tmp_path / "out", "--code", tmp_path / "none.py"), "none.py")
