"""The replayed worker runs vLLM's code for Mamba state, and a fault in that code gives a request the wrong state."""

import pytest

import vllm_trace
from tests.support import (
    NEWEST,
    V1_RUNNER,
    assert_the_fault_breaks_its_rule,
    in_ci,
    in_matrix,
    make_patch,
    record_and_replay,
    record_script,
    scenario,
    with_runner,
)
from tests.support.hybrid import CHECKPOINTS, DRAFTS, GDN, SCRIPT, hybrid
from vllm_trace.replayer.checks import mamba
from vllm_trace.replayer.checks.worker.states import STATE_READ
from vllm_trace.traces.scenario.reader import read_scenario

MODEL_STATE, COPIES = "vllm/v1/worker/gpu/model_states/mamba_hybrid.py", "vllm/v1/worker/mamba_utils.py"
BACKENDS = "vllm/v1/attention/backends/"
NO_CACHE = "enable_prefix_caching = false\n"
GRAPHS = 'compilation_config = {cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[4, 8, 16]}\n'

HEALTHY = {
    "Mamba2 with drafts": (NEWEST, hybrid(DRAFTS)),
    "a gated delta net with drafts and states from inside a chunk": (NEWEST, hybrid(DRAFTS, GDN + CHECKPOINTS)),
    "Mamba2 with states from inside a chunk": (NEWEST, hybrid(model=CHECKPOINTS)),
    "no prefix caching": (NEWEST, hybrid(DRAFTS + NO_CACHE)),
    "CUDA graphs": (NEWEST, hybrid(DRAFTS + GRAPHS, GDN)),
    "the V1 runner": ("0.17.1", hybrid()),
    "the V1 runner with a gated delta net": ("0.30.0", hybrid(DRAFTS, GDN)),
    "a state for every block": ("0.30.0", hybrid('mamba_cache_mode = "all"\n')),
    "an older V2 runner": ("0.27.1", with_runner(hybrid(DRAFTS), "V2")),
}


@pytest.mark.parametrize("name", in_ci(HEALTHY, *list(HEALTHY)[:2], "the V1 runner"))
def test_a_healthy_hybrid_model_is_clean(session, tmp_path, name):
    release, tables = HEALTHY[name]
    result = record_and_replay(session, scenario(tmp_path, release, SCRIPT, tables), tmp_path / "run", worker=True)
    assert (result.outcome, result.worker) == ("clean", True), result.reason


FAULTS = {
    "a state is not carried into the next block": (
        *(hybrid(), COPIES),
        (
            "            src_col_gpu,\n            token_bias_gpu,",
            "            state_idx_gpu,\n            token_bias_gpu,",
        ),
    ),
    "accepted drafts are not counted": (
        *(hybrid(DRAFTS + NO_CACHE), MODEL_STATE),
        (
            "                    num_sampled,\n                    self.num_accepted",
            "num_sampled * 0, self.num_accepted",
        ),
    ),
    "the state at the end of a block is not saved": (
        *(hybrid(DRAFTS), MODEL_STATE),
        ("            and num_computed_tokens is not None\n", "            and num_computed_tokens is None\n"),
    ),
    "a prompt's second chunk starts from nothing": (
        *(hybrid(model=GDN), f"{BACKENDS}gdn_attn.py"),
        ("has_initial_state = context_lens_tensor > 0", "has_initial_state = context_lens_tensor < 0"),
    ),
    "a new request starts from what its block held": (
        *(hybrid(NO_CACHE + "num_gpu_blocks_override = 12\nmax_model_len = 64\n"), f"{BACKENDS}mamba_attn.py"),
        ("[num_reqs - num_prefills : num_reqs] > 0", "[num_reqs - num_prefills : num_reqs] >= 0"),
    ),
    "a state from inside a chunk is taken a token early": (
        *(hybrid(model=CHECKPOINTS), "vllm/model_executor/layers/mamba/checkpoint.py"),
        (
            "row_ckpts = {\n            req_id_to_row[req_id]: ckpt",
            "row_ckpts = {req_id_to_row[req_id]: (ckpt[0] - 1, ckpt[1])",
        ),
    ),
    "a kernel shifts by one token too few": (
        *(hybrid(DRAFTS), COPIES),
        ("src_off = tl.maximum(num_accepted - 1, 0)", "src_off = tl.maximum(num_accepted - 2, 0)"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "a state is not carried into the next block"))
def test_a_fault_gives_a_request_the_wrong_state(session, tmp_path, fault):
    assert_the_fault_breaks_its_rule(session, tmp_path, (STATE_READ, SCRIPT, *FAULTS[fault]), worker=True)


@pytest.mark.matrix
def test_a_fault_in_the_v1_runner_gives_a_request_the_wrong_state(session, tmp_path):
    edit = (
        '            if self.cache_config.mamba_cache_mode == "align":\n                mamba_utils.preprocess_mamba(',
        "            if False:\n                mamba_utils.preprocess_mamba(",
    )
    patch = make_patch(tmp_path, "0.17.1", V1_RUNNER, edit)
    result = session.replay(scenario(tmp_path, "0.17.1", SCRIPT, hybrid()), patches=[patch])
    assert (result.baseline.outcome, result.findings[0].rule) == ("clean", STATE_READ.words), result.reason


@pytest.mark.matrix
def test_states_that_a_release_does_not_announce_are_named_as_unchecked(session, tmp_path):
    result = session.replay(scenario(tmp_path, "0.35.0", SCRIPT, hybrid(model=CHECKPOINTS)), worker=True)
    assert result.outcome == "clean" and mamba.UNFOLLOWED.words in [it.rule for it in result.warnings], result.reason


@pytest.mark.parametrize("model", ["qwen3-next", in_matrix("nemotron-h")])
def test_a_recording_under_a_real_hybrid_config_replays_with_the_worker(session, tmp_path, model):
    assert record_script(NEWEST, tmp_path / "run", "hybrid_core.py", model).returncode == 0
    result = session.replay(tmp_path / "run", worker=True)
    assert (result.outcome, result.exact, result.worker) == ("clean", True, True), result.reason
    _, *change = FAULTS["a state is not carried into the next block"]
    broken = session.replay(tmp_path / "run", patches=[make_patch(tmp_path, NEWEST, *change)], worker=True)
    assert {(it.rule, it.request) for it in broken.findings} >= {
        (STATE_READ.words, "crosses a block"),
        (STATE_READ.words, "hit"),
    }


@pytest.mark.parametrize(
    ("model", "words"), [('mamba_type = "gdn"', "mamba = true"), ('mamba_type = "rwkv"', "mamba2, gdn")]
)
def test_a_model_with_unclear_states_is_refused(tmp_path, model, words):
    with pytest.raises(vllm_trace.InputError, match=words):
        read_scenario(scenario(tmp_path, NEWEST, SCRIPT, f"[model]\n{model}"))
