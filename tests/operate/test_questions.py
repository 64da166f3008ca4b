"""The answers that are read by whole columns equal those of a plain walk over the events, and name the right cause."""

import json
import random
import shutil

import pytest

import vllm_trace
from tests.operate.served import as_if_served, everything, served, with_words
from tests.support import TESTS, assert_refused, case, trace, trace_json
from tests.support.random_scenarios import random_scenario
from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.queries import request_by_id, step_with_its_time, with_text
from vllm_trace.traces.activity.run import Run, clock_of
from vllm_trace.traces.activity.tokenizer import Tokenizer
from vllm_trace.traces.format.reader import Trace


def assert_the_columns_agree_with_the_events(opened):
    run, summary = Run(opened), vllm_trace.summarize(opened)
    assert (len(run.load.batches.step), len(run.preemptions)) == (summary.steps, summary.preemptions)
    assert run.load.generated_tokens.sum() == summary.generated_tokens
    assert clock_of(opened) == run.clock
    found = {(it.id, it.use): it for it in everything(opened)}
    assert len(found) == len(run.requests.ids) > 0
    for number, (request_id, use) in enumerate(zip(run.requests.ids, run.requests.uses, strict=True)):
        latest = vllm_trace.find_request(opened, request_id)
        plain, quick = [*latest.earlier, latest][use], found[request_id, use]
        assert (quick.prompt_token_ids, quick.output_token_ids) == (plain.prompt_token_ids, plain.output_token_ids)
        by_id = request_by_id(opened, request_id)
        assert [it.history for it in (*by_id.earlier, by_id)] == [it.history for it in (*latest.earlier, latest)]
        assert quick.finish_reason == plain.finish_reason == run.requests.finish_reasons[number]


@pytest.mark.parametrize("seed", range(6))
def test_the_columns_agree_with_the_events_across_segments(session, tmp_path, seed):
    (tmp_path / "it.toml").write_text(random_scenario(seed, "0.17.1"))
    session.replay(tmp_path / "it.toml", output=tmp_path / "replayed", worker=False)
    assert_the_columns_agree_with_the_events(as_if_served(tmp_path / "replayed", tmp_path / "run", events_a_segment=5))


@pytest.mark.parametrize(
    "name", [*sorted((TESTS / "samples").glob("*.zip")), "example:42492", "example:43226"], ids=str
)
def test_the_columns_agree_with_the_events_in_each_stored_format(name):
    assert_the_columns_agree_with_the_events(vllm_trace.open_trace(name))


def test_the_load_in_each_step_is_the_schedulers_own(session, tmp_path):
    session.replay(case("healthy-preemption"), output=tmp_path / "run", worker=False)
    opened = vllm_trace.open_trace(tmp_path / "run")
    run, held, used = Run(opened), {}, []
    for _, _, event in opened.events():
        if isinstance(event, ev.Schedule):
            held = {k: it for k, it in held.items() if k not in (*event.preempted_req_ids, *event.finished_req_ids)}
            for request_id, tables in zip(event.req_ids, event.block_ids, strict=True):
                held.setdefault(request_id, set()).update(*tables or ())
            used.append((len(held), len(set().union(*held.values()))))
    assert list(zip(run.load.count_at_each_step(*run.running[1:]), run.load.blocks_used, strict=True)) == used
    stats = vllm_trace.stats(opened, points=5)
    assert sum(stats.series["preemptions"].values) == stats.figures.preemptions == len(run.preemptions) > 0
    assert max(stats.series["kv_use"].values) == 1


def test_a_trace_that_begins_at_a_checkpoint_knows_who_was_running():
    rest = vllm_trace.open_trace(TESTS / "samples/from-a-checkpoint-2.zip")
    scheduled = [len(it.req_ids) for _, _, it in rest.events() if isinstance(it, ev.Schedule)]
    run = Run(rest)
    running, waiting = (run.load.count_at_each_step(*it[1:]).tolist() for it in (run.running, run.waiting))
    assert running[0] == scheduled[0] == 4 and not any(waiting)
    assert {(it.seconds.queued, *it.held_back_by) for it in everything(rest)} == {(None,)}, "their past is not known"


A = '{do="submit", id="a", prompt="100-139", max_tokens=6}, {do="step"}, '
B = '{do="submit", id="b", prompt="200-239", max_tokens=1%s}'
DELAYS = {
    "max_num_seqs": (A + B % "", "[engine]\nmax_num_seqs = 1", ["a"]),
    "the token budget": (A + B % "", "[engine]\nmax_num_batched_tokens = 8", ["a"]),
    "KV blocks": (A + B % "", "[engine]\nmax_model_len = 64\nnum_gpu_blocks_override = 6", ["a"]),
    "a KV transfer": (A + B % ", kv_load=16" + ', {do="step", times=4}', "", []),
    "its grammar": (A + B % ', grammar_delay=4, sampling={structured_outputs={regex="a+"}}', "", []),
}


@pytest.mark.parametrize("reason", DELAYS)
def test_what_held_a_request_back_is_named_with_its_holders(session, tmp_path, reason):
    script, tables, holders = DELAYS[reason]
    request = next(it for it in everything(served(session, tmp_path, script, tables)) if it.id == "b")
    longest, seconds = request.held_back_by[0], request.seconds
    assert (longest.reason, longest.requests) == (reason, holders)
    assert longest.seconds > 2.9 and sum(it.seconds for it in request.held_back_by) == pytest.approx(seconds.queued)
    assert seconds.queued % 1 == pytest.approx(0.56, abs=0.01), "it counts from its arrival"
    assert seconds.queued < seconds.to_first_token <= seconds.total


def test_time_that_is_lost_to_a_preemption_is_counted(session, tmp_path):
    script = ", ".join(f'{{do="submit", id="{n}", prompt="{n}00-{n}29", max_tokens=8}}' for n in (1, 2))
    opened = served(session, tmp_path, script, "[engine]\nmax_model_len = 64\nnum_gpu_blocks_override = 5")
    victim, other = everything(opened)
    assert (victim.id, round(victim.seconds.preempted), other.seconds.preempted) == ("2", 5, 0)
    assert (victim.held_back_by[0].reason, round(victim.seconds.longest_between_tokens)) == ("KV blocks", 6)


@pytest.fixture(scope="module")
def words(session, tmp_path_factory):
    return with_words(session, tmp_path_factory.mktemp("words"))


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("W501 w502 w503 w504 w505 w506 w507 w508 w509 w510 w51", ["a"]),
        ("w101 w102", ["a", "b"]),
        ("w179 w7", ["b"]),
        ("ÉTÉ", ["b"]),
        ("w179 w500", []),
        ("w5.1", []),
    ],
)
def test_text_is_found_across_tokens_segments_and_shared_prefixes(words, text, ids):
    found = vllm_trace.find_requests(vllm_trace.open_trace(words[0]), text=text, tokenizer=str(words[1]))
    assert [it.id for it in found.requests] == ids


def test_the_search_finds_what_decoding_each_request_finds(session, tmp_path):
    """With a byte-level vocabulary, in which a character may be spread over tokens. Ids from 16 on have no text."""
    pieces = ["a", "b", "A", "ab", "ba", "Ġa", "aab", "Ġ", "Ã", "©", "Ã©", "©a", "bÃ", "æ", "Ĺ¥", "æĹ¥"]
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {it: n for n, it in enumerate(pieces)}, "merges": []}
    file, dice = tmp_path / "tokenizer.json", random.Random(0)
    file.write_text(json.dumps({"version": "1.0", "added_tokens": [], "decoder": decoder, "model": model}))

    def tokens(count):
        return " ".join(map(str, dice.choices(range(3, 18), k=count)))

    shared = [tokens(32), tokens(32)]
    script = [
        f'{{do="submit", id="r{n % 5}", prompt="{" ".join(shared[: n % 3])} {tokens(5)}", says="{tokens(9)}", '
        f'max_tokens=9}}, {{do="step", times=3}}'
        for n in range(9)
    ]
    opened, tokenizer = served(session, tmp_path, ", ".join(script), events_a_segment=3), Tokenizer(file)
    number = {it: n for n, it in enumerate(zip(*Run(opened).requests[:2], strict=True))}
    texts = [
        (number[it.id, it.use], tokenizer.text(own).lower())
        for it in everything(opened)
        for own in (it.prompt_token_ids, it.output_token_ids)
    ]
    for _, text in texts:
        start = max(len(text) - dice.choice([4, 9, 14, 70]), 0)
        wanted = text[start : start + dice.choice([2, 8, 20, 99])].strip("\ufffd") or "é"
        assert with_text(opened, tokenizer, wanted)[1] == sorted({n for n, it in texts if wanted in it}), wanted


@pytest.fixture
def reads(monkeypatch):
    """The columns of each segment that is read by columns, and None for each that is read event by event."""
    made, columns, events = [], Trace.columns, Trace._read
    monkeypatch.setattr(Trace, "columns", lambda *args: made.append(set(args[2])) or columns(*args))
    monkeypatch.setattr(Trace, "_read", lambda *args, **more: made.append(None) or events(*args, **more))
    return made


def test_a_request_takes_one_pass_and_the_slowest_need_no_tokens(words, reads):
    opened = vllm_trace.open_trace(words[0])
    reads.clear()
    assert request_by_id(opened, "stops").finish_reason == "abort"
    assert len(reads) == len(opened.segment_numbers()) and None not in reads
    reads.clear()
    assert [it.id for it in vllm_trace.find_requests(opened, slowest=1).requests] == ["b"]
    assert set().union(*reads).isdisjoint({"token_ids", "prompt_token_ids", "block_ids"})


def test_the_time_of_a_step_or_a_timeline_takes_only_the_submits(session, words, reads, tmp_path):
    opened = vllm_trace.open_trace(words[0])
    time = step_with_its_time(opened, 5).time
    session.export(opened, tmp_path / "it.json", to="perfetto")
    assert set().union(*filter(None, reads)) == {"step", "time_us", "kind", "request_id", "fields"}
    assert time == Run(opened).time_of(5) is not None


def test_a_preemption_counts_in_a_segment_that_never_schedules_the_request(session, tmp_path):
    script = ", ".join(f'{{do="submit", id="{n}", prompt="{n}00-{n}29", max_tokens=8}}' for n in (1, 2))
    tables = "[engine]\nmax_model_len = 64\nnum_gpu_blocks_override = 5"
    cut = served(session, tmp_path, script, tables, events_a_segment=1)
    whole = as_if_served(tmp_path / "replayed", tmp_path / "whole")
    assert vllm_trace.stats(cut) == vllm_trace.stats(whole) and vllm_trace.stats(cut).figures.preemptions == 1
    assert vllm_trace.find_requests(cut, slowest=1) == vllm_trace.find_requests(whole, slowest=1)


def test_a_stop_string_is_told_from_a_disconnect_only_by_the_text(words):
    def causes(*options):
        return {
            it["id"]: it["ended_by"] for it in trace_json("show", words[0], "--slowest", 9, *options)[1]["requests"]
        }

    with_text = causes("--tokenizer", words[1])
    assert with_text == {"a": "max_tokens", "b": "max_tokens", "stops": "a stop string", "hangs up": "a disconnect"}
    assert causes()["stops"] == causes()["hangs up"] == "a stop string or a disconnect"


def test_a_request_has_its_text_its_time_and_its_parameters_and_text_stays_text(words):
    _, told = trace_json("show", words[0], "--request", "b", "--tokenizer", words[1], env={"TZ": "UTC-2"})
    assert (told["prompt_text"][-10:], told["arrived"]) == ("w179 w7 w8", "2026-03-01T14:00:02.440+02:00")
    assert told["sampling"] == {"temperature": 0.5, "max_tokens": 40}
    printed = trace("show", words[0], "--find", "[red]", "--tokenizer", words[1]).stdout
    assert "\\x1b[2J[red] Été" in printed and "\x1b" not in printed
    assert trace_json("show", words[0], "--step", 5, env={"TZ": "UTC"})[1]["time"] == "2026-03-01T12:00:04.000+00:00"


@pytest.mark.parametrize(
    ("time", "ids"),
    [
        ("14:00:01", ["a"]),
        ("14:00:02.5", ["a", "b"]),
        ("14:00:35", ["b"]),
        ("2026-03-01T12:00:35Z", ["b"]),
        ("2026-03-01 13:00:35+01:00", ["b"]),
        ("20260301T120035Z", ["b"]),
        ("03-01 14:00:35", ["b"]),
        ("14:00", ["a", "b", "stops", "hangs up"]),
    ],
)
def test_a_time_lists_the_requests_that_were_in_the_server(words, time, ids):
    assert [it["id"] for it in trace_json("show", words[0], "--at", time, env={"TZ": "UTC-2"})[1]["requests"]] == ids


def test_the_timeline_begins_at_a_requests_arrival(session, words, tmp_path):
    session.export(words[0], tmp_path / "it.json", to="perfetto")
    slices = json.loads((tmp_path / "it.json").read_text())["traceEvents"]
    assert round(max(it["dur"] for it in slices if it["name"] == "on its way to the scheduler"), -3) == 560_000
    assert [it["args"] for it in slices if it["ph"] == "C"][-1] == {"tokens": 0}


def test_a_saved_replay_has_no_wall_clock(session, tmp_path):
    session.replay(TESTS / "samples/format-2.zip", output=tmp_path / "again", worker=False)
    assert all(it.arrived for it in everything(vllm_trace.open_trace(TESTS / "samples/format-2.zip")))
    assert_refused(trace("show", tmp_path / "again", "--at", "12:00"), "no wall-clock times")


@pytest.mark.parametrize("harm", [lambda it: it.unlink(), lambda it: it.write_bytes(it.read_bytes()[:-2000])])
def test_a_damaged_trace_is_answered_as_far_as_it_goes_and_exits_2(words, tmp_path, harm):
    shutil.copytree(words[0], tmp_path / "run")
    harm(tmp_path / "run/engine-0/000003.arrow")
    done = trace("show", tmp_path / "run", "--slowest", 1)
    assert (done.returncode, "truncated" in done.stderr, "ended by" in done.stdout) == (2, True, True), done.stderr
    assert vllm_trace.summarize(vllm_trace.open_trace(tmp_path / "run")).truncated in done.stderr, "with its step"


def test_a_question_that_cannot_be_answered_says_why(words, tmp_path):
    run, folder = words
    (tmp_path / "tokenizer.json").write_text("{}")
    assert_refused(trace("show", run, "--find", "x"), "--tokenizer")
    assert_refused(trace("show", run, "--find", "x", "--tokenizer", tmp_path), "can't be read as a tokenizer")
    assert_refused(trace("show", TESTS / "samples/format-2.zip", "--slowest", 1, "--tokenizer", folder), "1,000 tokens")
    assert_refused(trace("show", run, "--at", "noon"), "14:03")
    assert_refused(trace("show", run, "--at", "2020-01-01T10:00"), "2026-03-01")
    assert_refused(trace("show", run, "--stats", "--slowest", 1), "don't go together")
