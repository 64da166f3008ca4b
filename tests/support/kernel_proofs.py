"""Run a release's kernels both as their array versions and in Triton's interpreter, which must write the same."""

import re

from tests.support import NEWEST, ROOT, TESTS, hybrid, scenario, source_of, with_runner
from tests.support.features import FEATURES
from vllm_trace.engine.provision.dependencies import triton_layer
from vllm_trace.engine.provision.releases import provision

MIXED = """
{do="submit", id="a", prompt="100-139", max_tokens=12}, {do="submit", id="b", prompt="200-203", max_tokens=20},
{do="step", times=3}, {do="submit", id="c", prompt="100-131 7", max_tokens=5},
{do="step", times=2}, {do="abort", id="a"},
"""
SETTINGS = """[engine]
async_scheduling = true
max_num_batched_tokens = 24
speculative_config = {method="eagle", num_speculative_tokens=3}
[model]
wrong_draft_every = 3
"""
SAMPLING = """
{do="submit", id="a", prompt="100-103", max_tokens=6, says="900 901 900 901 900 901", sampling={temperature=0.5, \
top_k=3, min_tokens=3, repetition_penalty=1.5, frequency_penalty=0.5, bad_words=["w900 w901 w7", "w8"], logprobs=2}},
{do="submit", id="b", prompt="200-202", max_tokens=3, sampling={presence_penalty=0.5, allowed_token_ids=[5, 6], \
prompt_logprobs=1, min_p=0.2, logit_bias={"5"=1.5}}},
{do="submit", id="c", prompt="300", max_tokens=3, sampling={structured_outputs={regex="[a-c]*"}}},
"""
CHOSEN = '{do="submit", id="d", prompt="400", max_tokens=2, sampling={logprob_token_ids=[7, 9]}},'
INPUTS = [(MIXED, SETTINGS), (MIXED, f"{SETTINGS}sliding_window = 24\nkernel_block_size = 8")]
INPUTS += [FEATURES[name][:2] for name in ("Pooling", "Preemption", "M-RoPE", "Prompt embeddings")]
INPUTS += [FEATURES["Pipeline parallelism"][:2]]


def prove_kernels(session, release, runners, folder):
    """Returns the digests of the kernels that ran. One that has no array version, or differs from it, fails."""
    triton = triton_layer(provision(release, print).python, print)
    code, proven = folder / "both_kernels.py", folder / "proven"
    code.write_text(
        f"{(TESTS / 'programs/standalone' / code.name).read_text()}\ncompare({str(triton)!r}, {str(proven)!r})\n"
    )
    proven.touch()
    has_chosen = "logprob_token_ids" in (source_of(release) / "vllm/sampling_params.py").read_text()
    sampling = (SAMPLING + CHOSEN * has_chosen, f"{SETTINGS}vocab_size = 1000")
    for runner in runners:
        for script, settings in (*INPUTS, sampling):
            result = session.replay(
                scenario(folder, release, script, with_runner(settings, runner)), worker=True, code=[code]
            )
            if release != NEWEST and re.search("can't run|can't be replayed with", result.reason):
                continue  # this runner lacks the feature
            # Older samplers have bugs of their own, which their array versions must share.
            assert result.outcome != "unknown" and (not result.findings or script == sampling[0]), result.reason
            assert not result.warnings, result.warnings
        # Many releases have bugs in their Mamba code, or lack a part of it. The kernels that run must still agree.
        has_modes = "mamba_cache_mode" in (source_of(release) / "vllm/engine/arg_utils.py").read_text()
        for engine in (hybrid.DRAFTS, "pipeline_parallel_size = 2\n"):
            settings = with_runner(hybrid.hybrid(engine + 'mamba_cache_mode = "align"\n' * has_modes), runner)
            result = session.replay(scenario(folder, release, hybrid.SCRIPT, settings), code=[code])
            assert "array version" not in result.reason, result.reason
            assert result.outcome == "clean" or release != NEWEST, result.reason
    return set(proven.read_text().split())


def digests_with_an_array_version():
    """Read from the source, because those modules need torch."""
    return set(
        re.findall(r'"([0-9a-f]{12})"', "".join(it.read_text() for it in ROOT.glob("engine/worker/kernels/*arrays.py")))
    )
