"""What a user sees, and what scripts rely on."""

import re

import pytest

import vllm_trace
from tests.support import ROOT, python, trace, trace_json

ONE_SCREEN = 40


def test_the_bisect_report_tells_the_whole_failure_in_one_screen():
    done = trace("replay", "example:42492", "--bisect")
    assert (done.returncode, done.stderr) == (1, "")
    for part in (
        "REPRODUCED",
        "First bad step: 2, request 'a'",
        "A batch's output reaches only the request that the batch was made for",
        "abort 'a' (RUNNING, 0 tokens delivered, 1 batch in flight)",
        "batch 1 returns [500] for the earlier 'a'",
        "num_output_placeholders  0 -> -1",
        "async_scheduler.py:53 in _update_request_with_output",
        "Next: trace replay example:42492 --patch example:42492-fix",
    ):
        assert part in done.stdout
    lines = done.stdout.splitlines()
    assert len(lines) <= ONE_SCREEN
    assert max(map(len, lines)) <= 120
    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert shown in done.stdout


def test_with_a_patch_the_report_shows_both_sides_and_where_the_runs_part():
    done = trace("replay", "example:43226", "--bisect", "--patch", "example:43226-fix")
    assert done.returncode == 0
    assert re.search(r"connector +asks to keep the blocks \[1, 2\]", done.stdout)
    assert re.search(r"scheduler +drops 'a' and frees its blocks \[1, 2\]", done.stdout)
    assert re.search(r"The runs part at step 2\n +unpatched +patched\n +'a' status +not held +FINISHED", done.stdout)
    assert len(done.stdout.splitlines()) <= ONE_SCREEN


def test_the_json_of_a_replay():
    code, result = trace_json("replay", "example:42492", "--bisect", "--no-worker")
    expected = {"vllm": "0.17.1", "outcome": "failed", "verdict": "reproduced", "steps": 2, "worker": False}
    expected |= {"exact": True, "diverged_at": None, "warnings": []}
    failure = {"kind": "exception", "step": 2, "request": "a", "type": "AssertionError", "line": 53}
    failure |= {"file": "vllm/v1/core/sched/async_scheduler.py", "function": "_update_request_with_output"}
    assert code == 1
    assert result.items() >= expected.items()
    assert result["failure"].items() >= failure.items()
    assert result["findings"][0].keys() >= {"kind", "rule", "step", "request", "message"}
    assert result["bisect"].items() >= {"first_bad_step": 2, "first_difference": None}.items()


def test_the_json_of_show():
    code, shown = trace_json("show", "example:43226")
    expected = {"format": 1, "vllm": "0.20.1", "first_step": 1, "steps": 3, "requests": ["a", "b"]}
    assert code == 0
    assert shown.items() >= {**expected, "generated_tokens": 2, "ended": "crashed"}.items()
    assert shown["failure"]["function"] == "_update_from_kv_xfer_finished"
    kinds = [it["kind"] for it in trace_json("show", "example:43226", "--step", "2")[1]["events"]]
    assert [it for it in kinds if it != "answer"] == ["abort", "schedule", "model_output", "output"]
    history = trace_json("show", "example:43226", "--request", "a")[1]["history"]
    assert [it["step"] for it in history] == [1, 1, 2, 2, 2, 3, 3]


def test_a_reused_id_shows_each_request_that_bore_it():
    shown = trace_json("show", "example:42492", "--request", "a")[1]
    assert shown["prompt_token_ids"] == list(range(200, 220))
    assert [(it["prompt_token_ids"][0], it["finish_reason"]) for it in shown["earlier"]] == [(100, "abort")]


@pytest.mark.parametrize(
    ("command", "part"),
    [
        ("show example:43226", "assert req_id in self.requests"),
        ("show example:43226 --step 2", "finished_recving=[a]"),
        ("show example:43226 --request b", "finish_reason  none yet"),
        ("examples", "example:43226-fix"),
    ],
)
def test_each_view_ends_by_naming_the_next_command(command, part):
    done = trace(*command.split())
    assert part in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Next: trace ")


def test_the_help_imports_nothing_heavy():
    code = "import sys, vllm_trace.cli.main; print({'pyarrow', 'torch', 'vllm', 'uv'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_the_python_example_of_the_docs_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    done = python(code)
    assert done.stdout.splitlines() == re.findall(r"(?m)print\(.*\)  # (.*)$", code), done.stderr


def test_every_public_name_exists():
    assert all(callable(getattr(vllm_trace, name)) for name in vllm_trace.__all__)
