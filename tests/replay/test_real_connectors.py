"""Scenarios run vLLM's own offloading connectors, and the checks follow the copies that those make."""

import re

import pytest

import vllm_trace
from tests.support import (
    NEWEST,
    ROOT,
    assert_the_fault_breaks_its_rule,
    events_of,
    every_release,
    in_ci,
    in_matrix,
    make_patch,
    record_and_replay,
    scenario,
)
from vllm_trace.replayer.checks import content
from vllm_trace.replayer.checks.stall import PATIENCE, RESTS, STUCK
from vllm_trace.replayer.checks.waste import offloaded
from vllm_trace.replayer.features import kv_connector
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.connectors import OFFLOADING, SIMPLE_OFFLOADING
from vllm_trace.traces.scenario.reader import read_scenario

SIDES = "vllm/distributed/kv_transfer/kv_connector/v1/offloading/"
COPIES, SIMPLE = "vllm/v1/kv_offload/cpu/worker.py", "vllm/v1/simple_kv_offload/manager.py"
FIRST = '{do="submit", id="a", prompt="100-170", max_tokens=4},'
AGAIN = '{do="drain"}, {do="call", method="reset_prefix_cache"}, {do="submit", id="b", prompt="100-170 7"},'
LATE = FIRST + AGAIN + '{do="step", times=4}, {do="land", copies="loads"},'
REUSED = """{do="submit", id="a", prompt="100-170", max_tokens=1}, {do="step"},
{do="submit", id="other", prompt="300-370", max_tokens=1}, {do="step", times=3},"""


def engine(connector, extra=""):
    return f'[engine]\nkv_transfer_config = {{kv_connector="{connector}", kv_connector_extra_config={{{extra}}}}}\n'


def copies_in(trace):
    answers = [it for it in events_of(trace, ev.Answer) if it.event.name == ev.COPIED]
    return [(it.step, *pair) for it in answers for pair in it.event.fields["value"]]


def assert_the_prompt_comes_back(session, tmp_path, release, connector):
    result = record_and_replay(session, scenario(tmp_path, release, LATE, engine(connector)), tmp_path / "run")
    assert result.outcome == "clean", result.reason
    batches = [it for it in events_of(tmp_path / "run", ev.Schedule) if it.event.new_req_ids]
    assert [it.event.num_scheduled_tokens for it in batches] == [[71], [8]]
    copies = copies_in(tmp_path / "run")
    saved = {page: block for _, block, page in copies if page < 0}
    loads = {block: (step, saved[page]) for step, page, block in copies if page < 0}
    first, second = (it.event.block_ids[0][0][:4] for it in batches)
    assert [loads[it] for it in second] == [(batches[1].step - 1, it) for it in first]


@every_release
def test_offloading_saves_a_prompt_and_loads_it(session, tmp_path, release):
    assert_the_prompt_comes_back(session, tmp_path, release, OFFLOADING)


@pytest.mark.parametrize("release", [in_matrix("0.20.1"), in_matrix("0.34.0"), NEWEST])
def test_simple_offloading_saves_a_prompt_and_loads_it(session, tmp_path, release):
    assert_the_prompt_comes_back(session, tmp_path, release, SIMPLE_OFFLOADING)


FAULTS = {
    "a load is reported before it lands": (
        *(content.OWN_KV, LATE, engine(OFFLOADING), COPIES),
        ("if not transfer.stream.done():", "if self.device_to_cpu and not transfer.stream.done():"),
    ),
    "a block is reused under its save": (
        content.OWN_KV,
        REUSED + AGAIN.replace('"100-170 7"', '"100-170", max_tokens=1'),
        engine(OFFLOADING) + "num_gpu_blocks_override = 6\nmax_model_len = 80",
        f"{SIDES}worker.py",
        ("self.worker.make_compute_wait(jobs_to_flush)", "pass"),
    ),
    "pages are loaded in the wrong order": (
        *(content.OWN_KV, LATE, engine(OFFLOADING), COPIES),
        ("dev_out[op_idx:end_idx] = dev_ptrs", "dev_out[op_idx:end_idx] = dev_ptrs[:: self.device_to_cpu or -1]"),
    ),
    "nothing is saved": (
        *(offloaded.LOADED_AGAIN, LATE, engine(OFFLOADING), f"{SIDES}scheduler.py"),
        ("        if drain:\n", "        if keys:\n            return None\n        if drain:\n"),
    ),
    "a load is never reported": (
        *(STUCK, LATE, engine(SIMPLE_OFFLOADING), "vllm/v1/simple_kv_offload/worker.py"),
        ("return None, finished_recving or None", "return None, None"),
    ),
    "saved blocks stay pinned": (
        *(kv_connector.UNPINNED, FIRST, engine(SIMPLE_OFFLOADING), SIMPLE),
        ("(self._gpu_block_pool.blocks[bid] for bid in gpu_block_ids),\n            evict", "(),\n            evict"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "a block is reused under its save"))
def test_a_fault_in_a_connector_breaks_a_rule(session, tmp_path, fault):
    after = [offloaded.SAVED_ONCE] if fault == "a block is reused under its save" else []
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault], after=after)


@pytest.mark.matrix
@pytest.mark.parametrize("most", ["len(group_state.block_ids) // blocks_per_chunk", "0"])
def test_a_patch_is_a_fix_only_if_it_still_saves(session, tmp_path, most):
    script = '{do="submit", id="a", prompt="200-215"}, {do="abort", id="a"},'
    start = "                start_chunk_idx = group_state.next_stored_chunk_idx\n                if num_chunks <="
    edit = start, f"                num_chunks = min(num_chunks, {most})\n{start}"
    patch = make_patch(tmp_path, "0.26.0", f"{SIDES}scheduler.py", edit)
    result = session.replay(scenario(tmp_path, "0.26.0", script, engine(OFFLOADING)), patches=[patch])
    assert result.baseline.outcome == "failed"
    assert (result.verdict == "fixed") == (most != "0"), result.reason


@pytest.mark.matrix
def test_recorded_copies_are_not_held_against_other_code(session, tmp_path):
    source = ROOT / "benchmarks/bugs/42959-retried-save-of-a-reused-block.toml"
    assert record_and_replay(session, source, tmp_path / "run").findings[0].rule == content.OWN_KV.words
    assert session.replay(tmp_path / "run", vllm="0.23.0").verdict == "inconclusive"
    session.redact(tmp_path / "run", tmp_path / "shared")
    assert session.replay(tmp_path / "shared").findings[0].rule == content.OWN_KV.words


def test_an_engine_that_only_saves_has_not_stalled(session, tmp_path):
    script = '{do="submit", id="%s", prompt="%s", max_tokens=1},' * 2 % ("a", "400-463", "b", "500-563")
    tables = engine(OFFLOADING, "cpu_bytes_to_use=4096") + "async_scheduling = true\nasync_scheduling_depth = 3"
    result = session.replay(scenario(tmp_path, NEWEST, script, tables), worker=False)
    assert result.outcome == "clean" and result.steps > PATIENCE + 4, result.reason


def test_saving_the_same_blocks_for_ever_is_a_stall(session, tmp_path):
    tables = engine(SIMPLE_OFFLOADING, "cpu_bytes_to_use=8192, lazy_offload=true") + "num_gpu_blocks_override = 18"
    script = '{do="submit", id="%s", prompt="%s", max_tokens=%d},' * 2 % ("a", "100-199", 2, "b", "200-216", 1)
    source = scenario(tmp_path, "0.36.0", script, tables)
    assert [it.rule for it in session.replay(source, worker=False).findings] == [RESTS.words]


def test_the_example_of_the_docs_is_clean(session, tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/connectors.md").read_text(), re.DOTALL)
    (tmp_path / "example.toml").write_text(text)
    assert session.replay(tmp_path / "example.toml").outcome == "clean"


REFUSED = {
    "NixlConnector": (FIRST, engine("NixlConnector")),
    "cache_policy_module_path": (FIRST, engine(OFFLOADING, 'cache_policy_module_path="os"')),
    "8,589,934,592": (FIRST, engine(SIMPLE_OFFLOADING, f"cpu_bytes_to_use={2**33}")),
    "whole number": (FIRST, engine(OFFLOADING, 'cpu_bytes_to_use="1GB"')),
    "kv_save": (FIRST.replace("}", ", kv_save=true}"), engine(OFFLOADING)),
    "kv_done": (FIRST + '{do="kv_done", saved=["a"]},', engine(OFFLOADING)),
    "`land` is for a real": (FIRST + '{do="land"},', ""),
    "'loads'": (FIRST + '{do="land", copies="load"},', engine(OFFLOADING)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_real_connector_cannot_be_asked_is_refused(tmp_path, words):
    with pytest.raises(vllm_trace.InputError, match=words):
        read_scenario(scenario(tmp_path, NEWEST, *REFUSED[words]))
