"""Each rule on what the worker gives the model breaks when that one thing is wrong."""

from array import array
from dataclasses import replace

import pytest

from tests.unit.steps import Row, Steps, only
from vllm_trace.engine.interface import ModelInput
from vllm_trace.replayer.checks.worker import model_input as rules
from vllm_trace.replayer.failure import VALID_IDS


def table(*blocks):
    return [array("i", blocks).tobytes()]


RIGHT = ModelInput(
    req_ids=["a"],
    starts=[0, 3],
    seq_lens=[3],
    ids=[1, 2, 3],
    positions=[0, 1, 2],
    slots=[[8, 9, 10]],
    tables=table(2),
    sampled_from=[2],
)


def launched(given, row=None, **changes):
    run = Steps()
    run.submit("a", (1, 2, 3))
    run.probe.in_the_worker = {"a", "old"}
    run.monitor.on_model_input(run.schedule(row or Row("a", 0, 3, (2,), new=True), **changes), given)
    return run


def test_the_right_input_breaks_nothing():
    run = launched(RIGHT)
    run.land(1, a=[7])
    assert run.broken() == []


@pytest.mark.parametrize(
    ("wrong", "rule", "form"),
    [
        ({"ids": [1, 9, 3]}, rules.OWN_IDS, "a wrong token"),
        ({"ids": [1, -1, 3]}, VALID_IDS, ""),
        ({"positions": [1, 2, 3]}, rules.OWN_IDS, "wrong positions"),
        ({"seq_lens": [4]}, rules.OWN_IDS, "wrong positions"),
        ({"slots": [[8, 9, 11]]}, rules.OWN_SLOTS, ""),
        ({"tables": table(3)}, rules.BLOCKS, ""),
        ({"starts": [0, 2]}, rules.ROWS, ""),
        ({"sampled_from": [1]}, rules.OWN_LOGITS, ""),
    ],
)
def test_one_thing_is_wrong(wrong, rule, form):
    run = launched(replace(RIGHT, **wrong))
    run.land(1, a=[7])
    assert run.broken() == only(rule, "a", form)


def test_no_token_comes_back_at_the_end_of_a_prefill():
    run = launched(RIGHT)
    run.land(1, a=[])
    assert run.broken() == only(rules.SAMPLES, "a", "a token is missing")


def test_a_token_comes_back_in_the_middle_of_a_prefill():
    chunk = ModelInput(["a"], [0, 2], [2], [1, 2], [0, 1], [[8, 9]], table(2))
    run = launched(chunk, Row("a", 0, 2, (2,), new=True))
    run.land(1, a=[7])
    assert run.broken() == only(rules.SAMPLES, "a", "a token too many")


@pytest.mark.parametrize("proposed", [[5], [6]])
def test_drafts_are_those_that_were_proposed(proposed):
    given = ModelInput(["a"], [0, 4], [4], [1, 2, 3, 5], [0, 1, 2, 3], [[8, 9, 10, 11]], table(2), {"a": proposed})
    run = launched(given, Row("a", 0, 4, (2,), new=True, drafts=(-1,)))
    run.land(1, a=[7])
    assert run.broken() == ([] if proposed == [5] else only(rules.DRAFTS, "a"))


def test_the_worker_keeps_a_request_that_has_finished():
    assert launched(RIGHT, finished=["old"]).broken() == only(rules.HELD, "old")


def test_a_batch_that_never_lands_is_judged_at_the_end():
    run = launched(replace(RIGHT, ids=[1, -1, 3]))
    assert run.broken() == []
    run.monitor.observers.on_end()
    assert run.broken() == only(VALID_IDS, "a")


def test_the_input_of_a_request_that_was_aborted_in_flight_is_of_no_concern():
    run = launched(replace(RIGHT, ids=[1, 9, 3]))
    run.abort("a")
    run.land(1, a=[7])
    assert run.broken() == []
