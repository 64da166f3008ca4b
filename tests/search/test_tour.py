"""The tours: the directed scenarios with which `trace check` begins, by the part of vLLM that has changed."""

import random

import pytest

from tests.support import NEWEST, SCHEDULER, in_matrix, make_patch
from vllm_trace.engine.provision.changes import Change, ChangedLine, Evidence
from vllm_trace.engine.replayed_code import FRONTEND, OF_RANKS
from vllm_trace.replayer.cases.records import PLAY_ALL, PlayOptions
from vllm_trace.replayer.checks import content
from vllm_trace.replayer.checks.connectors import offloaded
from vllm_trace.replayer.checks.worker import order
from vllm_trace.replayer.fuzz.tours.connectors import connector_tour
from vllm_trace.replayer.fuzz.tours.core import core_tour
from vllm_trace.replayer.fuzz.tours.frontend import frontend_tour
from vllm_trace.replayer.fuzz.tours.runners import tour
from vllm_trace.traces.scenario.connectors import NIXL, NIXL_PUSH, OFFLOADING, SIMPLE_OFFLOADING
from vllm_trace.traces.scenario.reader import parse_scenario
from vllm_trace.traces.scenario.writer import scenario_text

CONNECTORS, SIMPLE = "vllm/distributed/kv_transfer/kv_connector/v1/", "vllm/v1/simple_kv_offload/manager.py"
TOURED = {
    SIMPLE: {SIMPLE_OFFLOADING},
    f"{CONNECTORS}offloading/scheduler.py": {OFFLOADING},
    f"{CONNECTORS}nixl/push_worker.py": {NIXL_PUSH},
    f"{CONNECTORS}nixl/base_worker.py": {NIXL, NIXL_PUSH},
    SCHEDULER: set(),
}


def test_the_tour_of_the_core_is_clean(session):
    stops = list(core_tour([SCHEDULER], random.Random(0)))
    assert stops and not list(core_tour([SIMPLE], random.Random(0)))
    for scenario, _ in stops:
        (played,) = session.engines.get(NEWEST).call(PLAY_ALL, [scenario], PlayOptions())
        assert (played.obstacle, played.failure) == (None, None), scenario_text(scenario)


@pytest.mark.matrix
def test_a_block_hash_that_forgets_prompt_embeddings_is_found_without_a_search(session, tmp_path):
    edit = "cache_salt_keys + prompt_embeds_keys", "cache_salt_keys"
    patch = make_patch(tmp_path, NEWEST, "vllm/v1/core/kv_cache_utils.py", edit)
    done = session.check(vllm=NEWEST, patches=[patch], seed=1, minutes=0.001, output=tmp_path / "out", jobs=1)
    assert [it.first_finding.rule for it in done.new] == [content.OWN_KV.words]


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


@pytest.mark.parametrize("file", TOURED)
def test_only_the_connectors_that_run_a_file_are_toured_with_scenarios_that_can_be_saved(tmp_path, file):
    scenarios = [it for it, _ in connector_tour([file], random.Random(0))]
    assert {it.connector for it in scenarios} == TOURED[file]
    for it in scenarios:
        assert parse_scenario(scenario_text(it), tmp_path).engine == it.engine


@pytest.mark.parametrize("every", [23, in_matrix(1)])
def test_the_tour_of_the_offloaders_is_clean(session, every):
    for scenario, _ in list(connector_tour(list(TOURED)[:2], random.Random(0)))[::every]:
        (played,) = session.engines.get(NEWEST).call(PLAY_ALL, [scenario], PlayOptions())
        assert (played.obstacle, played.failure) == (None, None), scenario_text(scenario)


@pytest.mark.parametrize("every", [9, in_matrix(1)])
def test_the_tour_of_the_frontend_and_the_ranks_is_clean(session, every):
    change = Change({ChangedLine(it, 1): Evidence((1,)) for it in (*FRONTEND, *OF_RANKS)})
    stops = list(frontend_tour(change, random.Random(0)))[::every]
    assert {(it.frontend, it.ranks > 1) for it, _ in stops} == {(True, False), (False, True)}
    for scenario, _ in stops:
        (played,) = session.engines.get(NEWEST).call(PLAY_ALL, [scenario], PlayOptions())
        assert (played.obstacle, played.failure) == (None, None), scenario_text(scenario)
    assert not list(frontend_tour(Change({ChangedLine(SCHEDULER, 1): Evidence((1,))}), random.Random(0)))


@pytest.mark.matrix
def test_a_fault_that_needs_a_hit_inside_a_mamba_block_is_found_without_a_search(session, tmp_path):
    edit = "boundary_tokens // self.hash_block_size - 1", "boundary_tokens // self.hash_block_size - 2"
    patch = make_patch(tmp_path, NEWEST, SIMPLE, edit)
    done = session.check(vllm=NEWEST, patches=[patch], seed=1, minutes=0.001, output=tmp_path / "out", jobs=1)
    assert [it.first_finding.rule for it in done.new] == [offloaded.LOADED_AGAIN.words]


@pytest.mark.matrix
def test_a_search_of_a_release_with_the_v1_runner_leaves_freed_memory_alone(session, tmp_path):
    done = session.fuzz(vllm="0.17.1", worker=True, having=["drafts"], cases=60, seed=1, jobs=1, output=tmp_path)
    assert done.cases >= 60
    assert not any("reuses_memory" in it.read_text() for it in tmp_path.rglob("*.toml"))
