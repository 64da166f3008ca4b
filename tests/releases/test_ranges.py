"""Sweeps and bisections over real releases."""

import math

import pytest

from tests.support import assert_refused, case, trace, trace_json
from vllm_trace.engine.provision.releases import TESTED

ALL = f"{TESTED[0]}..{TESTED[-1]}"


def changes(result):
    return [(it.before, it.after, it.change) for it in result.boundaries]


@pytest.mark.matrix
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    ("name", "releases", "boundary"),
    [
        ("49377", "0.31.0..0.33.0", ("0.31.0", "0.32.0", "fixed")),
        ("49377", ALL, ("0.31.0", "0.32.0", "fixed")),
        ("44560", ALL, ("0.22.1", "0.23.0", "fixed")),
        ("47312", ALL, ("0.25.1", "0.26.0", "fixed")),
        ("42492-reused-id-assert", ALL, ("0.32.0", "0.33.0", "changed")),
        ("53962", "0.17.0..0.27.1", ("0.24.0", "0.25.0", "broken")),
    ],
)
def test_a_bisection_finds_the_boundary(session, tmp_path, name, releases, boundary, recorded):
    source = case(name)
    if recorded:
        source = tmp_path / "trace"
        assert session.replay(case(name), output=source).outcome == "failed"
    result = session.replay_range(source, releases, bisect=True)
    assert (result.exit_code, changes(result)) == (0, [boundary]), result.runs
    judged = [it for it in result.runs if it.outcome != "unknown"]
    assert len(judged) <= math.ceil(math.log2(result.members)) + 2
    assert ("fixed" in {it.verdict for it in judged}) == (boundary[2] != "changed")


@pytest.mark.matrix
def test_a_sweep_shows_both_boundaries_that_a_bisection_cannot_see(session):
    bisected, swept = (session.replay_range(case("53962"), ALL, bisect=it) for it in (True, False))
    assert (bisected.exit_code, bisected.boundaries) == (125, ())
    assert (swept.exit_code, changes(swept)) == (1, [("0.24.0", "0.25.0", "broken"), ("0.27.1", "0.28.0", "fixed")])
    assert [it.vllm for it in swept.runs if it.outcome == "unknown"] == ["0.17.0", "0.17.1"]


@pytest.mark.matrix
@pytest.mark.parametrize("releases", ["0.32.0..0.33.0", ALL])
def test_a_crash_that_turns_silent_is_changed_and_never_fixed(releases):
    code, result = trace_json("replay", "example:42492", "--vllm", releases)
    (boundary,) = result["boundaries"]
    assert code == 1
    assert boundary.items() >= {"before": "0.32.0", "after": "0.33.0", "change": "changed"}.items()
    assert {it["verdict"] for it in result["runs"]} == {"reproduced", "different-failure"}


@pytest.mark.matrix
def test_ends_that_agree_are_said_to_and_the_sweep_is_offered():
    done = trace("replay", "example:42492-reused-id-silent", "--vllm", "0.31.0..0.33.0", "--bisect")
    assert done.returncode == 125
    assert "Both 0.31.0 and 0.33.0 fail in the same way" in done.stdout
    assert done.stdout.endswith("Next: trace replay example:42492-reused-id-silent --vllm 0.31.0..0.33.0\n")


def test_a_sweep_runs_every_release_of_its_range():
    code, result = trace_json("replay", "example:42492-reused-id-silent", "--vllm", "0.35.0..0.36.0")
    assert [(it["vllm"], it["outcome"]) for it in result["runs"]] == [("0.35.0", "failed"), ("0.36.0", "failed")]
    assert (code, result["boundaries"]) == (1, [])


def test_a_range_cannot_be_saved(tmp_path):
    assert_refused(trace("replay", "example:42492", "--vllm", ALL, "-o", tmp_path / "trace"), "-o saves one run")
