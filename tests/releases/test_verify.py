"""`trace engines verify`, on the newest release and on forks of it in which things have moved."""

import shutil

import pytest

from tests.support import CORE, NEWEST, V2_RUNNER, assert_refused, source_of, trace, trace_json
from vllm_trace.engine.provision.releases import requirements_of

PARTS = ["record", "replay", "worker", "checkpoint", "redact", "fuzz", "serve"]


def fork(folder, *edits):
    """Each edit is a file, a text and what replaces it everywhere."""
    shutil.copytree(source_of(NEWEST) / "vllm", folder / "vllm", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "requirements").mkdir()
    (folder / "requirements/common.txt").write_text("\n".join(requirements_of(source_of(NEWEST))))
    for file, old, new in edits:
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))
    return folder


@pytest.mark.matrix
def test_every_part_works_on_the_newest_tested_release():
    """CI prints this for the latest release."""
    code, told = trace_json("engines", "verify", NEWEST)
    assert (code, told["parts"], told["seams"]) == (0, dict.fromkeys(PARTS), [])


@pytest.mark.matrix
def test_all_names_that_are_gone_are_listed_though_the_first_ends_the_engine(tmp_path):
    checkout = fork(
        tmp_path, ("vllm/tasks.py", "POOLING_TASKS", "POOLERS"), ("vllm/v1/outputs.py", "DraftTokenIds", "D")
    )
    code, told = trace_json("engines", "verify", checkout)
    assert (code, list(told["parts"])) == (125, PARTS)
    assert all(told["parts"].values()) and "ImportError" in told["parts"]["record"]
    assert {"vllm.tasks.POOLING_TASKS", "vllm.v1.outputs.DraftTokenIds"} <= {it["name"] for it in told["seams"]}


@pytest.mark.matrix
def test_a_worker_that_has_outgrown_its_stand_ins_is_told_from_the_parts_that_work(tmp_path):
    samples = "        sampler_output, num_sampled, num_rejected = self.sample(\n"
    edits = [(V2_RUNNER, samples, f"        self.sampler.warm_up()\n{samples}")]
    edits += [(CORE, "import (\n    freeze_gc_heap,", "import (\n    freeze_gc_heap as keep_heap,")]
    edits += [(CORE, "freeze_gc_heap()", "keep_heap()")]
    edits += [("vllm/v1/engine/__init__.py", '    ABORT = b"', '    MIGRATE = b"m"\n    ABORT = b"')]
    done = trace("engines", "verify", fork(tmp_path, *edits))
    said = " ".join(done.stdout.split())
    assert done.returncode == 125
    assert "record works replay works worker a healthy run" in said
    assert "checkpoint works" in said
    assert "vllm.v1.engine.core.freeze_gc_heap: it is gone" in said
    assert "EngineCoreRequestType.MIGRATE: the tap doesn't know" in said
    assert "warm_up: the part worker misses it" in said


def test_bad_usage(tmp_path):
    assert_refused(trace("engines", "verify", "0.21.0..0.22.0"), "is a range")
    assert_refused(trace("engines", "verify", tmp_path), "no vLLM checkout")
