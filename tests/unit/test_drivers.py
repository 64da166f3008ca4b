"""What each driver hands the engine next, given a recording or a script and how far the requests have got."""

import itertools
from pathlib import Path

import pytest

from tests.unit.steps import Row, Steps, model_output, output, schedule, submit
from vllm_trace.engine.interface import Deliver, Halt, anything
from vllm_trace.replayer.drivers.exact import ExactDriver
from vllm_trace.replayer.drivers.model import StandInModel, TokenScript
from vllm_trace.replayer.drivers.plan import PlannedAbort, PlannedCall, PlannedSubmit, Planner
from vllm_trace.replayer.drivers.scripted import ScriptedDriver
from vllm_trace.replayer.drivers.timing import InputTiming
from vllm_trace.replayer.drivers.waiting import EmptyTurns
from vllm_trace.replayer.state.run_state import RequestProgress
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.limits import EMPTY_TURNS
from vllm_trace.traces.scenario.reader import parse_scenario
from vllm_trace.traces.scenario.schema import Model

TURN, PREFILL = ev.Turn(ev.LOOP), schedule(Row("a", 0, 3, (1,), new=True))
ABORT_IN_STEP = ev.Abort(["a"], ev.ABORTS, True)
RECORDING = [submit("a"), TURN, PREFILL, model_output(1, a=[7]), output("a", [7]), ev.End()]


def exact_driver(recording):
    steps = itertools.accumulate(isinstance(it, ev.Schedule) for it in recording)
    return ExactDriver(
        [ev.Stamped(step, 0, it) for step, it in zip(steps, recording, strict=True)], {}, knows_rows=True
    )


def follow(driver, *episodes):
    """For each move, emit these events. Returns the moves."""
    moves = []
    for move, events in zip(driver.moves(), episodes, strict=False):
        moves.append(move)
        for event in (move, *events):
            driver.before_event(1, event)
        driver.after_move()
    return moves


def test_an_exact_replay_enters_the_engine_as_the_recording_did():
    driver = exact_driver(RECORDING)
    assert follow(driver, [], RECORDING[2:5], []) == [submit("a"), TURN]
    assert driver.fidelity.divergence is None


@pytest.mark.parametrize(
    ("emitted", "field"),
    [
        ([PREFILL._replace(num_scheduled_tokens=[2])], "num_scheduled_tokens"),
        ([*RECORDING[2:4], output("a", [8])], "token_ids"),
        ([*RECORDING[2:4], output("a", [7], "stop")], "finish_reasons"),
    ],
)
def test_an_exact_replay_stops_at_the_first_field_that_differs(emitted, field):
    driver = exact_driver(RECORDING)
    with pytest.raises(Halt):
        follow(driver, [], emitted)
    divergence = driver.fidelity.divergence
    assert (divergence.step, divergence.change.request) == (1, "a")
    assert field in divergence.change.field


@pytest.mark.parametrize("emitted", [RECORDING[2:4], [*RECORDING[2:5], output("a", [7])]])
def test_an_event_too_few_or_too_many_is_a_divergence(emitted):
    driver = exact_driver([*RECORDING[:5], TURN, ev.End()])
    with pytest.raises(Halt):
        follow(driver, [], emitted)
    assert driver.fidelity.divergence is not None


def test_a_recording_that_stops_in_the_middle_of_a_step_is_no_divergence():
    driver = exact_driver(RECORDING[:3])
    with pytest.raises(Halt):
        follow(driver, [], RECORDING[2:5])
    assert driver.fidelity.divergence is None


def test_an_exact_replay_ends_at_a_gap():
    driver = exact_driver([submit("a"), ev.Gap("the disk was full"), TURN])
    assert follow(driver, [], []) == [submit("a")]
    assert "the disk was full" in driver.fidelity.gap


def test_an_abort_that_came_during_the_wait_is_handed_over_there_and_only_once():
    driver = exact_driver([TURN, PREFILL, ABORT_IN_STEP, model_output(1, a=[7])])
    driver.before_event(0, next(driver.moves()))
    driver.before_event(1, PREFILL)
    assert [driver.arrivals(it) for it in ("launch", "poll", "wait", "wait")] == [[], [], [ABORT_IN_STEP], []]
    assert driver.model_output(1, anything, None) == model_output(1, a=[7])


def test_a_question_that_was_not_recorded_is_a_divergence():
    driver = exact_driver([TURN, ev.Answer(ev.LOOKUP, "a", {"value": [4, True]}), PREFILL])
    driver.before_event(0, next(driver.moves()))
    assert driver.answer(ev.LOOKUP, "a", [0]) == {"value": [4, True]}
    with pytest.raises(Halt):
        driver.answer(ev.LOOKUP, "b", [0])
    assert driver.fidelity.divergence is not None


def test_a_plan_files_each_input_with_its_requests_progress_and_each_token_by_its_place():
    run = Steps(Planner)
    run.prefill("a", token=7)
    run.schedule(Row("a", 3, 1))
    run.emit(ABORT_IN_STEP)
    plan = run.observers[0].plan
    assert [(type(it), it.turn, it.in_step, it.found) for it in plan.inputs] == [
        (PlannedSubmit, 0, False, None),
        (PlannedAbort, 1, True, RequestProgress("RUNNING", 1, 1, 1)),
    ]
    assert plan.token_scripts["a", 0].tokens == {(0, 0): 7}


def planned_abort(order, turn, request_id="a", found=None):
    return PlannedAbort(order, order, turn, False, request_id, found, ev.Abort([request_id], ev.QUEUE, False))


def due(timing, turn):
    return [it.order for it in timing.take(turn, False, lambda planned: True)]


def test_a_guided_input_comes_at_its_recorded_turn_while_the_run_goes_as_recorded():
    timing = InputTiming(Steps().state, [planned_abort(0, 2), planned_abort(1, 3, "b")])
    assert [due(timing, turn) for turn in range(5)] == [[], [], [0], [1], []]
    assert not timing


@pytest.mark.parametrize("overtakes", [False, True])
def test_after_a_divergence_it_waits_until_its_request_has_got_as_far(overtakes):
    run = Steps()
    run.prefill("a")
    timing = InputTiming(run.state, [planned_abort(0, 0, found=RequestProgress("RUNNING", 1, 1, 1))])
    timing.diverged = True
    assert due(timing, 9) == []
    if overtakes:
        run.step(Row("a", 3, 1), 8)
    else:
        run.schedule(Row("a", 3, 1))
    assert due(timing, 10) == [0]


def test_a_utility_call_keeps_its_place_among_all_inputs():
    call = PlannedCall(1, 1, 0, False, None, None, ev.Call("pause_scheduler", ev.QUEUE, {}), {})
    timing = InputTiming(Steps().state, [planned_abort(0, 0), call, planned_abort(2, 0, "b")])
    assert [due(timing, 0) for _ in range(4)] == [[0], [1], [2], []]


def sampled(rows, script=None, allowed=anything, **limits):
    run = Steps(**limits)
    for row in rows:
        run.submit(row.id)
    model = StandInModel(run.state, {("a", 0): script or TokenScript()}, Model())
    tokens = model.run(run.state.batches.in_flight[run.schedule(*rows)], allowed)
    return dict(zip((row.id for row in rows), tokens, strict=True))


def test_the_models_token_does_not_depend_on_the_batch_and_a_chunk_gets_none():
    a, b, chunk = Row("a", 0, 3, new=True), Row("b", 0, 3, new=True), Row("b", 0, 2, new=True)
    assert sampled([b, a]) == sampled([a]) | sampled([b])
    assert sampled([chunk, a]) == sampled([a]) | {"b": []}
    assert sampled([a], allowed=lambda request_id, index: [42]) == {"a": [42]}


@pytest.mark.parametrize(("drafts", "tokens"), [((5, 6), [5, 6, 7]), ((5, 9), [5, 6]), ((9, 6), [5])])
def test_drafts_are_accepted_up_to_the_first_wrong_one(drafts, tokens):
    row = Row("a", 0, 5, new=True, drafts=drafts)
    assert sampled([row], TokenScript(says=(5, 6, 7)), num_speculative_tokens=2) == {"a": tokens}


def scripted(run, script, started=()):
    scenario = parse_scenario(f"script = [{script}]", Path("case.toml"))
    return ScriptedDriver(run.state, scenario, lambda send, at: submit(send.id, send.prompt, arrival_time=at), started)


def submitted(run, driver):
    """Make the script's first move, and return the rest."""
    moves = driver.moves()
    (event,) = next(moves).actions
    run.emit(event)
    driver.after_event(0, event)
    return moves


def test_a_script_aborts_during_a_step_through_both_queues_and_between_steps_through_one():
    run, abort = Steps(), '{do="abort", id="a"}'
    driver = scripted(run, f'{{do="submit", id="a", prompt="1-3"}}, {{do="step", during=[{abort}]}}, {abort}')
    moves = submitted(run, driver)
    assert (next(moves), driver.arrivals("launch")) == (TURN, [])
    assert driver.arrivals("wait") == [ABORT_IN_STEP, ev.Abort(["a"], ev.QUEUE, True)]
    run.probe.has_work = False
    assert [it for it in moves if it.actions] == [Deliver([ev.Abort(["a"], ev.QUEUE, False)])]


def test_a_scripted_lookup_is_delayed_and_then_offers_what_the_local_cache_lacks():
    run = Steps()
    driver = scripted(run, '{do="submit", id="a", prompt="1-9", kv_load=8, kv_lookup_delay=2}')
    submitted(run, driver)
    answers = [driver.answer(ev.LOOKUP, "a", [local_hit])["value"] for local_hit in (0, 0, 4, 8)]
    assert answers == [[None, False], [None, False], [4, True], [0, False]]


@pytest.mark.parametrize(("started", "reported"), [((), ["a"]), ([("save", "a", 0)], [])])
def test_a_transfer_that_only_the_baseline_started_is_not_reported(started, reported):
    run = Steps()
    driver = scripted(run, '{do="submit", id="a", prompt="1-3", kv_save=true}, {do="kv_done", saved=["a"]}', started)
    next(submitted(run, driver))
    assert driver.model_output(run.schedule(), anything, None).finished_sending == reported


def test_a_wait_that_would_pass_the_limit_is_refused_long_before_that():
    turns = EmptyTurns("case.toml")
    turns.turns_left = 10 * EMPTY_TURNS
    with pytest.raises(InputError, match=r"case\.toml.*Lower `times`"):
        for _ in range(EMPTY_TURNS // 100):
            turns.count(empty=True)
