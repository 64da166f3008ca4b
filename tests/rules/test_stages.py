"""Each pipeline stage has a model runner of its own, and a fault in what they hand each other is found."""

import pytest

from tests.support import NEWEST, in_ci, make_patch, scenario, with_runner
from vllm_trace.replayer.checks.worker import model_input

STAGES = "vllm/v1/worker/gpu/pp_utils.py"
SCRIPT = """
{do="submit", id="a", prompt="100-139", max_tokens=6, images=[{name="cat", at=2, length=8}]}, {do="step"},
{do="submit", id="b", prompt="200-203", max_tokens=8}, {do="step", times=6}, {do="abort", id="b"},
{do="submit", id="c", prompt="300-303", max_tokens=6},
"""
TWO = "[engine]\nasync_scheduling = true\nmax_num_batched_tokens = 16\npipeline_parallel_size = 2\n"
WITH_A_GRAPH = "a CUDA graph that copies its output for the next stage"
HEALTHY = {
    "three stages with drafts": (
        NEWEST,
        TWO.replace("size = 2", "size = 3") + 'speculative_config = {method="eagle", num_speculative_tokens=2}',
    ),
    "a drafter that gets no images, since only the first stage has the encoder": (
        NEWEST,
        f'{TWO}speculative_config = {{method="eagle", num_speculative_tokens=1}}\n[model]\ndrafter_sees_images = true',
    ),
    WITH_A_GRAPH: (
        NEWEST,
        f"{TWO}enforce_eager = false\n"
        'compilation_config = {mode=0, cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[4]}',
    ),
    "Mamba state in each stage": (NEWEST, f"{TWO}[model]\nmamba = true"),
    "the V1 runner": ("0.30.0", TWO),
    "an older V2 runner": ("0.27.1", with_runner(TWO, "V2")),
}


@pytest.mark.parametrize("name", in_ci(HEALTHY, "three stages with drafts", WITH_A_GRAPH))
def test_healthy_stages_are_clean(session, tmp_path, name):
    release, tables = HEALTHY[name]
    result = session.replay(scenario(tmp_path, release, SCRIPT, tables), worker=True)
    assert (result.outcome, result.warnings) == ("clean", ()), result.reason


def test_a_stage_that_misses_the_sampled_tokens_is_named(session, tmp_path):
    patch = make_patch(
        tmp_path, NEWEST, STAGES, ("if exclude_mask.any():", "if (exclude_mask := ~exclude_mask).any():")
    )
    result = session.replay(scenario(tmp_path, NEWEST, SCRIPT, TWO), patches=[patch])
    assert (result.baseline.outcome, result.failure.rule) == ("clean", model_input.OWN_IDS.words), result.reason
    assert "in pipeline stage 0" in result.failure.message


@pytest.mark.matrix
def test_a_broadcast_that_is_never_sent_is_a_stall(session, tmp_path):
    edit = ("if compute_need_sampled_mask(input_batch) is None:", "if True:")
    result = session.replay(
        scenario(tmp_path, NEWEST, SCRIPT, TWO), patches=[make_patch(tmp_path, NEWEST, STAGES, edit)]
    )
    assert (result.baseline.outcome, result.failure.kind) == ("clean", "stall"), result.reason
    assert "stage 0 waits for a broadcast" in result.failure.message
