"""Real vLLM bugs and healthy runs, on the sample of releases. Every run is also saved and replayed exactly."""

import pytest

from tests.support import NEWEST, SAMPLE, TESTS, in_ci, in_matrix, record_and_replay
from tests.support.known_cases import CANNOT_RUN, HISTORY, ON_ONE_RELEASE, ending_of, expected, moved_to
from tests.support.other_releases import assert_a_recorded_case_ends_as_its_scenario
from tests.support.random_scenarios import comment_patch, problem_with, random_scenario
from vllm_trace.traces.inputs import EXAMPLES


@pytest.mark.parametrize("name", HISTORY)
def test_a_case_ends_as_each_release_makes_it_also_from_its_recording_on_the_oldest(session, tmp_path, name):
    recording = None
    for release in SAMPLE:
        source = moved_to(release, name, tmp_path)
        if expected(name, release) == CANNOT_RUN:
            assert f"vLLM {release} can't run" in session.replay(source).reason
            continue
        result = record_and_replay(session, source, tmp_path / release)
        assert ending_of(result) == expected(name, release), (release, result.reason)
        recording = recording or tmp_path / release
        assert_a_recorded_case_ends_as_its_scenario(session, recording, name, release)


@pytest.mark.parametrize("risky", [False, in_matrix(True)])
@pytest.mark.parametrize("release", in_ci(SAMPLE, NEWEST))
def test_random_runs_raise_no_false_alarm_and_replay_both_ways(session, tmp_path, release, risky):
    patch = comment_patch(tmp_path, release)
    for seed in range(15):
        (folder := tmp_path / str(seed)).mkdir()
        text = random_scenario(seed, release, risky=risky)
        assert problem_with(session, text, folder, patch, risky=risky) is None, text


@pytest.mark.parametrize("name", [it.stem for it in sorted(EXAMPLES.glob("*.toml")) if it.stem not in ON_ONE_RELEASE])
def test_every_bundled_scenario_runs_with_the_worker_on_the_newest_release(session, tmp_path, name):
    result = session.replay(moved_to(NEWEST, name, tmp_path))
    assert (ending_of(result), result.worker) == (expected(name, NEWEST), True), result.reason


@pytest.mark.parametrize("name", ON_ONE_RELEASE)
def test_every_other_bundled_scenario_fails_on_its_own_release(session, name):
    result = session.replay(f"example:{name}")
    assert (ending_of(result), result.worker) == ON_ONE_RELEASE[name], result.reason


@pytest.mark.parametrize("path", sorted(TESTS.glob("cases/unusual/*.toml")), ids=lambda it: it.stem)
def test_what_vllm_does_by_design_breaks_no_rule(session, path):
    result = session.replay(path)
    assert result.outcome == "clean", result.reason
