"""Each rule on what the V2 runner owes the parts around it fires when a small fault is patched into the real one."""

import pytest

from tests.support import V2_RUNNER, assert_the_fault_breaks_its_rule, in_ci
from vllm_trace.engine.interface import Duty
from vllm_trace.replayer.checks.worker import order, prompts
from vllm_trace.replayer.checks.worker.duties import RULES
from vllm_trace.replayer.features import images, padding

BATCH, STAGES, EMBEDDINGS, ENCODER, OUTPUT, ADAPTERS = (
    f"vllm/v1/worker/gpu/{it}.py"
    for it in (
        "input_batch",
        "pp_utils",
        "model_states/prompt_embeds",
        "mm/encoder_runner",
        "async_utils",
        "lora_utils",
    )
)
SCRIPT = """
{do="submit", id="a", prompt="100-139", max_tokens=6, KEYS}, {do="step"},
{do="submit", id="b", prompt="200-203", max_tokens=12}, {do="step", times=3}, {do="call", method="execute_dummy_batch"},
"""
PLAIN, SAVED, ADAPTED, EMBEDDED, PICTURED = (
    SCRIPT.replace("KEYS", it)
    for it in ("priority=0", "kv_save=true", 'lora="x"', 'embeddings="x"', 'images=[{name="cat", at=2, length=8}]')
)
ASYNC = "[engine]\nasync_scheduling = true\nmax_num_batched_tokens = 32\n"
DRAFTS = ASYNC + 'speculative_config = {method="eagle", num_speculative_tokens=2}\n'
GRAPHS = """enforce_eager = false
compilation_config = {mode=0, cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[6]}
"""
WARM, REUSE = "[model]\nwarms_up = true", "[model]\nreuses_memory = true\nlate_outputs = true"
FOR_A_CAPTURE = "batch_desc.cg_mode == CUDAGraphMode.FULL,\n            )\n\n        input_ids"


def without(statement):
    return statement, "pass"


FAULTS = {
    "the drafter's KV is not waited for": (
        *(RULES[Duty.CONNECTOR], SAVED, DRAFTS, V2_RUNNER),
        without("self.kv_connector.finalize_step()"),
    ),
    "the connector stays off after a dummy batch": (
        *(RULES[Duty.CONNECTOR], SAVED, ASYNC, V2_RUNNER),
        without("self.kv_connector.set_disabled(False)"),
    ),
    "the connector's report is dropped": (
        *(RULES[Duty.CONNECTOR], SAVED, ASYNC, V2_RUNNER),
        ("model_runner_output.kv_connector_output = self", "_ = self"),
    ),
    "the drafter keeps finished requests": (
        *(RULES[Duty.DRAFTER], PLAIN, DRAFTS, V2_RUNNER),
        without("self.speculator.on_requests_finished(finished_req_ids)"),
    ),
    "the drafter gets no graphs": (
        *(RULES[Duty.DRAFTER], PLAIN, DRAFTS + GRAPHS, V2_RUNNER),
        without("self.speculator.capture()"),
    ),
    "verified drafts are not reported": (
        *(RULES[Duty.DRAFT_COUNTS], PLAIN, DRAFTS, OUTPUT),
        without("self.model_runner_output.num_verified_tokens_per_req = num_verified"),
    ),
    "a dummy batch takes its logits a token early": (
        *(RULES[Duty.DUMMY_BATCH], PLAIN, ASYNC + WARM, BATCH),
        ("query_start_loc[1 : num_reqs + 1] - 1", "query_start_loc[1 : num_reqs + 1] - 2"),
    ),
    "a profile run is all padding": (
        *(RULES[Duty.DUMMY_BATCH], PLAIN, ASYNC + WARM, V2_RUNNER),
        ("is_padding=not is_profile", "is_padding=True"),
    ),
    "dummy adapters stay loaded": (
        *(RULES[Duty.DUMMY_ADAPTERS], ADAPTED, ASYNC + WARM, V2_RUNNER),
        ("remove_lora=True", "remove_lora=False"),
    ),
    "graphs are captured without adapters": (
        *(RULES[Duty.GRAPH_ADAPTERS], ADAPTED, ASYNC + GRAPHS, ADAPTERS),
        ("num_active_loras=num_active_loras", "num_active_loras=0"),
    ),
    "the weights are outside their pool": (
        *(RULES[Duty.POOLS], PLAIN, ASYNC, V2_RUNNER),
        ("weights_allocation_context or nullcontext()", "nullcontext()"),
    ),
    "a real batch's metadata is built for a capture": (
        *(padding.WELL_FORMED, PLAIN, ASYNC + GRAPHS, V2_RUNNER),
        (f"dummy_run and {FOR_A_CAPTURE}", FOR_A_CAPTURE),
    ),
    "padding is not marked": (
        *(padding.WELL_FORMED, PLAIN, ASYNC + GRAPHS, V2_RUNNER),
        without("is_padding[num_tokens:].fill_(True)"),
    ),
    "tokens are freed while they are broadcast": (
        *(order.KEPT_ALIVE, PLAIN, f"{DRAFTS}pipeline_parallel_size = 2\n{REUSE}", STAGES),
        without("draft_tokens.record_stream(self.broadcast_stream)"),
    ),
    "prompt embeddings are freed while a kernel reads them": (
        *(order.KEPT_ALIVE, EMBEDDED, ASYNC + REUSE, EMBEDDINGS),
        without("self.last_apply_event.record()"),
    ),
    "a receive does not wait for the stage's own work": (
        *(RULES[Duty.RECEIVES], PLAIN, f"{ASYNC}pipeline_parallel_size = 2", STAGES),
        ("self.broadcast_stream.wait_stream(self.main_stream)\n            received", "received"),
    ),
    "a request's only token is broadcast": (
        *(order.NEEDED, '{do="submit", id="a", prompt="100-103", max_tokens=1}', f"{ASYNC}pipeline_parallel_size = 2"),
        *(STAGES, without("need_sampled_mask &= ~finished_prefill")),
    ),
    "prompt embeddings outlive the prefill": (
        *(prompts.FREES_EMBEDDINGS, EMBEDDED, ASYNC, EMBEDDINGS),
        without("self.remove_request(input_batch.req_ids[i])"),
    ),
    "an idle rank's batch misses its graph": (
        *(RULES[Duty.DUMMY_BATCH], PLAIN, ASYNC + GRAPHS, V2_RUNNER),
        ("need_eager=is_profile or", "need_eager=dummy_run or"),
    ),
    "no graph is captured": (
        *(RULES[Duty.GRAPHS], PLAIN, ASYNC + GRAPHS, V2_RUNNER),
        ("if not capture_encoder and not capture_decoder:", "if not capture_encoder:"),
    ),
    "decodes pass for prefills": (
        *(padding.WELL_FORMED, PLAIN, ASYNC, V2_RUNNER),
        ("num_computed_prefill_tokens_np < prefill_len_np", "num_computed_prefill_tokens_np <= prefill_len_np"),
    ),
    "a reset leaves the worker's images": (
        *(images.DROPPED, PICTURED + '{do="drain"}, {do="call", method="reset_encoder_cache"}', ASYNC, V2_RUNNER),
        without("self.encoder_cache.reset_encoder_cache()"),
    ),
    "prompt embeddings are not pinned": (
        *(prompts.OWN_EMBEDDING, EMBEDDED, ASYNC, EMBEDDINGS),
        ("x.is_pinned() and ", ""),
    ),
    "a model is told another place for an image than the mask has": (
        *(prompts.OWN_EMBEDDING, PICTURED, ASYNC, ENCODER),
        ("req_start_pos + end_idx, is_embed)", "req_start_pos + end_idx - 1, is_embed)"),
    ),
}


@pytest.mark.parametrize("name", in_ci(FAULTS, "prompt embeddings are freed while a kernel reads them"))
def test_a_fault_breaks_its_rule(session, tmp_path, name):
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[name], worker=True)
