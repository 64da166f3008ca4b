"""Each feature replays exactly in the scheduler, and in the worker where the docs say so."""

import pytest

from tests.support import every_release
from tests.support.features import FEATURES, documented, replays_in_the_worker


@pytest.mark.parametrize("feature", FEATURES)
@every_release
def test_a_feature_replays_as_the_docs_say(session, tmp_path, feature, release):
    assert replays_in_the_worker(session, feature, release, tmp_path) == documented(feature, release)
