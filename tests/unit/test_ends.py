"""The rules on where a request ends, and on the adapters and images of a batch."""

import pytest

from tests.unit.steps import Row, Steps, only, schedule
from vllm_trace.replayer.checks import ends
from vllm_trace.replayer.features import images, isolation
from vllm_trace.traces import events as ev

EOS, STOP = 2, 50
GOES_ON, AT_A_LIMIT = "it goes on after a stop token", "it goes on at a limit"


def asking(max_tokens=4, prompt=(1, 2, 3), **params):
    """Request `a` has got the token 7."""
    run, fields = Steps(ends.Ends), {"_eos_token_id": EOS, "stop_token_ids": [STOP], **params}
    run.prefill("a", prompt, (1, 2, 3), max_tokens=max_tokens, sampling_params={"fields": fields})
    return run


@pytest.mark.parametrize(
    ("options", "token", "reason", "form"),
    [
        ({}, 8, None, None),
        ({}, EOS, "stop", None),
        ({}, STOP, "stop", None),
        ({}, EOS, None, GOES_ON),
        ({}, STOP, None, GOES_ON),
        ({}, EOS, "length", "another reason"),
        ({}, 8, "stop", "it ends early"),
        ({}, 8, "length", "it ends early"),
        ({}, 8, "repetition", "it ends early"),
        ({"_eos_token_id": None}, EOS, None, None),
        ({"_eos_token_id": None}, EOS, "stop", "it ends early"),
        ({"min_tokens": 3}, EOS, None, None),
        ({"min_tokens": 2}, EOS, None, GOES_ON),
        ({"max_tokens": 2}, 8, "length", None),
        ({"max_tokens": 2}, EOS, "stop", None),
        ({"max_tokens": 2}, EOS, "length", "another reason"),
        ({"max_tokens": 2}, 8, None, AT_A_LIMIT),
        ({"prompt": range(10, 20)}, 8, "length", None),
        ({"prompt": range(10, 20)}, 8, None, AT_A_LIMIT),
    ],
)
def test_the_second_token(options, token, reason, form):
    run = asking(**options)
    run.step(Row("a", len(options.get("prompt", "123")), 1), token, reason)
    assert run.broken() == (only(ends.ENDS, "a", form) if form else [])


@pytest.mark.parametrize(("delivered", "reason", "form"), [([EOS], "stop", None), ([EOS, 9], None, GOES_ON)])
def test_a_stop_token_among_accepted_drafts(delivered, reason, form):
    run = asking()
    run.land(run.schedule(Row("a", 3, 2, drafts=(EOS,))), a=[EOS, 9])
    run.deliver("a", delivered, reason)
    assert run.broken() == (only(ends.ENDS, "a", form) if form else [])


@pytest.mark.parametrize("has_failed", [False, True])
def test_an_error_needs_a_cause(has_failed):
    run = asking()
    if has_failed:
        run.emit(ev.Answer(ev.GRAMMAR_READY, "a", {"raised": {}}))
    run.deliver("a", [], "error")
    assert run.broken() == ([] if has_failed else only(ends.CUT_SHORT, "a"))


@pytest.mark.parametrize(("second", "broken"), [(1, []), (2, only(isolation.ADAPTERS, None))])
def test_the_adapters_of_a_batch(second, broken):
    run = Steps()
    run.probe.max_loras = 1
    for request_id, number in (("a", 1), ("b", second)):
        run.submit(request_id, lora_request={"fields": {"lora_int_id": number}})
    run.schedule(Row("a", 0, 3, (1,), new=True), Row("b", 0, 3, (2,), new=True))
    assert run.broken() == broken


@pytest.mark.parametrize(("freed", "broken"), [([], []), (["cat"], only(images.ENCODED, "a"))])
def test_an_image_that_two_chunks_share_is_kept_for_the_second(freed, broken):
    run, place = Steps(), {"fields": {"offset": 1, "length": 2}}
    run.submit("a", mm_features=[{"fields": {"identifier": "cat", "mm_position": place}}])
    run.emit(schedule(Row("a", 0, 2, new=True))._replace(fields={"scheduled_encoder_inputs": {"a": [0]}}))
    run.emit(schedule(Row("a", 2, 1))._replace(fields={"free_encoder_mm_hashes": freed}))
    assert run.broken() == broken
