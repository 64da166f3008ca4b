"""Each rule on the engine core breaks on a run that has its fault, and holds on the nearest run that has none."""

import pytest

from tests.unit.steps import LIMITS, Row, Steps, only
from vllm_trace.replayer.checks import bounds, content, heuristics, ledger, lifetime, stall
from vllm_trace.replayer.failure import VALID_IDS
from vllm_trace.replayer.features import kv_connector
from vllm_trace.traces import events as ev


@pytest.fixture
def run():
    """Request `a` has the prompt 1 2 3 in block 1, and has got the token 7."""
    steps = Steps()
    steps.prefill("a")
    return steps


def test_a_request_that_runs_to_its_end_breaks_nothing(run):
    run.step(Row("a", 3, 1), 8)
    run.step(Row("a", 4, 1, blocks=(2,)), 9)
    run.step(Row("a", 5, 1), 10, "length")
    run.drop("a")
    run.probe.has_work = False
    assert (run.broken(), run.state.warnings) == ([], [])


@pytest.mark.parametrize(
    ("row", "rule", "form"),
    [
        (Row("a", 3, 0), bounds.POSITIVE, "too few tokens"),
        (Row("a", 3, 2, drafts=(5, 6)), bounds.POSITIVE, "too few tokens"),
        (Row("a", -1, 1), bounds.POSITIVE, "a negative position"),
        (Row("a", 3, 10), bounds.MODEL_LENGTH, ""),
    ],
)
def test_a_row_out_of_bounds(run, row, rule, form):
    run.schedule(row)
    assert run.broken() == only(rule, "a", form)


@pytest.mark.parametrize(
    ("lengths", "rule"), [((8, 8), None), ((8, 9), bounds.TOKEN_BUDGET), ((1, 1, 1), bounds.SEQUENCES)]
)
def test_a_batch_keeps_to_the_engines_limits(lengths, rule):
    run = Steps()
    for number, length in enumerate(lengths):
        run.submit(f"r{number}", range(length))
    run.schedule(*(Row(f"r{number}", 0, length, new=True) for number, length in enumerate(lengths)))
    assert run.broken() == (only(rule, None) if rule else [])


def test_a_token_past_max_tokens():
    run = Steps()
    run.prefill("a", max_tokens=1)
    assert run.broken() == []
    run.step(Row("a", 3, 1), 8)
    assert run.broken() == only(bounds.MAX_TOKENS, "a")


@pytest.mark.parametrize(("sent", "rule"), [([1, 2, 4], content.OWN_TOKENS), ([1, 2], content.OWN_TOKENS)])
def test_the_worker_is_sent_other_tokens_than_the_requests_own(sent, rule):
    run = Steps()
    run.submit("a", (1, 2, 3))
    run.probe.held["a"] = sent
    run.schedule(Row("a", 0, len(sent), (1,), new=True))
    assert run.broken() == only(rule, "a")


@pytest.mark.parametrize("token", [-1, LIMITS.vocab_size])
def test_a_token_id_outside_the_vocabulary(token):
    run = Steps()
    run.submit("a", (1, token))
    run.schedule(Row("a", 0, 2, (1,), new=True))
    assert run.broken() == only(VALID_IDS, "a")


def test_a_position_that_has_no_token(run):
    run.land(run.schedule(Row("a", 3, 2, blocks=(2,))), a=[8])
    assert run.broken() == only(VALID_IDS, "a")


@pytest.mark.parametrize(("prefix", "is_its_own"), [((1, 2, 3, 4), True), ((1, 2, 9, 4), False)])
def test_a_prefix_cache_hit_must_hold_the_requests_own_prefix(prefix, is_its_own):
    run = Steps()
    run.prefill("a", (1, 2, 3, 4), blocks=(1,))
    run.submit("b", (*prefix, 5))
    run.step(Row("b", 4, 1, (1, 2), new=True), 8)
    assert run.broken() == ([] if is_its_own else only(content.OWN_KV, "b"))
    assert [it.others for it in run.state.findings] == ([] if is_its_own else [("a",)])


def test_a_block_that_another_request_overwrites_in_the_middle_of_a_decode(run):
    run.prefill("b", (4, 5, 6), blocks=(1,))
    assert run.broken() == []
    run.step(Row("a", 3, 1), 8)
    assert run.broken() == only(content.OWN_KV, "a")
    (finding,) = run.state.findings
    assert "'b' computed from other tokens" in finding.message, "though `a` has since written to another slot"
    assert finding.others == ("b",)


@pytest.mark.parametrize(("blocks", "words"), [((1, 2), "never computed"), ((), "no block")])
def test_kv_that_was_skipped(blocks, words):
    run = Steps()
    run.submit("a", (1, 2, 3, 4, 5))
    run.step(Row("a", 4, 1, blocks, new=True), 8)
    assert run.broken() == only(content.OWN_KV, "a")
    assert words in run.state.findings[0].message


@pytest.mark.parametrize(("delivered", "form"), [([9], "other tokens"), ([8, 8], "other tokens")])
def test_the_client_gets_other_tokens_than_were_sampled(run, delivered, form):
    run.land(run.schedule(Row("a", 3, 1)), a=[8])
    run.deliver("a", delivered)
    assert run.broken() == only(content.SAMPLED, "a", form)


def test_a_token_for_a_request_that_was_not_in_the_batch(run):
    run.land(run.schedule())
    run.deliver("a", [8])
    assert run.broken() == only(content.SAMPLED, "a", "never sampled")


def test_a_token_that_is_dropped_shifts_the_next(run):
    run.land(run.schedule(Row("a", 3, 1)), a=[8])
    run.probe.held["a"].append(8)
    run.step(Row("a", 4, 1, blocks=(2,)), 9)
    assert run.broken() == only(content.SAMPLED, "a", "out of order")


@pytest.mark.parametrize("is_delivered", [True, False])
def test_an_abort_while_a_batch_is_in_flight(run, is_delivered):
    batch = run.schedule(Row("a", 3, 1))
    run.abort("a")
    run.land(batch, a=[8])
    if is_delivered:
        run.deliver("a", [8])
    assert run.broken() == (only(lifetime.OVER, "a", "it gets tokens") if is_delivered else [])


def test_an_aborted_request_is_scheduled(run):
    run.abort("a")
    run.schedule(Row("a", 3, 1))
    assert run.broken() == only(lifetime.OVER, "a", "it is scheduled")


@pytest.mark.parametrize("effect", ["delivered", "appended in silence", None])
def test_the_output_of_an_earlier_request_with_the_same_id(run, effect):
    batch = run.schedule(Row("a", 3, 1))
    run.abort("a")
    run.submit("a", (4, 5))
    run.land(batch, a=[8])
    if effect == "delivered":
        run.deliver("a", [8])
    elif effect:
        run.probe.held["a"].append(8)
    assert run.broken() == (only(lifetime.OWN_OUTPUT, "a") if effect else [])


def test_a_token_of_a_streaming_turn_that_has_stopped():
    run = Steps()
    run.submit("a", resumable=True)
    first, second = run.schedule(Row("a", 0, 3, (1,), new=True)), run.schedule(Row("a", 3, 1))
    run.land(first, a=[7])
    run.deliver("a", [7], "stop")
    run.submit("a", (4, 5), resumable=True)
    run.land(second, a=[8])
    run.deliver("a", [8])
    assert run.broken() == only(lifetime.OWN_TURN, "a")


@pytest.mark.parametrize(
    ("count", "status", "form"),
    [(1, "RUNNING", None), (2, "RUNNING", "too many"), (-1, "RUNNING", "negative"), (2, "PREEMPTED", None)],
)
def test_placeholders_stand_for_tokens_in_flight(run, count, status, form):
    run.schedule(Row("a", 3, 1))
    run.probe.num_placeholders["a"], run.probe.status["a"] = count, status
    assert run.broken() == (only(ledger.PLACEHOLDERS, "a", form) if form else [])


@pytest.mark.parametrize(
    ("readings", "rule", "request_id", "form"),
    [
        ({"also_queued": ["a"]}, ledger.QUEUES, "a", "queued twice"),
        ({"status": {"a": "FINISHED_ABORTED"}}, ledger.QUEUES, "a", "finished but queued"),
        ({"blocks": {"a": [1], "gone": [2]}}, ledger.REFERENCES, "gone", "leaked"),
        ({"lost_blocks": 1}, ledger.REFERENCES, None, "leaked"),
        ({"wrong_ref_counts": {1: 0}}, ledger.REFERENCES, "a", "too few references"),
        ({"wrong_ref_counts": {2: -1}}, ledger.REFERENCES, None, "too few references"),
    ],
)
def test_queues_and_references_add_up(run, readings, rule, request_id, form):
    vars(run.probe).update(readings)
    assert run.broken() == only(rule, request_id, form)


def test_an_idle_engine_that_holds_a_request_or_lacks_blocks(run):
    run.step(Row("a", 3, 1), 8, "stop")
    run.probe.has_work = False
    assert run.broken() == only(ledger.IDLE, "a", "a request is held")
    run.drop("a")
    run.probe.wrong_ref_counts[1] = 1
    assert run.broken()[1:] == only(ledger.IDLE, None, "blocks are missing")


def test_an_engine_goes_idle_with_a_request_unanswered(run):
    run.probe.has_work = False
    assert run.broken() == only(stall.LOST, "a")


@pytest.mark.parametrize("excuse", [{}, {"paused": True}, {"pins": {1: 0}}])
def test_nothing_is_scheduled_for_many_steps(run, excuse):
    vars(run.probe).update(excuse)
    run.idle(stall.PATIENCE - 1)
    assert run.broken() == []
    run.idle(1)
    assert run.broken() == ([] if excuse else only(stall.STUCK, "a"))
    assert [it.step for it in run.state.findings] == ([] if excuse else [2])


def test_an_engine_with_no_request_keeps_stepping():
    run = Steps()
    run.idle(stall.PATIENCE)
    assert run.broken() == only(stall.RESTS, None)


def test_the_same_chunk_is_computed_again_and_again():
    run = Steps()
    run.submit("a", range(8))
    for number in range(60):
        run.land(run.schedule(Row("a", 0, 4, () if number else (1,), new=not number)))
    assert run.broken() == only(stall.LIVELOCK, "a")


def loading(run, request_id="b"):
    run.submit(request_id, (1, 2, 3, 4, 5))
    run.answer(ev.LOOKUP, request_id, 0, value=[4, True])
    run.answer(ev.ALLOCATED, request_id, [[2]], 4)


@pytest.mark.parametrize("is_reported", [True, False])
def test_blocks_are_freed_under_a_load(run, is_reported):
    loading(run)
    run.land(run.schedule(), loaded=["b"] if is_reported else [])
    run.probe.free([2])
    assert run.broken() == ([] if is_reported else only(kv_connector.BLOCKS_IN_USE, "b", "under a load"))


def test_blocks_are_freed_under_a_save(run):
    run.abort("a")
    run.answer(ev.REQUEST_FINISHED, "a", [[1]], value=[True, None])
    run.probe.free([3])
    assert run.broken() == []
    run.probe.free([1])
    assert run.broken() == only(kv_connector.BLOCKS_IN_USE, "a", "under a save")


@pytest.mark.parametrize("is_reported", [True, False])
def test_loaded_kv_may_be_read_only_after_its_report(is_reported):
    run = Steps()
    loading(run)
    run.land(run.schedule(), loaded=["b"] if is_reported else [])
    run.step(Row("b", 4, 1, (2, 3), new=True), 8)
    assert run.broken() == ([] if is_reported else only(content.OWN_KV, "b"))


def test_a_load_starts_while_that_of_an_earlier_request_with_the_id_is_pending():
    run = Steps()
    loading(run)
    run.abort("b")
    loading(run)
    assert run.broken() == only(kv_connector.OWN_TRANSFER, "b")


def test_a_pending_load_is_no_stall():
    run = Steps()
    loading(run)
    run.idle(2 * stall.PATIENCE)
    assert run.broken() == []


@pytest.mark.parametrize("after_a_reset", [True, False])
def test_preempting_several_and_scheduling_none_is_only_a_warning(run, after_a_reset):
    run.prefill("b", blocks=(2,))
    if after_a_reset:
        run.emit(ev.Call("reset_prefix_cache", ev.QUEUE, {}))
    run.schedule(preempted=["a", "b"])
    assert run.broken() == []
    assert [it.rule for it in run.state.warnings] == ([] if after_a_reset else [heuristics.STORM.words])


def test_a_rule_is_reported_once_for_each_request(run):
    run.prefill("b", blocks=(2,))
    for _ in range(3):
        run.schedule(Row("a", 3, 0), Row("b", 3, 0))
    assert [(it.request, it.step) for it in run.state.findings] == [("a", 3), ("b", 3)]
