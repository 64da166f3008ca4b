"""`trace engines`, and provisioning that is run twice at once, interrupted or offline."""

import os
import subprocess

import pytest

from tests.support import TRACE, assert_refused, scenario, source_of, trace, trace_json
from vllm_trace.engine.provision import cache

RELEASE = "0.17.1"


@pytest.fixture
def own_cache(tmp_path):
    """Shares the dependencies with the real cache, so that only the release is fetched."""
    source_of(RELEASE)
    for kind in ("environments", "layers"):
        (tmp_path / kind).mkdir()
        for entry in cache.entries(kind):
            (tmp_path / kind / entry.name).mkdir()
            for part in entry.iterdir():
                (tmp_path / kind / entry.name / part.name).symlink_to(part)
    return {"VLLMTRACE_CACHE": str(tmp_path)}


@pytest.mark.matrix
def test_two_fetches_at_once_after_an_interrupted_one_then_offline_then_removed(own_cache, offline, tmp_path):
    left_over = tmp_path / "releases" / RELEASE / "vllm/half.py"
    left_over.parent.mkdir(parents=True)
    left_over.touch()
    assert trace_json("engines", env=own_cache)[1]["engines"] == []
    command, environment = [TRACE, "engines", "fetch", RELEASE], {**os.environ, **own_cache}
    both = [subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert "".join(it.communicate()[1] for it in both).count("Fetching vLLM") == 1
    assert [it.returncode for it in both] == [0, 0]
    assert not left_over.exists()
    assert [it["vllm"] for it in trace_json("engines", "list", env=own_cache)[1]["engines"]] == [RELEASE]
    assert trace_json("replay", "example:42492", env=own_cache | offline)[1]["verdict"] == "reproduced"
    assert_refused(trace("engines", "remove", "0.20.1", env=own_cache), "not in the cache")
    assert trace("engines", "remove", RELEASE, env=own_cache).returncode == 0
    assert trace_json("engines", env=own_cache)[1] == {"cache": str(tmp_path), "engines": [], "shared": []}


def test_an_engine_that_cannot_be_had_cannot_be_judged(offline, tmp_path):
    code, result = trace_json("replay", "example:42492", env={"VLLMTRACE_CACHE": str(tmp_path), **offline})
    assert (code, result["outcome"]) == (125, "unknown")
    assert "can't be had" in result["reason"]


@pytest.mark.matrix
def test_a_release_that_we_have_not_tested_is_tried_with_a_notice(own_cache, tmp_path):
    (tmp_path / "releases").mkdir()
    (tmp_path / "releases/0.99.0").symlink_to(source_of(RELEASE))
    source = scenario(tmp_path, "0.99.0", '{do="submit", id="a", prompt="100-107"}')
    code, result = trace_json("replay", source, env=own_cache)
    assert (code, result["vllm"]) == (0, "0.99.0")
    assert "not among the releases that this vllm-trace was tested with" in result["warnings"][0]["message"]
