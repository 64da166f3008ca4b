"""Run a release's kernels both as their array versions and in Triton's interpreter, which must write the same."""

import re

from tests.support import ROOT, TESTS, scenario, with_runner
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
INPUTS = [(MIXED, SETTINGS), (MIXED, f"{SETTINGS}sliding_window = 24\nkernel_block_size = 8")]
INPUTS += [FEATURES[name][:2] for name in ("Pooling", "Preemption")]


def prove_kernels(session, release, runners, folder):
    """Returns the digests of the kernels that ran. One that has no array version, or differs from it, fails."""
    triton = triton_layer(provision(release, print).python, print)
    code, proven = folder / "both_kernels.py", folder / "proven"
    code.write_text(
        f"{(TESTS / 'programs/standalone' / code.name).read_text()}\ncompare({str(triton)!r}, {str(proven)!r})\n"
    )
    proven.touch()
    for runner in runners:
        for script, settings in INPUTS:
            result = session.replay(
                scenario(folder, release, script, with_runner(settings, runner)), worker=True, code=[code]
            )
            assert result.outcome != "unknown" and not result.findings, result.reason
    return set(proven.read_text().split())


def digests_with_an_array_version():
    """Read from the source, because that module needs torch."""
    return set(re.findall(r'"([0-9a-f]{12})"', (ROOT / "engine/worker/arrays.py").read_text()))
