"""docs/development.md says what each folder tests, and how to run it."""

import pytest

pytest.register_assert_rewrite("tests.support")
