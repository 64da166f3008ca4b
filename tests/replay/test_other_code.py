"""Code that we have never seen. Where it outgrows our stand-ins, the outcome is `unknown`, and never vLLM's failure."""

import pytest

import vllm_trace
from tests.support import CORE, NEWEST, SCHEDULER, V2_RUNNER, in_ci, make_patch, scenario

SCRIPT = '{do="submit", id="a", prompt="100-107", max_tokens=4}'
IN_A_STEP = "        scheduler_output = self.scheduler.schedule()\n        future = "
SAMPLES = "        sampler_output, num_sampled, num_rejected = self.sample(\n"


def first(statement):
    return CORE, (IN_A_STEP, f"        {statement}\n{IN_A_STEP}")


NOVELTIES = {
    "a new method of the executor": ("0.17.1", *first("self.model_executor.prefetch()")),
    "a new argument": ("0.17.1", *first("self.model_executor.check_health(deep=True)")),
    "a new question to the workers": ("0.17.1", *first('self.model_executor.collective_rpc("spare")[0] + 1')),
    "a seam with a new name": ("0.17.1", CORE, ("def _process_engine_step(", "def _take_a_turn(")),
    "a part that is gone": (
        "0.17.1",
        SCHEDULER,
        ("\nclass Scheduler(", "\ndel MultiModalBudget, EventPublisherFactory\nclass Scheduler("),
    ),
    "a new use of the model": (NEWEST, V2_RUNNER, (SAMPLES, f"        self.model.lm_head.weight[0]\n{SAMPLES}")),
}


@pytest.mark.parametrize("novelty", in_ci(NOVELTIES, "a new argument", "a seam with a new name"))
def test_what_our_stand_ins_lack_cannot_be_judged(session, tmp_path, novelty):
    release, file, edit = NOVELTIES[novelty]
    result = session.replay(scenario(tmp_path, release, SCRIPT), patches=[make_patch(tmp_path, release, file, edit)])
    assert (result.outcome, result.failure) == ("unknown", None), result.reason


def test_a_setting_that_the_release_lacks_is_named(session, tmp_path):
    source = scenario(tmp_path, NEWEST, SCRIPT, "[engine]\nwatermark = 0.1")
    assert session.replay(source, output=tmp_path / "trace").outcome == "clean"
    for form in (source, tmp_path / "trace"):
        result = session.replay(form, vllm="0.17.1")
        assert result.exit_code == 125
        assert "watermark" in result.reason


@pytest.mark.matrix
@pytest.mark.matrix
def test_a_renamed_setting_is_carried_over(session, tmp_path):
    source = scenario(tmp_path, NEWEST, SCRIPT, "[engine]\nprefix_match_unit = 8\n[model]\nmamba = true")
    assert session.replay(source, output=tmp_path / "trace").outcome == "clean"
    result = session.replay(tmp_path / "trace", vllm="0.24.0", output=tmp_path / "carried")
    assert result.outcome == "clean", result.reason
    header = vllm_trace.open_trace(tmp_path / "carried").header
    assert header["config"]["fields"]["cache_config"]["fields"]["hash_block_size"] == 8
