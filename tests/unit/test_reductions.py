"""The reductions, the shrinker and the groups of `trace fuzz`, with a rule on the script in place of an engine."""

from pathlib import Path

import pytest

from vllm_trace.replayer.cases.ingredients import INGREDIENTS, WORKER, removals
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase
from vllm_trace.replayer.failure import Finding, Signature
from vllm_trace.replayer.fuzz.groups import FailingCase, Groups
from vllm_trace.replayer.shrink.reductions import REDUCTIONS, size
from vllm_trace.replayer.shrink.shrinker import Shrinker
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import is_sound
from vllm_trace.traces.scenario.reader import parse_scenario

FINDING = Finding("ledger", "Counts add up", 1, None, "")
LARGE = """
script = [
  {do="submit", id="a", prompt="100-179", max_tokens=30, kv_load=48, kv_save=true, kv_lookup_delay=3},
  {do="submit", id="b", prompt="200-269", max_tokens=20, priority=2, says="5 6 7", sampling={min_tokens=2}},
  {do="submit", id="c", prompt="300-310", resumable=true},
  {do="step", times=12, ready=true},
  {do="call", method="reset_prefix_cache", args=[true]},
  {do="update", id="c", prompt="400-405"},
  {do="step", times=3, during=[{do="abort", id="b"}]},
  {do="kv_done", failed=["a"]},
]
[engine]
async_scheduling = true
num_gpu_blocks_override = 12
max_model_len = 128
max_num_batched_tokens = 64
speculative_config = {method="ngram", num_speculative_tokens=3}
"""


def parsed(text):
    return parse_scenario(text, Path("case.toml"))


def failing(scenario, *findings):
    findings = findings or (FINDING,)
    return CaseResult(scenario, Signature.of(findings[0], findings), findings[0], findings)


def aborts_a_long_request_under_async(scenario, options):
    aborted = {it.id for it in scenario.actions() if isinstance(it, s.Cancel)}
    is_long = any(len(it.prompt) >= 19 for it in scenario.sends() if it.id in aborted)
    return failing(scenario) if is_long and scenario.setting("async_scheduling") else CaseResult(scenario)


def shrunk(play, replay=None, options=None, read_ahead=False):
    def play_each(scenarios, how):
        return (play(it, how) for it in (list(scenarios) if read_ahead else scenarios))

    return Shrinker(failing(parsed(LARGE)), options or PlayOptions(), play_each, replay or play).minimize()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_each_reduction_offers_a_smaller_scenario_and_leaves_its_input_alone(reduction):
    large = parsed(LARGE)
    assert [it for it in reduction(failing(large)) if is_sound(it) and size(it) < size(large)]
    assert large == parsed(LARGE)


def test_a_scenario_has_the_ingredients_that_can_be_taken_out_of_it():
    less = removals(parsed(LARGE))
    assert {"async scheduling", "drafts", "streaming input", "an abort", "a failed KV load", "a KV save"} <= set(less)
    assert not {"pipeline parallelism", "a reused id", "LoRA", "images", "Mamba state"} & set(less)
    assert [name for name, it in less.items() if INGREDIENTS[name](it) != it] == []
    assert removals(parsed('script = [{do="submit", id="a", prompt="1"}]')).keys() == {"prefix caching"}


def test_shrinking_keeps_just_what_the_failure_needs():
    result = shrunk(aborts_a_long_request_under_async)
    scenario = result.played.scenario
    send, abort = scenario.actions()
    assert (len(send.prompt), send.max_tokens, abort) == (19, 1, s.Cancel(send.id))
    assert scenario.engine == {"async_scheduling": True}
    assert result.needs == ("async scheduling", "an abort")
    assert {"drafts", "a KV connector", "streaming input"} <= set(result.not_needed)


def test_the_result_does_not_depend_on_how_many_cases_are_played_at_once():
    assert shrunk(aborts_a_long_request_under_async, read_ahead=True) == shrunk(aborts_a_long_request_under_async)


def test_a_case_that_an_ordinary_replay_does_not_confirm_is_no_result():
    assert shrunk(aborts_a_long_request_under_async, replay=lambda scenario, options: CaseResult(scenario)) is None


@pytest.mark.parametrize("keeps_the_first", [True, False])
def test_shrinking_does_not_slip_into_another_bug(keeps_the_first):
    other = Finding("bounds", "Another rule", 2, None, "")

    def play(scenario, options):
        has_drafts = scenario.setting("speculative_config")
        return failing(scenario) if has_drafts else failing(scenario, *[FINDING] * keeps_the_first, other)

    assert shrunk(play).played.findings == (FINDING,)


def test_the_worker_is_needed_only_if_the_failure_goes_without_it():
    def in_the_worker(scenario, options):
        return failing(scenario) if options.worker else CaseResult(scenario)

    assert shrunk(in_the_worker, options=PlayOptions(worker=True)).needs == (WORKER,)
    assert WORKER in shrunk(aborts_a_long_request_under_async, options=PlayOptions(worker=True)).not_needed


def found(groups, number, settings=""):
    scenario = parsed(f'script = [{{do="submit", id="a", prompt="1"}}, {{do="abort", id="a"}}]\n[engine]\n{settings}')
    groups.add(FailingCase(failing(scenario), PlayOptions(), number, 0.0))


def shrink_next(groups, *needs):
    case = groups.to_shrink(cases_run=0)
    groups.shrunk(case, ShrunkCase(case.played, needs, (), False, 1) if needs else None)


def test_failures_are_one_group_if_they_fail_alike_and_share_the_needed_ingredients():
    groups = Groups()
    found(groups, 1, "async_scheduling = true")
    shrink_next(groups, "async scheduling", "an abort")
    found(groups, 2, "async_scheduling = true\npipeline_parallel_size = 2")
    assert groups.to_shrink(cases_run=0) is None
    found(groups, 3, "pipeline_parallel_size = 2")
    shrink_next(groups, "pipeline parallelism", "an abort")
    assert [(it.first.case, it.count) for it in groups.all] == [(1, 2), (3, 1)]
    found(groups, 4)
    shrink_next(groups)
    assert (len(groups.all), groups.unconfirmed) == (2, 1)


def test_samples_of_a_known_failure_wait_for_the_search_to_go_on():
    groups = Groups()
    found(groups, 1)
    shrink_next(groups, "an abort")
    for number in range(2, 20):
        found(groups, number)
    assert groups.to_shrink(cases_run=20).case == 5
    assert groups.to_shrink(cases_run=20) is None
    assert groups.to_shrink(cases_run=200).case == 17
