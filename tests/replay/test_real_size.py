"""The worker runs, and the founding bugs show, on an engine of a real server's size. matrix.py has every release."""

import pytest

from tests.support import NEWEST
from tests.support.real_size import FOUNDING_BUGS, MOST_BYTES, assert_the_bug_ends_as_on_a_small_engine, run_full


@pytest.mark.parametrize("name", FOUNDING_BUGS)
def test_a_founding_bug_reproduces(session, tmp_path, name):
    assert_the_bug_ends_as_on_a_small_engine(session, name, "0.20.1" if "43226" in name else "0.17.1", tmp_path)


@pytest.mark.parametrize(("release", "runner"), [("0.17.1", "V1"), (NEWEST, "V2")])
def test_a_full_engine_is_clean_in_under_4_gb(session, tmp_path, release, runner):
    assert run_full(session, release, runner, tmp_path) < MOST_BYTES
