"""Each key of the scenario format does what docs/scenarios.md says, on every tested release."""

import json

import pytest

import vllm_trace
from tests.support import events_of, every_release, record_and_replay, scenario
from vllm_trace.traces import events as ev

pytestmark = every_release
ASYNC = "[engine]\nasync_scheduling = true"


@pytest.fixture
def run(session, tmp_path, release):
    """Returns the result, and leaves the run as `run.trace`."""

    def run(script, rest=""):
        path = scenario(tmp_path, release, script, rest)
        run.trace = path.with_suffix("")
        return record_and_replay(session, path, run.trace)

    run.request = lambda request_id: vllm_trace.find_request(vllm_trace.open_trace(run.trace), request_id)
    run.events = lambda kind: [it.event for it in events_of(run.trace, kind)]
    return run


def first_batch_of(run, request_id):
    return next(it for it in run.request(request_id).history if it["event"] == "scheduled")


def test_prompts_says_and_stop_tokens(run):
    result = run("""{do="submit", id="a", prompt="100-102 7", says="5 6"},
        {do="submit", id="b", prompt=[9, 8], says="5 6 7", sampling={stop_token_ids=[6]}},""")
    a, b = run.request("a"), run.request("b")
    assert (result.outcome, result.exact, result.diverged_at) == ("clean", None, None)
    assert (a.prompt_token_ids, a.output_token_ids[:2], a.finish_reason) == ([100, 101, 102, 7], [5, 6], "length")
    assert len(set(a.output_token_ids)) == 16
    assert (b.output_token_ids, b.finish_reason) == ([5, 6], "stop")


def test_tokens_do_not_depend_on_batching_or_drafts(run):
    script = '{do="submit", id="a", prompt="100-139", max_tokens=30}, {do="submit", id="b", prompt="1-9"}'
    drafting = f'{ASYNC}\nspeculative_config = {{method="draft_model", num_speculative_tokens=3}}'
    seen = []
    for rest in ("", "[engine]\nmax_num_batched_tokens = 8", drafting, f"{drafting}\n[model]\nwrong_draft_every = 2"):
        result = run(script, rest)
        seen.append((result.outcome, run.request("a").output_token_ids, result.steps))
    assert [it[:2] for it in seen] == [("clean", seen[0][1])] * 4
    assert seen[2][2] < seen[3][2] < seen[0][2] < seen[1][2]


def test_an_abort_during_a_step_meets_its_batch(run):
    run('{do="submit", id="a", prompt="1-9"}, {do="step", times=2}, {do="step", during=[{do="abort", id="a"}]}')
    history = run.request("a").history
    assert {"step": 3, "event": "abort", "in_step": True} in history
    assert len(run.request("a").output_token_ids) == 2


def test_a_session_is_updated_and_closed(run):
    result = run("""{do="submit", id="a", prompt="1-9", max_tokens=2, resumable=true}, {do="drain"},
        {do="update", id="a", prompt="20 21", max_tokens=2}, {do="drain"},
        {do="close", id="a"}, {do="drain"}, {do="expect", finished=["a"]}""")
    actions = [it["event"] for it in run.request("a").history if it["event"] in ("submit", "update", "close")]
    assert (result.outcome, actions, len(run.request("a").output_token_ids)) == (
        "clean",
        ["submit", "update", "close"],
        4,
    )


def test_an_expectation_that_fails_is_a_finding(session, tmp_path, release):
    script = '{do="submit", id="a", prompt="1-9"}, {do="step"}, {do="expect", finished=["a"]}'
    result = session.replay(scenario(tmp_path, release, script))
    assert (result.exit_code, result.failure.kind, result.failure.request) == (1, "expect", "a")


def test_priority(run):
    script = '{do="submit", id="a", prompt="1-9", priority=5}, {do="submit", id="b", prompt="1-9", priority=-1}'
    run(script, '[engine]\nscheduling_policy = "priority"\nmax_num_seqs = 1')
    assert run.events(ev.Schedule)[0].req_ids == ["b"]


def test_pooling(run):
    assert run('{do="submit", id="a", prompt="1-40", pooling=true}').outcome == "clean"
    assert (run.request("a").output_token_ids, run.request("a").finish_reason) == ([], "stop")


def test_a_grammar_is_obeyed_once_it_is_ready(run):
    script = '{do="submit", id="a", prompt="1-9", grammar_delay=3, sampling={structured_outputs={regex="x{5}"}}}'
    assert run(script).outcome == "clean"
    *letters, end = run.request("a").output_token_ids
    assert (len(letters), len(set(letters)), end) == (5, 1, 2)
    assert first_batch_of(run, "a")["step"] > 1


def test_a_load_waits_for_its_report_and_a_pending_lookup_is_no_stall(run):
    result = run("""{do="submit", id="a", prompt="100-139", kv_load=32, kv_lookup_delay=40, kv_save=true},
        {do="step", times=70}, {do="kv_done", loaded=["a"]}""")
    assert result.outcome == "clean"
    assert (first_batch_of(run, "a")["step"], first_batch_of(run, "a")["num_computed_tokens"]) == (72, 32)
    assert run.request("a").history[-1]["event"] == "finished_sending"


def test_a_connector_may_take_no_save_for_an_aborted_request(run):
    result = run("""{do="submit", id="aborted", prompt="100-139", kv_save=true, kv_save_on_abort=false},
        {do="submit", id="ends", prompt="200-239", kv_save=true, kv_save_on_abort=false},
        {do="submit", id="usual", prompt="300-339", kv_save=true},
        {do="step"}, {do="abort", id="aborted"}, {do="abort", id="usual"}""")
    assert result.outcome == "clean"
    assert sorted(name for it in run.events(ev.ModelOutput) for name in it.finished_sending) == ["ends", "usual"]


@pytest.mark.parametrize(("policy", "reason"), [("recompute", "length"), ("fail", "error")])
def test_a_load_fails(run, policy, reason):
    script = '{do="submit", id="a", prompt="100-139", kv_load=32}, {do="step"}, {do="kv_done", failed=["a"]}'
    result = run(script, f'[engine]\nkv_transfer_config = {{kv_load_failure_policy="{policy}"}}')
    assert (result.outcome, run.request("a").finish_reason) == ("clean", reason), result.reason


def test_calls_take_effect_and_one_that_raises_is_a_warning(run):
    result = run("""{do="submit", id="a", prompt="100-139", max_tokens=1}, {do="drain"},
        {do="submit", id="hit", prompt="100-139", max_tokens=1}, {do="drain"},
        {do="call", method="reset_prefix_cache"}, {do="call", method="pause_scheduler", args=["nonsense"]},
        {do="submit", id="miss", prompt="100-139", max_tokens=1}""")
    assert [first_batch_of(run, it)["num_computed_tokens"] for it in ("hit", "miss")] == [32, 0]
    assert result.outcome == "clean"
    assert "pause_scheduler raised" in result.warnings[0].message


def test_a_sliding_window_adds_a_group(run):
    assert run('{do="submit", id="a", prompt="1-60", max_tokens=60}', "[model]\nsliding_window = 24").outcome == "clean"
    assert len(first_batch_of(run, "a")["block_ids"]) == 2


def test_a_workload_arrives_on_its_clock_and_shares_its_prefixes(run, tmp_path):
    rows = [(0, 600, [1, 2]), (5000, 700, [1, 3]), (5000, 30, [4]), (9000, 9, [5])]
    lines = [{"timestamp": at, "input_length": n, "output_length": 5, "hash_ids": ids} for at, n, ids in rows]
    (tmp_path / "chat.jsonl").write_text("".join(f"{json.dumps(it)}\n" for it in lines))
    result = run('{do="load", file="chat.jsonl", requests=3}', "[engine]\nmax_model_len = 800")
    summary = vllm_trace.summarize(vllm_trace.open_trace(run.trace))
    assert (result.outcome, summary.requests, summary.generated_tokens) == ("clean", ["load-0", "load-1", "load-2"], 15)
    assert first_batch_of(run, "load-1")["num_computed_tokens"] == 512
    assert first_batch_of(run, "load-1")["step"] > run.request("load-0").history[-1]["step"]
