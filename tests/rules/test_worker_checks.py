"""Each rule on the worker fires when a small fault is patched into a real model runner."""

import pytest

from tests.support import NEWEST, V1_RUNNER, V2_RUNNER, in_matrix, make_patch, scenario
from vllm_trace.replayer.checks import content
from vllm_trace.replayer.checks.worker import model_input as rules

SCRIPT = """
{do="submit", id="a", prompt="100-139", max_tokens=6},
{do="submit", id="b", prompt="200-219", max_tokens=30},
{do="step", times=9},
{do="submit", id="c", prompt="300-303", max_tokens=6},
"""
ENGINE = "[engine]\nasync_scheduling = true\nmax_num_batched_tokens = 32\n"
DRAFTING = ENGINE + 'speculative_config = {method="draft_model", num_speculative_tokens=3}'
V1_TABLE, V2_TABLE = "vllm/v1/worker/block_table.py", "vllm/v1/worker/gpu/block_table.py"
V2_BATCH = "vllm/v1/worker/gpu/input_batch.py"
V1_TOKENS = "            tokens = [scheduler_output.num_scheduled_tokens[i] for i in req_ids]\n"
V1_SAMPLED = "            index=sampled_tokens_index_tensor,\n            src="
V2_DRAFTS = "self.req_states.draft_tokens[input_batch.idx_mapping] = draft_tokens"

V1_FAULTS = {
    "a placeholder is not filled in": (content.VALID_IDS, V1_RUNNER, V1_SAMPLED, f"{V1_SAMPLED}-"),
    "the wrong token is filled in": (rules.OWN_IDS, V1_RUNNER, V1_SAMPLED, f"{V1_SAMPLED}1 + "),
    "a moved row loses its blocks": (rules.BLOCKS, V1_TABLE, "[src, :num_blocks]\n", "[tgt, :num_blocks]\n"),
    "the kernel is given half the block size": (
        rules.OWN_SLOTS,
        V1_TABLE,
        "            self.block_size,\n            self.slot_mapping.gpu,",
        "            self.block_size // 2,\n            self.slot_mapping.gpu,",
    ),
    "logits are taken a token early": (
        rules.OWN_LOGITS,
        V1_RUNNER,
        "query_start_loc[1:] - 1\n",
        "query_start_loc[1:] - 2\n",
    ),
    "a row is a token short": (rules.ROWS, V1_RUNNER, V1_TOKENS, f"{V1_TOKENS}            tokens.reverse()\n"),
    "a chunk's token is not discarded": (rules.SAMPLES, V1_RUNNER, ".numpy() < num_tokens_np\n", ".numpy() < 0\n"),
    "a finished request is kept": (rules.HELD, V1_RUNNER, "            self.requests.pop(req_id, None)\n", ""),
    "drafts are changed": (
        rules.DRAFTS,
        V1_RUNNER,
        "src=draft_token_ids.flatten()",
        "src=1 + draft_token_ids.flatten()",
    ),
}
V2_FAULTS = {
    "a kernel shifts the positions": (rules.OWN_IDS, V2_BATCH, "num_computed_tokens + block\n", "1 + block\n"),
    "new blocks replace the old": (rules.BLOCKS, V2_RUNNER, "ids, overwrite=False", "ids, overwrite=True"),
    "a kernel drops the offset": (
        rules.OWN_SLOTS,
        V2_TABLE,
        "kv_block_size + block_offsets",
        "kv_block_size + 0 * block_offsets",
    ),
    "a finished request is kept": (rules.HELD, V2_RUNNER, "req_id in sorted(finished_req_ids):", "req_id in ():"),
    "drafts are changed": (rules.DRAFTS, V2_RUNNER, V2_DRAFTS, f"{V2_DRAFTS} + 1"),
}
FAULTS = {"0.20.1": V1_FAULTS, NEWEST: V2_FAULTS}


@pytest.mark.parametrize(
    ("release", "fault"),
    [(in_matrix if n else pytest.param)(release, it) for release in FAULTS for n, it in enumerate(FAULTS[release])],
)
def test_a_fault_breaks_its_rule(session, tmp_path, release, fault):
    rule, file, *edit = FAULTS[release][fault]
    source = scenario(tmp_path, release, SCRIPT, DRAFTING if rule == rules.DRAFTS else ENGINE)
    patch = make_patch(tmp_path, release, file, edit)
    result = session.replay(source, patches=[patch], bisect=True)
    assert (result.baseline.outcome, result.exit_code, result.worker) == ("clean", 1, True), result.reason
    assert (result.findings[0].kind, result.findings[0].rule) == (rule.kind, rule.words)
    assert result.bisect.first_bad_step == result.findings[0].step

    unseen = session.replay(source, patches=[patch], worker=False)
    assert (unseen.exit_code, unseen.findings) == (125, ())
    assert file in unseen.reason
