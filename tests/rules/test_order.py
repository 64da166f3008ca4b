"""The order of streams, events and the host: it is a real GPU's, and a dropped wait is found by both its lines."""

import json
import re

import pytest

from tests.support import NEWEST, TESTS, V1_RUNNER, in_matrix, make_patch, scenario
from vllm_trace.replayer.checks.worker import order

ASYNC_UTILS, BUFFERS, STAGES = (f"vllm/v1/worker/gpu/{it}.py" for it in ("async_utils", "buffer_utils", "pp_utils"))
SCRIPT = """
{do="submit", id="a", prompt="100-139", max_tokens=6}, {do="step"},
{do="submit", id="b", prompt="200-219", max_tokens=8}, {do="step"},
{do="submit", id="c", prompt="300-303", max_tokens=6},
"""
ASYNC = "[engine]\nasync_scheduling = true\nmax_num_batched_tokens = 32\n"
PIPELINE = f"{ASYNC}pipeline_parallel_size = 2\n"
DRAFTS = ASYNC + 'speculative_config = {method="eagle", num_speculative_tokens=2}\n[model]\nwrong_draft_every = 3\n'
COPIES_OUT = "\n\n            self.sampled_token_ids = async_copy_to_np"

# Each has its release, settings, file, edit, and the two parties that the finding names.
FAULTS = {
    "the host reads an output before its event": (
        *(NEWEST, ASYNC, ASYNC_UTILS),
        ("        try:\n            self.copy_event.synchronize()\n", "        try:\n            pass\n"),
        ("a side stream writes", "the host reads"),
    ),
    "the copy stream does not wait for the sampler": (
        *(NEWEST, ASYNC, ASYNC_UTILS),
        (f"copy_stream.wait_stream(main_stream){COPIES_OUT}", f"pass{COPIES_OUT}"),
        ("the main stream writes", "a side stream reads"),
    ),
    "a pinned buffer is rewritten while a kernel may read it": (
        *(NEWEST, ASYNC, BUFFERS),
        ("(self._curr + 1) % self.max_concurrency", "0"),
        ("the main stream reads", "the host writes"),
    ),
    "a stage uses tokens before they have come": (
        *(NEWEST, PIPELINE, STAGES),
        ("self.main_stream.wait_event(slot.event)", "pass"),
        ("a side stream writes", "the main stream reads"),
    ),
    "the V1 runner prepares a batch over the last one's inputs": (
        *("0.20.1", ASYNC, V1_RUNNER),
        ("self.prepare_inputs_event.synchronize()", "pass"),
        ("the main stream reads", "the host writes"),
    ),
}


def test_the_stand_in_waits_and_races_where_an_h100_does(session, tmp_path):
    code, answers = tmp_path / "gpu_answers.py", tmp_path / "answers.json"
    call = f"answer({str(TESTS / 'gpu_check/waits.py')!r}, {str(answers)!r})"
    code.write_text(f"{(TESTS / 'programs/standalone' / code.name).read_text()}\n{call}\n")
    assert session.replay(scenario(tmp_path, NEWEST, SCRIPT, ""), code=[code], worker=False).outcome == "clean"
    measured = json.loads((TESTS / "samples/waits-on-an-h100.json").read_text())
    assert json.loads(answers.read_text()) == {name: measured[name] for name in ("waits", "races")}


@pytest.mark.parametrize("fault", [(in_matrix if n else pytest.param)(it) for n, it in enumerate(FAULTS)])
def test_a_dropped_wait_is_an_order_finding_that_names_both_lines(session, tmp_path, fault):
    release, settings, file, edit, (first, second) = FAULTS[fault]
    result = session.replay(
        scenario(tmp_path, release, SCRIPT, settings), patches=[make_patch(tmp_path, release, file, edit)]
    )
    assert (result.baseline.outcome, result.exit_code, result.failure.rule) == ("clean", 1, order.ORDERED.words)
    line = r"at vllm/\S+\.py:\d+ in \w+"
    assert re.match(f"{first} a buffer {line}, and with no wait for that {second} it {line}", result.failure.message)


def test_a_race_that_does_no_harm_is_a_warning_only_if_it_is_new(session, tmp_path):
    source = scenario(tmp_path, "0.20.1", SCRIPT, DRAFTS)
    result = session.replay(source)
    assert (result.outcome, result.warnings) == ("clean", ())
    last = "        return (\n            logits_indices,\n            spec_decode_metadata,\n"
    unused = "        self.num_decode_draft_tokens.copy_to_gpu()\n        self.num_decode_draft_tokens.np[-1] += 1\n"
    result = session.replay(source, patches=[make_patch(tmp_path, "0.20.1", V1_RUNNER, (last, unused + last))])
    assert (result.outcome, [it.rule for it in result.warnings]) == ("clean", [order.RACE.words]), result.reason


def test_a_race_is_found_from_a_recording_in_which_it_did_no_harm(session, tmp_path):
    source = scenario(
        tmp_path,
        "0.20.1",
        '{do="submit", id="a", prompt="100-131", pooling=true}',
        "[engine]\nmax_num_batched_tokens = 16",
    )
    assert session.replay(source, worker=False, output=tmp_path / "run").outcome == "clean"
    result = session.replay(tmp_path / "run", worker=True)
    assert (result.exact, result.failure.kind) == (True, "order")
    assert "With the copy late, the" in result.failure.message
    wait = "            model_runner_output.pooler_output = [None] * num_reqs\n"
    fix = make_patch(tmp_path, "0.20.1", V1_RUNNER, (wait, f"            self._sync_device()\n{wait}"))
    assert session.replay(tmp_path / "run", patches=[fix], worker=True).verdict == "fixed"


def test_a_race_that_the_baseline_has_too_does_not_hide_the_cure_of_another_bug(session, tmp_path):
    script = """{do="submit", id="a", prompt="100-107", max_tokens=4}, {do="step"}, {do="abort", id="a"},
    {do="submit", id="a", prompt="200-239", max_tokens=4}"""
    settings = "[engine]\npipeline_parallel_size = 2\nmax_num_batched_tokens = 16"
    source = scenario(tmp_path, "0.17.1", script, settings)
    result = session.replay(source, patches=["example:42492-fix"])
    assert (result.baseline.outcome, result.verdict) == ("failed", "fixed"), result.reason
    healthy = scenario(tmp_path, "0.17.1", script.replace('"a", prompt="200', '"b", prompt="200'), settings)
    assert session.replay(healthy).failure.kind == "order"
