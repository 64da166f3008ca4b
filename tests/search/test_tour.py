"""The scenarios with which `trace check` begins a change to the model runner."""

import random

import pytest

from tests.support import NEWEST, make_patch
from vllm_trace.replayer.checks.worker import order
from vllm_trace.replayer.fuzz.tour import tour
from vllm_trace.traces.scenario.writer import scenario_text


def test_each_is_clean_with_the_worker(session, tmp_path):
    for number, (scenario, _) in enumerate(tour(None, random.Random(0))):
        (path := tmp_path / f"{number}.toml").write_text(scenario_text(scenario))
        result = session.replay(path, vllm=NEWEST, worker=True)
        assert (result.outcome, result.worker) == ("clean", True), f"{scenario.name}: {result.reason}"


@pytest.mark.matrix
def test_a_fault_that_needs_drafts_with_a_grammar_is_found_without_a_search(session, tmp_path):
    patch = make_patch(tmp_path, NEWEST, "vllm/v1/worker/gpu/spec_decode/utils.py", ("copy.wait()", "pass"))
    done = session.check(vllm=NEWEST, patches=[patch], seed=1, minutes=0.001, output=tmp_path / "out", jobs=1)
    assert [it.first_finding.rule for it in done.new] == [order.ORDERED.words]
