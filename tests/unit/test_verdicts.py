"""A verdict as a function of the runs. Above all, each single doubt takes `fixed` away."""

from dataclasses import replace

import pytest

from vllm_trace.engine.provision.changes import ChangedLine
from vllm_trace.replayer.compare import verdict
from vllm_trace.replayer.failure import DEVICE_ASSERT, VALID_IDS, Finding, Signature
from vllm_trace.replayer.observers.behaviour import Behaviour, CallResult
from vllm_trace.replayer.observers.race import RacePoint
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.results import Change, Divergence, Fidelity
from vllm_trace.replayer.state.run_state import RequestProgress
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import Cause, Obstacle
from vllm_trace.traces.raised import Raised

A, B = ("a", 0), ("b", 0)
FINDING = Finding("ledger", "Counts add up", 5, "a", "it has -1", form="negative")
CRASH = Raised(5, "a", "boom", "AssertionError", "vllm/v1/core/sched/scheduler.py", 10, "schedule", ())
IN_FLIGHT, LANDED = RequestProgress("RUNNING", 1, 1, 1), RequestProgress("RUNNING", 2, 0, 0)
RACE = {("abort", "a", 0): RacePoint(IN_FLIGHT, 4), ("abort", "b", 0): RacePoint(IN_FLIGHT, 4)}
PAUSE = CallResult(answered=True, after=frozenset({"the scheduler is paused"}))
BEHAVIOUR = Behaviour(
    calls={("pause_scheduler", 0): PAUSE},
    asked=frozenset({(ev.REQUEST_FINISHED, A)}),
    transfers=frozenset({("save", A), ("load", B)}),
    features=frozenset({"schedules drafts"}),
    endings={B: ("length", 8)},
    checked_groups=1,
)
CLEAN = Run(last_step=9, behaviour=BEHAVIOUR, race_points=RACE)
FAILING = replace(CLEAN, findings=(FINDING,))
OURS, UNSUPPORTED = Obstacle("A stand-in failed."), Obstacle("No such feature.", Cause.UNSUPPORTED)


def judged(run, control=FAILING, exact=None, never_ran=()):
    judgement = verdict.with_a_change_that_never_ran(verdict.judge_against(run, control, exact), never_ran)
    return judgement.outcome, judgement.verdict


def behaving(**changes):
    return {"behaviour": replace(BEHAVIOUR, **changes)}


def pausing(**changes):
    return behaving(calls={("pause_scheduler", 0): replace(PAUSE, **changes)})


DOING_LESS = {
    "raises (no)": pausing(error="no"),
    "is never answered": pausing(answered=False),
    "has lost its effect": pausing(after=frozenset()),
    "never told of the end": behaving(not_asked=BEHAVIOUR.asked),
    "save of 'a' was never started": behaving(transfers=frozenset({("load", B)})),
    "never goes idle": behaving(stays_busy=True),
    "can't follow": behaving(checked_groups=0),
    "never came to an end": {"improper_ends": {A: "never came to an end"}},
}
DOUBTS = DOING_LESS | {
    "A stand-in failed": {"obstacle": OURS},
    "No such feature": {"obstacle": UNSUPPORTED},
    "this one's was not": {"worker_left_out": UNSUPPORTED},
    "never reached the engine": {"race_points": {}},
    "met it as (RUNNING, 2 tokens": {"race_points": RACE | {("abort", "a", 0): RacePoint(LANDED, 4)}},
    "the content checks were off": {"caveats": ("the content checks were off",)},
}


def test_a_clean_run_through_the_same_race_is_fixed():
    assert judged(CLEAN) == judged(CLEAN, replace(CLEAN, raised=CRASH)) == ("clean", "fixed")


@pytest.mark.parametrize("words", DOUBTS)
def test_each_doubt_makes_it_inconclusive_and_is_named(words):
    judgement = verdict.judge_against(replace(CLEAN, **DOUBTS[words]), FAILING, None)
    assert (judgement.outcome, judgement.verdict) == ("unknown", "inconclusive")
    assert words in judgement.reason


@pytest.mark.parametrize("run", [CLEAN, FAILING])
def test_a_change_that_no_replay_runs_is_neither_fixed_nor_reproduced(run):
    assert judged(run, never_ran=[ChangedLine("vllm/v1/engine/async_llm.py")]) == ("unknown", "inconclusive")


def test_a_new_failure_stands_though_a_part_of_the_change_never_ran():
    never_ran = [ChangedLine("vllm/v1/engine/async_llm.py")]
    assert judged(FAILING, CLEAN, never_ran=never_ran) == ("failed", None)
    assert judged(CLEAN, CLEAN, never_ran=never_ran) == ("unknown", None)


def test_a_race_that_was_over_before_the_checkpoint_was_not_offered_again():
    control = replace(FAILING, first_step=3, fidelity=Fidelity(already_over=frozenset("a")))
    assert judged(CLEAN, control) == ("unknown", "inconclusive")


def test_other_requests_and_later_steps_may_go_another_way():
    later = {("update", "a", 0): RacePoint(IN_FLIGHT, 6)}
    run = replace(CLEAN, race_points=RACE | {("abort", "b", 0): RacePoint(LANDED, 4)})
    run = replace(run, **behaving(transfers=frozenset({("save", A)})))
    assert judged(run, replace(FAILING, race_points=RACE | later)) == ("clean", "fixed")
    assert judged(run, replace(FAILING, findings=(replace(FINDING, request=None),))) == ("unknown", "inconclusive")


def test_a_failing_baseline_excuses_no_improper_end_and_a_clean_one_does():
    ends = DOING_LESS["never came to an end"]
    assert judged(replace(CLEAN, **ends), replace(FAILING, **ends)) == ("unknown", "inconclusive")
    assert judged(replace(CLEAN, **ends), replace(CLEAN, **ends)) == ("clean", None)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (FINDING, replace(FINDING, step=8, request="z", message="it has -2"), "reproduced"),
        (FINDING, replace(FINDING, form="too many"), "different-failure"),
        (FINDING, replace(FINDING, rule="Another rule"), "different-failure"),
        (CRASH, replace(CRASH, step=8, line=99, message="bang"), "reproduced"),
        (CRASH, replace(CRASH, function="add_request"), "different-failure"),
        (CRASH, replace(CRASH, type="KeyError"), "different-failure"),
        (CRASH, FINDING, "different-failure"),
    ],
)
def test_the_same_failure(before, after, expected):
    control, run = (
        replace(CLEAN, raised=it) if isinstance(it, Raised) else replace(CLEAN, findings=(it,))
        for it in (before, after)
    )
    assert judged(run, control) == ("failed", expected)


def test_only_the_exception_is_compared_with_a_recorded_crash():
    crashed = replace(CLEAN, raised=CRASH)
    run = replace(crashed, findings=(FINDING,))
    assert judged(run, crashed) == ("failed", "different-failure")
    assert judged(run, crashed, replace(crashed, fidelity=Fidelity(crash=CRASH))) == ("failed", "reproduced")


def test_a_new_failure_that_may_be_our_doing_is_not_blamed_on_vllm():
    assert judged(replace(CLEAN, raised=CRASH, caveats=("an answer was made up",))) == ("unknown", "inconclusive")


def test_an_invalid_token_id_counts_as_the_crash_that_it_is_on_a_gpu():
    findings = (FINDING, replace(FINDING, rule=VALID_IDS.words))
    assert Signature.of(FINDING, findings).exception is None
    assert Signature.of(FINDING, findings, on_a_gpu=True).exception == DEVICE_ASSERT


def test_against_a_clean_baseline_there_is_an_outcome_and_no_verdict():
    assert judged(CLEAN, CLEAN) == ("clean", None)
    assert judged(FAILING, CLEAN) == ("failed", None)
    assert judged(CLEAN, CLEAN, replace(CLEAN, fidelity=Fidelity(truncated="cut short"))) == ("unknown", None)
    clean = [words for words, it in DOING_LESS.items() if judged(replace(CLEAN, **it), CLEAN) != ("unknown", None)]
    assert clean == ["save of 'a' was never started"], "with no race to keep, a transfer may have become needless"


def test_the_control_must_fail_as_the_exact_replay_does():
    assert verdict.control_holds(FAILING, FAILING)
    assert verdict.control_holds(replace(FAILING, raised=CRASH), FAILING), "the recording ended before the crash"
    assert not verdict.control_holds(FAILING, replace(FAILING, raised=CRASH))
    assert not verdict.control_holds(replace(FAILING, obstacle=OURS), FAILING)
    assert not verdict.control_holds(CLEAN, FAILING)
    assert verdict.without_a_control(CLEAN, FAILING).verdict == "inconclusive"


DIVERGENCE = Divergence(3, Change("a", "num_scheduled_tokens", 1, 2))


@pytest.mark.parametrize(
    ("changes", "fidelity", "expected"),
    [
        ({}, Fidelity(), ("clean", None)),
        ({"findings": (FINDING,)}, Fidelity(), ("failed", None)),
        ({"findings": (FINDING,)}, Fidelity(gap="A gap."), ("failed", None)),
        ({"raised": CRASH}, Fidelity(crash=CRASH), ("failed", "reproduced")),
        ({"raised": CRASH}, Fidelity(DIVERGENCE, crash=CRASH), ("unknown", "inconclusive")),
        ({"obstacle": OURS}, Fidelity(crash=CRASH), ("unknown", "inconclusive")),
        ({"obstacle": OURS}, Fidelity(), ("unknown", None)),
        ({}, Fidelity(DIVERGENCE), ("unknown", None)),
        ({}, Fidelity(truncated="cut short"), ("unknown", None)),
        ({}, Fidelity(gap="A gap."), ("unknown", None)),
    ],
)
def test_an_exact_replay_by_itself(changes, fidelity, expected):
    judgement = verdict.judge_alone(replace(CLEAN, **changes, fidelity=fidelity), recording=True)
    assert (judgement.outcome, judgement.verdict) == expected


LOST_IN_AN_EXERCISE = DOING_LESS | {
    "load of 'b' was never started": behaving(transfers=frozenset({("save", A)})),
    "schedules drafts, and this code never does": behaving(features=frozenset()),
    "here with 'length' after 3": behaving(endings={B: ("length", 3)}),
    "vLLM raises AssertionError": {"raised": CRASH},
    "No such feature": {"obstacle": UNSUPPORTED},
    "A stand-in failed": {"worker_left_out": OURS},
}


@pytest.mark.parametrize("words", LOST_IN_AN_EXERCISE)
def test_on_healthy_traffic_a_fix_must_do_all_that_the_baseline_does(words):
    assert verdict.lost_in_an_exercise(CLEAN, CLEAN) is None
    assert words in verdict.lost_in_an_exercise(replace(CLEAN, **LOST_IN_AN_EXERCISE[words]), CLEAN)


def test_an_exercise_is_waived_if_the_baseline_cant_pass_it_but_not_if_we_failed():
    assert verdict.lost_in_an_exercise(FAILING, FAILING) is None
    assert verdict.lost_in_an_exercise(FAILING, Run(obstacle=UNSUPPORTED)) is None
    assert "can't be compared" in verdict.lost_in_an_exercise(CLEAN, Run(obstacle=OURS))


def test_a_worker_that_we_failed_to_replay_takes_a_clean_outcome_away():
    fixed, failed = (verdict.judge_against(it, FAILING, None) for it in (CLEAN, FAILING))
    assert verdict.with_the_worker_left_out(fixed, OURS).verdict == "inconclusive"
    assert verdict.with_the_worker_left_out(fixed, UNSUPPORTED) == fixed
    assert verdict.with_the_worker_left_out(failed, OURS) == failed
