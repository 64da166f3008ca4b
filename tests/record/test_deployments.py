"""What differs on a GPU deployment, imitated by scripts that build EngineCore on a platform posing as eight H100s."""

import pytest

import vllm_trace
from tests.support import SAMPLE, SCHEDULER, TESTS, in_ci, in_matrix, make_patch, record_script, trace_json
from vllm_trace.traces import events as ev

HEALTHY = ["busy_connector", "mass_abort", "rich_inputs", "reasoning"]
STORIES = [*HEALTHY, "reused_id", "late_transfer", "worker_fault", "connector_fault", "own_scheduler", "plugin"]
STORIES += ["cpu_offload", "rank_reports", "killed"]
PROGRAMS = TESTS / "programs"


@pytest.fixture(scope="module", params=in_ci(SAMPLE, SAMPLE[-1]))
def recorded(request, tmp_path_factory):
    target = tmp_path_factory.mktemp("stories") / "run"
    return target, record_script(request.param, target, "stories.py", *STORIES)


@pytest.fixture
def story(recorded):
    return lambda name: vllm_trace.open_trace(recorded[0], str(STORIES.index(name)))


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_story_replays_exactly_with_no_socket_and_no_model_file(session, story, name):
    result = session.replay(story(name), code=[PROGRAMS / "standalone/sealed.py"])
    assert (result.outcome, result.exact) == ("clean", True), result.reason
    assert result.steps == vllm_trace.summarize(story(name)).steps > 4


@pytest.mark.parametrize("name", ["mass_abort", "busy_connector"])
def test_eight_gpus_replay_as_one_worker(session, story, name):
    result = session.replay(story(name), worker=True, code=[PROGRAMS / "standalone/sealed.py"])
    assert (result.outcome, result.exact, result.worker) == ("clean", True, True), result.reason


def test_the_config_is_the_one_that_the_gpus_resolved(story):
    header = story("rich_inputs").header
    config = {
        name: it["fields"] for name, it in header["config"]["fields"].items() if isinstance(it, dict) and "fields" in it
    }
    assert config["scheduler_config"]["max_num_batched_tokens"] == 8192
    assert config["parallel_config"]["tensor_parallel_size"] == 8
    assert config["model_config"]["quantization"] == "fp8"
    assert config["model_config"]["hf_config"]["class"].endswith(":HouseConfig")
    assert "MLA" in str(header["kv_cache_config"])


def test_what_a_connector_does_besides_answering_is_recorded(story):
    answers = [it.event.fields for it in story("busy_connector").events() if isinstance(it.event, ev.Answer)]
    assert {effect[0] for it in answers for effect in it.get("effects", ())} == {"touch", "free_blocks"}
    assert {name for it in answers for name in it.get("edits", ())} == {
        "num_prompt_tokens",
        "max_tokens",
        "lengths",
        "finished_sending",
    }
    assert [None, False] in [it.get("value") for it in answers]


def test_vllms_own_connector_pins_blocks_and_replays_without_it(session, story):
    if (trace := story("cpu_offload")).header["connector"] is None:
        pytest.skip("this release has no SimpleCPUOffloadConnector")
    answers = [it.event for it in trace.events() if isinstance(it.event, ev.Answer)]
    assert {effect[0] for it in answers for effect in it.fields.get("effects", ())} >= {"touch", "free_blocks"}
    assert any(it.name == ev.LOOKUP and it.fields["value"][1] for it in answers), "no asynchronous load"
    result = session.replay(trace, code=[PROGRAMS / "standalone/sealed.py"])
    assert (result.outcome, result.exact) == ("clean", True), result.reason


def test_pins_and_transfers_outlast_a_checkpoint(session, story, tmp_path):
    for name in ("busy_connector", "cpu_offload", "reasoning", "rich_inputs"):
        session.replay(story(name), output=tmp_path / name, checkpoint_every=3)
        for step in vllm_trace.summarize(vllm_trace.open_trace(tmp_path / name)).checkpoints[:4]:
            result = session.replay(tmp_path / name, from_step=step)
            assert (result.outcome, result.first_step) == ("clean", step), (name, result.reason)


def test_the_stories_survive_redaction(session, story, tmp_path):
    for name in [*HEALTHY, "cpu_offload", "late_transfer"]:
        done = session.redact(story(name), tmp_path / name)
        assert done.proven, (name, done.reason)
        events = repr(list(vllm_trace.open_trace(tmp_path / name).events()))
        assert [it for it in ("house-model", "/adapters", "redis", "victim", "same cat") if it in events] == []


def test_each_ranks_report_is_kept(session, story):
    notes = [it for it in story("rank_reports").events() if isinstance(it.event, ev.Note)]
    assert [it.event.fields["rank"] for it in notes] == [0, 1, 2, 3, 4, 6, 7, 5]
    assert notes[-1].step == notes[0].step + 1
    assert session.replay(story("rank_reports")).outcome == "clean"


def test_a_device_tensor_is_described_and_never_read(story):
    """The script's tensor lies on torch's meta device, where any read raises."""
    outputs = [it.event.fields for it in story("rich_inputs").events() if isinstance(it.event, ev.ModelOutput)]
    (logprobs,) = [it["prompt_logprobs_dict"]["adapted"] for it in outputs if "prompt_logprobs_dict" in it]
    assert logprobs["fields"]["logprobs"] == {"$": "tensor", "dtype": "float32", "shape": [3, 2]}


def test_no_secret_is_written(story):
    for name in STORIES:
        assert "not_for_the_trace" not in repr(list(story(name).events()))


@pytest.mark.parametrize("seed", ["1", in_matrix("2")])
def test_the_order_of_a_mass_abort_is_the_recorded_one(recorded, seed):
    code, result = trace_json(
        "replay", recorded[0], "--stream", STORIES.index("mass_abort"), env={"PYTHONHASHSEED": seed}
    )
    assert (code, result["exact"]) == (0, True), result["reason"]


def test_the_founding_bugs_are_recorded_and_come_back(session, story):
    late = session.replay(story("late_transfer"))
    assert (late.verdict, late.failure.function) == ("reproduced", "_update_from_kv_xfer_finished")
    reused = session.replay(story("reused_id"))
    assert (reused.exit_code, reused.exact, reused.findings[0].kind, reused.findings[0].request) == (
        1,
        True,
        "lifetime",
        "a",
    )
    assert session.what_if(story("reused_id"), {"async_scheduling": False}).verdict == "avoided"
    fixes = {"0.17.1": ("reused_id", "example:42492-fix"), "0.20.1": ("late_transfer", "example:43226-fix")}
    if reused.vllm in fixes:
        name, fix = fixes[reused.vllm]
        assert session.replay(story(name), patches=[fix]).verdict == "fixed"


def test_the_default_stream_is_the_first_that_crashed(session, recorded):
    result = session.replay(recorded[0])
    assert result.verdict == "reproduced"
    assert "--stream" in result.warnings[-1].message


@pytest.mark.parametrize(("name", "where"), [("worker_fault", "a worker"), ("connector_fault", "the connector")])
def test_a_fault_outside_the_replayed_code_is_inconclusive(session, story, name, where):
    result = session.replay(story(name))
    assert (result.exit_code, result.verdict, result.exact) == (125, "inconclusive", True)
    assert where in result.reason
    assert "No check broke in the parts replayed" in result.reason


def test_no_patch_fixes_a_fault_outside_the_replayed_code(session, story, tmp_path):
    trace = story("worker_fault")
    patch = make_patch(tmp_path, trace.vllm, SCHEDULER, ("\nclass Scheduler(", "\n# Only a comment.\nclass Scheduler("))
    assert session.replay(trace, patches=[patch]).verdict == "inconclusive"


@pytest.mark.parametrize(("name", "module"), [("own_scheduler", "house_scheduler"), ("plugin", "house_plugin")])
def test_foreign_code_runs_only_if_the_user_supplies_it(session, story, name, module):
    refused = session.replay(story(name))
    assert refused.exit_code == 125
    assert module in refused.reason
    assert "--code" in refused.reason
    supplied = session.replay(story(name), code=[PROGRAMS / f"{module}.py"])
    assert (supplied.outcome, supplied.exact) == ("clean", True), supplied.reason


def test_a_sigkill_loses_no_step(session, recorded, story):
    assert recorded[1].returncode == -9
    summary = vllm_trace.summarize(story("killed"))
    assert (summary.ended, summary.steps, summary.generated_tokens, summary.truncated) == ("killed", 8, 7, None)
    result = session.replay(story("killed"))
    assert (result.exit_code, result.exact, result.steps) == (0, True, 8)
