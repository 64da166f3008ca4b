"""The array versions of vLLM's Triton kernels write exactly what the kernels write, launch by launch."""

import re

import pytest
from features import FEATURES
from support import HERE, SAMPLE, scenario

import vllm_trace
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


def proven_on(release, folder, monkeypatch):
    triton = triton_layer(provision(release, print).python, print)
    monkeypatch.setenv("TRITON_FOLDER", str(triton))
    monkeypatch.setenv("PROVEN_KERNELS", str(folder / "proven"))
    inputs = [(MIXED, SETTINGS), (MIXED, f"{SETTINGS}sliding_window = 24\nkernel_block_size = 8")]
    inputs += [FEATURES[name][:2] for name in ("Pooling", "Preemption")]
    with vllm_trace.Session() as session:
        for script, settings in inputs:
            source = scenario(folder, release, script, settings)
            result = session.replay(source, worker=True, code=[HERE / "programs/both_kernels.py"])
            assert result.outcome == "clean", result.reason
    return set((folder / "proven").read_text().split())


@pytest.mark.parametrize("releases", [SAMPLE], ids=["sample"])
def test_every_array_version_equals_its_kernel(tmp_path, monkeypatch, releases):
    proven = set().union(*(proven_on(release, tmp_path, monkeypatch) for release in releases))
    assert proven == set(re.findall(r'="([0-9a-f]{12})"', (HERE.parent / "engine/worker/arrays.py").read_text()))
