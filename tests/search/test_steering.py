"""How a search shares out its time. The results of its cases are made up, so no engine runs."""

import itertools
import random
from collections import Counter

from vllm_trace.engine.provision.changes import Change
from vllm_trace.replayer.cases.coverage import of_its_own_kind
from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.replayer.fuzz.cost import cost_of
from vllm_trace.replayer.fuzz.sources import CoverageGuided


def batches(features, worker, states_of, steps=12):
    source = CoverageGuided(random.Random(0), features, worker, Change(), has_two_runners=False)
    for _ in range(400):
        batch = source.batch(100)
        for it in batch.scenarios:
            source.learn(batch, CaseResult(it, steps=steps, states=frozenset(map(of_its_own_kind, states_of(it)))))
        yield batch


def test_the_worker_gets_a_bounded_share_of_the_time_though_every_case_reaches_a_new_state():
    numbers, spent = itertools.count(), Counter()
    for batch in batches({"aborts"}, None, lambda scenario: [next(numbers)]):
        spent[batch.rules.worker] += sum(cost_of(it, 12, worker=batch.rules.worker) for it in batch.scenarios)
    assert 0.35 < spent[True] / spent.total() < 0.5


def test_long_cases_have_fewer_children_than_short_ones():
    short, long = (max(len(it.scenarios) for it in batches((), False, lambda _: [1], steps)) for steps in (8, 40))
    assert short >= 3 * long


def test_a_real_connector_is_varied_only_for_the_states_that_need_it():
    def share(states_of):
        cases = [it for batch in batches({"offloading"}, False, states_of) for it in batch.scenarios]
        return sum(bool(it.connector) for it in cases) / len(cases)

    assert share(lambda scenario: [1]) < 0.03
    assert share(lambda scenario: [1, 2] if scenario.connector else [1]) > 0.1
