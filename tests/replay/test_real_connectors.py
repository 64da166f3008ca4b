"""Scenarios run vLLM's own offloading connectors, and the checks follow the copies that those make."""

import re

import pytest

import vllm_trace
from tests.support import (
    NEWEST,
    ROOT,
    assert_the_fault_breaks_its_rule,
    events_of,
    every_release,
    in_ci,
    in_matrix,
    make_patch,
    record_and_replay,
    scenario,
)
from vllm_trace.replayer.checks import content
from vllm_trace.replayer.checks.connectors import evictions, metrics, offloaded, tier
from vllm_trace.replayer.checks.connectors.request_limits import WITHIN_ITS_LIMITS
from vllm_trace.replayer.checks.leaks import FORGETS
from vllm_trace.replayer.checks.stall import PATIENCE, RESTS, STUCK
from vllm_trace.replayer.features import kv_connector
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.connectors import LMCACHE, MOONCAKE_STORE, MULTI, OFFLOADING, SIMPLE_OFFLOADING
from vllm_trace.traces.scenario.reader import read_scenario

SIDES = "vllm/distributed/kv_transfer/kv_connector/v1/offloading/"
COPIES, SIMPLE = "vllm/v1/kv_offload/cpu/worker.py", "vllm/v1/simple_kv_offload/manager.py"
FIRST = '{do="submit", id="a", prompt="100-170", max_tokens=4},'
AGAIN = '{do="drain"}, {do="call", method="reset_prefix_cache"}, {do="submit", id="b", prompt="100-170 7"},'
LATE = FIRST + AGAIN + '{do="step", times=4}, {do="land", copies="loads"},'
AGGREGATOR = "vllm/distributed/kv_transfer/kv_connector/utils.py"
TWO_WORKERS = "tensor_parallel_size = 2\n"
TIERS = 'cpu_bytes_to_use=16384, spec_name="TieringOffloadingSpec", secondary_tiers=[{type="fs"}]'
REUSED = """{do="submit", id="a", prompt="100-170", max_tokens=1}, {do="step"},
{do="submit", id="other", prompt="300-370", max_tokens=1}, {do="step", times=3},"""


def engine(connector, extra=""):
    return f'[engine]\nkv_transfer_config = {{kv_connector="{connector}", kv_connector_extra_config={{{extra}}}}}\n'


def copies_in(trace):
    answers = [it for it in events_of(trace, ev.Answer) if it.event.name == ev.COPIED]
    return [(it.step, *pair) for it in answers for pair in it.event.fields["value"]]


def assert_the_prompt_comes_back(session, tmp_path, release, connector, more=""):
    result = record_and_replay(session, scenario(tmp_path, release, LATE, engine(connector) + more), tmp_path / "run")
    assert result.outcome == "clean", result.reason
    batches = [it for it in events_of(tmp_path / "run", ev.Schedule) if it.event.new_req_ids]
    assert [it.event.num_scheduled_tokens for it in batches] == [[71], [8]]
    copies = copies_in(tmp_path / "run")
    saved = {page: block for _, block, page in copies if page < 0}
    loads = {block: (step, saved[page]) for step, page, block in copies if page < 0}
    first, second = (it.event.block_ids[0][0][:4] for it in batches)
    assert [loads[it] for it in second] == [(batches[1].step - 1, it) for it in first]


@every_release
def test_offloading_saves_a_prompt_and_loads_it(session, tmp_path, release):
    assert_the_prompt_comes_back(session, tmp_path, release, OFFLOADING)


@every_release
def test_the_scheduler_waits_for_the_slower_of_two_workers(session, tmp_path, release):
    assert_the_prompt_comes_back(session, tmp_path, release, OFFLOADING, TWO_WORKERS)


@pytest.mark.parametrize("release", [in_matrix("0.20.1"), in_matrix("0.34.0"), NEWEST])
def test_simple_offloading_saves_a_prompt_and_loads_it(session, tmp_path, release):
    assert_the_prompt_comes_back(session, tmp_path, release, SIMPLE_OFFLOADING)


@pytest.mark.parametrize("release", [in_matrix("0.26.0"), in_matrix("0.32.0"), NEWEST])
def test_the_statistics_of_a_connector_inside_another_are_read(session, tmp_path, release):
    tables = engine(MULTI, f'connectors=[{{kv_connector="{OFFLOADING}"}}]')
    result = session.replay(scenario(tmp_path, release, LATE, tables), worker=False)
    assert result.outcome == "clean", result.reason


@pytest.mark.parametrize(
    ("release", "connector"), [(NEWEST, MOONCAKE_STORE), in_matrix("0.22.1", MOONCAKE_STORE), ("0.17.1", LMCACHE)]
)
def test_a_store_gives_the_prompt_back_and_a_failed_load_is_computed_again(session, tmp_path, release, connector):
    tables = engine(connector).replace("}}\n", '}, kv_load_failure_policy="recompute"}\n')
    for name, ending, computed in (("lands", "land", 8), ("fails", "fail", 72)):
        if name == "fails" and release != NEWEST:
            continue  # 0.17.1 does not pass a failure on, and 0.22.1 loads again
        source = scenario(tmp_path, release, LATE.replace('"land"', f'"{ending}"'), tables)
        assert record_and_replay(session, source, tmp_path / name).outcome == "clean"
        batches = [
            it.event.num_scheduled_tokens for it in events_of(tmp_path / name, ev.Schedule) if it.event.new_req_ids
        ]
        assert batches == [[71], [computed]]


def test_a_load_may_fail_when_its_store_is_emptied_under_it(session, tmp_path):
    script = """{do="submit", id="a", prompt="100-115", max_tokens=1}, {do="drain"},
    {do="call", method="reset_prefix_cache"},
    {do="submit", id="b", prompt="100-116", max_tokens=1}, {do="submit", id="c", prompt="100-116", max_tokens=1},
    {do="step"}, {do="call", method="reset_prefix_cache", args=[false, true]},"""
    result = session.replay(scenario(tmp_path, NEWEST, script, engine(MOONCAKE_STORE)), worker=False)
    assert result.outcome == "clean", result.reason


def test_43226_comes_from_the_real_lmcache_connector(session):
    result = session.replay("example:43226-with-lmcache")
    assert (result.vllm, result.failure.summary) == ("0.20.1", "AssertionError in _update_from_kv_xfer_finished")
    assert result.failure.message == "assert req_id in self.requests"


def test_a_prompt_that_has_left_the_cpu_tier_comes_back_from_the_files(session, tmp_path):
    script = FIRST + '{do="drain"}, {do="submit", id="other", prompt="300-370"},' + AGAIN
    assert (
        record_and_replay(
            session, scenario(tmp_path, NEWEST, script, engine(OFFLOADING, TIERS)), tmp_path / "run"
        ).outcome
        == "clean"
    )
    origin = {}
    for _, source, target in copies_in(tmp_path / "run"):
        origin[target] = [*origin.get(source, []), source] if source < 0 else [source]
    first, _, again = (
        it.event.block_ids[0][0][:4] for it in events_of(tmp_path / "run", ev.Schedule) if it.event.new_req_ids
    )
    assert [(origin[it][0], len(origin[it])) for it in again] == [(it, 4) for it in first]


def test_a_patch_to_the_connector_is_judged_on_a_recording(session, tmp_path):
    fault = "        if drain:\n", "        assert not self._jobs\n        if drain:\n"
    script = FIRST + '{do="step"}, {do="submit", id="b", prompt="300-370"},'
    patch = make_patch(tmp_path, NEWEST, f"{SIDES}scheduler.py", fault)
    source = scenario(tmp_path, NEWEST, script, engine(OFFLOADING))
    assert session.replay(source, output=tmp_path / "healthy", worker=False).outcome == "clean"
    broken = session.replay(tmp_path / "healthy", patches=[patch])
    assert (broken.outcome, broken.failure.file) == ("failed", f"{SIDES}scheduler.py"), broken.reason


def one_by_one(*prompts):
    """Each finds nothing in the GPU's cache."""
    line = '{do="submit", id="r%d", prompt="%s", max_tokens=1}, {do="drain"}, {do="call", method="reset_prefix_cache"},'
    return "".join(line % it for it in enumerate(prompts))


TIER, WINDOW = "vllm/v1/kv_offload/cpu/manager.py", "[model]\nsliding_window = 8"
PARAMS = ", sampling.extra_args.kv_transfer_params"
LIMITED = FIRST.replace("}", PARAMS + ".max_offload_tokens=40}") + AGAIN.replace(
    '7"}', f'7"{PARAMS}.max_load_tokens=16}}'
)
FOUR_CHUNKS = engine(OFFLOADING, "cpu_bytes_to_use=16384")
FAULTS = {
    "a block is saved before all of it is computed": (
        *(content.OWN_KV, LATE, engine(OFFLOADING) + "max_num_batched_tokens = 12", f"{SIDES}state.py"),
        ("min(num, limit)", "limit"),
    ),
    "more is saved than a request allows": (
        *(WITHIN_ITS_LIMITS, LIMITED, engine(OFFLOADING), f"{SIDES}state.py"),
        ("self.max_offload_tokens = max_offload_tokens", "pass"),
    ),
    "more is loaded than a request allows": (
        *(WITHIN_ITS_LIMITS, LIMITED, engine(OFFLOADING), f"{SIDES}state.py"),
        ("self.max_load_tokens = raw", "pass"),
    ),
    "an answer is saved": (
        *(WITHIN_ITS_LIMITS, FIRST.replace("=4", "=30"), engine(OFFLOADING), f"{SIDES}state.py"),
        ("limits.append(self.req.num_prompt_tokens)", "pass"),
    ),
    "a window is not saved": (
        *(offloaded.LOADED_AGAIN, LATE, engine(OFFLOADING) + WINDOW, f"{SIDES}scheduler.py"),
        ("ends = new_block_ids_end.get(req_id)", "ends = None"),
    ),
    "the window at the end of a shared prefix is not saved": (
        offloaded.LOADED_AGAIN,
        one_by_one("100-170", "100-135 300-330", "100-135 400-430"),
        *(engine(OFFLOADING) + WINDOW, f"{SIDES}scheduler.py"),
        ("request.shared_prefix_boundary = boundary", "pass"),
    ),
    "lazy offloading saves nothing": (
        offloaded.LOADED_AGAIN,
        LATE,
        engine(SIMPLE_OFFLOADING, "lazy_offload=true") + "num_gpu_blocks_override = 8\nmax_model_len = 96",
        SIMPLE,
        ("if gpu_pool is None or self._target_free <= 0:", "if True:"),
    ),
    "a full tier takes nothing new": (
        *(offloaded.LOADED_AGAIN, one_by_one("100-132", "200-232", "300-332", "300-332"), FOUR_CHUNKS, TIER),
        ("if num_chunks_to_evict > self._num_evictable_cache_chunks:", "if True:"),
    ),
    "a loaded chunk stays pinned": (
        *(tier.TIER_ADDS_UP, LATE, engine(OFFLOADING), TIER),
        ("chunk.ref_cnt -= 1", "pass"),
    ),
    "an evicted chunk is not used again": (
        *(tier.WITHIN_THE_TIER, one_by_one("100-164", "200-232"), FOUR_CHUNKS, TIER),
        ("min(len(keys), self._num_chunks - self._num_allocated_chunks)", "len(keys)"),
    ),
    "a chunk that was just loaded is evicted first": (
        *(offloaded.LOADED_AGAIN, one_by_one("100-132", "200-232", "100-132", "300-332", "100-132"), FOUR_CHUNKS, TIER),
        ("self._record_request_cache_access(keys, req_context, reused_keys=keys)", "pass"),
    ),
    "synchronous loads exceed their budget": (
        *(tier.SYNC_BUDGET, LATE, engine(OFFLOADING, "sync_load_budget_bytes=4096"), f"{SIDES}scheduler.py"),
        ("self._current_batch_sync_load_bytes + num_bytes > budget", "False"),
    ),
    "an evicted chunk that nobody loaded counts as used": (
        *(evictions.CHUNKS_ARE_COUNTED, one_by_one("100-164", "200-232"), FOUR_CHUNKS, TIER),
        ('"true" if chunk.ever_used else "false"', '"true"'),
    ),
    "a chunk's age is the time of day": (
        *(metrics.DURATIONS, LATE, engine(OFFLOADING), TIER),
        ("at - chunk.ready_time", "at"),
    ),
    "bytes are counted twice": (
        *(metrics.TRAFFIC, LATE, engine(OFFLOADING), f"{SIDES}scheduler.py"),
        ("meta.transfer_stats.store.bytes,", "2 * meta.transfer_stats.store.bytes,"),
    ),
    "evictable chunks count as in use": (
        *(metrics.TIER_GAUGES, LATE, engine(OFFLOADING), TIER),
        ("usage = num_used /", "usage = self._num_allocated_chunks /"),
    ),
    "a hit has no source": (
        *(metrics.SOURCES, LATE, engine(OFFLOADING), f"{SIDES}scheduler.py"),
        ("active[source] += delta", "pass"),
    ),
    "a load is reported before it lands": (
        *(content.OWN_KV, LATE, engine(OFFLOADING), COPIES),
        ("if not transfer.stream.done():", "if self.device_to_cpu and not transfer.stream.done():"),
    ),
    "a block is reused under its save": (
        content.OWN_KV,
        REUSED + AGAIN.replace('"100-170 7"', '"100-170", max_tokens=1'),
        engine(OFFLOADING) + "num_gpu_blocks_override = 6\nmax_model_len = 80",
        f"{SIDES}worker.py",
        ("self.worker.make_compute_wait(jobs_to_flush)", "pass"),
    ),
    "pages are loaded in the wrong order": (
        *(content.OWN_KV, LATE, engine(OFFLOADING), COPIES),
        ("dev_out[op_idx:end_idx] = dev_ptrs", "dev_out[op_idx:end_idx] = dev_ptrs[:: self.device_to_cpu or -1]"),
    ),
    "nothing is saved": (
        *(offloaded.LOADED_AGAIN, LATE, engine(OFFLOADING), f"{SIDES}scheduler.py"),
        ("        if drain:\n", "        if keys:\n            return None\n        if drain:\n"),
    ),
    "a load is never reported": (
        *(STUCK, LATE, engine(SIMPLE_OFFLOADING), "vllm/v1/simple_kv_offload/worker.py"),
        ("return None, finished_recving or None", "return None, None"),
    ),
    "a job is never forgotten": (
        *(FORGETS, one_by_one("100-170", "300-370"), engine(OFFLOADING), f"{SIDES}scheduler.py"),
        ("del self._block_id_to_pending_jobs[bid]", "pass"),
    ),
    "a load is over when the first worker says so": (
        *(content.OWN_KV, LATE, engine(SIMPLE_OFFLOADING) + TWO_WORKERS, AGGREGATOR),
        ("connector.get_finished_count() or world_size", "1"),
    ),
    "saved blocks stay pinned": (
        *(kv_connector.UNPINNED, FIRST, engine(SIMPLE_OFFLOADING), SIMPLE),
        ("(self._gpu_block_pool.blocks[bid] for bid in gpu_block_ids),\n            evict", "(),\n            evict"),
    ),
}


@pytest.mark.parametrize(
    "fault",
    in_ci(FAULTS, "a block is reused under its save", "a window is not saved", "more is saved than a request allows"),
)
def test_a_fault_in_a_connector_breaks_a_rule(session, tmp_path, fault):
    after = {
        "a block is reused under its save": [offloaded.SAVED_ONCE],
        "a full tier takes nothing new": [evictions.CHUNKS_ARE_COUNTED],
    }.get(fault, [])
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault], after=after)


def test_a_connector_whose_run_is_over_does_nothing_in_a_later_run(session, tmp_path):
    """Its finalizer would wait for its threads on the later run's clock, and for ever if that has stopped."""
    finalizer, mark = "    def __del__(self):\n", tmp_path / "finalized"
    built = "            self.connector_worker = MooncakeStoreWorker(vllm_config, kv_cache_config)\n"
    edits = (
        (finalizer, f"{finalizer}        open({str(mark)!r}, 'w').close()\n"),
        (built, f'{built}            __import__("gc").collect()\n'),
    )
    patch = make_patch(
        tmp_path, NEWEST, "vllm/distributed/kv_transfer/kv_connector/v1/mooncake_store/connector.py", *edits
    )
    for _ in range(2):
        result = session.replay(
            scenario(tmp_path, NEWEST, FIRST, engine(MOONCAKE_STORE)), patches=[patch], worker=False
        )
        assert result.steps > 0, result.reason
    assert not mark.exists()


@pytest.mark.matrix
@pytest.mark.parametrize("most", ["len(group_state.block_ids) // blocks_per_chunk", "0"])
def test_a_patch_is_a_fix_only_if_it_still_saves(session, tmp_path, most):
    script = '{do="submit", id="a", prompt="200-215"}, {do="abort", id="a"},'
    start = "                start_chunk_idx = group_state.next_stored_chunk_idx\n                if num_chunks <="
    edit = start, f"                num_chunks = min(num_chunks, {most})\n{start}"
    patch = make_patch(tmp_path, "0.26.0", f"{SIDES}scheduler.py", edit)
    result = session.replay(scenario(tmp_path, "0.26.0", script, engine(OFFLOADING)), patches=[patch])
    assert result.baseline.outcome == "failed"
    assert (result.verdict == "fixed") == (most != "0"), result.reason


@pytest.mark.matrix
def test_a_recording_of_a_crash_in_the_connector_is_fixed_and_shrunk(session, tmp_path):
    script = '{do="submit", id="a", prompt="200-215"}, {do="abort", id="a"},'
    recorded = record_and_replay(session, scenario(tmp_path, "0.26.0", script, engine(OFFLOADING)), tmp_path / "run")
    assert recorded.failure.function == "_build_store_jobs"
    start = "                start_chunk_idx = group_state.next_stored_chunk_idx\n                if num_chunks <="
    edit = (
        start,
        f"                num_chunks = min(num_chunks, len(group_state.block_ids) // blocks_per_chunk)\n{start}",
    )
    result = session.replay(tmp_path / "run", patches=[make_patch(tmp_path, "0.26.0", f"{SIDES}scheduler.py", edit)])
    assert result.verdict == "fixed", result.reason
    session.shrink(tmp_path / "run", tmp_path / "small.toml")
    assert read_scenario(tmp_path / "small.toml").connector == OFFLOADING
    assert session.redact(tmp_path / "run", tmp_path / "shared").proven


@pytest.mark.matrix
def test_recorded_copies_are_not_held_against_other_code(session, tmp_path):
    source = ROOT / "benchmarks/bugs/42959-retried-save-of-a-reused-block.toml"
    assert record_and_replay(session, source, tmp_path / "run").findings[0].rule == content.OWN_KV.words
    assert session.replay(tmp_path / "run", vllm="0.23.0").verdict == "inconclusive"
    session.redact(tmp_path / "run", tmp_path / "shared")
    assert session.replay(tmp_path / "shared").findings[0].rule == content.OWN_KV.words


@pytest.mark.parametrize(
    "script",
    [
        FIRST.replace("}", ', embeddings="x"}'),
        '{do="submit", id="a", prompt="100-115", max_tokens=2}, {do="step"},'
        '{do="call", method="reset_prefix_cache", args=[true]},',
    ],
)
def test_a_prompt_is_not_taken_for_an_answer_that_may_not_be_saved(session, tmp_path, script):
    drafter = 'speculative_config = {method="eagle", num_speculative_tokens=1}' * ("reset" in script)
    result = session.replay(scenario(tmp_path, NEWEST, script, engine(OFFLOADING) + drafter), worker=False)
    assert result.outcome == "clean", result.reason


def test_an_engine_that_only_saves_has_not_stalled(session, tmp_path):
    script = '{do="submit", id="%s", prompt="%s", max_tokens=1},' * 2 % ("a", "400-463", "b", "500-563")
    tables = engine(OFFLOADING, "cpu_bytes_to_use=4096") + "async_scheduling = true\nasync_scheduling_depth = 3"
    result = session.replay(scenario(tmp_path, NEWEST, script, tables), worker=False)
    assert result.outcome == "clean" and result.steps > PATIENCE + 4, result.reason


def test_saving_the_same_blocks_for_ever_is_a_stall(session, tmp_path):
    tables = engine(SIMPLE_OFFLOADING, "cpu_bytes_to_use=8192, lazy_offload=true") + "num_gpu_blocks_override = 18"
    script = '{do="submit", id="%s", prompt="%s", max_tokens=%d},' * 2 % ("a", "100-199", 2, "b", "200-216", 1)
    source = scenario(tmp_path, "0.36.0", script, tables)
    assert [it.rule for it in session.replay(source, worker=False).findings] == [RESTS.words]


def test_a_model_without_the_hybrid_manager_cannot_be_judged(session, tmp_path):
    tables = engine(OFFLOADING) + "disable_hybrid_kv_cache_manager = true\n" + WINDOW
    result = session.replay(scenario(tmp_path, NEWEST, FIRST, tables))
    assert result.exit_code == 125 and "Drop disable_hybrid_kv_cache_manager" in result.reason


@pytest.mark.parametrize("page", ["connectors.md", "two-engines.md"])
def test_the_example_of_the_docs_is_clean(session, tmp_path, page):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (tmp_path / "example.toml").write_text(text)
    assert session.replay(tmp_path / "example.toml").outcome == "clean"


REFUSED = {
    "MoRIIOConnector": (FIRST, engine("MoRIIOConnector")),
    "does not fail": (FIRST + '{do="fail"},', engine(OFFLOADING)),
    "the one lower tier": (FIRST, engine(OFFLOADING, TIERS.replace('"fs"', '"fs", root_dir="/tmp"'))),
    "kv_connector_module_path": (
        FIRST,
        engine(MULTI, f'connectors=[{{kv_connector="{LMCACHE}", kv_connector_module_path="os"}}]'),
    ),
    "each of another kind": (FIRST, engine(MULTI)),
    "lookup_rpc_port": (FIRST, engine(MOONCAKE_STORE, "lookup_rpc_port=5")),
    "cache_policy_module_path": (FIRST, engine(OFFLOADING, 'cache_policy_module_path="os"')),
    "8,589,934,592": (FIRST, engine(SIMPLE_OFFLOADING, f"cpu_bytes_to_use={2**33}")),
    "1, 2, 4, 8, not 3": (FIRST, engine(OFFLOADING) + "tensor_parallel_size = 3"),
    "one worker only": (FIRST, engine(LMCACHE) + TWO_WORKERS),
    "share their tensor_parallel_size": (
        FIRST,
        engine("NixlConnector") + f"[prefiller]\n{TWO_WORKERS}[model]\nmamba = true",
    ),
    "whole number": (FIRST, engine(OFFLOADING, 'cpu_bytes_to_use="1GB"')),
    "kv_save": (FIRST.replace("}", ", kv_save=true}"), engine(OFFLOADING)),
    "kv_done": (FIRST + '{do="kv_done", saved=["a"]},', engine(OFFLOADING)),
    "`land` is for a real": (FIRST + '{do="land"},', ""),
    "'loads'": (FIRST + '{do="land", copies="load"},', engine(OFFLOADING)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_real_connector_cannot_be_asked_is_refused(tmp_path, words):
    with pytest.raises(vllm_trace.InputError, match=words):
        read_scenario(scenario(tmp_path, NEWEST, *REFUSED[words]))
