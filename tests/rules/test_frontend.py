"""Scenarios run vLLM's own frontend, and a fault in it breaks a rule on what its clients get."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vllm_trace
from tests.support import (
    NEWEST,
    ROOT,
    assert_the_fault_breaks_its_rule,
    events_of,
    every_release,
    in_ci,
    make_patch,
    scenario,
)
from vllm_trace.engine.frontend.records import Taken
from vllm_trace.replayer.features.frontend import books, prometheus, streams
from vllm_trace.replayer.features.frontend.answer import Answer
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.reader import parse_scenario, read_scenario
from vllm_trace.traces.scenario.text_tokens import spelling, text_of, tokens_of
from vllm_trace.traces.scenario.writer import scenario_text

ON = "frontend = true\n"
LLM, OUTPUTS, TEXT, CHOICES = (
    f"vllm/v1/engine/{it}.py" for it in ("async_llm", "output_processor", "detokenizer", "parallel_sampling")
)
STOPS = '{do="submit", id="a", prompt={text="Hi"}, says={text="né, two. three"}, sampling={stop=["o. "]}},'
TWO = '{do="submit", id="b", prompt="300-303", max_tokens=4, says={text="ab"}, sampling={n=2, logprobs=1}},'
LEAVES = '{do="submit", id="c", prompt="400-403"}, {do="step", times=2}, {do="abort", id="c"},'
SLOW_READER = '{do="hold", queues=["reads"]},' + STOPS + '{do="step", times=5},'
SESSION = """{do="submit", id="s", prompt="600-607", max_tokens=2, resumable=true}, {do="step", times=4},
{do="update", id="s", prompt="700-703", max_tokens=2}, {do="drain"}, {do="close", id="s"},"""
IMAGE = '{do="submit", id="%s", prompt="300-319", max_tokens=1, images=[{name="cat", at=2, length=8}]}, {do="drain"},'
TWO_STOPS = ROOT / "benchmarks/bugs/49391-two-stops-in-a-step.toml"


@every_release
def test_a_stop_string_and_a_disconnect_reach_the_core_as_aborts(session, tmp_path, release):
    script = STOPS + TWO + LEAVES + SESSION + IMAGE % "i" + IMAGE % "j" + '{do="expect", finished=["a", "b", "s"]},'
    result = session.replay(scenario(tmp_path, release, script, ON), output=tmp_path / "run")
    assert (result.outcome, result.warnings) == ("clean", ()), result.reason
    assert [it.event.req_ids for it in events_of(tmp_path / "run", ev.Abort)] == [["c-00000001"], ["a-00000001"]]
    submitted = [it.event.request_id for it in events_of(tmp_path / "run", ev.Submit)]
    assert submitted[:3] == ["a-00000001", "0_b-00000001", "1_b-00000001"]
    assert session.replay(tmp_path / "run").exact


@pytest.mark.parametrize("release", [NEWEST, pytest.param("0.33.0", marks=pytest.mark.matrix)])
def test_an_error_with_which_the_core_ends_a_request_is_no_fault_of_the_frontend(session, tmp_path, release):
    pause = '{do="call", method="pause_scheduler", args=["abort", false]}, {do="step"},'
    script = pause + STOPS + '{do="step"}, {do="call", method="resume_scheduler"},'
    result = session.replay(scenario(tmp_path, release, script, ON), worker=False)
    assert result.outcome == "clean", result.reason


def test_while_outputs_are_held_the_core_goes_on_past_a_stop_string(session, tmp_path):
    lengths = []
    for number, hold in enumerate(["", '{do="hold", queues=["outputs"]}, {do="step", times=14},']):
        source = scenario(tmp_path, NEWEST, STOPS + hold, ON)
        assert session.replay(source, output=tmp_path / str(number), worker=False).outcome == "clean"
        lengths.append(len(events_of(tmp_path / str(number), ev.Output)))
    assert lengths == [len("né, two. ".encode()), 14]


FAULTS = {
    "the stop string stays in the text": (
        *(streams.TEXT, STOPS, ON, TEXT),
        ("self.output_text = self.output_text[:truncate_to]", "pass"),
    ),
    "too little is held back": (
        *(streams.HIDES_STOPS, STOPS, ON, TEXT),
        ("max(len(s) for s in self.stop) - 1", "max(len(s) for s in self.stop) - 2"),
    ),
    "too much is held back": (
        *(streams.STREAMS, STOPS, ON, TEXT),
        ("max(len(s) for s in self.stop) - 1", "max(len(s) for s in self.stop)"),
    ),
    "a slow reader loses tokens": (
        *(streams.TOKENS, SLOW_READER, ON, OUTPUTS),
        ("self.aggregate = output_kind == RequestOutputKind.DELTA", "self.aggregate = False"),
    ),
    "the first choice ends the stream": (
        *(streams.ENDS_ONCE, TWO.replace("logprobs=1", 'stop=["b"]'), ON, CHOICES),
        ("finished = not self.child_requests", "finished = completion_output.finished()"),
    ),
    "a stop string aborts nothing": (
        *(books.ABORTS, STOPS, ON, LLM),
        ("if processed_outputs.reqs_to_abort:", "if False:"),
    ),
    "a client's id is kept": (
        *(books.FORGETS, STOPS, ON, OUTPUTS),
        ("del self.external_req_ids[req_state.external_req_id]", "pass"),
    ),
    "the output handler raises": (
        *(books.RAISES_NOTHING, TWO, ON, CHOICES),
        ("finished = not self.child_requests", "finished = not self.child_requests.pop()"),
    ),
    "a closed session goes on": (
        *(books.STREAM_ENDS, SESSION, ON, OUTPUTS),
        ("req_state.queue.put(STREAM_FINISHED)", "pass"),
    ),
    "a prompt is counted twice": (
        *(streams.PROMPT_COUNTS, STOPS, ON, OUTPUTS),
        ("self.num_cached_tokens = stats.num_cached_tokens", "self.num_cached_tokens = 2 * self.prompt_len"),
    ),
    "the cumulative logprob is the last one": (
        *(streams.LOGPROBS, TWO, ON, "vllm/v1/engine/logprobs.py"),
        ("self.cumulative_logprob += sampled_token_logprob", "self.cumulative_logprob = sampled_token_logprob"),
    ),
    "a counter is not served": (
        *(prometheus.SERVED, STOPS, ON, "vllm/v1/metrics/loggers.py"),
        ("self.counter_generation_tokens[engine_idx].inc(", "int("),
    ),
    "finished requests are not logged": (
        *(books.COUNTED, STOPS, ON, "vllm/v1/metrics/stats.py"),
        ("self.finished_requests.append(finished_req)", "pass"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "too little is held back"))
def test_a_fault_in_the_frontend_breaks_a_rule(session, tmp_path, fault):
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault])


@pytest.mark.matrix
@pytest.mark.parametrize(("stops", "verdict"), [("sorted(stop, key=output_text.find)", "fixed"), ("()", None)])
def test_a_patch_to_the_detokenizer_is_a_fix_only_if_stop_strings_still_work(session, tmp_path, stops, verdict):
    patch = make_patch(tmp_path, "0.20.1", TEXT, ("for stop_str in stop:", f"for stop_str in {stops}:"))
    result = session.replay(TWO_STOPS, vllm="0.20.1", patches=[patch], worker=False)
    assert result.baseline.failure.rule == streams.TEXT.words
    assert (result.verdict == "fixed") == (verdict == "fixed"), result.reason


def test_a_shrunk_scenario_has_other_words_and_fails_alike(session, tmp_path):
    (source := tmp_path / "stops.toml").write_text(TWO_STOPS.read_text().replace("0.26.0", "0.20.1"))
    session.shrink(source, tmp_path / "small.toml", jobs=1)
    (send,) = read_scenario(tmp_path / "small.toml").sends()
    assert all(re.fullmatch(r"w\d+", it) for it in send.sampling["stop"]) and min(send.says) > 258
    assert session.replay(tmp_path / "small.toml").failure.rule == streams.TEXT.words


@pytest.mark.parametrize("page", ["frontend", "data-parallel"])
def test_the_example_of_the_docs_is_clean(session, tmp_path, page):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    (tmp_path / "example.toml").write_text(text)
    assert session.replay(tmp_path / "example.toml").outcome == "clean"


def test_a_transfer_may_be_reported_for_a_request_that_the_frontend_has_not_got_yet(session, tmp_path):
    """No file can say so, but a search that moves lines about does."""
    script = '{do="submit", id="a", prompt="300-303", max_tokens=1, kv_save=true}, {do="kv_done", saved=["a"]},'
    read = read_scenario(scenario(tmp_path, NEWEST, script, ON))
    result = session.replay(replace(read, script=read.script[::-1]), worker=False)
    assert result.outcome != "unknown", result.reason


def test_a_request_that_the_frontend_refuses_cannot_be_judged(session, tmp_path):
    result = session.replay(scenario(tmp_path, NEWEST, TWO.replace("logprobs=1", "logprobs=500"), ON))
    assert result.exit_code == 125 and "its frontend refuses 'b'" in result.reason


REFUSED = {
    "Add `frontend = true`": (STOPS + '{do="hold"},', ""),
    "Move it above": (STOPS, f"[engine]\n{ON}"),
    "'outputs'": (STOPS + '{do="hold", queues=["output"]},', ON),
    "not run with `pooling`": ('{do="submit", id="a", prompt="7", pooling=true},', ON),
    "from 1 to 64": (TWO.replace("n=2", 'n="2"'), ON),
    "without their frontends": (STOPS, ON + '[engine]\nkv_transfer_config = {kv_connector="NixlConnector"}'),
    "holds no token": (STOPS.replace('"Hi"', '""'), ON),
    "unknown key 'txt'": (STOPS.replace("prompt={text", "prompt={txt"), ON),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_the_frontend_cannot_be_asked_is_refused(tmp_path, words):
    with pytest.raises(vllm_trace.InputError, match=words):
        read_scenario(scenario(tmp_path, NEWEST, *REFUSED[words]))


def test_a_scenario_is_written_as_it_was_read(tmp_path):
    read = read_scenario(scenario(tmp_path, NEWEST, SLOW_READER + '{do="abort", id="a", by_the_server=true},', ON))
    text = scenario_text(read)
    assert "says={text=" in text and scenario_text(parse_scenario(text, tmp_path)) == text and read.frontend


def decode(tokens):
    return b"".join(map(spelling, tokens)).decode(errors="replace")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("abé€", min_size=1), st.lists(st.text("abé€", min_size=1, max_size=3), max_size=3), st.integers(1, 4))
def test_the_expected_text_does_not_depend_on_how_its_tokens_arrive(text, stops, at_once):
    tokens, answer = list(tokens_of(text)), Answer({"stop": stops}, decode)
    assert text_of(tokens) == text
    for start in range(0, len(tokens), at_once):
        answer.add(Taken("a", tokens[start : start + at_once], None, None))
    ends = sorted((text.find(it) + len(it), it) for it in stops if it in text)
    assert (answer.text, answer.finish_reason) == ((text[: ends[0][0]], "stop") if ends else (text, None))
    assert set(answer.stop_reasons) == {stop for end, stop in ends if end == ends[0][0]}
