"""Each rule that needs a scenario of its own fires when a fault is patched into the newest release, and not without."""

import pytest

from tests.support import NEWEST, SCHEDULER, assert_the_fault_breaks_its_rule, in_ci, make_patch, scenario
from vllm_trace.replayer.checks import bounds, ends, metrics, stall, turns
from vllm_trace.replayer.checks.waste import cached_blocks, reuse, windows
from vllm_trace.replayer.features import images, kv_connector, pauses, tuning
from vllm_trace.traces.errors import InputError

CORE = "vllm/v1/core/"
POOL, MANAGER = f"{CORE}block_pool.py", f"{CORE}kv_cache_manager.py"
A, B = '{do="submit", id="a", prompt="100-140", max_tokens=40},', '{do="submit", id="b", prompt="200-240"},'
A_AGAIN, DRAIN = '{do="submit", id="again", prompt="100-140"},', '{do="drain"},'
WAIT = '{do="call", method="pause_scheduler", args=["wait", false]},'
LOAD = '{do="submit", id="%s", prompt="%s", kv_load=16},'
IMAGE = '{do="submit", id="%s", prompt="100-120", images=[{name="%s", at=0, length=16}]}, {do="drain"},'
REPEATS = "{repetition_detection={max_pattern_size=2, min_count=3}}"

FAULTS = {
    "no block is cached": (
        *(reuse.REUSED, A + DRAIN + A_AGAIN, "", POOL),
        ("if blk.is_null or (block_mask is not None and not block_mask[i]):", "if True:"),
    ),
    "a reset keeps the cache": (
        *(reuse.FORGOTTEN, A + DRAIN + '{do="call", method="reset_prefix_cache"},' + A_AGAIN, "", POOL),
        ("        # Remove all hashes so that no new blocks will hit.", "        return True\n        #"),
    ),
    "a window keeps its blocks": (
        *(windows.WINDOW_MOVES, A, "[model]\nsliding_window = 8", f"{CORE}single_type_kv_cache_manager.py"),
        ("return max(0, num_computed_tokens - self.num_retained_tokens)", "return 0"),
    ),
    "the last comes first": (
        *(turns.ADMITTED, A + B, "[engine]\nmax_num_seqs = 1", f"{CORE}sched/request_queue.py"),
        ('to FCFS policy."""\n        self.append(request)', 'to FCFS policy."""\n        self.appendleft(request)'),
    ),
    "one request runs at a time": (
        *(turns.ADMITTED, A + B, "", SCHEDULER),
        ("num_running >= self.max_num_active_reqs or", "num_running >= 1 or"),
    ),
    "a drafter gets no slots": (
        *(bounds.LOOKAHEAD, A, '[engine]\nspeculative_config = {method="eagle", num_speculative_tokens=4}', MANAGER),
        (
            "num_tokens_main_model + num_lookahead_tokens, self.max_model_len",
            "num_tokens_main_model, self.max_model_len",
        ),
    ),
    "a paused engine admits": (
        *(pauses.STAYS_PAUSED, A + '{do="step"},' + WAIT + B, "", SCHEDULER),
        ("if not request_queue and self._pause_state == PauseState.UNPAUSED:", "if not request_queue:"),
    ),
    "a pause is never answered": (
        *(stall.ANSWERED, A + '{do="step"},' + WAIT, "", "vllm/v1/engine/core.py"),
        ("self._idle_state_callbacks.append(partial(engine_idle_callback, future=future))", "pass"),
    ),
    "a request that comes during a step is dropped": (
        *(
            stall.LOST,
            A + f'{{do="step"}}, {{do="step", during=[{B}]}},',
            "[engine]\nasync_scheduling = true",
            "vllm/v1/engine/core.py",
        ),
        (
            "in _INPUTS_HANDLED_DURING_STEP:\n                        self._handle_client_request(*req)",
            "in _INPUTS_HANDLED_DURING_STEP:\n                        pass",
        ),
    ),
    "one load too many starts": (
        *(
            tuning.LOADS,
            LOAD % ("a", "100-140") + LOAD % ("b", "200-240"),
            "[engine]\nmax_async_kv_loads_per_step = 1",
            SCHEDULER,
        ),
        (
            "num_async_kv_loads >= max_async_kv_loads\n                        or not",
            "False\n                        or not",
        ),
    ),
    "a save misses the last block": (
        *(
            kv_connector.SAVED_BLOCKS,
            '{do="submit", id="a", prompt="100-140", max_tokens=1, kv_save=true},',
            "",
            MANAGER,
        ),
        ("ids[:num_valid_blocks]", "ids[: num_valid_blocks - 1]"),
    ),
    "the worker is not told to drop an image": (
        *(
            images.FITS,
            IMAGE % ("a", "x") + IMAGE % ("b", "y"),
            "[engine]\nmax_num_batched_tokens = 24",
            SCHEDULER,
        ),
        ("=self.encoder_cache_manager.get_freed_mm_hashes(),", "=[],"),
    ),
    "any output counts as a repetition": (
        *(
            ends.ENDS,
            f'{{do="submit", id="a", prompt="9", says="7 8 7 8 7 8", sampling={REPEATS}}},',
            "",
            f"{CORE}sched/utils.py",
        ),
        ("if _has_repeating_pattern(token_ids, pattern_len, min_count):", "if True:"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "no block is cached"))
def test_a_fault_breaks_its_rule(session, tmp_path, fault):
    after = [metrics.USAGE, cached_blocks.LEFT_CACHED] if fault == "no block is cached" else []
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault], after=after)


@pytest.mark.matrix
def test_a_crash_where_the_probe_looks_too_is_vllms(session, tmp_path):
    edit = "(self.connector is not None and self.connector.has_pending_push_work())", "self.connector.is_there"
    result = session.replay(scenario(tmp_path, NEWEST, A), patches=[make_patch(tmp_path, NEWEST, SCHEDULER, edit)])
    assert (result.exit_code, result.failure.function) == (1, "has_requests")


@pytest.mark.matrix
def test_a_request_that_vllm_turns_away_is_not_blamed_on_the_stand_ins(session, tmp_path):
    line = "        curr_mm_idx = 0\n        mm_features = request.mm_features\n"
    patch = make_patch(tmp_path, NEWEST, f"{CORE}kv_cache_utils.py", (line, f"{line}        mm_features[0]\n"))
    result = session.replay(scenario(tmp_path, NEWEST, A), patches=[patch], worker=False)
    assert result.exit_code == 125 and "turns the request 'a' away with IndexError" in result.reason


def test_refused_updates_and_a_token_in_one_output_are_told_apart(session, tmp_path):
    script = """{do="submit", id="a", prompt="100-160", max_tokens=2, resumable=true}, {do="drain"},
    {do="update", id="a", prompt="800-830", max_tokens=2}, {do="update", id="a", prompt="800-801", max_tokens=2},"""
    assert session.replay(scenario(tmp_path, NEWEST, script, "[engine]\nmax_model_len = 69")).outcome == "clean"


def test_a_mask_has_no_tokens_past_the_vocabulary(session, tmp_path):
    script = '{do="submit", id="a", prompt="9", reasoning=5, sampling={logprobs=2, structured_outputs={regex="a*"}}},'
    tables = '[engine]\nreasoning_parser = "qwen3"\n[model]\nvocab_size = 1000'
    assert session.replay(scenario(tmp_path, NEWEST, script, tables), worker=True).outcome == "clean"


def test_a_request_that_a_paused_engine_refuses_is_not_lost(session, tmp_path):
    script = '{do="call", method="pause_generation"},' + A + '{do="step"}, {do="call", method="resume_scheduler"},' + B
    result = session.replay(scenario(tmp_path, NEWEST, script))
    assert result.outcome == "clean", result.reason


def test_a_refused_line_inside_a_step_is_bad_input(session, tmp_path):
    script = A + '{do="step", during=[{do="submit", id="b", prompt="9", max_tokens=1, sampling={min_tokens=4}}]},'
    with pytest.raises(InputError, match="min_tokens must be"):
        session.replay(scenario(tmp_path, NEWEST, script))
