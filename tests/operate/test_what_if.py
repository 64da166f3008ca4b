"""`trace replay --set` runs a recording's traffic on the real scheduler under other settings."""

import pytest

import vllm_trace
from tests.operate.served import everything, served
from tests.support import assert_refused, case, trace, trace_json
from vllm_trace.replayer.what_if import command
from vllm_trace.replayer.what_if.avoidance import judged_as_a_setting
from vllm_trace.replayer.what_if.settings import parse_settings

FOUR = ", ".join(f'{{do="submit", id="r{n}", prompt="100-131 {n}", max_tokens=10}}' for n in range(4))
FOUR_MORE = FOUR.replace('id="r', 'id="s')


@pytest.fixture(scope="module")
def recording(session, tmp_path_factory):
    """Four requests take ten steps side by side. Each takes a second, whatever it holds."""
    return served(session, tmp_path_factory.mktemp("four"), f'{FOUR}, {{do="drain"}}, {FOUR_MORE}')


def test_the_recorded_settings_give_the_recorded_figures(session, recording):
    answer = session.what_if(recording, {"max_num_seqs": 8}).what_if
    assert vars(answer.predicted) == pytest.approx(vars(answer.recorded), rel=0.1)
    assert (answer.recorded.requests, answer.avoids_the_failure, answer.caveats) == (8, None, ())


def test_fewer_seats_make_requests_wait_and_steps_beyond_the_recording_are_named(session, recording, tmp_path):
    result = session.what_if(recording, {"max_num_seqs": 2}, output=tmp_path / "what if")
    then, now = result.what_if.recorded, result.what_if.predicted
    assert (result.exit_code, now.requests, now.latency_p95 > 1.5 * then.latency_p95) == (0, 8, True)
    assert any("beyond what was recorded" in it for it in result.what_if.caveats)
    assert everything(vllm_trace.open_trace(tmp_path / "what if"))[0].held_back_by[0].reason == "max_num_seqs"


def test_a_smaller_pool_preempts_and_no_cache_has_no_hits(session, recording):
    settings = {"enable_prefix_caching": False, "block_size": 8, "num_gpu_blocks_override": 11, "max_model_len": 64}
    answer = session.what_if(recording, settings).what_if
    assert answer.recorded.cache_hit_rate > 0.5 and answer.recorded.preemptions == 0
    assert answer.predicted.cache_hit_rate == 0 and answer.predicted.preemptions > 0


def test_a_stop_string_keeps_its_tokens_and_a_disconnect_its_time(session, tmp_path):
    script = """
    {do="submit", id="first", prompt="100-103", max_tokens=4},
    {do="submit", id="hangs up", prompt="200-203", max_tokens=50},
    {do="submit", id="stops", prompt="300-303", max_tokens=50, sampling={stop=["x"]}},
    {do="step", times=8}, {do="abort", id="hangs up"}, {do="abort", id="stops"},
    """
    result = session.what_if(served(session, tmp_path, script), {"max_num_seqs": 1}, output=tmp_path / "what if")
    now = {it.id: it for it in everything(vllm_trace.open_trace(tmp_path / "what if"))}
    assert (len(now["stops"].output_token_ids), now["stops"].seconds.total > 12) == (8, True)
    assert (len(now["hangs up"].output_token_ids) < 8, round(now["hangs up"].seconds.total) in (8, 9)) == (True, True)
    assert any("1 aborts may be stop strings or disconnects" in it for it in result.what_if.caveats)


def test_a_load_takes_as_long_as_it_did(session, tmp_path):
    script = """{do="submit", id="a", prompt="100-103", max_tokens=12},
    {do="submit", id="loads", prompt="200-239", max_tokens=2, kv_load=32},
    {do="step", times=6}, {do="kv_done", loaded=["loads"]}"""
    recording = served(session, tmp_path, script)
    assert session.what_if(recording, {"max_num_seqs": 4}, output=tmp_path / "what if").outcome == "clean"
    then, now = (everything(it)[1].seconds.transfer for it in (recording, vllm_trace.open_trace(tmp_path / "what if")))
    assert then > 6 and now == pytest.approx(then, abs=1.1)


@pytest.mark.parametrize(
    ("example", "settings", "answer", "words"),
    [
        ("42492", {"max_num_seqs": 4}, ("reproduced", 1, False), "As in the baseline"),
        ("42492", {"async_scheduling": False}, ("avoided", 0, True), "submit of 'a' came with 1 batch in flight"),
    ],
)
def test_a_setting_avoids_a_failure_only_if_it_rules_out_the_race(session, example, settings, answer, words):
    result = session.what_if(f"example:{example}", settings)
    assert (result.verdict, result.exit_code, result.what_if.avoids_the_failure) == answer, result.reason
    assert words in result.reason
    assert result.what_if.recorded.requests == result.what_if.predicted.requests, "each use of an id counts by itself"


def test_a_race_that_is_missed_and_not_ruled_out_stays_inconclusive(session, monkeypatch):
    """The same runs are judged as if the engine could still have a batch in flight between two steps."""
    monkeypatch.setattr(command, "judged_as_a_setting", lambda *args: judged_as_a_setting(*args[:-1], 2))
    result = session.what_if("example:42492", {"async_scheduling": False})
    assert (result.verdict, result.exit_code, result.what_if.avoids_the_failure) == ("inconclusive", 125, None)
    assert "may only have moved it" in result.reason


def test_a_scenario_is_run_with_the_settings(session):
    assert session.what_if(case("42492-reused-id-assert"), {"async_scheduling": False}).outcome == "clean"


def test_the_command_prints_the_fields_that_scripts_rely_on(recording):
    code, told = trace_json("replay", recording.path, "--set", "max-num-seqs=2")
    fields = {
        "latency_p50",
        "latency_p95",
        "ttft_p50",
        "ttft_p95",
        "tokens_per_second",
        "preemptions",
        "cache_hit_rate",
    }
    assert code == 0 and fields <= told["what_if"]["recorded"].keys() & told["what_if"]["predicted"].keys()


def test_a_value_may_be_written_as_in_python_json_or_toml():
    pairs = ["--a-b = False", "c=fcfs", 'd={"m": 1}', 'e={m="x"}', "f=0.5", "g=None"]
    assert parse_settings(pairs) == {"a_b": False, "c": "fcfs", "d": {"m": 1}, "e": {"m": "x"}, "f": 0.5, "g": None}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_num_seq": 2}, "max_num_seqs"),
        ({"scheduler_cls": "os"}, "loads code"),
        ({"gpu_memory_utilization": 0.5}, "num_gpu_blocks_override"),
        ({"max_model_len": 20}, "a prompt of 33 tokens"),
    ],
)
def test_a_setting_that_cannot_be_tried_is_refused(session, recording, settings, words):
    with pytest.raises(vllm_trace.InputError, match=words):
        session.what_if(recording, settings)


def test_a_setting_without_a_value_is_refused():
    assert_refused(trace("replay", "example:42492", "--set", "max_num_seqs"), "KEY=VALUE")
