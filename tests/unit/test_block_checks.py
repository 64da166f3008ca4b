"""The rules on loads, freed blocks, Mamba, sleep, turns and leaks: a run that breaks each, and one that doesn't."""

import pytest

from tests.unit.steps import BLOCK, Row, Steps, only
from vllm_trace.engine.interface import KvGroup
from vllm_trace.replayer.checks import content, held_blocks, leaks, mamba, turns
from vllm_trace.replayer.features import kv_connector, pauses
from vllm_trace.traces import events as ev

PROMPT = tuple(range(1, 10))


def start_a_load(run, blocks=(2, 3), offered=4, asked=4):
    run.submit("b", PROMPT)
    run.probe.blocks["b"] = list(blocks)
    run.answer(ev.LOOKUP, "b", 0, value=[offered, True])
    run.answer(ev.ALLOCATED, "b", [list(blocks)], asked)


def ended(run):
    run.monitor.at_rest()
    run.monitor.observers.on_end()
    return run.broken()


def call(run, name, asleep=None):
    run.emit(ev.Call(name, ev.QUEUE, {}))
    if asleep is not None:
        run.probe.asleep = set(asleep)
    run.emit(ev.Reply(name, None))


@pytest.mark.parametrize(("asked", "start", "is_right"), [(3, 3, True), (4, 3, False), (3, 4, False)])
def test_only_offered_tokens_count_as_loaded(asked, start, is_right):
    run = Steps()
    start_a_load(run, offered=3, asked=asked)
    run.land(run.schedule(), loaded=["b"])
    run.probe.blocks["b"] = []
    run.schedule(Row("b", start, 2, (2, 3), new=True))
    assert run.broken() == ([] if is_right else only(kv_connector.OFFERED, "b"))


@pytest.mark.parametrize(("block", "unordered", "is_right"), [(1, True, False), (2, True, True), (1, False, True)])
def test_a_load_into_a_block_that_an_aborted_request_still_writes(block, unordered, is_right):
    run = Steps()
    run.probe.loads_are_unordered = unordered
    run.submit("a")
    run.schedule(Row("a", 0, 3, (1,), new=True))
    run.abort("a")
    start_a_load(run, (block,))
    assert run.broken() == ([] if is_right else only(kv_connector.LOAD_UNDER_A_BATCH, "b"))


@pytest.mark.parametrize(("has_work", "is_made_up"), [(False, True), (True, True), (False, False)])
def test_sleeping_on_a_transfer_fails_a_scenario_and_is_a_warning_in_a_recording(has_work, is_made_up):
    run = Steps()
    run.prefill("a")
    run.emit(ev.Abort(["a"], ev.QUEUE, False))
    run.answer(ev.REQUEST_FINISHED, "a", [[1]], value=[True, None])
    run.probe.has_work, run.probe.is_made_up = has_work, is_made_up
    assert ended(run) == only(kv_connector.COLLECTED, "a", "a save") * (is_made_up and not has_work)
    assert [it.rule for it in run.state.warnings] == [kv_connector.COLLECTED.words] * (not is_made_up)


@pytest.mark.parametrize(("window", "is_right"), [(2, True), (3, False)])
def test_a_window_that_reaches_into_a_freed_block(window, is_right):
    run = Steps(groups=(KvGroup(BLOCK, True, window),))
    run.prefill("a", PROMPT[:5], blocks=(1, 2))
    run.probe.blocks["a"][0] = 3
    run.step(Row("a", 5, 1), 8)
    assert run.broken() == ([] if is_right else only(held_blocks.HELD, "a"))


def test_a_block_may_be_freed_once_its_batch_is_launched():
    run = Steps()
    run.prefill("a")
    batch = run.schedule(Row("a", 3, 1))
    run.probe.blocks["a"] = []
    run.land(batch, a=[8])
    assert run.broken() == []


@pytest.mark.parametrize(
    ("first", "block", "form"),
    [
        ((1, 2, 3, 4), 1, None),
        ((1, 2, 3), 1, "another length"),
        ((1, 2, 9, 4), 1, "other tokens"),
        ((1, 2, 3, 4), 3, "never computed"),
    ],
)
def test_a_restored_mamba_state(first, block, form):
    run = Steps(groups=(KvGroup(BLOCK, False, None),), readings={"state_groups": (0,)})
    run.prefill("a", first)
    run.submit("b", PROMPT[:6])
    run.step(Row("b", 4, 2, (block, 2), new=True), 8)
    assert run.broken() == (only(mamba.OWN_STATE, "b", form) if form else [])


@pytest.mark.parametrize(
    ("name", "asleep", "is_right"),
    [("wake_up", {"kv_cache"}, False), ("wake_up", (), True), ("resume_scheduler", None, True)],
)
def test_a_batch_after_sleep(name, asleep, is_right):
    run = Steps()
    call(run, "sleep", {"weights", "kv_cache"})
    call(run, name, asleep)
    run.prefill("a")
    assert run.broken() == ([] if is_right else only(pauses.AWAKE, None))


@pytest.mark.parametrize("asleep", [(), {"kv_cache"}])
def test_sleep_discards_the_kv_cache(asleep):
    run = Steps()
    run.prefill("a")
    call(run, "sleep", asleep)
    call(run, "wake_up", ())
    run.step(Row("a", 3, 1), 8)
    assert run.broken() == only(content.OWN_KV, "a") * bool(asleep)


@pytest.mark.parametrize(("budget", "max_tokens", "is_right"), [(16, 4, False), (1, 4, True), (16, 2, True)])
def test_a_decoding_request_that_is_passed_over(budget, max_tokens, is_right):
    run = Steps(readings={"has_own_scheduler": False})
    run.probe.token_budget = budget
    run.submit("a")
    run.submit("b", max_tokens=max_tokens)
    run.schedule(Row("a", 0, 3, (1,), new=True), Row("b", 0, 3, (2,), new=True))
    run.schedule(Row("a", 3, 1))
    assert run.broken() == ([] if is_right else only(turns.ITS_TURN, "b"))


@pytest.mark.parametrize(
    ("kept", "found"),
    [
        (lambda ids: set(ids), only(leaks.FORGETS, "r0", "an id stays")),
        (lambda ids: [0] * len(ids), only(leaks.FORGETS, None, "a list grows")),
        (lambda ids: set(ids[-1:]), []),
        (lambda ids: [0] * min(len(ids), 7), []),
    ],
)
def test_what_an_idle_engine_keeps(kept, found):
    run, ids = Steps(), []
    for number in range(10):
        ids.append(f"r{number}")
        run.probe.has_work = True
        run.prefill(ids[-1])
        run.abort(ids[-1])
        run.probe.has_work, run.probe.kept = False, {"scheduler.notes": kept(ids)}
        run.monitor.at_rest()
    assert ended(run) == found
