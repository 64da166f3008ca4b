"""Each rule on the sampler, on logprobs and on padding breaks when that one thing is wrong."""

import math
from dataclasses import replace

import pytest

from tests.unit.steps import LIMITS, Row, Steps, only
from tests.unit.test_model_input_checks import RIGHT
from vllm_trace.engine.interface import anything
from vllm_trace.engine.scores import Draw, Logprobs, Routed, SamplerView, Scores, model_logits
from vllm_trace.replayer.checks.worker.model_input import DRAFTER_LENGTH, DRAFTER_SLOTS
from vllm_trace.replayer.features.padding import FITS_ITS_GRAPH, NO_STRAY_KV
from vllm_trace.replayer.features.sampling.checks import FOLLOWED, OWN_STATE, processed
from vllm_trace.replayer.features.sampling.logprob_checks import HANDED_ON, OWN_LOGPROBS, OWN_PROMPT_LOGPROBS

RAW = model_logits(3, 2, LIMITS.vocab_size)
PLAIN = Draw(RAW, False, None, None, None, 2)
BANNED = -math.inf


def landed(params, given):
    """The prompt is 1, 2, 3, and the token 7 is sampled."""
    run = Steps()
    run.submit("a", (1, 2, 3), sampling_params={"fields": params})
    run.monitor.on_model_input(run.schedule(Row("a", 0, 3, (2,), new=True)), given)
    run.land(1, a=[7])
    return run


def sampled(params, draw=PLAIN, **view):
    return landed(params, replace(RIGHT, sampler=SamplerView("raw_logits", anything, draws={"a": [draw]}, **view)))


def scored(before, position, token):
    logits = model_logits(before, position - 1, LIMITS.vocab_size)
    rank = sum(logits.of(it) >= logits.of(token) for it in range(LIMITS.vocab_size))
    return Logprobs([token], [logits.of(token)], rank)


@pytest.mark.parametrize(
    ("params", "right", "form"),
    [
        ({"temperature": 0.0}, {"is_greedy": True}, "a wrong kind of choice"),
        ({"top_k": 4}, {"top_k": 4}, "a wrong top_k"),
        ({"top_p": 0.5}, {"top_p": 0.5}, "a wrong top_p"),
        ({"seed": 9}, {"seed": 9}, "a wrong seed"),
        ({"repetition_penalty": 2.0}, {"logits": Scores(1, {**RAW.others, 1: 0.5, 2: 0.5, 3: 0.5})}, "a wrong logit"),
        ({"allowed_token_ids": [5]}, {"logits": Scores(BANNED, {5: RAW.of(5)})}, "a wrong mask"),
    ],
)
def test_a_parameter_must_reach_the_choice(params, right, form):
    assert sampled(params, PLAIN._replace(**right)).broken() == []
    assert sampled(params).broken() == only(OWN_STATE, "a", form)


def test_the_output_counts_for_penalties_bad_words_and_min_tokens():
    stops = {"$": "set", "items": [2]}
    params = {"frequency_penalty": 0.25, "presence_penalty": 1, "min_tokens": 3, "_all_stop_token_ids": stops}
    params["_bad_words_token_ids"] = [[5, 5, 6], [4, 5, 8]]
    assert processed(Scores(1, {}), params, [4], [5, 5], None) == Scores(1, {5: -0.5, 6: BANNED, 2: BANNED})
    assert processed(Scores(1, {}), params, [4], [5, 5, 7], None) == Scores(1, {5: -0.5, 7: -0.25})
    assert processed(Scores(1, {}), params, [4], [], [2]) is None


def test_a_sampler_that_is_not_followed_is_only_a_warning():
    run = landed({"seed": 9}, replace(RIGHT, sampler=SamplerView("raw_logits", anything, failure="it needs a GPU")))
    assert (run.broken(), [it.rule for it in run.state.warnings]) == ([], [FOLLOWED.words])


def test_logprobs_are_those_of_their_position():
    right = scored(3, 3, 7)
    assert sampled({"logprobs": 0}, logprobs={"a": [right]}).broken() == []
    wrongs = {"other tokens": {"ids": [8]}, "other values": {"values": [9.0]}, "another rank": {"rank": 0}}
    for form, wrong in wrongs.items():
        run = sampled({"logprobs": 0}, logprobs={"a": [right._replace(**wrong)]})
        assert run.broken() == only(OWN_LOGPROBS, "a", form)
    assert sampled({"logprobs": 0}).broken() == only(OWN_LOGPROBS, "a", "some are missing")


def test_prompt_logprobs_cover_the_prompt_in_order():
    right = [scored(1, 1, 2), scored(2, 2, 3)]
    for got, form in ((right, None), (right[::-1], "other tokens"), (right[:1], "some are missing")):
        run = sampled({"prompt_logprobs": 0}, prompt_logprobs={"a": got})
        assert run.broken() == (only(OWN_PROMPT_LOGPROBS, "a", form) if form else [])


@pytest.mark.parametrize(
    ("params", "routed", "form"),
    [
        ({"logprobs": 1}, Routed("a", [2], [2], True, "a"), None),
        ({"logprobs": 1}, Routed("a", [2], [1], False, None), "logprobs"),
        ({}, Routed("a", [2], [2], False, None), "logprobs"),
        ({}, Routed("a", None, [], True, "b"), "prompt logprobs"),
    ],
)
def test_the_scheduler_hands_on_a_requests_own_logprobs(params, routed, form):
    run = landed(params, RIGHT)
    run.probe.hand_on_logprobs([routed])
    assert run.broken() == (only(HANDED_ON, "a", form) if form else [])


@pytest.mark.parametrize(
    ("given", "broken"),
    [
        ({"drafter_writes": [[(3, 11), (4, -1)]]}, []),
        ({"drafter_writes": [[(3, 11), (4, 0)]]}, only(DRAFTER_SLOTS, "a")),
        ({"drafter_writes": [[(12, 8)]]}, only(DRAFTER_LENGTH, "a")),
        ({"stray_slots": {"padding": [0]}}, only(NO_STRAY_KV, None, "padding")),
        ({"graph_query_len": 3}, only(FITS_ITS_GRAPH, "a", "a prefill")),
    ],
)
def test_the_drafter_and_the_padding_keep_to_their_slots(given, broken):
    assert landed({}, replace(RIGHT, **given)).broken() == broken
