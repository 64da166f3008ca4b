"""A stranger's file stays inside its own bounds, and one past a limit is refused."""

import os
import zipfile

import pyarrow as pa
import pytest

import vllm_trace
from tests.support import altered, assert_refused, scenario, trace
from tests.support.mutations import fault_with
from vllm_trace.traces import events as ev
from vllm_trace.traces.inputs import EXAMPLES

EXAMPLE = EXAMPLES / "42492.zip"


@pytest.fixture
def unzipped(tmp_path):
    zipfile.ZipFile(EXAMPLE).extractall(tmp_path / "run")
    return tmp_path / "run"


def refusal(path):
    with pytest.raises(vllm_trace.InputError) as refused:
        vllm_trace.open_trace(path)
    return str(refused.value)


def test_mutated_input_is_read_or_refused():
    assert [(seed, fault) for seed in range(120) if (fault := fault_with(seed))] == []


def test_paths_in_a_zip_lead_nowhere(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    with zipfile.ZipFile(inside / "run.zip", "w") as hostile, zipfile.ZipFile(EXAMPLE) as good:
        for name in good.namelist():
            hostile.writestr(name, good.read(name))
        for name in ("../escaped", "engine-0/../../escaped", str(tmp_path / "escaped")):
            hostile.writestr(name, "x")
    assert trace("show", "run.zip", cwd=inside).returncode == 0
    assert sorted(it.name for it in tmp_path.rglob("*")) == ["inside", "run.zip"]


@pytest.mark.parametrize("cut", [0, 200])
def test_a_zip_bomb(tmp_path, cut):
    with zipfile.ZipFile(tmp_path / "run.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=3) as bomb:
        bomb.writestr("trace.json", '{"format": 2}')
        bomb.writestr("engine-0/000001.arrow", bytes(300 * 2**20))
    os.truncate(tmp_path / "run.zip", (tmp_path / "run.zip").stat().st_size - cut)
    assert "limit" in refusal(tmp_path / "run.zip")


def test_an_arrow_bomb(unzipped):
    table = pa.table({"step": pa.repeat(0, 40_000_000)})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(str(unzipped / "engine-0/000001.arrow"), table.schema, options=options) as file:
        file.write_table(table)
    assert "unpacks to more than the limit" in refusal(unzipped)


def test_a_segment_that_is_a_pipe_or_a_device(unzipped):
    segment = unzipped / "engine-0/000001.arrow"
    for make in (os.mkfifo, lambda path: path.symlink_to("/dev/zero")):
        segment.unlink()
        make(segment)
        assert "is no regular file" in refusal(unzipped)


def test_a_header_that_is_nested_too_deep_or_asks_for_too_much(tmp_path):
    deep = {}
    for _ in range(120):
        deep = {"a": deep}
    changes = {
        "nested past 100": lambda it: it.fields.update(more=deep),
        "num_blocks is 1,000,000,000,000": lambda it: it.fields["kv_cache_config"]["fields"].update(num_blocks=10**12),
    }
    for number, (words, change) in enumerate(changes.items()):
        altered(EXAMPLE, tmp_path / str(number), lambda it: isinstance(it.event, ev.Start), change)
        assert words in refusal(tmp_path / str(number))


@pytest.mark.parametrize(
    ("script", "rest", "words"),
    [
        ('{do="submit", id="a", prompt="1"}', "[engine]\nnum_gpu_blocks_override = 999999999999", "past the limit"),
        ('{do="submit", id="a", prompt="1", sampling={a=' + "[" * 150 + "]" * 150 + "}}", "", "nested more than"),
        ('{do="load", file="/dev/zero"}', "", "larger than the limit"),
    ],
    ids=["blocks", "nesting", "workload"],
)
def test_a_scenario_past_a_limit(tmp_path, script, rest, words):
    assert_refused(trace("replay", scenario(tmp_path, "0.17.1", script, rest)), words)
