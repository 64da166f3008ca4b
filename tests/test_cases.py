"""Real vLLM bugs and healthy runs, on each tested release. Every run is also saved and replayed exactly."""

import re

import pytest
from random_scenarios import comment_patch, problem_with, random_scenario
from support import SAMPLE, case, every_release, record_and_replay

CLEAN = None
CRASH = "exception"
# The first failure's kind on 0.17.1, 0.20.1 and 0.35.0. The numbers are those of vLLM's public bug reports.
EXPECTED = {
    "42492-reused-id-assert": (CRASH, CRASH, "lifetime"),
    "42492-reused-id-silent": ("lifetime", "lifetime", "lifetime"),
    "42490-placeholder-reaches-model": ("content", "content", CLEAN),
    "42760-missing-previous-row": (CRASH, "lifetime", CLEAN),
    "43226-late-kv-transfer": (CRASH, CRASH, CRASH),
    "44560-async-loads-deadlock": ("stall", "stall", CLEAN),
    "47312-grammar-compile-failure": (CRASH, CRASH, CLEAN),
    "49377-stale-hash-after-update": ("content", "content", CLEAN),
    "49674-preemption-cascade": (CLEAN, CLEAN, CLEAN),
    "drafts-rejected-twice": ("content", CLEAN, CLEAN),
    "placeholder-after-a-pause": ("content", "content", CLEAN),
    "healthy-async-streaming": (CLEAN, CLEAN, CLEAN),
    "healthy-preemption": (CLEAN, CLEAN, CLEAN),
    "healthy-speculation": (CLEAN, CLEAN, CLEAN),
}


def moved_to(release, name, folder):
    """With --vllm the case's own release would be fetched too, as the baseline."""
    path = folder / f"{name}.toml"
    path.write_text(re.sub(r'vllm = ".*"', f'vllm = "{release}"', case(name).read_text()))
    return path


@pytest.mark.parametrize("name", EXPECTED)
@every_release
def test_a_case_ends_as_its_release_makes_it(session, tmp_path, name, release):
    result = record_and_replay(session, moved_to(release, name, tmp_path), tmp_path / "trace")
    assert (result.failure and result.failure.kind) == EXPECTED[name][SAMPLE.index(release)], result.reason


def test_a_release_that_lacks_a_feature_cannot_be_judged(session, tmp_path):
    result = session.replay(moved_to("0.17.1", "53962", tmp_path))
    assert (result.exit_code, result.outcome) == (125, "unknown")
    assert "vLLM 0.17.1 can't run" in result.reason
    assert record_and_replay(session, moved_to("0.35.0", "53962", tmp_path), tmp_path / "trace").outcome == "clean"


@pytest.mark.parametrize("risky", [False, True])
@every_release
def test_random_runs_raise_no_false_alarm_and_replay_both_ways(session, tmp_path, release, risky):
    patch = comment_patch(tmp_path, release)
    for seed in range(15):
        (folder := tmp_path / str(seed)).mkdir()
        text = random_scenario(seed, release, risky=risky)
        assert problem_with(session, text, folder, patch, risky=risky) is None, text
