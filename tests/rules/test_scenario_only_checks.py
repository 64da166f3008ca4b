"""The rules on waste, settings and metrics fire when a fault is patched into the newest release, and not without."""

import pytest

import vllm_trace
from tests.support import NEWEST, SCHEDULER, assert_the_fault_breaks_its_rule, in_ci, scenario
from vllm_trace.replayer.checks import bounds, ends, leaks, mamba, metrics, turns
from vllm_trace.replayer.checks.waste import cached_blocks, chunks, drafts, reuse
from vllm_trace.replayer.features import images, kv_connector, padding, pauses
from vllm_trace.replayer.features.sampling import logprob_checks
from vllm_trace.traces.events import Schedule

CORE, ENGINE, GPU = "vllm/v1/core/", "vllm/v1/engine/core.py", "vllm/v1/worker/gpu/"
POOL, MANAGER, TYPES = f"{CORE}block_pool.py", f"{CORE}kv_cache_manager.py", f"{CORE}single_type_kv_cache_manager.py"
A, B = '{do="submit", id="a", prompt="100-140", max_tokens=20},', '{do="submit", id="b", prompt="200-240"},'
TWICE = A + '{do="drain"}, {do="submit", id="again", prompt="100-140"},'
WINDOW, MAMBA = "[model]\nsliding_window = 8", "[model]\nmamba = true"
DRAFTS = '[engine]\nspeculative_config = {method="eagle", num_speculative_tokens=2}'
POOL_OF = "[engine]\nmax_model_len = 64\nnum_gpu_blocks_override = "
SCORED = '{do="submit", id="%s", prompt="100-110", max_tokens=1, sampling={prompt_logprobs=1}}, {do="drain"},'
IMAGE = '{do="submit", id="%s", prompt="100-140", images=[{name="%s", at=%d, length=%d}]},'
SLEEP = '{do="call", method="sleep", args=[1]}, {do="drain"}, {do="call", method="wake_up"},'
SESSION = """{do="submit", id="a", prompt="100-127", max_tokens=2, resumable=true}, {do="drain"},
{do="update", id="a", prompt="800-802", max_tokens=2},"""
REPEATS = "sampling={repetition_detection={max_pattern_size=2, min_count=2}}"
GRAPHS = """[engine]
enforce_eager = false
compilation_config = {mode=0, cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[4]}"""
SCORED_FROM = "sampling={prompt_logprobs=1, prompt_logprob_start=20, skip_reading_prefix_cache=false}"
HANDED_OVER = '{do="submit", id="%s", prompt="%s", max_tokens=%d, kv_save=true},'

FAULTS = {
    "an evicted block stays in the index": (
        *(cached_blocks.EVICTED, A + '{do="drain"},' + B, f"{POOL_OF}5", POOL),
        ("            del self._cache[key]\n", "            pass\n"),
    ),
    "a chunk is cut short of the threshold": (
        *(chunks.FULL_CHUNKS, A + B, "[engine]\nlong_prefill_token_threshold = 8", SCHEDULER),
        ("threshold = scheduler_config.long_prefill_token_threshold", "threshold = 5"),
    ),
    "decodes run without their graph": (
        *(padding.USES_ITS_GRAPH, A, GRAPHS, f"{GPU}model_runner.py"),
        ("need_eager=is_profile or skip_compiled", "need_eager=True"),
    ),
    "a prefix hit skips prompt logprobs": (
        logprob_checks.OWN_PROMPT_LOGPROBS,
        A + f'{{do="drain"}}, {{do="submit", id="b", prompt="100-140", {SCORED_FROM}}},',
        *("", "vllm/v1/request.py"),
        ("return sp.prompt_logprob_start or 0", "return None"),
    ),
    "a prefiller hands over a preempted request": (
        kv_connector.SAVED_BLOCKS,
        HANDED_OVER % ("a", "100-130", 4) + HANDED_OVER % ("b", "200-230", 2),
        f'{POOL_OF}5\nasync_scheduling = true\nkv_transfer_config = {{kv_role="kv_producer"}}',
        SCHEDULER,
        ("drop_stale_output=self.requires_kv_delivery", "drop_stale_output=False"),
    ),
    "drafts count as verified that were not scheduled": (
        *(metrics.COUNTERS, A, f"{DRAFTS}\nmax_model_len = 47", SCHEDULER),
        ("            num_verified_tokens=num_verified_tokens,\n", "            num_verified_tokens=2,\n"),
    ),
    "a window's hit is a block short": (
        *(reuse.REUSED, TWICE, WINDOW, TYPES),
        ("        match_found = False\n", "        match_found = False\n        max_num_blocks -= 1\n"),
    ),
    "an answer's Mamba state is not kept": (
        *(cached_blocks.LEFT_CACHED, A, MAMBA, TYPES),
        ("if idx < num_prompt_tokens // self.block_size:", "if idx <= num_prompt_tokens // self.block_size:"),
    ),
    "drafts never reach the scheduler": (
        *(drafts.SPECULATES, A, DRAFTS, ENGINE),
        ("self.scheduler.update_draft_token_ids(draft_token_ids)", "pass"),
    ),
    "drafts are lost in the runner": (
        *(drafts.SPECULATES, A, DRAFTS, f"{GPU}model_runner.py"),
        ("self.req_states.draft_tokens[input_batch.idx_mapping] = draft_tokens", "pass"),
    ),
    "a chunk leaves the budget unused": (
        *(chunks.FULL_CHUNKS, A, "", SCHEDULER),
        ("min(num_new_tokens, request_token_budget)", "min(num_new_tokens, 5)"),
    ),
    "the threshold is ignored": (
        *(bounds.CHUNKS, A + B, "[engine]\nlong_prefill_token_threshold = 8", SCHEDULER),
        ("threshold = scheduler_config.long_prefill_token_threshold", "threshold = 0"),
    ),
    "the watermark is ignored": (
        *(bounds.WATERMARK, A + B, f"{POOL_OF}9\nwatermark = 0.4", MANAGER),
        ("watermark_blocks = self.watermark_blocks", "pass"),
    ),
    "the most urgent request is preempted": (
        *(turns.VICTIM, A + B.replace("}", ", priority=1}"), f'{POOL_OF}7\nscheduling_policy = "priority"', SCHEDULER),
        ("key=lambda r: (r.priority, r.arrival_time)", "key=lambda r: -r.priority"),
    ),
    "new blocks are not zeroed": (
        *(mamba.CLEARED, A, MAMBA, SCHEDULER),
        ("return new_block_ids_to_zero or None", "return None"),
    ),
    "a repetition is missed": (
        *(ends.ENDS, f'{{do="submit", id="a", prompt="9", says="7 8 7 8 5", {REPEATS}}},', "", f"{CORE}sched/utils.py"),
        ("min_count < 2", "min_count <= 2"),
    ),
    "an update that just fits is refused": (
        *(ends.ENDS, SESSION, "[engine]\nmax_model_len = 33", SCHEDULER),
        ("new_num_tokens = session.num_tokens - 1 +", "new_num_tokens = session.num_tokens +"),
    ),
    "sleep keeps the memory": (*(pauses.TAKES_EFFECT, SLEEP + A, "", ENGINE), ("if level < 1:", "if level <= 1:")),
    "the connector's metadata is dropped": (
        *(kv_connector.ANNOUNCED, '{do="submit", id="a", prompt="100-140", kv_load=16},', "", SCHEDULER),
        ("scheduler_output.kv_connector_metadata = meta", "pass"),
    ),
    "the encoder's budget is ignored": (
        images.ENCODER_BUDGET,
        IMAGE % ("a", "x", 0, 16) + IMAGE % ("b", "y", 0, 16),
        "[engine]\nmax_num_batched_tokens = 20\nlong_prefill_token_threshold = 8",
        SCHEDULER,
        (
            "        encoder_compute_budget = self.max_num_encoder_input_tokens\n",
            "        cache = self.encoder_cache_manager\n"
            "        encoder_compute_budget = cache.num_free_slots = cache.num_freeable_slots = 99\n",
        ),
    ),
    "a request's tokens are marked as padding": (
        *(padding.WELL_FORMED, A, "", f"{GPU}model_runner.py"),
        ("is_padding[:num_tokens].fill_(False)", "is_padding[:num_tokens].fill_(True)"),
    ),
    "the runner keeps a finished request": (
        *(leaks.FORGETS, SCORED % "a" + SCORED % "b", "", f"{GPU}sample/prompt_logprob.py"),
        ("self.in_progress_prompt_logprobs.pop(req_id, None)", "pass"),
    ),
    "the usage counts the null block": (
        *(metrics.GAUGES, A, "", POOL),
        ("total_gpu_blocks = self.num_gpu_blocks - 1", "total_gpu_blocks = self.num_gpu_blocks"),
    ),
    "hits are not counted": (*(metrics.COUNTERS, TWICE, "", MANAGER), ("num_hits=num_hits", "num_hits=0")),
    "cached tokens are billed as computed": (
        *(metrics.USAGE, TWICE, "", SCHEDULER),
        ("num_local_cached_tokens=num_new_local_computed_tokens", "num_local_cached_tokens=0"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "hits are not counted"))
def test_a_fault_breaks_its_rule(session, tmp_path, fault):
    _, script, _, file, _ = FAULTS[fault]
    needs_worker = file.startswith(GPU) or "prompt_logprobs" in script
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault], worker=needs_worker)


def test_a_prefix_before_an_image_is_shared_with_a_request_that_has_none(session, tmp_path):
    script = A + '{do="drain"},' + IMAGE % ("b", "x", 32, 8)
    assert session.replay(scenario(tmp_path, NEWEST, script), worker=False).outcome == "clean"


@pytest.mark.parametrize("size", [8, 32])
def test_a_window_may_have_blocks_of_another_size(session, tmp_path, size):
    source = scenario(tmp_path, NEWEST, TWICE, f"{WINDOW}\nwindow_block_size = {size}")
    result = session.replay(source, output=tmp_path / "run")
    assert result.outcome == "clean", result.reason
    first = next(it.event for it in vllm_trace.open_trace(tmp_path / "run").events() if isinstance(it.event, Schedule))
    assert sorted(map(len, first.block_ids[0])) == sorted([3, -(-41 // size)])


def test_a_budget_that_a_preempted_request_gives_back_is_no_waste(session, tmp_path):
    script = """{do="submit", id="a", prompt="100-113", max_tokens=4, priority=1}, {do="step"},
    {do="submit", id="b", prompt="100-123", max_tokens=1}"""
    limits = "max_num_batched_tokens = 8\nmax_model_len = 25\nnum_gpu_blocks_override = 4"
    result = session.replay(scenario(tmp_path, NEWEST, script, f'[engine]\nscheduling_policy = "priority"\n{limits}'))
    assert result.outcome == "clean", result.reason
