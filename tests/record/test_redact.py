"""Redaction takes all text out, and leaves what the scheduler acts on."""

import collections
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vllm_trace
from tests.support import altered, assert_refused, case, events_of, in_ci, scenario, trace, trace_json
from tests.support.steady_server import steady_server, wait_for
from vllm_trace.traces import events as ev
from vllm_trace.traces.redaction.pseudotokens import Pseudotokens

PRIVATE = """
{do="submit", id="alice@example.org", prompt="100-140", max_tokens=9, says="501 502 777", lora="alice-adapter",
 sampling={stop=["alice stops"], stop_token_ids=[777], seed=424242, extra_args={note="alice's note"}}},
{do="step", times=2},
{do="submit", id="alice-2", prompt="100-140 7 8", max_tokens=4, lora="alice-adapter",
 sampling={structured_outputs={regex="alice[a-f]+"}}},
""".replace(",\n ", ", ")


def test_nothing_private_is_left_and_lengths_sharing_and_stops_are(session, tmp_path):
    session.replay(scenario(tmp_path, "0.20.1", PRIVATE), output=tmp_path / "trace")
    done = session.redact(tmp_path / "trace", tmp_path / "shared.zip")
    assert done.proven, done.reason
    before, after = (repr(events_of(tmp_path / it)) for it in ("trace", "shared.zip"))
    for private in ("alice", "424242", "100, 101, 102", "[777]", "crc32"):
        assert (private in before, private in after) == (True, False), private
    copy = vllm_trace.open_trace(tmp_path / "shared.zip")
    first, second = (vllm_trace.find_request(copy, it) for it in vllm_trace.summarize(copy).requests)
    assert (len(first.prompt_token_ids), len(first.output_token_ids), first.finish_reason) == (41, 3, "stop")
    assert second.prompt_token_ids[:41] == first.prompt_token_ids
    assert (tmp_path / "shared.zip").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", in_ci(["42490", "42492", "42760", "43226"], "42490", "42492"))
def test_each_founding_bug_survives_and_its_fix_is_judged_on_the_copy(session, tmp_path, name):
    done = session.redact(f"example:{name}", tmp_path / "shared.zip")
    assert (done.proven, done.redacted.outcome) == (True, "failed"), done.reason
    assert session.replay(tmp_path / "shared.zip", patches=[f"example:{name}-fix"]).verdict == "fixed"


@pytest.mark.parametrize("release", ["0.17.1", "0.36.0"])
def test_a_copy_with_logprobs_of_answers_and_of_prompts_is_proven(session, tmp_path, release):
    script = """
    {do="submit", id="a", prompt="300-303", max_tokens=3, sampling={logprobs=1}},
    {do="submit", id="b", prompt="400-439", max_tokens=3, sampling={prompt_logprobs=2}},
    {do="submit", id="c", prompt="500-503", max_tokens=3},
    """
    session.replay(scenario(tmp_path, release, script), output=tmp_path / "trace")
    done = session.redact(tmp_path / "trace", tmp_path / "copy")
    assert done.proven, done.reason


def test_the_copy_of_a_hybrid_model_still_replays_with_the_worker(session, tmp_path):
    source = scenario(tmp_path, "0.17.1", '{do="submit", id="a", prompt="300-303"},', "[model]\nmamba = true")
    session.replay(source, output=tmp_path / "trace")
    done = session.redact(tmp_path / "trace", tmp_path / "copy")
    assert (done.proven, done.original.worker, done.redacted.worker) == (True, True, True), done.redacted.warnings


def test_a_bug_that_needs_a_shared_prefix_survives(session, tmp_path):
    (tmp_path / "s.toml").write_text(case("49377").read_text().replace("0.31.0", "0.20.1"))
    session.replay(tmp_path / "s.toml", output=tmp_path / "trace")
    done = session.redact(tmp_path / "trace", tmp_path / "copy")
    assert (done.proven, done.redacted.failure.kind) == (True, "content")


def test_a_copy_that_cannot_be_replayed_to_its_failure_is_not_proven(session, tmp_path):
    altered(
        "example:42492",
        tmp_path / "edited",
        lambda it: isinstance(it.event, ev.Crash),
        lambda it: it._replace(name="KeyError"),
    )
    done = session.redact(tmp_path / "edited", tmp_path / "copy")
    assert (done.proven, "diverges" in done.reason) == (False, True)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 3), max_size=40), min_size=2, max_size=6))
def test_whole_blocks_are_equal_afterwards_exactly_if_they_were_before(texts):
    tokens = Pseudotokens(b"key", 128_000, 4)
    made = [tokens.extend(tokens.new_text(), it) for it in texts]
    for end in range(4, 41, 4):
        before, after = ([tuple(it[:end]) for it in side] for side in (texts, made))
        assert list(map(before.index, before)) == list(map(after.index, after))


def test_frequencies_say_nothing():
    tokens = Pseudotokens(b"key", 32_000, 16)
    made = tokens.extend(tokens.new_text(), [7] * 4000)
    assert max(collections.Counter(made).values()) <= 4


def test_the_command_says_what_it_proved_and_overwrites_nothing(tmp_path):
    code, answer = trace_json("redact", "example:42492", "-o", tmp_path / "shared.zip")
    assert (code, answer["proven"], answer["redacted"]["verdict"]) == (0, True, "reproduced")
    assert zipfile.is_zipfile(tmp_path / "shared.zip")
    assert_refused(trace("redact", "example:42492", "-o", tmp_path / "shared.zip"), "already exists")


def test_with_redact_no_text_reaches_the_disk_and_the_follower_still_works(session, tmp_path):
    environment, seen = {"VLLMTRACE_REDACT": "1", "VLLMTRACE_KEEP": "2MB"}, set()

    def look():
        for path in (tmp_path / "run").glob("engine-0/*.spool"):
            seen.add(b"customer" in (path.read_bytes() if path.exists() else b""))
        return run.said("check broke") and list(run.trace.glob("engine-0/*.checkpoint"))

    with (
        steady_server("0.17.1") as server,
        server.recording(tmp_path / "run", env=environment, pause=0.02, events={200: "reused id"}) as run,
    ):
        wait_for(look)
    opened = vllm_trace.open_trace(run.trace)
    everything = repr([list(opened.events()), *(opened.checkpoint(it.segment) for it in opened.origins()[1:])])
    assert seen == {False}
    assert [it for it in ("customer", "reused", "house-model", "900, 901, 902") if it in everything] == []
    assert len({tuple(it.event.prompt_token_ids[:48]) for it in events_of(run.trace, ev.Submit)}) == 3
    assert (session.replay(run.trace).failure.kind, run.said("can't go on")) == ("lifetime", 0)
