"""Each position gets its own embedding, rotary position and adapter, and a fault in vLLM's code for them is found."""

import pytest

from tests.support import NEWEST, V1_RUNNER, assert_the_fault_breaks_its_rule, in_ci, make_patch, scenario
from vllm_trace.replayer.checks.worker import prompts
from vllm_trace.replayer.features import images

GPU = "vllm/v1/worker/gpu/"
ENCODER, ADAPTERS = f"{GPU}mm/encoder_runner.py", f"{GPU}lora_utils.py"
IMAGES = """
{do="submit", id="a", prompt="100-139", max_tokens=3, images=[{name="cat", at=10, length=12}]},
{do="submit", id="b", prompt="200-219", max_tokens=3, images=[{name="dog", at=2, length=8}]},
"""
IN_CHUNKS = "[engine]\nmax_num_batched_tokens = 16\n"
EAGLE = 'speculative_config = {method="eagle", num_speculative_tokens=2}\n'
ONE_AT_A_TIME = """
{do="submit", id="a", prompt="100-103", max_tokens=4, lora="one"}, {do="drain"},
{do="submit", id="b", prompt="200-203", max_tokens=4},
"""
MANY_IMAGES = ", ".join(
    f'{{do="submit", id="r{n}", prompt="{n}00-{n}19", max_tokens=1, images=[{{name="i{n}", at=2, length=12}}]}}'
    for n in range(1, 6)
)

FAULTS = {
    "an image's second chunk starts from its first embedding": (
        *(prompts.OWN_EMBEDDING, IMAGES, IN_CHUNKS, ENCODER),
        ("encoder_output[start_idx:end_idx]", "encoder_output[: end_idx - start_idx]"),
    ),
    "the drafter does not look ahead": (
        *(prompts.DRAFTERS_EMBEDDING, IMAGES, f"{IN_CHUNKS}{EAGLE}[model]\ndrafter_sees_images = true", ENCODER),
        ("num_computed_tokens + draft_lookahead", "num_computed_tokens + 0"),
    ),
    "prompt embeddings are dropped a chunk early": (
        prompts.OWN_EMBEDDING,
        *('{do="submit", id="a", prompt="100-139", max_tokens=2, embeddings="x"}', IN_CHUNKS),
        f"{GPU}model_states/prompt_embeds.py",
        ("offset + embeds.shape[0]", "offset + embeds.shape[0] - 1"),
    ),
    "decodes forget how far the images moved the text": (
        *(prompts.OWN_ROPE, IMAGES, "[model]\nmrope = true", f"{GPU}mm/rope.py"),
        ("        self.prefill_delta.copy_to_uva()\n", ""),
    ),
    "a row keeps the adapter of its last request": (
        *(prompts.OWN_ADAPTER, ONE_AT_A_TIME, "[engine]\nmax_num_seqs = 1", ADAPTERS),
        ("self.lora_ids[req_index] = NO_LORA_ID", "pass"),
    ),
    "the logits of drafts get no adapter": (
        *(prompts.OWN_ADAPTER, ONE_AT_A_TIME, f"[engine]\n{EAGLE}", ADAPTERS),
        ("lora_ids.repeat(num_logits)", "lora_ids"),
    ),
    "an adapter is not activated": (
        *(prompts.OWN_ADAPTER, ONE_AT_A_TIME, "", ADAPTERS),
        ("active_lora_requests.add(lora_request)", "pass"),
    ),
    "the worker keeps an image that it was told to drop": (
        *(images.DROPPED, MANY_IMAGES, IN_CHUNKS, f"{GPU}mm/encoder_cache.py"),
        ("self.encoder_outputs.pop(mm_hash, None)", "pass"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, *list(FAULTS)[::4]))
def test_a_fault_breaks_its_rule(session, tmp_path, fault):
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault], worker=True)


@pytest.mark.matrix
def test_a_fault_in_the_v1_runner_breaks_the_same_rule(session, tmp_path):
    patch = make_patch(tmp_path, "0.17.1", V1_RUNNER, next(iter(FAULTS.values()))[-1])
    result = session.replay(scenario(tmp_path, "0.17.1", IMAGES, IN_CHUNKS), patches=[patch])
    assert (result.baseline.outcome, result.failure.rule) == ("clean", prompts.OWN_EMBEDDING.words), result.reason
    assert "position 16 gets embedding 0 of 'cat', not embedding 6 of 'cat'" in result.failure.message


def test_one_image_in_two_lengths_is_not_blamed_on_the_worker(session, tmp_path):
    result = session.replay(scenario(tmp_path, "0.17.1", IMAGES.replace("dog", "cat").replace("=8", "=16"), ""))
    assert (result.outcome, result.worker) == ("clean", False), result.reason
    assert "one image in two lengths" in result.warnings[0].message


def test_graphs_that_are_left_out_are_named(session, tmp_path):
    graphs = '{mode=0, cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[1, 2, 3, 4, 5, 6, 7, 8, 9]}'
    tables = f"[engine]\nenforce_eager = false\ncompilation_config = {graphs}"
    result = session.replay(scenario(tmp_path, NEWEST, ONE_AT_A_TIME, tables))
    assert (result.outcome, result.worker) == ("clean", True), result.reason
    assert ["CUDA graphs" in it.message for it in result.warnings] == [True]
