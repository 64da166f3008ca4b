"""The search behind `--bisect` on a range, over any history of results."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_trace.replayer.compare.search import find_change

SKIP = "can't be judged"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def histories(*kinds):
    stretches = st.lists(st.tuples(st.sampled_from(kinds), st.integers(1, 40)), min_size=1, max_size=6)
    return stretches.map(lambda them: [kind for kind, length in them for _ in range(length)])


def search(history):
    ran = set()

    def can_judge(index):
        ran.add(index)
        return history[index] != SKIP

    def failure(index):
        assert index in ran
        return history[index]

    return find_change(len(history), can_judge, failure), ran


@seeded
@given(histories(None, "crash", "silent", SKIP))
def test_ends_that_differ_lead_to_a_true_boundary(history):
    judged, (found, ran) = [it for it in history if it != SKIP], search(history)
    if len(judged) < 2:
        assert not found
        return
    before, *between, after = (history[index] for index in found)
    if judged[0] == judged[-1]:
        assert before == after == judged[0]
        assert sum(history[index] != SKIP for index in ran) == 2
    else:
        assert before != after and SKIP not in (before, after)
        assert set(between) <= {SKIP} and set(found) <= ran
        assert None in (before, after) or None not in (judged[0], judged[-1])


@seeded
@given(histories(None, "crash", "silent"))
def test_it_takes_no_more_runs_than_the_logarithm_and_the_ends(history):
    assert len(search(history)[1]) <= math.ceil(math.log2(len(history))) + 2
